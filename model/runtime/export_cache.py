"""The on-disk cache of ONNX exports. An unusable cache or entry only slows the start."""

import hashlib
import logging
import os
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal

from filelock import FileLock

from hsgdet.model.artifact import ModelFiles
from hsgdet.model.atomic_files import replace_atomically
from hsgdet.model.errors import ModelError
from hsgdet.model.runtime.activation_ranges import ActivationRanges

ExportVariant = Literal["base", "adapted"]
_NETWORK_SOURCE_DIRECTORY = Path(__file__).parents[1] / "network"
_DIGEST_LENGTH = 24
log = logging.getLogger(__name__)


def open_onnx_export(
    files: ModelFiles,
    cache: Path,
    variant: ExportVariant = "base",
    ranges: ActivationRanges | None = None,
) -> AbstractContextManager[Path]:
    """With `ranges`, the export is quantized."""
    export = (
        partial(_quantize_export, open_onnx_export(files, cache, variant), ranges)
        if ranges
        else partial(_export_model, files, variant=variant)
    )
    return open_cached_export(_compute_cache_key(files, variant, ranges), export, cache)


@contextmanager
def open_cached_export(key: str, export: Callable[[Path], object], cache: Path) -> Iterator[Path]:
    """Yield the path of a verified export. The path may be deleted when the block ends.

    An entry is named `<key>-<checksum>.onnx`, since a file with corrupt weights still loads.
    """
    with TemporaryDirectory(prefix="hsgdet-") as directory:
        with _try_lock(cache / f"{key}.lock"):
            if not (path := _find_valid_entry(cache, key)):
                path = Path(directory, "model.onnx")
                export(path)
                _try_store_entry(path, cache, key)
        yield path


def _compute_cache_key(
    files: ModelFiles, variant: ExportVariant, ranges: ActivationRanges | None
) -> str:
    digest = hashlib.sha256((files.fingerprint + files.config.model_dump_json() + variant).encode())
    names = ["export.py", "interface.py"]
    if ranges:
        digest.update(ranges.model_dump_json().encode())
        names.append("quantization.py")
    exporter_sources = (Path(__file__).with_name(name) for name in names)
    for source in (*sorted(_NETWORK_SOURCE_DIRECTORY.glob("*.py")), *exporter_sources):
        digest.update(source.read_bytes())
    return digest.hexdigest()[:_DIGEST_LENGTH]


def _compute_entry_name(path: Path, key: str) -> str:
    with path.open("rb") as file:
        return f"{key}-{hashlib.file_digest(file, 'sha256').hexdigest()[:_DIGEST_LENGTH]}.onnx"


@contextmanager
def _try_lock(path: Path) -> Iterator[None]:
    """Make concurrent starts share one export, if the directory of `path` is writable."""
    with ExitStack() as stack:
        with suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch()  # on Windows, FileLock would wait for ever in a read-only directory
            stack.enter_context(FileLock(path))
        yield


def _find_valid_entry(cache: Path, key: str) -> Path | None:
    with suppress(OSError):
        for path in cache.glob(f"{key}-*.onnx"):
            with suppress(OSError):
                if path.name == _compute_entry_name(path, key):
                    return path
                log.warning("%s is truncated or corrupt", path)
                path.unlink()
    return None


def _export_model(files: ModelFiles, path: Path, variant: ExportVariant) -> None:
    log.info("exporting %s to ONNX", files.model_id)
    command = [sys.executable, "-P", "-m", "hsgdet.model.runtime.export"]
    arguments = [str(files.directory), str(path), variant, str(os.getpid())]
    if subprocess.run([*command, *arguments], check=False).returncode:
        raise ModelError(f"could not export {files.directory} to ONNX; the cause is above")


def _quantize_export(
    export: AbstractContextManager[Path], ranges: ActivationRanges, path: Path
) -> None:
    # Deferred: importing `onnx` takes about a second, and a cached export does not need it.
    from hsgdet.model.runtime.quantization import quantize_file

    with export as source:
        quantize_file(source, ranges.ranges, path)


def _try_store_entry(path: Path, cache: Path, key: str) -> None:
    try:
        cache.mkdir(parents=True, exist_ok=True)
        with replace_atomically(cache / _compute_entry_name(path, key)) as partial_path:
            shutil.copyfile(path, partial_path)
    except OSError as error:
        log.warning("cannot write to HSGDET_CACHE_DIR, so each start repeats the export: %s", error)
