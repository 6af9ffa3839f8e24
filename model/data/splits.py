"""Recognise splits in file and directory names, and divide a set that has none."""

import hashlib
import logging
import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, TypeVar

from hsgdet.model.data.images import DataError, LabelledImage

TRAIN_SPLIT = "train"
_SPLITS_BY_NAME = {
    "train": "train", "training": "train", "trainval": "trainval", "test": "test",
    "testing": "test", "val": "val", "valid": "val", "validation": "val",
}  # fmt: skip
_IMAGES_PER_HELD_OUT_IMAGE = 5
_Key = TypeVar("_Key")
log = logging.getLogger(__name__)


class Selection(NamedTuple):
    images: list[LabelledImage]
    has_splits: bool
    """If false, `images` is the whole set."""


def normalize_split_name(name: str) -> str:
    return _SPLITS_BY_NAME.get(name.lower(), name.lower())


def find_split_in_words(name: str) -> str | None:
    """Return the one split among the words of a name such as `instances_val2017`."""
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+", name)
    splits = {_SPLITS_BY_NAME.get(word.lower()) for word in words} - {None}
    if splits == {"train", "val"}:
        return "trainval"
    return splits.pop() if len(splits) == 1 else None


def assign_splits(names: Mapping[_Key, Sequence[str]], requested: str) -> dict[_Key, str | None]:
    """Return each file's split, from its `names`: its directories and perhaps its stem, in order.

    A word within a name counts only if the set then has two splits, so `train_station` is none.
    """

    def match_name(name: str) -> str | None:
        is_custom = requested not in _SPLITS_BY_NAME and f"_{name.lower()}".endswith(
            f"_{requested}"
        )
        return requested if is_custom else _SPLITS_BY_NAME.get(name.lower())

    exact, by_words = {}, {}
    for key, parts in names.items():
        exact[key] = next(filter(None, map(match_name, reversed(parts))), None)
        by_words[key] = exact[key] or next(filter(None, map(find_split_in_words, parts)), None)
    return by_words if len(set(by_words.values()) - {None}) > 1 else exact


def choose_split(available: Collection[str | None], requested: str, directory: Path) -> str | None:
    """Return the split to read, or None if the set has no splits. Raises DataError."""
    if not (splits := sorted(set(filter(None, available)))):
        return None
    if requested in splits:
        return requested
    if requested == TRAIN_SPLIT and "trainval" in splits and "val" not in splits:
        return "trainval"
    raise DataError(
        f"{directory} has no {requested}.json or other labels for '{requested}'; "
        f"its splits include {', '.join(splits)}"
    )


def partition_images(
    images: Sequence[LabelledImage], split: str, directory: Path
) -> list[LabelledImage]:
    """Return four fifths of `images` for `train`, and the rest for any other split."""
    ranked = sorted(images, key=lambda i: hashlib.sha256(i.path.stem.lower().encode()).digest())
    held_out = {image.path for image in ranked[: len(images) // _IMAGES_PER_HELD_OUT_IMAGE]}
    if not (held_out or split == TRAIN_SPLIT):
        raise DataError(
            f"{directory} has no '{split}' split, and fewer than {_IMAGES_PER_HELD_OUT_IMAGE} "
            "images to hold one out from"
        )
    log.info(
        "%s has no splits: %d of its %d images are held out from training",
        *(directory, len(held_out), len(images)),
    )
    return [image for image in images if (image.path in held_out) != (split == TRAIN_SPLIT)]
