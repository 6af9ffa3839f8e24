"""Fill, clouds, exposure, band names and false alpha."""

import cv2
import numpy as np
import pytest

from hsgdet.model.imagery.decoding import decode_image
from hsgdet.model.imagery.options import ReadOptions
from hsgdet.model.imagery.source import ImageSource
from tests.support.doubles import encode_image, make_image
from tests.support.rasters import A, B, G, R, encode_tiff

BASE = make_image()


def read_patch(content, scale=1):
    with ImageSource(None, content).open(ReadOptions(), 10**8) as scene:
        size = round(scene.width * scale), round(scene.height * scale)
        return scene.read((0, 0, scene.width, scene.height), *size)


def assert_similar(pixels, expected, tolerance=4):
    assert np.abs(pixels.astype(int) - expected).mean() < tolerance


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize(
    ("dtype", "gain", "fill"),
    [
        ("f4", 1 / 255, -10_000),
        ("f4", 1 / 255, -3.4e38),
        ("f8", 1, np.finfo("f8").min),
        ("f4", 1, 9.97e36),
        ("u2", 8, 65_535),
        ("i2", 8, -9999),
        ("i2", 40, -32_768),
    ],
)
@pytest.mark.parametrize("fill_width", [1, 200, 1200])
def test_untagged_fill_is_masked_and_does_not_set_the_stretch(dtype, gain, fill, fill_width):
    values = (BASE * float(gain)).astype(dtype)
    content = encode_tiff(np.hstack([values, np.full((256, fill_width, 3), fill, dtype)]))
    pixels, valid = read_patch(content)
    assert_similar(pixels[:, :256], read_patch(encode_tiff(values)).pixels)
    assert valid[:, :256].all() and not valid[:, 262:].any()
    assert read_patch(content, 1 / 3).valid[:, :85].all()
    assert not read_patch(content, 1 / 3).valid[:, 92:].any()


def test_bright_object_on_the_edge_is_not_fill():
    grey = make_image(blocks=[(0, 0, 30, 30)])[..., :1].astype("u2") * 257
    assert read_patch(encode_tiff(grey)).valid.all()


@pytest.mark.parametrize(("side", "blur"), [(20, 0), (55, 0), (55, 8), (110, 4)])
def test_cloud_does_not_set_the_white_point(side, blur):
    values, opacity = BASE * 8.0 + 200, np.zeros((256, 256))
    opacity[130 : 130 + side, 60 : 60 + side] = 1
    opacity = (cv2.GaussianBlur(opacity, (0, 0), blur) if blur else opacity)[..., None]
    cloud = np.random.default_rng(0).normal(10_000, 150, values.shape)
    cloudy = encode_tiff((values * (1 - opacity) + cloud * opacity).astype("u2"))
    clear = encode_tiff(values.astype("u2"))
    assert_similar(read_patch(cloudy).pixels[:100], read_patch(clear).pixels[:100])


def test_land_beside_dark_water_is_not_a_cloud():
    values = np.random.default_rng(0).integers(100, 110, (256, 256, 3), dtype="u2")
    values[:, :40] = BASE[:, :40].astype("u2") * 20
    assert (read_patch(encode_tiff(values)).pixels[:, :40] == 255).mean() < 0.05


@pytest.mark.parametrize("width", [256, 1500])
@pytest.mark.parametrize(("gain", "offset"), [(1 / 8, 0), (1 / 4, 0), (0.3, 90), (0.3, 178)])
def test_dark_or_hazy_8_bit_image_is_restored(gain, offset, width):
    pixels = make_image(width)
    assert_similar(read_patch(encode_tiff((pixels * gain + offset).astype("u1"))).pixels, pixels, 6)


def test_hazy_jpeg_is_restored_despite_overshoot(data):
    pixels = decode_image(data / "nwpu" / "images" / "308.jpg")
    hazy = encode_image((pixels * 0.3 + 140).astype("u1"), "JPEG", quality=90)
    assert_similar(read_patch(hazy).pixels, pixels, 12)


def test_training_reads_a_dark_jpeg_as_serving_does(tmp_path):
    (path := tmp_path / "a.jpg").write_bytes(encode_image(BASE // 8, "JPEG", quality=95))
    np.testing.assert_array_equal(decode_image(path), read_patch(path).pixels)
    assert decode_image(path).max() == 255


@pytest.mark.parametrize(
    "pixels",
    [
        BASE,
        make_image(blocks=[]),
        BASE // 2 + 100,
        make_image(blocks=[]) // 16 + 120,
        np.where(
            make_image(1500, blocks=[(10, 200, 14, 204)]) == 255,
            255,
            make_image(1500, 256, []) // 4,
        ),
    ],
    ids=["base", "low contrast", "bright", "blank", "ship on dark water"],
)
def test_well_exposed_or_blank_8_bit_image_keeps_its_pixels(pixels):
    np.testing.assert_array_equal(read_patch(encode_tiff(pixels)).pixels, pixels)


@pytest.mark.parametrize("scale", [1, 1 / 3, 2])
@pytest.mark.parametrize("land_width", [0, 10, 80])
def test_infrared_tagged_as_alpha_does_not_mask_water(land_width, scale):
    infrared = np.zeros((256, 256), "u1")
    infrared[:, :land_width] = BASE[:, :land_width, 1] + 100
    pixels, valid = read_patch(encode_tiff(np.dstack([BASE, infrared]), [R, G, B, A]), scale)
    assert valid.all()
    assert_similar(pixels, read_patch(encode_tiff(BASE), scale).pixels, 0.1)


@pytest.mark.parametrize(
    "descriptions",
    [
        ["Blue", "Green", "Red"],
        ["B", "G", "R", "NIR"],
        ["B02", "B03", "B04", "B08"],
        [
            "Coastal Blue",
            "Band 2 (blue)",
            "green_i",
            "GREEN",
            "RedEdge",
            "red 630-690",
            "near infrared",
        ],
    ],
)
def test_band_descriptions_select_the_colours(descriptions):
    order = [2, 1, 0, 1][: len(descriptions)] if len(descriptions) < 5 else [0, 2, 0, 1, 1, 0, 1]
    content = encode_tiff(BASE[..., order], descriptions=descriptions)
    np.testing.assert_array_equal(read_patch(content).pixels, BASE)
