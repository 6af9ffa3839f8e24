"""Training and evaluation decode an image as the service does."""

import cv2
import numpy as np
import pytest
from PIL import Image

from hsgdet.model.data.images import (
    DataError,
    LabelledImage,
    load_image_directory,
    read_display_size,
)
from hsgdet.model.image_ops import PADDING_VALUE
from hsgdet.model.imagery.local_files import list_images
from hsgdet.model.imagery.options import ReadOptions
from hsgdet.model.imagery.source import ImageSource
from tests.support.doubles import encode_image, make_image
from tests.support.rasters import IMAGE_ENCODERS

PIXELS = make_image(256, 192)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "image"


def decode_upload(content):
    with ImageSource(None, content).open(ReadOptions(), 10**6) as scene:
        return scene.read((0, 0, scene.width, scene.height), scene.width, scene.height).pixels


@pytest.mark.parametrize("encoding", IMAGE_ENCODERS)
def test_pixels_and_size_match_the_serving_reader(path, encoding):
    path.write_bytes(content := IMAGE_ENCODERS[encoding](PIXELS))
    actual, expected = LabelledImage(path).read_pixels(), decode_upload(content)
    assert (actual.dtype, actual.shape) == (np.uint8, expected.shape)
    # The two JPEG decoders upsample chroma differently, which is largest on this noise image.
    tolerance = 4 if encoding in ("jpeg", "progressive jpeg", "turned jpeg") else 0
    assert np.abs(actual.astype(int) - expected).mean() <= tolerance
    assert read_display_size(path) == (256, 192)


@pytest.mark.parametrize("pixels", [PIXELS // 8, PIXELS // 4 + 150], ids=["dark", "hazy"])
def test_low_contrast_jpeg_is_stretched_as_in_serving(path, pixels):
    path.write_bytes(content := encode_image(pixels, "JPEG", quality=95))
    np.testing.assert_array_equal(LabelledImage(path).read_pixels(), decode_upload(content))


def test_16_bit_greyscale_is_stretched_and_not_saturated(path):
    grey = cv2.cvtColor(PIXELS, cv2.COLOR_RGB2GRAY)
    path.write_bytes(cv2.imencode(".png", grey.astype("u2") * 200)[1].tobytes())
    pixels = LabelledImage(path).read_pixels()
    assert (pixels == 255).mean() < 0.05
    assert np.corrcoef(pixels[..., 0].ravel(), grey.ravel())[0, 1] > 0.99


@pytest.mark.parametrize("orientation", range(1, 9))
def test_plain_jpeg_is_oriented_without_gdal(path, monkeypatch, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    path.write_bytes(content := encode_image(PIXELS, "JPEG", quality=95, subsampling=0, exif=exif))
    expected = decode_upload(content)
    monkeypatch.delattr(ImageSource, "open")
    assert np.abs(LabelledImage(path).read_pixels().astype(int) - expected).mean() < 1
    assert read_display_size(path) == expected.shape[1::-1]


def test_black_collar_of_a_jpeg_is_masked(path):
    pixels = PIXELS.copy()
    pixels[:, :64] = 0
    path.write_bytes(encode_image(pixels, "JPEG", quality=95))
    assert (LabelledImage(path).read_pixels()[:, :32] == PADDING_VALUE).all()


@pytest.mark.parametrize("encoding", ["jpeg", "png"])
def test_truncated_file_raises_data_error_with_its_path(path, encoding):
    content = IMAGE_ENCODERS[encoding](PIXELS)
    path.write_bytes(content[: len(content) // 2])
    with pytest.raises(DataError) as raised:
        LabelledImage(path).read_pixels()
    assert str(path) in str(raised.value)


def test_training_and_detection_list_the_same_files(tmp_path):
    for name in ("a.JPG", "b.jp2", "c.webp", "d.bmp", "e.txt"):
        (tmp_path / name).touch()
    paths = [image.path for image in load_image_directory(tmp_path)]
    assert paths == list_images([tmp_path]).images
    assert [path.stem for path in paths] == ["a", "b", "c", "d"]
