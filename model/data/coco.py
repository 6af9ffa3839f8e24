"""Reader for COCO JSON, as pycocotools, Roboflow, CVAT and Label Studio lay it out."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path, PureWindowsPath
from typing import Any, TypeVar

from hsgdet.model.data.file_index import FileIndex
from hsgdet.model.data.images import DataError, Label, LabelledImage
from hsgdet.model.data.parsing import (
    build_label,
    check_stated_size,
    parse_numbers,
    read_json,
    rotate_label,
)
from hsgdet.model.data.splits import Selection, assign_splits, choose_split, normalize_split_name

_Record = dict[str, Any]
_Value = TypeVar("_Value")
_EXPORT_NAME = re.compile(r"instances_.*|.*\.coco|_?annotations|result|train|val|test|trainval")
_OTHER_TASK_PREFIXES = ("captions_", "person_keypoints_", "panoptic_", "stuff_", "image_info_")


def is_coco_file(file: Path, split: str) -> bool:
    """Decide by the name first, so that a malformed export is reported and not skipped."""
    stem = normalize_split_name(file.stem)
    if stem == split or _EXPORT_NAME.fullmatch(stem):
        return True
    if stem.startswith(_OTHER_TASK_PREFIXES):
        return False
    content = file.read_bytes()
    return b'"images"' in content and b'"annotations"' in content


def assign_coco_splits(index: FileIndex, files: list[Path], split: str) -> dict[Path, str | None]:
    return assign_splits({file: (*index.directory_names[file], file.stem) for file in files}, split)


def read_coco_set(index: FileIndex, files: list[Path], requested: str) -> Selection:
    """Read those of `files` whose names or directories put them in the `requested` split."""
    splits = assign_coco_splits(index, files, requested)
    split = choose_split(splits.values(), requested, index.directory)
    files = [file for file in files if splits[file] == split]
    exact = [f for f in files if f.parent == index.directory and f.stem.lower() == requested]
    images, sources = [], dict[Path, Path]()
    for file in exact or files:
        for image in read_coco(file, index):
            if sources.setdefault(image.path, file) != file:
                raise DataError(
                    f"{sources[image.path]} and {file} both label {image.path}; remove one"
                )
            images.append(image)
    if split or not any(index.splits.get(image.path) for image in images):
        return Selection(images, has_splits=bool(split))
    # One file for all splits, whose images are in directories such as train/ and val/.
    split = choose_split([index.splits.get(i.path) for i in images], requested, index.directory)
    return Selection([i for i in images if index.splits.get(i.path) == split], has_splits=True)


def read_coco(path: Path, index: FileIndex) -> list[LabelledImage]:
    """Read one file. A crowd counts as difficult.

    A `segmentation` of four vertices, or CVAT's `rotation`, gives an oriented box. As in LVIS, an
    image's `not_exhaustive_category_ids` are the classes that may have unlabelled members in it.
    """
    document = read_json(path)
    names, supercategories = dict[str, str](), set()
    for location, record in _iter_records(document, "categories", path):
        _add_by_id(names, _get_text(record, "name", location), record, location)
        supercategories.add(str(record.get("supercategory")).strip())

    files, incomplete, references = dict[str, Path](), {}, dict[Path, str]()
    for location, record in _iter_records(document, "images", path):
        reference = _get_text(record, "file_name", location)
        if not (file := index.find_image(reference, path, location)):
            raise DataError(f"{location}: the image {reference!r} does not exist")
        if references.setdefault(file, reference) != reference:
            raise DataError(f"{location}: {reference!r} and {references[file]!r} both match {file}")
        check_stated_size(file, record.get("width"), record.get("height"), location)
        _add_by_id(files, file, record, location)
        ids = _get_list(record, "not_exhaustive_category_ids", location)
        incomplete[file] = {_look_up_id(names, id_, "categories", location) for id_ in ids}

    labels = defaultdict(list)
    for location, record in _iter_records(document, "annotations", path):
        category_id, image_id = (
            _get_field(record, k, location) for k in ("category_id", "image_id")
        )
        name = _look_up_id(names, category_id, "categories", location)
        file = _look_up_id(files, image_id, "images", location)
        labels[file].append(_parse_annotation(record, name, location))
    # Roboflow adds a category with no objects as the parent of the others.
    occurring = {label.name for rows in labels.values() for label in rows}
    parents = {n for n in supercategories - occurring if _is_only_a_parent(document, n)}
    classes = set(names.values()) - parents
    return [LabelledImage.from_labels(f, labels[f], classes - incomplete[f]) for f in references]


def read_coco_stems(path: Path) -> set[str]:
    """Return the stems of the images that a COCO file lists."""
    records = _iter_records(read_json(path), "images", path)
    return {PureWindowsPath(_get_text(r, "file_name", location)).stem for location, r in records}


def _is_only_a_parent(document: _Record, name: str) -> bool:
    return any(c.get("supercategory") == name != c["name"] for c in document["categories"])


def _parse_annotation(record: _Record, name: str, location: str) -> Label:
    segmentation = record.get("segmentation")
    rings = segmentation if isinstance(segmentation, list) else []
    rings = [ring for ring in rings if isinstance(ring, list) and ring]
    is_crowd = str(record.get("iscrowd")).lower() in ("1", "1.0", "true")
    bbox = _get_list(record, "bbox", location)
    outline = None
    if rings and (not bbox or (len(rings) == 1 and len(rings[0]) in (8, 10))):
        points = [value for ring in rings for value in ring]
        outline = build_label(name, points, f"{location}, segmentation", is_crowd)
    if outline and not bbox:
        return outline
    if len(bbox) != 4:
        raise DataError(f"{location}: 'bbox' must be [x, y, width, height], not {json.dumps(bbox)}")
    x, y, width, height = parse_numbers(bbox, f"{location}, bbox")
    label = build_label(name, [x, y, x + width, y + height], location, is_crowd)
    attributes = record.get("attributes")
    if isinstance(attributes, dict) and attributes.get("rotation"):
        [degrees] = parse_numbers([attributes["rotation"]], f"{location}, rotation")
        label = rotate_label(label, degrees, location)
    return label._replace(corners=label.corners or (outline.corners if outline else None))


def _iter_records(document: object, key: str, path: Path) -> Iterator[tuple[str, _Record]]:
    if not (isinstance(document, dict) and isinstance(document.get(key), list)):
        raise DataError(f"{path} is not a COCO dataset: it has no list named '{key}'")
    for position, record in enumerate(document[key]):
        location = f"{path}, {key}[{position}]"
        if not isinstance(record, dict):
            raise DataError(f"{location}: expected an object, not {json.dumps(record)[:40]}")
        yield location, record


def _get_field(record: _Record, key: str, location: str) -> object:
    if record.get(key) in (None, ""):
        raise DataError(f"{location}: it has no '{key}'")
    return record[key]


def _get_text(record: _Record, key: str, location: str) -> str:
    value = _get_field(record, key, location)
    if not (isinstance(value, str | int) and (text := str(value).strip())):
        raise DataError(f"{location}: '{key}' must be text, not {json.dumps(value)[:40]}")
    return text


def _get_list(record: _Record, key: str, location: str) -> list[Any]:
    if not isinstance(value := record.get(key) or [], list):
        raise DataError(f"{location}: '{key}' must be a list, not {json.dumps(value)[:40]}")
    return value


def _normalize_id(id_: object) -> str:
    """Return one key for 7, 7.0 and "7"."""
    return str(int(id_) if isinstance(id_, float) and id_.is_integer() else id_).strip()


def _add_by_id(values: dict[str, _Value], value: _Value, record: _Record, location: str) -> None:
    id_ = _normalize_id(_get_field(record, "id", location))
    if values.setdefault(id_, value) != value:
        raise DataError(f"{location}: id {id_} already belongs to {values[id_]}")


def _look_up_id(values: Mapping[str, _Value], id_: object, key: str, location: str) -> _Value:
    if (value := values.get(_normalize_id(id_))) is None:
        raise DataError(f"{location}: '{key}' has no entry with id {json.dumps(id_)}")
    return value
