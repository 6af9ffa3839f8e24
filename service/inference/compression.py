"""Lossless compression of a slice, for sending it to another machine."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa

from hsgdet.model.arrays import ImageArray

_GREEN = 1


class CompressedSlice(NamedTuple):
    data: bytes
    height: int
    width: int


def compress_slice(pixels: ImageArray) -> CompressedSlice:
    """Subtract the row above, and green from red and blue, modulo 256. Then apply Zstandard."""
    planes = np.diff(pixels, axis=0, prepend=np.uint8(0)).transpose(2, 0, 1).copy()
    planes[::2] -= planes[_GREEN]
    data = pa.Codec("zstd", 1).compress(planes.data, asbytes=True)
    return CompressedSlice(data, *pixels.shape[:2])


def decompress_slice(compressed: CompressedSlice) -> ImageArray:
    data, height, width = compressed
    buffer = pa.Codec("zstd").decompress(data, 3 * height * width)
    planes = np.frombuffer(buffer, np.uint8).reshape(3, height, width).cumsum(1, np.uint8)
    planes[::2] += planes[_GREEN]
    return np.stack(list(planes), axis=-1)
