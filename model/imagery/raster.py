"""Read any window of an open dataset as 8-bit RGB, with one stretch for the whole dataset."""

from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import cv2
import numpy as np
from rasterio import DatasetReader
from rasterio.enums import ColorInterp, MaskFlags, Resampling
from rasterio.windows import Window

from hsgdet.model.arrays import BoolArray, FloatArray, ImageArray
from hsgdet.model.image_ops import PADDING_VALUE
from hsgdet.model.imagery.bands import choose_bands
from hsgdet.model.imagery.errors import ImageError
from hsgdet.model.imagery.fill import FillValue, find_fill_values
from hsgdet.model.imagery.gdal_errors import translate_read_errors
from hsgdet.model.imagery.masks import fill_small_holes, find_black_collar, has_own_mask, is_mask
from hsgdet.model.imagery.orientation import Bounds
from hsgdet.model.imagery.radiometry import (
    Stretch,
    apply_stretch,
    choose_8_bit_stretch,
    choose_stretch,
    is_well_exposed,
)
from hsgdet.model.imagery.resampling import read_array_window, read_resampled

_SAMPLE_SIDE = 1280
_PROBE_HEIGHT = 128


class Patch(NamedTuple):
    pixels: ImageArray
    valid: BoolArray


class _BandValues(NamedTuple):
    values: FloatArray
    """(bands, height, width), in the file's data type."""
    valid: BoolArray

    def select_valid(self) -> FloatArray:
        return self.values if self.valid.all() else self.values[:, self.valid]


class Raster:
    def __init__(
        self,
        dataset: DatasetReader,
        bands: tuple[int, ...] | None,
        band_names: Sequence[str | None] = (),
        decoded_pixels: ImageArray | None = None,
    ) -> None:
        """`decoded_pixels`, (height, width, 3), replaces the reads of `dataset`'s RGB bands."""
        self._dataset = dataset
        self._decoded_pixels = decoded_pixels
        self._extent = Window(0, 0, dataset.width, dataset.height)
        self._sample_shape = min(dataset.height, _SAMPLE_SIDE), min(dataset.width, _SAMPLE_SIDE)
        self._palette: ImageArray | None = None
        self._fill_values: list[FillValue] = []
        self._whole_image: _BandValues | None = None
        self.stretch: Stretch | None = None
        with translate_read_errors():
            tags = dataset.colorinterp
            self.bands = choose_bands(tags, band_names or dataset.descriptions, bands)
            first, alpha = self.bands.colours[0], self.bands.alpha
            flags = dataset.mask_flag_enums[first - 1]
            self._has_own_mask = has_own_mask(dataset, first)
            is_alpha = alpha and is_mask(dataset.read(alpha, out_shape=self._sample_shape))
            self._alpha = alpha if is_alpha else None
            self._has_false_alpha = MaskFlags.alpha in flags and not is_alpha
            structure = dataset.tags(first, ns="IMAGE_STRUCTURE")
            if tags[first - 1] == ColorInterp.palette:
                self._palette = np.array(list(dataset.colormap(first).values()), dtype=np.uint8)
            elif dataset.dtypes[0] == "uint8" and int(structure.get("NBITS", 8)) == 8:
                self.stretch = self._choose_8_bit_stretch()
            else:
                self.stretch = self._find_fill_and_choose_stretch()
        own_mask = "nodata" if MaskFlags.nodata in flags else "mask band"
        other_mask = own_mask if self._has_own_mask else "fill" if self._fill_values else "none"
        self.mask = "alpha" if self._alpha else other_mask

    def read(self, bounds: Bounds, width: int, height: int) -> Patch:
        """Read `bounds` at `width` x `height`. Raises ImageError if that window is corrupt."""
        left, top, right, bottom = bounds
        window = Window(left, top, right - left, bottom - top)
        method = Resampling.average if width < window.width else Resampling.bilinear
        method = method if self._palette is None else Resampling.nearest
        if self._whole_image and window == self._extent and (height, width) == self._sample_shape:
            (values, valid), self._whole_image = self._whole_image, None
        else:
            values, valid = self._read_values(window, (height, width), method)
        if self._palette is not None:
            coloured = self._palette.take(values[0], axis=0, mode="clip")
            pixels, valid = coloured[..., :3], valid & (coloured[..., 3] > 0)
        else:
            bands = apply_stretch(values, *self.stretch) if self.stretch else values
            pixels = _interleave_bands(bands)
        if not valid.all():
            valid = fill_small_holes(valid)
            pixels = pixels.copy()  # it may be a view of `decoded_pixels`
            pixels[~valid] = PADDING_VALUE
        return Patch(pixels, valid)

    def _find_fill_and_choose_stretch(self) -> Stretch:
        values, valid = self._read_sample()
        self._fill_values = find_fill_values(values, valid)
        for fill in self._fill_values:
            valid &= ~fill.mark_pixels(values, is_resampled=True)
        return choose_stretch(values, valid)

    def _choose_8_bit_stretch(self) -> Stretch | None:
        """Probe a large image first, since sampling it may decode all of it."""
        height, width = self._dataset.shape
        if (height, width) == self._sample_shape:
            return choose_8_bit_stretch(self._read_sample().select_valid())
        probe_height, probe_width = min(height, _PROBE_HEIGHT), self._sample_shape[1]
        with suppress(ImageError):  # the slices that are intact can still be searched
            for top in (0, (height - probe_height) // 2):
                window = Window((width - probe_width) // 2, top, probe_width, probe_height)
                probe = self._read_values(window, (probe_height, probe_width), Resampling.nearest)
                if is_well_exposed(probe.select_valid()):
                    return None
            return choose_8_bit_stretch(self._read_sample().select_valid())
        return None

    def _read_sample(self) -> _BandValues:
        sample = self._read_values(self._extent, self._sample_shape, Resampling.nearest)
        if self._sample_shape == self._dataset.shape:
            self._whole_image = sample
        return sample

    @translate_read_errors()
    def _read_values(
        self, window: Window, out_shape: tuple[int, int], method: Resampling
    ) -> _BandValues:
        dataset, colours = self._dataset, self.bands.colours
        region = {"window": window, "out_shape": out_shape}
        if self._decoded_pixels is not None:
            values = read_array_window(self._decoded_pixels, window, out_shape, method)
            values = values if colours == (1, 2, 3) else values[np.subtract(colours, 1)]
        elif self._has_false_alpha and method != Resampling.nearest:
            # GDAL's resampling would blank the pixels whose alpha is 0.
            values = read_resampled(
                lambda part: dataset.read(colours, window=part),
                dataset.shape,
                window,
                out_shape,
                method,
            )
        else:
            values = dataset.read(colours, resampling=method, **region)
        valid = ~find_black_collar(values) if self._palette is None else np.ones(out_shape, bool)
        if self._has_own_mask:
            # A saturated or black channel may equal the nodata value while the pixel is data.
            valid &= dataset.read_masks(colours, **region).any(axis=0)
        if self._alpha:
            valid &= dataset.read(self._alpha, **region) > 0
        if values.dtype.kind == "f":
            valid &= np.isfinite(values).all(axis=0)
        for fill in self._fill_values:
            valid &= ~fill.mark_pixels(values, out_shape != (window.height, window.width))
        return _BandValues(values, valid)


def _interleave_bands(bands: ImageArray | FloatArray) -> ImageArray:
    """One or three 8-bit bands to (height, width, 3). Bands that are interleaved are not copied."""
    if len(bands) == 3 and bands.strides[0] == 1:
        return np.asarray(bands.transpose(1, 2, 0), np.uint8)
    return np.asarray(cv2.merge(list(bands) * (3 // len(bands))), np.uint8)
