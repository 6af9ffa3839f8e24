"""The libjpeg-turbo path gives the results of GDAL, which reads a JPEG that has a trailer."""

import numpy as np
import pytest
import rasterio
import rasterio.shutil

from hsgdet.model.imagery.errors import ImageError, TooLargeError
from hsgdet.model.imagery.options import ReadOptions
from hsgdet.model.imagery.plain_jpeg import PlainJpeg
from hsgdet.model.imagery.source import ImageSource
from tests.support.doubles import encode_image, make_image

BASE = make_image(300, 240)
READS = [
    ((0, 0, 300, 240), 300, 240),
    ((0, 0, 300, 240), 100, 80),
    ((90, 30, 300, 240), 210, 210),
    ((90, 30, 300, 240), 140, 140),
    ((10.5, 20.25, 200, 150), 120, 90),
    ((90, 30, 150, 70), 120, 80),
]


def encode_jpeg(pixels, **options):
    return encode_image(pixels, "JPEG", quality=95, subsampling=0, **options)


def add_collar(pixels):
    return np.where(np.arange(300)[:, None] < 240, pixels, 0).astype("u1")


@pytest.mark.parametrize("bands", [None, "3,2,1", "1"])
@pytest.mark.parametrize(
    "pixels",
    [BASE, BASE // 8, BASE // 5 + 120, add_collar(BASE)],
    ids=["plain", "dark", "hazy", "collar"],
)
def test_reads_match_gdal(pixels, bands):
    jpeg, options = encode_jpeg(pixels), ReadOptions(bands=bands)
    assert PlainJpeg.parse(jpeg) and not PlainJpeg.parse(jpeg + b"trailer")
    for read in READS:
        with (
            ImageSource(None, jpeg).open(options, 10**6) as scene,
            ImageSource(None, jpeg + b"trailer").open(options, 10**6) as expected_scene,
        ):
            assert scene.raster.stretch == expected_scene.raster.stretch
            patch, expected = scene.read(*read), expected_scene.read(*read)
        assert (patch.valid != expected.valid).mean() < 0.02
        # GDAL downsamples from the DCT coefficients, which blurs the noise.
        is_native = read[1] == read[0][2] - read[0][0]
        assert np.abs(patch.pixels.astype(int) - expected.pixels).mean() < (0.1 if is_native else 6)


def test_upload_is_not_opened_with_gdal(monkeypatch):
    monkeypatch.setattr(rasterio, "MemoryFile", None)
    source = ImageSource(None, encode_jpeg(BASE))
    assert source.estimate_decode_bytes(10**6) > BASE.size
    with source.open(ReadOptions(), 10**6) as scene:
        assert np.abs(scene.read(*READS[0]).pixels.astype(int) - BASE).mean() < 4


def test_masking_a_window_does_not_change_later_reads():
    source = ImageSource(None, encode_jpeg(add_collar(BASE)))
    with source.open(ReadOptions(), 10**6) as scene:
        masks = [scene.read(*READS[2]).valid for _ in range(2)]
    assert not masks[0].all()
    np.testing.assert_array_equal(*masks)


@pytest.mark.parametrize("progressive", [False, True])
def test_missing_data_before_an_intact_end_marker_is_rejected(progressive):
    jpeg = encode_jpeg(BASE, progressive=progressive)
    source = ImageSource("a.jpg", jpeg[: len(jpeg) // 2] + jpeg[-2:])
    with (
        pytest.raises(ImageError, match=r"^a\.jpg: the image is cut short"),
        source.open(ReadOptions(), 10**6) as scene,
    ):
        scene.read(*READS[0])


def test_pixel_limit_is_checked_before_decoding(monkeypatch):
    monkeypatch.setattr(PlainJpeg, "decode_pixels", None)
    source = ImageSource("a.jpg", encode_jpeg(BASE))
    with pytest.raises(TooLargeError, match=r"^a\.jpg: .*300 x 240"):
        source.open(ReadOptions(), 1000).__enter__()


def test_scan_count_is_limited(monkeypatch):
    jpeg = PlainJpeg.parse(encode_jpeg(BASE, progressive=True))  # it has 10 scans
    assert jpeg.decode_pixels().shape == BASE.shape
    monkeypatch.setattr("hsgdet.model.imagery.plain_jpeg._MAX_SCANS", 9)
    assert jpeg.decode_pixels() is None


def test_mask_band_after_the_image_is_applied(tmp_path):
    valid = np.broadcast_to(np.arange(300) < 200, BASE.shape[:2])
    with rasterio.open("", "w+", "MEM", 300, 240, 3, dtype="uint8") as dataset:
        dataset.write(BASE.transpose(2, 0, 1))
        dataset.write_mask(valid)
        rasterio.shutil.copy(dataset, path := tmp_path / "a.jpg", "JPEG")
    with ImageSource(None, path.read_bytes()).open(ReadOptions(), 10**6) as scene:
        np.testing.assert_array_equal(scene.read(*READS[0]).valid, valid)
