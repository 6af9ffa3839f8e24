"""A YOLO set's `data.yaml` or class list: its class names, and the images of each split."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath, PureWindowsPath

import yaml

from hsgdet.model.data.file_index import FileIndex
from hsgdet.model.data.images import DataError
from hsgdet.model.data.parsing import read_lines, read_text
from hsgdet.model.data.splits import normalize_split_name

_DATASET_KEY = re.compile(rb"""^\W*(names|train)["']?\s*:""", re.MULTILINE | re.IGNORECASE)
_NULL_VALUES = ("", "~", "null", "None")


@dataclass(frozen=True)
class YoloConfig:
    names: dict[int, str] = field(default_factory=dict)
    entries: dict[str, list[str]] = field(default_factory=dict)
    """By split, its image directories and list files, as written."""
    file: Path = Path()
    root: str = ""
    not_exhaustive: dict[str, set[str]] = field(default_factory=dict)
    """By an image's lower-case stem, the classes that may have unlabelled members in it."""

    def resolve_entry(self, entry: str) -> Path | None:
        """Return the directory or list file that `entry` names, or None if it does not exist.

        Roboflow writes `../train/images` for a path inside the set, and `path` or `entry` is often
        absolute on another machine. A match inside the set has priority over one outside it.
        """
        root, path = (PurePosixPath(text.replace("\\", "/")) for text in (self.root, entry))
        if path.is_absolute() or PureWindowsPath(entry).drive:
            candidates = [PurePosixPath(*path.parts[start:]) for start in range(len(path.parts))]
        else:
            inner = PurePosixPath(*(part for part in path.parts if part != ".."))
            candidates = [root / path, inner, path]
            candidates.sort(key=lambda p: p.is_absolute() or ".." in p.parts)
        paths = (Path(os.path.normpath(self.file.parent / path)) for path in candidates)
        return next(filter(os.path.exists, paths), None)


def is_class_list(file: Path) -> bool:
    name = file.name.lower()
    return name in ("classes.txt", "_darknet.labels") or name.endswith(".names")


def read_yolo_config(index: FileIndex, requested_split: str) -> YoloConfig:
    """Read the set's top-most dataset YAML and class list. Either may be absent."""
    files = sorted(index.files, key=lambda f: (len(f.parts), f.stem.lower() != "data"))
    documents = (
        file
        for file in files
        if file.suffix.lower() in (".yaml", ".yml")
        and (file.stem.lower() in ("data", "dataset") or _DATASET_KEY.search(file.read_bytes()))
    )
    file = next(documents, None)
    document = _read_yaml(file) if file else {}
    names = _parse_names(document["names"], file) if file and "names" in document else {}
    if not names and (class_list := next(filter(is_class_list, files), None)):
        names = dict(enumerate(line for _, line in read_lines(class_list)))
    if not file:
        return YoloConfig(names)
    if "kpt_shape" in document:
        raise DataError(f"{file}: 'kpt_shape' marks keypoint labels; export boxes instead")
    entries = {}
    for key, value in document.items():
        split = normalize_split_name(key)
        if split in ("train", "val", "test", requested_split) and value not in _NULL_VALUES:
            paths = value if isinstance(value, list) else [value]
            entries[split] = [_parse_path(path, key, file) for path in paths]
    root = _parse_path(document.get("path", ""), "path", file)
    not_exhaustive = _parse_not_exhaustive(document.get("not_exhaustive") or {}, names, file)
    return YoloConfig(names, entries, file, root, not_exhaustive)


def _read_yaml(file: Path) -> dict[str, object]:
    text = read_text(file)
    try:
        # BaseLoader yields only strings, so class names such as "no" and "737" are kept.
        document = yaml.load(text, yaml.BaseLoader)
    except yaml.MarkedYAMLError as error:
        # An unclosed bracket or quote is detected far after its cause.
        is_unclosed = re.search("flow|quoted|simple key", error.context or "")
        mark = error.context_mark if is_unclosed else error.problem_mark
        line = mark.line if mark else 0
        excerpt = "".join(text.splitlines()[line : line + 1]).strip()
        raise DataError(
            f"{file}, line {line + 1}: it is not valid YAML at {excerpt!r}; check the indentation "
            "(spaces only), quotes and brackets"
        ) from error
    except yaml.YAMLError as error:
        raise DataError(f"{file} is not valid YAML: it holds a control character") from error
    if not isinstance(document, dict):
        raise DataError(f"{file} must hold keys such as 'names', 'train' and 'val'")
    return {key.strip().lower(): value for key, value in document.items()}


def _parse_path(value: object, key: str, file: Path) -> str:
    if not isinstance(value, str):
        raise DataError(f"{file}: '{key}' must be a path, or a list of paths")
    return value.strip()


def _parse_names(names: object, file: Path) -> dict[int, str]:
    if isinstance(names, list):
        names = {str(number): name for number, name in enumerate(names)}
    if not isinstance(names, dict):
        raise DataError(f"{file}: 'names' must be a list of class names, or map numbers to them")
    for number, name in names.items():
        if not number.strip().isdecimal():
            raise DataError(f"{file}: the key {number!r} in 'names' is not a class number")
        if not (isinstance(name, str) and name.strip()):
            raise DataError(f"{file}: entry {number} of 'names' is not a class name")
    return {int(number): name.strip() for number, name in names.items()}


def _parse_not_exhaustive(value: object, names: dict[int, str], file: Path) -> dict[str, set[str]]:
    known = {str(number): name for number, name in names.items()}
    if not isinstance(value, dict) or not all(
        isinstance(numbers, list) and known.keys() >= set(map(str, numbers))
        for numbers in value.values()
    ):
        raise DataError(
            f"{file}: 'not_exhaustive' must map images' stems to lists of class numbers"
        )
    return {stem.lower(): {known[n] for n in numbers} for stem, numbers in value.items()}
