"""Serialize embeddings as little-endian float16."""

import numpy as np
from numpy.typing import NDArray

Vector = NDArray[np.floating]
STORED_DTYPE = "<f2"
BYTES_PER_VALUE = np.dtype(STORED_DTYPE).itemsize


def pack_vector(vector: Vector) -> bytes:
    return vector.astype(STORED_DTYPE).tobytes()


def unpack_vector(data: bytes) -> Vector:
    return np.frombuffer(data, STORED_DTYPE).astype(np.float32)


def round_to_stored_precision(vectors: Vector) -> Vector:
    """Return the float32 values that `vectors` have after `pack_vector` and `unpack_vector`."""
    return vectors.astype(STORED_DTYPE, copy=False).astype(np.float32)
