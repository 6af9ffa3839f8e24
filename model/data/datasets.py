"""Load labelled datasets with consistent class names."""

import logging
import unicodedata
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from pathlib import Path

from hsgdet.model.data.images import LabelledImage
from hsgdet.model.data.layout import read_split

log = logging.getLogger(__name__)


def normalize_class_name(name: str) -> str:
    """Return a key that is equal for `Storage-Tank`, `storage tank` and `storagetank`."""
    folded = unicodedata.normalize("NFKC", name).casefold()
    return "".join(c for c in folded if not (c.isspace() or c in "-_")) or name


class ClassNameMapper:
    """Maps each class name to its first known spelling, after `renames`."""

    def __init__(self, known: Iterable[str] = (), renames: Mapping[str, str] | None = None) -> None:
        self._spellings = {normalize_class_name(name): name for name in reversed(list(known))}
        self._renames = {normalize_class_name(old): new for old, new in (renames or {}).items()}
        self._reported: set[str] = set()

    def __call__(self, raw_name: str) -> str:
        renamed = self._renames.get(normalize_class_name(raw_name), raw_name)
        spelling = " ".join(unicodedata.normalize("NFC", renamed).split())
        name = self._spellings.setdefault(normalize_class_name(renamed), spelling)
        if name != raw_name and raw_name not in self._reported:
            self._reported.add(raw_name)
            log.info("class %r is read as %r", raw_name, name)
        return name


def load_split(
    directory: Path,
    split: str,
    sparse: Collection[str] = (),
    names: ClassNameMapper | None = None,
    *,
    hold_out: bool = True,
) -> list[LabelledImage]:
    """Read one split, in any of the label formats. Raises DataError.

    Args:
        sparse: classes that count as labelled only in images holding at least one of their boxes.
        hold_out: whether a set with no splits is divided into `train` and a held-out fifth.
            If false, such a set is read in full.
    """
    map_name, images = names or ClassNameMapper(), []
    for image in read_split(directory, split, hold_out=hold_out):
        classes = frozenset(map(map_name, sorted(image.labelled_classes)))
        labels = tuple(map(map_name, image.labels))
        absent = set(map(map_name, sparse)).difference(labels)
        images.append(replace(image, labels=labels, labelled_classes=classes - absent))
    return images
