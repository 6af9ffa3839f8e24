"""Atomic writes through file objects, and detection of disk-full errors."""

import errno
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from hsgdet.model.atomic_files import replace_atomically


def is_disk_full(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@contextmanager
def open_atomically(path: Path, temporary_directory: Path | None = None) -> Iterator[BinaryIO]:
    """Open the temporary file of `replace_atomically` for writing."""
    with replace_atomically(path, temporary_directory) as partial, partial.open("wb") as file:
        yield file


def write_atomically(path: Path, content: BinaryIO) -> None:
    """Atomically replace `path` with `content`."""
    with open_atomically(path) as file:
        shutil.copyfileobj(content, file)
