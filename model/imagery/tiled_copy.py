"""Read windows of a very wide striped file without decoding its strips again for each."""

import math
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import rasterio
from rasterio.enums import MaskFlags
from rasterio.windows import Window

from hsgdet.model.arrays import FloatArray
from hsgdet.model.imagery.memory import BLOCK_CACHE_BYTES, get_pixel_bytes

_TALLEST_WINDOW = 3 * 1280  # a slice of the coarse pass
_CHUNK_BYTES = 2**25
_TILE_HEIGHT, _TILE_WIDTH = 16, 1024
_RESAMPLING_MARGIN = 2


def needs_tiled_copy(dataset: rasterio.DatasetReader) -> bool:
    """Whether the strips under one window overflow GDAL's block cache."""
    block_height, block_width = dataset.block_shapes[0]
    row_bytes = dataset.width * get_pixel_bytes(dataset)
    window_bytes = row_bytes * max(min(dataset.height, _TALLEST_WINDOW), block_height)
    return bool(
        block_width >= dataset.width
        and window_bytes > 0.75 * BLOCK_CACHE_BYTES > _TILE_HEIGHT * row_bytes
    )


class TiledCopy:
    """A proxy for a dataset, which copies rows to a temporary tiled file when first read."""

    def __init__(self, dataset: rasterio.DatasetReader) -> None:
        self._dataset = dataset
        self._directory = TemporaryDirectory(prefix="hsgdet-")
        tile_row_bytes = _TILE_HEIGHT * dataset.width * get_pixel_bytes(dataset)
        self._chunk_height = _TILE_HEIGHT * max(1, _CHUNK_BYTES // tile_row_bytes)
        self._copied_chunks: set[int] = set()

    def __getattr__(self, name: str) -> Any:  # noqa: ANN401 (rasterio is untyped)
        return getattr(self._dataset, name)

    def read(
        self, indexes: int | tuple[int, ...], window: Window | None = None, **options: object
    ) -> FloatArray:
        return self._select_dataset(window).read(indexes, window=window, **options)

    def read_masks(
        self, indexes: tuple[int, ...], window: Window | None = None, **options: object
    ) -> FloatArray:
        uses_nodata = MaskFlags.nodata in self._dataset.mask_flag_enums[0]
        dataset = self._select_dataset(window) if uses_nodata else self._dataset
        return dataset.read_masks(indexes, window=window, **options)

    def close(self) -> None:
        if "_copy" in vars(self):
            self._copy.close()
        self._directory.cleanup()

    @cached_property
    def _copy(self) -> rasterio.io.DatasetWriter:
        dataset = self._dataset
        return rasterio.open(
            Path(self._directory.name, "copy.tif"),
            "w+",
            width=dataset.width,
            height=dataset.height,
            count=dataset.count,
            dtype=np.result_type(*dataset.dtypes),
            nodata=dataset.nodata,
            photometric="minisblack",
            interleave="band",
            tiled=True,
            blockxsize=_TILE_WIDTH,
            blockysize=_TILE_HEIGHT,
            compress="zstd",
            zstd_level=1,
            sparse_ok=True,
            bigtiff="yes",
        )

    def _select_dataset(self, window: Window | None) -> rasterio.DatasetReader:
        """Return the copy, with the rows of `window` in it. A full-width read does not need it."""
        dataset, chunk_height = self._dataset, self._chunk_height
        if window is None or window.width >= dataset.width:
            return dataset
        top = max(window.row_off - _RESAMPLING_MARGIN, 0)
        bottom = min(window.row_off + window.height + _RESAMPLING_MARGIN, dataset.height)
        for index in range(int(top // chunk_height), math.ceil(bottom / chunk_height)):
            if index not in self._copied_chunks:
                row = index * chunk_height
                rows = Window(0, row, dataset.width, min(chunk_height, dataset.height - row))
                self._copy.write(dataset.read(dataset.indexes, window=rows), window=rows)
                self._copied_chunks.add(index)
        return self._copy
