"""Detect a fill value, such as -10000 or 65535, that the file does not tag as nodata."""

from typing import NamedTuple

import cv2
import numpy as np

from hsgdet.model.arrays import BoolArray, FloatArray

_BORDER = np.ones((5, 5), dtype=np.uint8)  # overviews blend the fill with the data beside it
_MIN_COLLAR_FRACTION = 0.25
_SENTINEL_DISTANCE = 8
"""In units of the data's magnitude: the larger of its range and its median."""


class FillValue(NamedTuple):
    value: float
    limit: float
    """A value between the fill and the data."""

    def mark_pixels(self, bands: FloatArray, is_resampled: bool) -> BoolArray:
        """Mark the fill in (bands, height, width), and pixels that resampling blended with it."""
        if not is_resampled:
            return np.asarray((bands == self.value).all(axis=0))
        is_beyond = bands < self.limit if self.value < self.limit else bands > self.limit
        return np.asarray(is_beyond.all(axis=0))


def find_fill_values(bands: FloatArray, valid: BoolArray) -> list[FillValue]:
    """Return the extremes of a scene's (bands, height, width) sample that are fill.

    Fill has one value in all bands, apart from the data. It lies along a quarter of an edge of
    the scene, or it is far from the data and either negative or on an edge.
    """
    if not valid.any():
        return []
    values = bands[:, valid]
    extremes = {
        value: (bands == value).all(axis=0) & valid for value in (values.min(), values.max())
    }
    near_extremes = cv2.dilate(np.any(list(extremes.values()), axis=0).astype(np.uint8), _BORDER)
    data = bands[:, valid & (near_extremes == 0)]
    if not data.size:
        return []
    low, high = float(data.min()), float(data.max())
    magnitude = max(high - low, abs(float(np.median(data[:, ::7]))))
    fill_values = []
    for extreme, mask in extremes.items():
        value = extreme.item()
        nearest = min(max(value, low), high)
        distance = abs(value - nearest)
        edge_fraction = max(edge.mean() for edge in (mask[0], mask[-1], mask[:, 0], mask[:, -1]))
        is_collar = edge_fraction >= _MIN_COLLAR_FRACTION and distance > magnitude / 2
        is_sentinel = distance > _SENTINEL_DISTANCE * magnitude and (edge_fraction or value < 0)
        if mask.any() and (is_collar or is_sentinel):
            offset = min(distance / 2, magnitude)
            fill_values.append(FillValue(value, nearest + (offset if value > high else -offset)))
    return fill_values
