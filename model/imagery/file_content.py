"""Uniform access to a file that is held in memory, on disk or on a server."""

import hashlib
import io
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, Protocol

_CHUNK_BYTES = 2**24


class RemoteContent(Protocol):
    """A file that is read in parts, because downloading all of it may not be needed."""

    @property
    def size(self) -> int: ...

    @property
    def digest(self) -> str: ...

    def open(self) -> BinaryIO: ...


FileContent = bytes | Path | RemoteContent


def open_content(content: FileContent) -> BinaryIO:
    if isinstance(content, bytes):
        return io.BytesIO(content)
    return content.open("rb") if isinstance(content, Path) else content.open()


def get_content_size(content: FileContent) -> int:
    if isinstance(content, bytes):
        return len(content)
    return content.stat().st_size if isinstance(content, Path) else content.size


def compute_content_digest(content: FileContent) -> str:
    if isinstance(content, bytes):
        return hashlib.sha256(content).hexdigest()
    if isinstance(content, Path):
        with content.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    return content.digest


def combine_digests(digests: list[str]) -> str:
    return compute_content_digest(" ".join(digests).encode())


def read_content_head(content: FileContent, byte_count: int) -> bytes:
    with open_content(content) as file:
        return file.read(byte_count)


def iter_overlapping_chunks(file: BinaryIO, overlap_bytes: int) -> Iterator[bytes]:
    """Read to the end of `file`. Any sequence of up to `overlap_bytes` lies within one chunk."""
    tail = b""
    while chunk := file.read(_CHUNK_BYTES):
        yield tail + chunk
        tail = chunk[-overlap_bytes:]
