"""An image file and its labels."""

import os
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import compress
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from hsgdet.model.arrays import FloatArray, ImageArray
from hsgdet.model.boxes import (
    as_boxes,
    boxes_to_polygons,
    clip_boxes,
    compute_box_sizes,
    polygons_to_boxes,
)
from hsgdet.model.imagery.decoding import decode_image, read_image_size
from hsgdet.model.imagery.errors import ImageError
from hsgdet.model.imagery.local_files import IMAGE_EXTENSIONS

_MIN_BOX_SIDE = 1


class DataError(ValueError):
    """A data directory, image or label file is invalid."""


class Label(NamedTuple):
    name: str
    box: tuple[float, float, float, float]
    is_difficult: bool = False
    corners: tuple[float, ...] | None = None
    """x and y of four corners in order, if the label is an oriented box."""


@dataclass(frozen=True)
class LabelledImage:
    """Anything outside `labelled_classes` is unlabelled here, not background."""

    path: Path
    boxes: FloatArray = field(default_factory=lambda: as_boxes([]))
    labels: tuple[str, ...] = ()
    labelled_classes: frozenset[str] = frozenset()
    is_background: bool = False
    difficult: frozenset[int] = frozenset()
    """Indices of the labels that scoring ignores."""
    corners: FloatArray | None = None
    """(n, 4, 2), if any label is an oriented box. Unlike `boxes`, not clipped to the image."""
    is_decoded: bool = False
    """Whether the file holds the serving reader's output, which must not be stretched again."""

    @property
    def is_oriented(self) -> bool:
        return self.corners is not None

    @property
    def polygons(self) -> FloatArray:
        return boxes_to_polygons(self.boxes) if self.corners is None else self.corners

    @classmethod
    def from_labels(
        cls, path: Path, labels: list[Label], classes: Iterable[str]
    ) -> "LabelledImage":
        boxes, names = as_boxes([row.box for row in labels]), tuple(row.name for row in labels)
        difficult = frozenset(i for i, row in enumerate(labels) if row.is_difficult)
        corners = None
        if any(row.corners for row in labels):
            upright = boxes_to_polygons(boxes).reshape(-1, 8)
            points = [row.corners or box for row, box in zip(labels, upright, strict=True)]
            corners = np.array(points, np.float32).reshape(-1, 4, 2)
        return cls(path, boxes, names, frozenset(classes), difficult=difficult, corners=corners)

    def select_labels(self, kept: list[bool]) -> "LabelledImage":
        rows = list(compress(range(len(kept)), kept))
        return replace(
            self,
            boxes=self.boxes[rows],
            corners=None if self.corners is None else self.corners[rows],
            labels=tuple(compress(self.labels, kept)),
            difficult=frozenset(i for i, row in enumerate(rows) if row in self.difficult),
        )

    def crop_labels(self, bounds: Sequence[int], size: tuple[int, int]) -> "LabelledImage":
        """Return the labels of the window `bounds`, resampled to a width and height of `size`."""
        scale = np.divide(size, np.subtract(bounds[2:], bounds[:2]))
        polygons = ((self.polygons - bounds[:2]) * scale).astype(np.float32)
        boxes = clip_boxes(polygons_to_boxes(polygons), *size)
        moved = replace(self, boxes=boxes, corners=polygons if self.is_oriented else None)
        return moved.select_labels((compute_box_sizes(boxes).min(axis=1) >= _MIN_BOX_SIDE).tolist())

    def drop_classes(self, classes: Collection[str]) -> "LabelledImage":
        """Remove the labels of `classes`, and mark those classes as unlabelled."""
        image = self.select_labels([label not in classes for label in self.labels])
        return replace(image, labelled_classes=self.labelled_classes - set(classes))

    def read_pixels(self) -> ImageArray:
        """Decode the image as the service does. Raises DataError."""
        try:
            if self.is_decoded:
                with Image.open(self.path) as image:
                    return np.array(image)
            return decode_image(self.path)
        except (ImageError, OSError) as error:
            raise DataError(f"cannot read image: {error}") from error


def read_display_size(path: Path) -> tuple[int, int]:
    """Return the width and height after EXIF orientation. Raises DataError."""
    try:
        return read_image_size(path)
    except (ImageError, OSError) as error:
        raise DataError(f"cannot read image: {error}") from error


def list_visible_files(directory: Path) -> list[Path]:
    """List the files under `directory` recursively, through links, except hidden ones."""
    if not directory.is_dir():
        raise DataError(f"{directory} is not a directory")
    files = []
    for parent, directory_names, file_names in os.walk(directory, followlinks=True):
        real_parent = Path(parent).resolve()
        directory_names[:] = [
            name
            for name in directory_names
            if name[0] != "." and not real_parent.is_relative_to(Path(parent, name).resolve())
        ]
        files += [Path(parent, name) for name in file_names if name[0] != "."]
    return sorted(filter(Path.is_file, files))


def load_image_directory(directory: Path, *, is_background: bool = False) -> list[LabelledImage]:
    """Return every image under `directory`, without labels."""
    paths = [
        path for path in list_visible_files(directory) if path.suffix.lower() in IMAGE_EXTENSIONS
    ]
    if not paths:
        raise DataError(f"{directory} contains no image in a supported format")
    return [LabelledImage(path, is_background=is_background) for path in paths]
