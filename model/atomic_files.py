"""Durable, atomic replacement of a file."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_RETRY_DELAYS_SECONDS = [0.01 * 2**attempt for attempt in range(10)]  # 10 s in total


@contextmanager
def replace_atomically(path: Path, temporary_directory: Path | None = None) -> Iterator[Path]:
    """Yield a temporary path, which is fsynced and renamed to `path` if the block succeeds.

    Args:
        temporary_directory: on the file system of `path`; the default is its parent.

    Raises:
        PermissionError: `path` cannot be replaced. The content is kept as `<stem>.new<suffix>`.
    """
    temporary_path = (temporary_directory or path.parent) / f"{path.name}.partial"
    try:
        yield temporary_path
        with temporary_path.open("r+b") as file:
            os.fsync(file.fileno())
        _replace_with_retries(temporary_path, path)
    finally:
        temporary_path.unlink(missing_ok=True)
    sync_directory(path.parent)


def sync_directory(path: Path) -> None:
    """Fsync the directory `path`, which makes its new entries durable."""
    if os.name == "posix":
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _replace_with_retries(source: Path, target: Path) -> None:
    """On Windows, a rename fails while another handle, such as a virus scanner's, is open."""
    for delay in _RETRY_DELAYS_SECONDS:
        try:
            source.replace(target)
            return
        except PermissionError:
            time.sleep(delay)
    alternative = source.replace(target.with_stem(f"{target.stem}.new"))
    raise PermissionError(
        f"cannot replace {target}: it is read-only or open in another program; "
        f"the new content is in {alternative}"
    )
