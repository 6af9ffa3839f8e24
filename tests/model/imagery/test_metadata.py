from datetime import UTC, datetime

import numpy as np
import pytest
import rasterio
from PIL import ExifTags, Image

from hsgdet.model.imagery.errors import TooLargeError
from hsgdet.model.imagery.options import ReadOptions
from hsgdet.model.imagery.source import ImageSource
from tests.support.doubles import encode_image, make_image
from tests.support.rasters import encode_tiff

ACQUIRED_AT = datetime(2021, 6, 5, 10, 30, tzinfo=UTC)
FLAT = np.zeros((2048, 2048, 3), "u1")


def read_acquisition_time(content):
    with ImageSource(None, content).open(ReadOptions(), 10**6) as scene:
        return scene.acquired_at


def estimate_bytes(content):
    return ImageSource(None, content).estimate_decode_bytes(10**8)


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP", "TIFF"])
def test_exif_capture_time_takes_precedence_over_modification_time(image_format):
    exif = Image.Exif()
    exif[ExifTags.Base.DateTime] = "2024:01:01 00:00:00"
    exif.get_ifd(ExifTags.IFD.Exif).update({0x9003: "2021:06:05 12:30:00", 0x9011: "+02:00"})
    content = encode_image(make_image(), image_format, exif=exif.tobytes())
    assert read_acquisition_time(content) == ACQUIRED_AT


@pytest.mark.parametrize(
    ("tags", "expected"),
    [
        ({}, None),
        ({"TIFFTAG_DATETIME": "0000:00:00 00:00:00"}, None),
        ({"TIFFTAG_DATETIME": "2021:06:05 10:30:00"}, ACQUIRED_AT),
        (
            {"TIFFTAG_DATETIME": "2024:01:01 00:00:00", "acquisition_date": "2021-06-05T10:30Z"},
            ACQUIRED_AT,
        ),
        ({"NITF_IDATIM": "20210605103000"}, ACQUIRED_AT),
    ],
)
def test_acquisition_time_is_read_from_tiff_tags(tags, expected, tmp_path):
    (path := tmp_path / "a.tif").write_bytes(encode_tiff(make_image()))
    with rasterio.open(path, "r+") as dataset:
        dataset.update_tags(**tags)
    assert read_acquisition_time(path) == expected


def test_estimate_includes_progressive_jpeg_coefficients():
    baseline, progressive = (
        estimate_bytes(encode_image(FLAT, "JPEG", progressive=flag, subsampling=0))
        for flag in (False, True)
    )
    assert progressive - baseline >= 2 * FLAT.size


@pytest.mark.parametrize("dtype", ["u1", "f4"])
def test_estimate_includes_a_single_compressed_strip(dtype):
    pixels = FLAT.astype(dtype)
    strip = estimate_bytes(encode_tiff(pixels, compress="zstd", blockysize=len(pixels)))
    tiled = estimate_bytes(encode_tiff(pixels, compress="zstd", tiled=True))
    assert strip - tiled > 1.9 * pixels.nbytes


def test_estimate_checks_the_pixel_limit():
    with pytest.raises(TooLargeError, match=r"a\.png: the image is 256 x 256"):
        ImageSource("a.png", encode_image(make_image())).estimate_decode_bytes(100)
