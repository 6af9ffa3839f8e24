"""Sets with one label file for each image: select a split's images, and pair them with labels."""

import logging
import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from hsgdet.model.data.file_index import FileIndex
from hsgdet.model.data.images import (
    DataError,
    Label,
    LabelledImage,
    list_visible_files,
    read_display_size,
)
from hsgdet.model.data.label_files import is_dota_file, read_dota, read_xml, read_yolo
from hsgdet.model.data.parsing import read_lines
from hsgdet.model.data.splits import Selection, assign_splits, choose_split, normalize_split_name
from hsgdet.model.data.yolo_config import YoloConfig, is_class_list

_ROLE_DIRECTORY = re.compile(r"(jpeg)?images?|imgs?|labels?(txt|xml)?|annotations?|anns?|xmls?")
_LABEL_CONTENT = re.compile(rb"<annotation[\s>]|^\W*([-\d.]+[ \t]+){4}[-\d.]", re.I | re.MULTILINE)
_VOC_LIST_FLAG = re.compile(r"\s+(-1|0|1)$")
log = logging.getLogger(__name__)


def list_label_files(index: FileIndex) -> list[Path]:
    """List the text and XML files that have the stem of an image, or contain labels."""
    return [
        file
        for file in index.select_files(".txt", ".xml")
        if not is_class_list(file)
        and (file.stem.lower() in index.images_by_stem or _LABEL_CONTENT.search(file.read_bytes()))
    ]


def read_paired_set(index: FileIndex, config: YoloConfig, requested: str) -> Selection:
    sources, has_splits = _find_split_sources(index, config, requested)
    images = []
    for source in sources:
        is_directory = source.is_dir()
        images += list_visible_files(source) if is_directory else _read_image_list(source, index)
    if sources:
        # data.yaml and list files can name images outside the set's directory.
        external = set(images).difference(index.files)
        files = [*index.files, *external, *_find_yolo_label_files(external)]
        index = FileIndex(index.directory, files, requested)
        images = sorted(set(images).intersection(index.images))
    label_files = list_label_files(index)
    if not sources:
        splits = [index.splits[file] for file in (*index.images, *label_files)]
        split = choose_split(splits, requested, index.directory)
        label_files = [file for file in label_files if index.splits[file] in (split, None)]
        images, has_splits = [i for i in index.images if index.splits[i] == split], bool(split)

    pairs, orphans = _pair_files(index, images, label_files)
    # A list file can select a subset of a directory's label files.
    if not any(source.is_file() for source in sources):
        directories = {file.parent for file in pairs.values()}
        for file in orphans:
            if file.parent in directories or not pairs:
                raise DataError(f"{file} has no image of the same name")
    if not pairs:
        raise DataError(f"{index.directory} has no text or XML labels for '{requested}'")
    return Selection(_read_pairs(images, pairs, config), has_splits)


def _find_split_sources(
    index: FileIndex, config: YoloConfig, requested: str
) -> tuple[list[Path], bool]:
    """Return the directories and list files that declare the split, and whether it is a split.

    The list is empty if only directory names can tell the split.
    """
    lists = _find_split_lists(index, requested)
    is_in_layout = requested in lists or requested in map(index.splits.get, index.images)
    if config.entries and (requested in config.entries or not is_in_layout):
        split = str(choose_split(config.entries, requested, index.directory))
        paths = {entry: config.resolve_entry(entry) for entry in config.entries[split]}
        missing = [entry for entry, path in paths.items() if path is None]
        if not missing:
            train, val = (
                set(map(config.resolve_entry, config.entries.get(name, [])))
                for name in ("train", "val")
            )
            is_shared = split in ("train", "val") and train == val
            return list(filter(None, paths.values())), not is_shared
        message = f"{config.file}: '{split}' names {missing[0]!r}, which does not exist"
        if not is_in_layout:
            raise DataError(message)
        log.warning("%s; using the files named '%s' instead", message, split)
    if lists and (requested in lists or not is_in_layout):
        return lists[str(choose_split(lists, requested, index.directory))], True
    return [], False


def _find_split_lists(index: FileIndex, requested: str) -> dict[str, list[Path]]:
    """Find lists such as VOC's `ImageSets/Main/val.txt`, by split."""
    files = [f for f in index.select_files(".txt") if f.stem.lower() not in index.images_by_stem]
    files = [f for f in files if f.parent.name.lower() == "main"] or files
    lists = defaultdict(list)
    for file, split in assign_splits({file: [file.stem] for file in files}, requested).items():
        if split and not _LABEL_CONTENT.search(file.read_bytes()):
            lists[split].append(file)
    # VOC also has a list for each class, such as `boat_val.txt`.
    return {
        split: [file for file in files if normalize_split_name(file.stem) == split] or files
        for split, files in lists.items()
    }


def _read_image_list(file: Path, index: FileIndex) -> list[Path]:
    images, missing = [], []
    for location, line in read_lines(file):
        references = (line, _VOC_LIST_FLAG.sub("", line))
        if image := next(
            filter(None, (index.find_image(r, file, location) for r in references)), None
        ):
            images.append(image)
        elif not line.startswith("#"):
            missing.append(f"{location}: the image {line!r} does not exist")
    if not images:
        raise DataError(missing[0] if missing else f"{file} lists no images")
    if missing:
        log.warning("%s; %d such entries are skipped", missing[0], len(missing))
    return images


def _find_yolo_label_files(images: Iterable[Path]) -> list[Path]:
    """Find each image's text file beside it, or under `labels` in place of the last `images`."""
    files = []
    for image in images:
        head, separator, tail = f"/{image.as_posix()}".rpartition("/images/")
        files += [image, Path(f"{head}/labels/{tail}"[1:])] if separator else [image]
    return [file.with_suffix(".txt") for file in files if file.with_suffix(".txt").is_file()]


def _pair_files(
    index: FileIndex, images: list[Path], label_files: list[Path]
) -> tuple[dict[Path, Path], list[Path]]:
    """Return the label file of each of `images` that has one, and the files with no image.

    Among equal stems, the directories decide: `labels/a/1.txt` belongs to `images/a/1.png`.
    """

    def compute_affinity(image: Path, file: Path) -> tuple[bool, int]:
        first, second = (
            {
                n
                for n in map(str.lower, index.directory_names[p])
                if not _ROLE_DIRECTORY.fullmatch(n)
            }
            for p in (image, file)
        )
        same_split = index.splits[image] == index.splits[file]
        return first == second, same_split + len(first & second)

    def select_best(ranks: dict[Path, tuple[bool, int]]) -> list[Path]:
        return [path for path, rank in ranks.items() if rank == max(ranks.values())]

    def check_unique(paths: list[Path]) -> None:
        if len(paths) > 1:
            raise DataError(f"{paths[0]} and {paths[1]} have the same stem; remove one")

    selected, orphans = set(images), []
    files_by_image = defaultdict[Path, dict[Path, tuple[bool, int]]](dict)
    for file in label_files:
        ranks = {
            image: compute_affinity(image, file)
            for image in index.images_by_stem.get(file.stem.lower(), [])
            if len({index.splits[image], index.splits[file]} - {None, "trainval"}) < 2
        }
        if not (best := select_best(ranks)):
            orphans.append(file)
        elif selected.intersection(best):
            check_unique(best)
            files_by_image[best[0]][file] = ranks[best[0]]
    pairs = {}
    for image, ranks in files_by_image.items():
        check_unique(best := select_best(ranks))
        pairs[image] = best[0]
    return pairs, orphans


def _read_pairs(
    images: list[Path], pairs: dict[Path, Path], config: YoloConfig
) -> list[LabelledImage]:
    labels: dict[Path, list[Label]] = {}
    is_yolo = bool(config.names)
    for image, file in pairs.items():
        is_xml = file.suffix.lower() == ".xml"
        if config.names and not (is_xml or is_dota_file(file)):
            labels[image] = read_yolo(file, config.names, read_display_size(image))
        else:
            labels[image], is_yolo = read_xml(file, image) if is_xml else read_dota(file), False
    # Only in YOLO does a missing label file mean that the image has no objects.
    if not is_yolo and (unlabelled := [image for image in images if image not in labels]):
        log.warning(
            "skipped %d images with no label file, such as %s", len(unlabelled), unlabelled[0]
        )
    classes = {*config.names.values(), *(label.name for rows in labels.values() for label in rows)}
    return [
        LabelledImage.from_labels(
            image,
            labels.get(image, []),
            classes - config.not_exhaustive.get(image.stem.lower(), set()),
        )
        for image in images
        if is_yolo or image in labels
    ]
