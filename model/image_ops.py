"""Crop, resize and pad images for the networks."""

import cv2
import numpy as np

from hsgdet.model.arrays import FloatArray, ImageArray

CLIP_SIDE = 224
_MIN_SIDE = 192  # a smaller input has too few cells for query selection
PADDING_VALUE = 114
"""The grey level of padding and masked pixels, in training and in serving."""


def crop_for_clip(image: ImageArray, box: FloatArray, context: float = 1.2) -> ImageArray:
    """Crop a square around `box` for CLIP. A 16 px margin limits the blur of small objects."""
    longest = float(max(box[2] - box[0], box[3] - box[1]))
    side = min(round(longest * context + 16), max(image.shape[:2]))
    centre = (float(box[0] + box[2]) / 2, float(box[1] + box[3]) / 2)
    height, width = image.shape[:2]
    left = int(np.clip(centre[0] - side / 2, 0, max(width - side, 0)))
    top = int(np.clip(centre[1] - side / 2, 0, max(height - side, 0)))
    return resize_image(image[top : top + side, left : left + side], CLIP_SIDE, CLIP_SIDE)


def resize_image(image: ImageArray, width: int, height: int) -> ImageArray:
    if image.shape[:2] == (3 * height, 3 * width):
        # The coarse pass. This equals INTER_AREA, which has no SIMD kernel for a factor of 3.
        means = cv2.blur(image, (3, 3))
        return np.asarray(cv2.resize(means, (width, height), interpolation=cv2.INTER_NEAREST_EXACT))
    is_downscaling = width < image.shape[1]
    method = cv2.INTER_AREA if is_downscaling else cv2.INTER_CUBIC
    return np.asarray(cv2.resize(image, (max(width, 1), max(height, 1)), interpolation=method))


def pad_to_multiple(pixels: ImageArray, multiple: int) -> ImageArray:
    """Pad the right and bottom edges to a multiple of `multiple`, and at least `_MIN_SIDE`."""
    height, width = pixels.shape[:2]
    bottom_padding, right_padding = (
        -(-max(side, _MIN_SIDE) // multiple) * multiple - side for side in (height, width)
    )
    if not (bottom_padding or right_padding):
        return np.ascontiguousarray(pixels)
    padded = cv2.copyMakeBorder(
        pixels, 0, bottom_padding, 0, right_padding, cv2.BORDER_CONSTANT, value=(PADDING_VALUE,) * 3
    )
    return np.asarray(padded)
