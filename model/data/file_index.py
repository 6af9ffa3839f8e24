"""The files of a set, and the image that a label record or a list entry refers to."""

import os
from collections.abc import Iterable
from itertools import takewhile
from operator import eq
from pathlib import Path, PurePosixPath
from urllib.parse import unquote

from hsgdet.model.data.images import DataError
from hsgdet.model.data.splits import assign_splits, find_split_in_words
from hsgdet.model.imagery.local_files import IMAGE_EXTENSIONS

_MASK_DIRECTORIES = {"segmentationclass", "segmentationclassaug", "segmentationobject", "masks"}


class FileIndex:
    def __init__(self, directory: Path, files: Iterable[Path], requested_split: str) -> None:
        self.directory = directory
        self.files = sorted(set(files))
        self.directory_names = {
            file: Path(os.path.relpath(file.parent, directory)).parts for file in self.files
        }
        """The directories between `directory` and each file."""
        self.images = [
            file
            for file in self.select_files(*IMAGE_EXTENSIONS)
            if _MASK_DIRECTORIES.isdisjoint(map(str.lower, self.directory_names[file]))
        ]
        self.splits = assign_splits(self.directory_names, requested_split)
        """The split that each file's directories name."""
        self.images_by_stem: dict[str, list[Path]] = {}
        for image in self.images:
            self.images_by_stem.setdefault(image.stem.lower(), []).append(image)

    def select_files(self, *suffixes: str) -> list[Path]:
        return [file for file in self.files if file.suffix.lower() in suffixes]

    def find_image(self, reference: str, source: Path, location: str) -> Path | None:
        """Return the image that the file `source` calls `reference`, or None if there is none.

        Labelling tools write paths of another machine, URLs, or stems. If `reference` is not a
        valid path, the image of that name with the most similar directories is returned.

        Raises:
            DataError: two images match equally well.
        """
        path = PurePosixPath(reference.replace("\\", "/"))
        if os.path.isfile(literal := source.parent / path):  # noqa: PTH113 (never raises)
            return Path(os.path.normpath(literal))
        split = find_split_in_words(source.stem) or self.splits.get(source)
        # Label Studio serves local files as /data/local-files/?d=PATH.
        url_path = str(path).replace("?d=", "").partition("?")[0]
        for parts in (path.parts, PurePosixPath(unquote(url_path)).parts):
            if candidates := self._list_candidates(parts[-1].lower() if parts else ""):
                break
        directories = [name.lower() for name in parts[:-1]]

        def compute_rank(image: Path) -> tuple[int, bool, int]:
            names = [name.lower() for name in self.directory_names[image]]
            context = {*map(str.lower, self.directory_names.get(source, ())), source.stem.lower()}
            context.add(source.stem.lower().removeprefix("instances_"))
            shared_count = sum(takewhile(bool, map(eq, reversed(names), reversed(directories))))
            in_split = bool(split) and self.splits[image] == split
            return shared_count, in_split, len(context.intersection(names))

        # An image of another split is not a substitute, unless `reference` names its directory.
        allowed = {None, "trainval", split, *map(find_split_in_words, directories)}
        if split and source.suffix.lower() != ".txt":
            candidates = [image for image in candidates if self.splits[image] in allowed]
        ranked = sorted(candidates, key=compute_rank, reverse=True)
        if len(ranked) > 1 and compute_rank(ranked[0]) == compute_rank(ranked[1]):
            raise DataError(f"{location}: {reference!r} matches both {ranked[0]} and {ranked[1]}")
        return next(iter(ranked), None)

    def _list_candidates(self, name: str) -> list[Path]:
        stem, _, extension = name.rpartition(".")
        if f".{extension}" not in IMAGE_EXTENSIONS:
            return self.images_by_stem.get(name, [])
        images = self.images_by_stem.get(stem, [])
        return [image for image in images if image.name.lower() == name] or images
