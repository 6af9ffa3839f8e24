"""Heuristics for missing or incorrect mask metadata."""

from functools import reduce

import cv2
import numpy as np
from rasterio import DatasetReader
from rasterio.enums import MaskFlags

from hsgdet.model.arrays import BoolArray, FloatArray

_OPAQUE_VALUES = [2**bit_count - 1 for bit_count in range(1, 33)]
_OPAQUE_FRACTION = 0.6
_MIN_COLLAR = np.ones((16, 16), dtype=np.uint8)
_COLLAR_STRIDE = 8  # a collar on an edge needs only half of the kernel's side
_MIN_HOLE = np.ones((7, 7), dtype=np.uint8)


def has_own_mask(dataset: DatasetReader, band: int) -> bool:
    """Whether `band` has a nodata value or a mask band, as opposed to alpha or no mask."""
    return not {MaskFlags.all_valid, MaskFlags.alpha} & set(dataset.mask_flag_enums[band - 1])


def is_mask(band: FloatArray) -> bool:
    """Whether `band` is mostly opaque where it is not 0, unlike near-infrared tagged as alpha."""
    visible = band[band != 0]
    if not visible.size:
        return False
    return visible.max() in _OPAQUE_VALUES and (visible == visible.max()).mean() >= _OPAQUE_FRACTION


def find_black_collar(bands: FloatArray) -> BoolArray:
    """Mark untagged nodata in (bands, height, width): wide zero regions that touch an edge."""
    if _mark_black(bands[:, ::_COLLAR_STRIDE, ::_COLLAR_STRIDE]).any() and any(
        _mark_black(edge).any()
        for edge in (bands[:, 0], bands[:, -1], bands[..., 0], bands[..., -1])
    ):
        black = _mark_black(bands).astype(np.uint8, order="C")
        if (is_wide := cv2.erode(black, _MIN_COLLAR) > 0).any():
            _, components = cv2.connectedComponents(black, connectivity=4)
            edges = np.concatenate([components[[0, -1]].ravel(), components[:, [0, -1]].ravel()])
            return np.isin(components, np.intersect1d(edges, components[is_wide]), kind="table")
    return np.zeros(bands.shape[1:], dtype=bool)


def _mark_black(bands: FloatArray) -> BoolArray:
    """Compare band by band, since `any(axis=0)` is 10 times slower on interleaved bands."""
    return reduce(np.logical_and, (band == 0 for band in bands))


def fill_small_holes(valid: BoolArray) -> BoolArray:
    """Unmask holes under 7 px, where an object's pixels happen to equal the nodata value."""
    closed = cv2.morphologyEx(valid.astype(np.uint8), cv2.MORPH_CLOSE, _MIN_HOLE)
    return closed.astype(bool)
