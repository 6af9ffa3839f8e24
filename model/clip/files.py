"""Locate or download CLIP's files."""

import json
import os
from pathlib import Path
from typing import Literal, NamedTuple

from huggingface_hub import constants, hf_hub_download, try_to_load_from_cache
from safetensors import SafetensorError, safe_open

from hsgdet.model.errors import ModelError

ClipSize = Literal["base", "large"]


class _Variant(NamedTuple):
    repository: str
    subdirectory: str
    """Of HSGDET_CLIP_DIR."""


_VARIANTS: dict[ClipSize, _Variant] = {
    "base": _Variant("timm/vit_base_patch32_clip_224.openai", ""),
    "large": _Variant("timm/vit_large_patch14_clip_224.openai", "large"),
}
_FILES = CONFIG_FILE, WEIGHTS_FILE = "open_clip_config.json", "open_clip_model.safetensors"


def find_clip_directory(size: ClipSize = "base", *, download: bool = True) -> Path | None:
    """Return the directory in HSGDET_CLIP_DIR, or else that in the Hugging Face cache.

    Returns None if the files can be downloaded, and `download` is false.

    Raises:
        ModelError: the files are missing or corrupt.
    """
    repository, subdirectory = _VARIANTS[size]
    if configured_directory := os.environ.get("HSGDET_CLIP_DIR"):
        directory = Path(configured_directory, subdirectory)
        if not all((directory / name).is_file() for name in _FILES):
            names = " and ".join(str(Path(subdirectory, name)) for name in _FILES)
            raise ModelError(f"HSGDET_CLIP_DIR must hold {names} of {repository}")
        return _validate_files(directory)
    paths = [try_to_load_from_cache(repository, name) for name in _FILES]
    if not all(isinstance(path, str) for path in paths):
        if constants.HF_HUB_OFFLINE:
            raise ModelError("CLIP is not cached, and HF_HUB_OFFLINE is set; see HSGDET_CLIP_DIR")
        if not download:
            return None
        try:
            paths = [hf_hub_download(repository, name) for name in _FILES]
        except Exception as error:  # the hub client's exceptions have no common base class
            raise ModelError(
                "cannot download CLIP; it needs huggingface.co and a writable HF_HOME, or else "
                f"HSGDET_CLIP_DIR ({error})"
            ) from error
    return _validate_files(Path(str(paths[-1])).parent)


def describe_clip_files(size: ClipSize) -> str:
    """Return a string that changes with CLIP's files. It may download them, or raise ModelError."""
    directory = Path(str(find_clip_directory(size)))
    statuses = (Path(directory, name).stat() for name in _FILES)
    return " ".join(f"{status.st_size}:{status.st_mtime_ns}" for status in statuses)


def _validate_files(directory: Path) -> Path:
    config_path, weights_path = (directory / name for name in _FILES)
    try:
        json.loads(config_path.read_bytes())
        with safe_open(weights_path, framework="numpy"):  # checks the header and the file's size
            return directory
    except (OSError, SafetensorError, ValueError) as error:
        raise ModelError(
            f"CLIP's files in {directory} are truncated, corrupt or unreadable; replace them "
            f"({error})"
        ) from error
