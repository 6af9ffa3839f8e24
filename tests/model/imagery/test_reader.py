from types import SimpleNamespace

import numpy as np
import pytest
import rasterio
from PIL import Image, ImageOps

from hsgdet.model.imagery.errors import ImageError, NotAnImageError, TooLargeError
from hsgdet.model.imagery.options import ReadOptions
from hsgdet.model.imagery.source import ImageSource
from tests.support.doubles import encode_image, make_image
from tests.support.rasters import IMAGE_ENCODERS, encode_tiff

BASE = make_image(256, 192)


def read_image(content, **options):
    with ImageSource(None, content).open(ReadOptions(**options), 10**7) as scene:
        corner = scene.read((10, 20, 60, 50), 50, 30).pixels
        pixels, valid = scene.read((0, 0, scene.width, scene.height), scene.width, scene.height)
    np.testing.assert_array_equal(
        corner, pixels[20:50, 10:60], "a window must equal that part of the whole"
    )
    return SimpleNamespace(pixels=pixels, valid=valid, warnings=scene.warnings)


def find_red_box(scene):
    ys, xs = np.nonzero(scene.pixels[..., 0].astype(int) - scene.pixels[..., 1] > 120)
    return xs.min(), ys.min(), xs.max() + 1, ys.max() + 1


@pytest.mark.parametrize("encoding", IMAGE_ENCODERS)
def test_all_encodings_decode_to_the_same_pixels(encoding):
    scene = read_image(IMAGE_ENCODERS[encoding](BASE))
    assert find_red_box(scene) == (100, 40, 140, 60)
    assert np.abs(scene.pixels.astype(int) - BASE).mean() < 12
    assert scene.valid.all()


@pytest.mark.parametrize("mode", ["L", "LA", "1"])
def test_grey_becomes_three_equal_channels(mode):
    image = Image.fromarray(BASE).convert(mode)
    np.testing.assert_array_equal(read_image(encode_image(image)).pixels, image.convert("RGB"))


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF", "WEBP"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_is_applied(kind, orientation):
    image = Image.fromarray(BASE)
    exif = image.getexif()
    exif[0x0112] = orientation
    displayed = np.asarray(ImageOps.exif_transpose(image))
    scene = read_image(
        encode_image(BASE, kind, exif=exif, **({} if kind == "TIFF" else {"quality": 100}))
    )
    assert scene.pixels.shape == displayed.shape
    assert np.abs(scene.pixels.astype(int) - displayed).mean() < 14
    assert np.allclose(
        find_red_box(scene), find_red_box(read_image(encode_image(displayed))), atol=1
    )


def test_alpha_band_masks_pixels():
    pixels = make_image(blocks=[(100, 40, 140, 60), (100, 200, 140, 220)])
    alpha = np.full((256, 256), 255, "u1")
    alpha[150:] = 0
    scene = read_image(encode_image(np.dstack([pixels, alpha])))
    assert find_red_box(scene) == (100, 40, 140, 60)
    np.testing.assert_array_equal(scene.valid, alpha > 0)


@pytest.mark.parametrize(("dtype", "nodata"), [("i2", -9999), ("f", np.nan), ("u1", 0)])
def test_nodata_is_masked_and_excluded_from_the_stretch(dtype, nodata):
    pixels = BASE.astype(dtype)
    pixels[:, :50] = nodata
    scene = read_image(encode_tiff(pixels, nodata=nodata))
    assert find_red_box(scene) == (100, 40, 140, 60)
    assert scene.valid.sum() == 206 * 192


def test_untagged_bands_warn_and_can_be_overridden():
    content = encode_tiff(BASE[..., [2, 1, 0, 1, 1]])
    assert "1,2,3" in read_image(content).warnings[0]
    assert find_red_box(read_image(content, bands="3,2,1")) == (100, 40, 140, 60)
    with pytest.raises(ImageError, match="band 9"):
        read_image(content, bands="9,2,1")


@pytest.mark.parametrize("fraction", [0.3, 0.9])
@pytest.mark.parametrize(
    "encoding", ["png", "jpeg", "progressive jpeg", "bigtiff", "11 bits", "webp", "jpeg 2000"]
)
def test_truncated_file_is_rejected(encoding, fraction):
    content = IMAGE_ENCODERS[encoding](BASE)
    with pytest.raises(ImageError, match="cut short"):
        read_image(content[: int(len(content) * fraction)])


def test_vrt_is_rejected(tmp_path):
    (tmp_path / "private.png").write_bytes(encode_image(BASE))
    vrt = f"""<VRTDataset rasterXSize="256" rasterYSize="192">
    <VRTRasterBand dataType="Byte" band="1">
    <SimpleSource><SourceFilename>{tmp_path}/private.png</SourceFilename></SimpleSource>
    </VRTRasterBand></VRTDataset>"""
    with pytest.raises(NotAnImageError):
        read_image(vrt.encode())


def test_pixel_limit_is_checked_before_decoding():
    with rasterio.MemoryFile() as file:
        file.open(
            driver="GTiff",
            width=50_000,
            height=50_000,
            count=3,
            dtype="uint8",
            tiled=True,
            sparse_ok=True,
        ).close()
        with pytest.raises(TooLargeError, match="50000 x 50000"):
            read_image(file.read())


def test_black_collar_is_masked_but_interior_black_region_is_not():
    pixels = BASE.copy()
    pixels[100:, 200:] = pixels[100:140, 100:140] = 0
    assert (~read_image(encode_tiff(pixels)).valid).sum() == 92 * 56


def test_stretch_does_not_amplify_low_contrast_noise():
    water = np.random.default_rng(0).integers(300, 310, (192, 256, 3), dtype="u2")
    assert read_image(encode_tiff(water)).pixels.std() < 10
    water[50:53, 50:60] = 1500
    pixels = read_image(encode_tiff(water)).pixels
    assert pixels[51, 55].min() == 255 and np.median(pixels) < 128


def test_real_geotiffs_decode_with_contrast_and_masks(data):
    scenes = {path.stem: read_image(path.read_bytes()) for path in (data / "geotiff").glob("*.tif")}
    for name, scene in scenes.items():
        assert scene.pixels[scene.valid].std() > 20, name
    assert scenes["naip_4band_1"].valid.all()
    assert not scenes["black_collar_no_nodata_epsg3395"].valid.all()
    alpha, mask, nodata = (scenes[f"scene_{kind}"].valid for kind in ("alpha", "mask", "nodata"))
    assert (alpha == mask).mean() > 0.5 and (mask == nodata).mean() > 0.98


def test_small_nodata_holes_are_not_masked():
    pixels = make_image()
    pixels[45:48, 110:113] = 0
    with ImageSource(None, encode_tiff(pixels, nodata=0)).open(ReadOptions(), 10**6) as scene:
        patch = scene.read((0, 0, 256, 256), 256, 256)
    assert patch.valid.all() and (patch.pixels == pixels).all()


def test_corrupt_exif_is_ignored():
    jpeg = IMAGE_ENCODERS["turned jpeg"](make_image()).replace(b"Exif\0\0MM", b"Exif\0\0MN")
    with ImageSource(None, jpeg).open(ReadOptions(), 256**2) as scene:
        assert scene.read((0, 0, 256, 256), 256, 256).pixels[..., 0].max() > 240
