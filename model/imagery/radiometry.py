"""Convert band values to 8 bits."""

import numpy as np

from hsgdet.model.arrays import BoolArray, FloatArray, ImageArray
from hsgdet.model.imagery.clouds import drop_bright_outliers, mark_clouds

Stretch = tuple[float, float]
"""The black and white points. All bands use them, which preserves colour balance."""

_PERCENTILES = (0.1, 50, 99.9, 100)
_MIN_HEADROOM = 2
_MAX_BLACK_FRACTION = 1 / 3
_MAX_DARK_LEVEL = 72
_MAX_DARK_MEDIAN = 0.7
"""As a fraction of white."""
_HAZE_PERCENTILES = (0.05, 99.95)
_MIN_HAZE_LEVEL, _MAX_HAZE_RANGE = 44, 82
_JPEG_OVERSHOOT = 20
_MIN_RANGE = 12  # a narrower one is a blank image with noise
_MIN_DARK_SPAN, _MIN_HAZE_SPAN = 24, 64  # these limit the gain


def choose_stretch(bands: FloatArray, valid: BoolArray) -> Stretch:
    """Choose the stretch for a (bands, height, width) sample that is not 8-bit."""
    if not valid.any():
        return 0, 1
    is_ground = valid & ~mark_clouds(bands, valid)
    values = drop_bright_outliers(bands[:, is_ground if is_ground.any() else valid])
    low, median, high, highest = np.percentile(values, _PERCENTILES).tolist()
    # Open water has a narrow range. A full stretch would amplify its noise and saturate it,
    # hiding any ships.
    if low > high / 2:
        highest = float(bands[:, valid].max())
    high = max(high, min(_MIN_HEADROOM * median, highest))
    return min(low, high * _MAX_BLACK_FRACTION) if high > 0 else low, high


def is_well_exposed(values: FloatArray) -> bool:
    """Whether 8-bit `values`, and so any image that includes them, are neither dark nor hazy."""
    if not values.size:
        return False
    low, high = int(values.min()), int(values.max())
    return high > _MAX_DARK_LEVEL and not _is_hazy(low + _JPEG_OVERSHOOT, high - _JPEG_OVERSHOOT)


def choose_8_bit_stretch(values: FloatArray) -> Stretch | None:
    """Return the stretch for a dark or hazy image, and None for any other."""
    if not values.size or is_well_exposed(values) or np.ptp(values) < _MIN_RANGE:
        return None
    if (highest := float(values.max())) <= _MAX_DARK_LEVEL:
        return 0, max(highest, _MIN_DARK_SPAN, round(float(np.median(values)) / _MAX_DARK_MEDIAN))
    low, high = np.percentile(values, _HAZE_PERCENTILES, method="nearest").tolist()
    margin = max(_MIN_HAZE_SPAN - (high - low), 0) / 2
    is_restorable = _is_hazy(low, high) and high - low >= _MIN_RANGE
    return (low - margin, high + margin) if is_restorable else None


def _is_hazy(low: float, high: float) -> bool:
    return low >= _MIN_HAZE_LEVEL and high - low <= _MAX_HAZE_RANGE


def apply_stretch(bands: FloatArray, low: float, high: float) -> ImageArray:
    with np.errstate(over="ignore", invalid="ignore"):  # fill may be the lowest float
        scaled = np.subtract(bands, low, dtype=np.float32)
        scaled *= 255 / (high - low or 1)
    return (
        np.nan_to_num(scaled, copy=False)
        .clip(0, 255, out=scaled)
        .round(out=scaled)
        .astype(np.uint8)
    )
