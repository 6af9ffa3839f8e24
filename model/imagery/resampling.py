"""Resample pixels that are not in one GDAL dataset as GDAL resamples a dataset's window."""

import math
from collections.abc import Callable
from typing import cast

import numpy as np
import rasterio
from rasterio.enums import Resampling
from rasterio.windows import Window

from hsgdet.model.arrays import FloatArray, ImageArray
from hsgdet.model.image_ops import resize_image

_CHUNK_PIXELS = 2**22
_KERNEL_MARGIN = 2


def read_resampled(
    read_native: Callable[[Window], FloatArray],
    raster_shape: tuple[int, int],
    window: Window,
    out_shape: tuple[int, int],
    method: Resampling,
    nodata: float | None = None,
) -> FloatArray:
    """Return (bands, *out_shape) values of a fractional `window`, in chunks of bounded size.

    Args:
        read_native: returns the (bands, height, width) values of a whole-pixel window.
    """
    x, y, width, height = window.flatten()
    if (height, width) == out_shape and x % 1 == y % 1 == 0:
        return read_native(Window(int(x), int(y), int(width), int(height)))
    row_step = height / out_shape[0]
    chunk_height = max(1, int(_CHUNK_PIXELS / (width * row_step)))
    left, right = _enclose_span(x, width, raster_shape[1])
    chunks = []
    for row in range(0, out_shape[0], chunk_height):
        row_count = min(chunk_height, out_shape[0] - row)
        top, bottom = _enclose_span(y + row * row_step, row_count * row_step, raster_shape[0])
        values = read_native(Window(left, top, right - left, bottom - top))
        shape = dict(zip(("count", "height", "width"), values.shape, strict=True))
        part = Window(x - left, y + row * row_step - top, width, row_count * row_step)
        with rasterio.open("", "w+", "MEM", dtype=values.dtype, nodata=nodata, **shape) as dataset:
            dataset.write(values)
            chunk = dataset.read(
                window=part, out_shape=(row_count, out_shape[1]), resampling=method
            )
        chunks.append(chunk)
    return np.concatenate(chunks, axis=1)


def read_array_window(
    pixels: ImageArray, window: Window, out_shape: tuple[int, int], method: Resampling
) -> FloatArray:
    """`read_resampled` for (height, width, bands) `pixels`. The result may be a view of them."""

    def crop_window(part: Window) -> ImageArray:
        left, top, width, height = map(int, part.flatten())
        return pixels[top : top + height, left : left + width]

    if method == Resampling.average and all(value % 1 == 0 for value in window.flatten()):
        return view_as_bands(resize_image(crop_window(window), *out_shape[::-1]))
    return read_resampled(
        lambda part: view_as_bands(crop_window(part)), pixels.shape[:2], window, out_shape, method
    )


def view_as_bands(pixels: ImageArray) -> FloatArray:
    """(height, width, bands) to the layout and the static type of a dataset's values."""
    return cast(FloatArray, pixels.transpose(2, 0, 1))


def _enclose_span(start: float, length: float, limit: int) -> tuple[int, int]:
    return (
        max(math.floor(start) - _KERNEL_MARGIN, 0),
        min(math.ceil(start + length) + _KERNEL_MARGIN, limit),
    )
