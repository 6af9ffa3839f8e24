"""Find clouds and glints, so that they do not set a scene's white point."""

import cv2
import numpy as np

from hsgdet.model.arrays import BoolArray, FloatArray

_CELL_SIDE = 8
_MAX_SMOOTH_CONTRAST = 0.25
_MIN_CLOUD_RATIO = 3
_MIN_GAP_RATIO = 2
_MIN_OUTLIER_RATIO = 4
_OUTLIER_PERCENTILES = (10, 90)
_EDGE_CELLS = np.ones((3, 3), dtype=np.uint8)


def mark_clouds(bands: FloatArray, valid: BoolArray) -> BoolArray:
    """Mark the clouds and their edges in a (bands, height, width) sample.

    A cloud's core is smooth, and 3 times as bright as the peak of a typical textured cell. Land
    beside dark water is as bright, but has texture.
    """
    padding = [(0, -side % _CELL_SIDE) for side in valid.shape]
    brightness = np.pad(np.where(valid, bands, 0).mean(axis=0), padding, mode="edge")
    cells = brightness.reshape(len(brightness) // _CELL_SIDE, _CELL_SIDE, -1, _CELL_SIDE)
    lows, highs = cells.min(axis=(1, 3)), cells.max(axis=(1, 3))
    is_smooth = (lows > 0) & (highs - lows < _MAX_SMOOTH_CONTRAST * highs)
    is_textured = (lows > 0) & ~is_smooth
    if not is_textured.any():
        return np.zeros_like(valid)
    ground_peak = np.median(highs[is_textured])
    _, components = cv2.connectedComponents((lows > ground_peak).astype(np.uint8))
    cores = components[is_smooth & (lows > _MIN_CLOUD_RATIO * ground_peak)]
    is_cloud = cv2.dilate(np.isin(components, cores).astype(np.uint8), _EDGE_CELLS) > 0
    height, width = valid.shape
    return is_cloud.repeat(_CELL_SIDE, axis=0).repeat(_CELL_SIDE, axis=1)[:height, :width]


def drop_bright_outliers(values: FloatArray) -> FloatArray:
    """Return `values` in ascending order, without a narrow peak above a gap in their histogram."""
    values = np.sort(values, axis=None).astype(np.float64)
    upper = values[len(values) // 2 :]
    if not upper.size or upper[0] <= 0:
        return values
    is_gap = (upper[1:] / _MIN_GAP_RATIO > upper[:-1]) & (upper[1:] > _MIN_OUTLIER_RATIO * upper[0])
    if not is_gap.any():
        return values
    ground, outliers = np.split(values, [len(values) // 2 + is_gap.argmax() + 1])
    darkest, brightest = np.percentile(outliers, _OUTLIER_PERCENTILES)
    return ground if brightest - darkest < _MAX_SMOOTH_CONTRAST * brightest else values
