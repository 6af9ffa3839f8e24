"""The part of rasterio's dataset interface that `Raster` uses, over a grid of tiles.

A VRT would open its tiles with any driver, and resample each apart from its neighbours.
"""

import sys
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from typing import NamedTuple

import numpy as np
from rasterio import DatasetReader
from rasterio.enums import MaskFlags, Resampling
from rasterio.windows import Window

from hsgdet.model.arrays import FloatArray, IntArray
from hsgdet.model.imagery.masks import has_own_mask
from hsgdet.model.imagery.resampling import read_resampled
from hsgdet.model.imagery.source import ImageSource

OPEN_DECODER_BYTES = 2**27
_MAX_OPEN_FILES = 128
_MAX_NATIVE_TILE_PIXELS = 2**22


class Tile(NamedTuple):
    """A file and its position in the mosaic's pixels."""

    source: ImageSource
    left: int
    top: int
    width: int
    height: int
    decoder_bytes: int

    @property
    def bounds(self) -> tuple[int, int, int, int]:
        return self.left, self.top, self.left + self.width, self.top + self.height


class MosaicDataset:
    def __init__(self, tiles: Sequence[Tile]) -> None:
        self._tiles = tiles
        self._bounds = np.array([tile.bounds for tile in tiles])
        self._open_tiles: OrderedDict[int, tuple[DatasetReader, ExitStack]] = OrderedDict()
        self.width, self.height = self._bounds[:, 2:].max(axis=0).tolist()
        self.shape = self.height, self.width
        first = self._open_tile(0)
        self.dtypes, self.nodata = first.dtypes, first.nodata
        self.colorinterp, self.descriptions = first.colorinterp, first.descriptions
        flag = MaskFlags.per_dataset if first.nodata is None else MaskFlags.nodata
        self.mask_flag_enums = [[flag]] * first.count

    def tags(self, band: int, ns: str) -> dict[str, str]:
        return dict(self._open_tile(0).tags(band, ns=ns))

    def colormap(self, band: int) -> dict[int, tuple[int, ...]]:
        return dict(self._open_tile(0).colormap(band))

    def read(
        self,
        indexes: int | tuple[int, ...],
        out_shape: tuple[int, int],
        window: Window | None = None,
        resampling: Resampling = Resampling.nearest,
    ) -> FloatArray:
        if isinstance(indexes, int):
            return self.read((indexes,), out_shape, window, resampling)[0]
        window = window or Window(0, 0, self.width, self.height)
        if resampling == Resampling.nearest:
            return self._read_nearest(indexes, False, window, out_shape)
        read_native = partial(self._read_nearest, indexes, False)
        return read_resampled(read_native, self.shape, window, out_shape, resampling, self.nodata)

    def read_masks(
        self, indexes: tuple[int, ...], out_shape: tuple[int, int], window: Window
    ) -> FloatArray:
        """Gaps between tiles are masked. `Raster` applies an alpha band itself."""
        return self._read_nearest(indexes, True, window, out_shape)

    def close(self) -> None:
        for _, stack in self._open_tiles.values():
            stack.close()

    def _read_nearest(
        self,
        indexes: tuple[int, ...],
        is_mask: bool,
        window: Window,
        out_shape: tuple[int, int] | None = None,
    ) -> FloatArray:
        height, width = out_shape or (window.height, window.width)
        rows = _sample_span(window.row_off, window.height, height)
        columns = _sample_span(window.col_off, window.width, width)
        gap_value, dtype = (0, "uint8") if is_mask else (self.nodata or 0, self.dtypes[0])
        output = np.full((len(indexes), height, width), gap_value, dtype)
        for index, row_span, column_span in self._iter_intersections(rows, columns):
            tile, dataset = self._tiles[index], self._open_tile(index)
            tile_rows, tile_columns = rows[row_span] - tile.top, columns[column_span] - tile.left
            if is_mask and not has_own_mask(dataset, indexes[0]):
                output[:, row_span, column_span] = 255
                continue
            read = partial(dataset.read_masks if is_mask else dataset.read, indexes)
            part = Window.from_slices(
                *((int(a[0]), int(a[-1]) + 1) for a in (tile_rows, tile_columns))
            )
            shape = len(tile_rows), len(tile_columns)
            if (
                shape == (part.height, part.width)
                or part.width * part.height > _MAX_NATIVE_TILE_PIXELS
            ):
                values = read(window=part, out_shape=shape)
            else:
                values = read(window=part)[:, tile_rows - part.row_off]
                values = values[:, :, tile_columns - part.col_off]
            output[:, row_span, column_span] = values
        return output

    def _iter_intersections(
        self, rows: IntArray, columns: IntArray
    ) -> Iterator[tuple[int, slice, slice]]:
        """Yield each tile's index, and the parts of `rows` and `columns` that lie in it."""
        top, bottom = np.searchsorted(rows, self._bounds[:, 1::2]).T
        left, right = np.searchsorted(columns, self._bounds[:, ::2]).T
        for index in np.flatnonzero((top < bottom) & (left < right)).tolist():
            yield index, slice(top[index], bottom[index]), slice(left[index], right[index])

    def _open_tile(self, index: int) -> DatasetReader:
        """Close the least recently used tiles, to bound file handles and decoders' memory."""
        open_tiles = self._open_tiles
        if index not in open_tiles:
            while open_tiles and (
                len(open_tiles) >= _MAX_OPEN_FILES
                or sum(self._tiles[i].decoder_bytes for i in open_tiles) > OPEN_DECODER_BYTES
            ):
                open_tiles.popitem(last=False)[1][1].close()
            stack = ExitStack()
            dataset = stack.enter_context(self._tiles[index].source.open_dataset(sys.maxsize))
            open_tiles[index] = dataset, stack
        open_tiles.move_to_end(index)
        return open_tiles[index][0]


def _sample_span(start: float, length: float, count: int) -> IntArray:
    """Return the source pixel under the centre of each of `count` output pixels."""
    return np.floor(start + (np.arange(count) + 0.5) * (length / count) + 1e-10).astype(np.int64)
