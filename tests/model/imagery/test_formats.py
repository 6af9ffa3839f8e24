"""Irregular JPEGs, wide striped files, and the formats that can reference other files."""

import sqlite3
from contextlib import closing
from unittest.mock import Mock

import numpy as np
import pytest
import rasterio
from PIL import Image
from rasterio._err import CPLE_AppDefinedError
from rasterio.errors import RasterioIOError

from hsgdet.model.imagery.errors import ImageError
from hsgdet.model.imagery.gdal_errors import translate_read_errors
from hsgdet.model.imagery.options import ReadOptions
from hsgdet.model.imagery.source import ImageSource
from tests.support.doubles import encode_image, make_image
from tests.support.rasters import UTM, convert_tiff, encode_tiff

BASE = make_image()
BASE_TIFF = encode_tiff(BASE, **UTM)


def read_pixels(content, bounds=(0, 0, 256, 256), size=(256, 256)):
    with ImageSource(None, content).open(ReadOptions(), 10**9) as scene:
        return scene.read(bounds, *size).pixels


def pad_marker(jpeg, marker, count=1):
    index = jpeg.rindex(marker)
    return jpeg[:index] + b"\0" * count + jpeg[index:]


@pytest.mark.parametrize("progressive", [False, True])
@pytest.mark.parametrize(
    ("marker", "count"), [(b"\xff\xdb", 1), (b"\xff\xda", 16), (b"\xff\xd9", 99)]
)
def test_jpeg_padding_is_ignored_but_truncation_is_not(marker, count, progressive):
    jpeg = encode_image(BASE, "JPEG", progressive=progressive)
    padded = pad_marker(jpeg, marker, count)
    np.testing.assert_array_equal(read_pixels(padded), read_pixels(jpeg))
    with pytest.raises(ImageError, match="cut short"):
        read_pixels(padded[:-500])


def test_jpeg_padding_is_limited():
    with pytest.raises(ImageError, match="bytes of padding"):
        read_pixels(pad_marker(encode_image(BASE, "JPEG"), b"\xff\xda", 2**21))


def test_progressive_jpeg_over_gdals_default_memory_limit_is_read():
    """A 10,000 px header over a 16 px file's scans gets past the allocation, to the short data."""
    jpeg = encode_image(BASE[:16, :16], "JPEG", progressive=True, subsampling=0)
    index = jpeg.index(b"\xff\xc2") + 5
    with pytest.raises(ImageError) as raised:
        read_pixels(jpeg[:index] + (10_000).to_bytes(2) * 2 + jpeg[index + 4 :])
    assert "Corrupt JPEG data" in str(raised.value.__cause__.__cause__)


@pytest.mark.parametrize("is_path", [False, True])
@pytest.mark.parametrize(
    ("driver", "options"),
    [("NITF", {"icords": "N"}), ("HFA", {"compressed": True}), ("GPKG", {"tile_format": "PNG"})],
)
def test_upload_keeps_its_pixels_and_coordinates(driver, options, is_path, tmp_path):
    content = convert_tiff(BASE_TIFF, driver, **options)
    (path := tmp_path / "upload").write_bytes(content)
    with ImageSource(None, path if is_path else content).open(ReadOptions(), 10**6) as scene:
        np.testing.assert_array_equal(scene.read((0, 0, 256, 256), 256, 256).pixels, BASE)
        centre = scene.to_lon_lat(np.array([120.0, 50.0]))
    assert centre == pytest.approx([15.0006669, 36.1444927], abs=1e-5)


def test_img_upload_does_not_read_its_spill_file(tmp_path):
    rasterio.shutil.copy(
        rasterio.MemoryFile(BASE_TIFF).open(), path := tmp_path / "a.img", "HFA", use_spill=True
    )
    with pytest.raises(ImageError, match=r"\.ige"):
        read_pixels(path)


def test_img_upload_does_not_read_its_overview_file(tmp_path):
    (path := tmp_path / "a.img").write_bytes(convert_tiff(BASE_TIFF, "HFA"))
    with rasterio.Env(HFA_USE_RRD="YES"), rasterio.open(path, "r+") as dataset:
        dataset.build_overviews([2])
    with rasterio.open(path, "r+") as dataset:
        dataset.write(np.full((3, 256, 256), 128, "u1"))
    assert (tmp_path / "a.rrd").exists()
    assert (read_pixels(path, size=(128, 128)) == 128).all()


def test_img_upload_with_a_datum_grid_path_is_rejected():
    content = convert_tiff(BASE_TIFF, "HFA")
    with pytest.raises(ImageError, match="names a file"):
        read_pixels(content + b'GEOGCS["a",DATUM["b",EXTENSION["PROJ4_GRIDS","grids/a.gsb"]]]\0')


@pytest.mark.parametrize(
    ("statement", "cause"),
    [
        ("CREATE VIEW other AS SELECT 1", "view or virtual table"),
        ("CREATE VIRTUAL TABLE other USING fts5(a)", "view or virtual table"),
        (
            "UPDATE gpkg_spatial_ref_sys SET definition = definition || printf('%9000s', '') "
            """|| 'EXTENSION["PROJ4_GRIDS","grids/a.gsb"]'""",
            "names a file",
        ),
    ],
)
def test_geopackage_upload_cannot_reference_other_files(statement, cause, tmp_path):
    (path := tmp_path / "upload").write_bytes(convert_tiff(BASE_TIFF, "GPKG"))
    with closing(sqlite3.connect(path)) as connection, connection:
        connection.execute(statement)
    for content in (path, path.read_bytes()):
        with pytest.raises(ImageError, match=cause):
            read_pixels(content)


@pytest.mark.parametrize("options", [{}, {"nodata": 0}])
def test_wide_striped_file_is_decoded_once_and_equals_the_tiled_one(options, monkeypatch):
    monkeypatch.setattr("hsgdet.model.imagery.tiled_copy.BLOCK_CACHE_BYTES", 2**20)
    monkeypatch.setattr("hsgdet.model.imagery.tiled_copy._CHUNK_BYTES", 2**19)
    pixels = make_image(3000, 200)
    pixels[:, 2900:] = 0
    reads = [((x, 10, x + 600, 190), 200, 60) for x in range(0, 3000, 600)]
    patches = []
    for layout in ({"tiled": True}, {}):
        source = ImageSource(None, encode_tiff(pixels, compress="lzw", **layout, **options))
        with source.open(ReadOptions(), 10**9) as scene:
            scene.read((0, 0, 100, 200), 100, 200)
            if not layout:  # no strip can be decoded again
                proxy = scene.raster._dataset
                monkeypatch.setattr(
                    proxy,
                    "_dataset",
                    Mock(
                        **{
                            name: getattr(proxy, name)
                            for name in ("width", "height", "mask_flag_enums")
                        }
                    ),
                )
            patches.append([scene.read(*read) for read in reads])
    np.testing.assert_equal(*patches)


def test_overview_blocks_are_limited(tmp_path):
    (path := tmp_path / "a.tif").write_bytes(encode_tiff(BASE, compress="zstd"))
    with rasterio.Env(GDAL_TIFF_OVR_BLOCKSIZE=4096), rasterio.open(path, "r+") as dataset:
        dataset.build_overviews([2])
    with pytest.raises(ImageError, match="overviews have blocks too large"):
        read_pixels(path)


def test_further_pages_of_a_tiff_are_reported():
    content = encode_image(BASE, "TIFF", save_all=True, append_images=[Image.fromarray(BASE)])
    with ImageSource(None, content).open(ReadOptions(), 10**6) as scene:
        assert scene.warning_codes == ["pages_ignored"]


def test_allocation_failure_is_a_memory_error():
    with pytest.raises(MemoryError), translate_read_errors():
        raise RasterioIOError from CPLE_AppDefinedError(3, 1, "No space for data buffer")
