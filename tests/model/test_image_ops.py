import cv2
import numpy as np
import pytest

from hsgdet.model.image_ops import resize_image


@pytest.mark.parametrize(("width", "height"), [(1, 1), (256, 256), (427, 85)])
def test_downscaling_by_three_equals_area_interpolation(width, height):
    scene = np.random.default_rng(0).integers(0, 256, (3 * height + 2, 3 * width + 2, 3), "u1")
    window = scene[1:-1, 1:-1]
    expected = cv2.resize(window, (width, height), interpolation=cv2.INTER_AREA)
    np.testing.assert_array_equal(resize_image(window, width, height), expected)
