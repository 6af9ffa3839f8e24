"""Plan a class-balanced set of chips for a dataset."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice, zip_longest

import numpy as np

from hsgdet.model.arrays import BoolArray, FloatArray
from hsgdet.model.boxes import compute_box_sizes, polygons_to_boxes
from hsgdet.model.data.images import LabelledImage, read_display_size

CHIP_SIDE = 768
_JPEG_BLOCK_SIDE = 16
_REDUCTIONS = (1, 2, 4)
_MAX_OBJECT_EXTENT = 400
_LARGE_OBJECT_EXTENT = 140
_EXTRA_REDUCTION_PROBABILITY = 0.2
_CANDIDATE_COUNT = 8
_RANDOM_FRACTION = 0.1


@dataclass(frozen=True)
class Chip:
    image_index: int
    bounds: tuple[int, int, int, int]
    """x1, y1, x2, y2 in the source image."""
    reduction: int
    """Source pixels for each chip pixel, along a side."""


def plan_chips(
    images: Sequence[LabelledImage], max_count: int, rng: np.random.Generator
) -> list[Chip]:
    """Add chips round-robin by class, each around an object that no chip contains yet.

    A tenth of the chips lie at random positions instead, and all of them if there is no label.
    """
    planner = _Planner(images, rng)
    names = sorted({name for image in images for name in image.labels})
    rounds = zip_longest(*(planner.cover_class(name) for name in names))
    object_count = round(max_count * (1 - _RANDOM_FRACTION))
    chips = list(islice(filter(None, chain.from_iterable(rounds)), object_count))
    random_count = round(len(chips) * _RANDOM_FRACTION) if names else max_count
    chips += [planner.draw_chip(index) for index in rng.permutation(len(images))[:random_count]]
    return list(dict.fromkeys(chips))


class _Planner:
    def __init__(self, images: Sequence[LabelledImage], rng: np.random.Generator) -> None:
        self._images = images
        self._rng = rng
        self._boxes = [image.boxes for image in images]
        self._extents = [
            compute_box_sizes(polygons_to_boxes(i.polygons)).max(axis=1) for i in images
        ]
        self._is_covered = [np.zeros(len(image.boxes), bool) for image in images]

    def cover_class(self, name: str) -> Iterator[Chip]:
        """One chip from each image that has the class, then a second from each, and so on."""
        rows = defaultdict(list)
        for index in self._rng.permutation(len(self._images)).tolist():
            for row, label in enumerate(self._images[index].labels):
                if label == name:
                    rows[index].append(row)
        rounds = zip_longest(*(self._cover_rows(*item) for item in rows.items()))
        return filter(None, chain.from_iterable(rounds))

    def draw_chip(self, index: int) -> Chip:
        size = np.array(read_display_size(self._images[index].path))
        reductions = [r for r in _REDUCTIONS if r == 1 or r * CHIP_SIDE <= size.min()]
        centre = self._rng.uniform(0, size)
        return self._draw_around(index, size, np.tile(centre, 2), int(self._rng.choice(reductions)))

    def _cover_rows(self, index: int, rows: list[int]) -> Iterator[Chip]:
        is_covered = self._is_covered[index]
        size = np.array(read_display_size(self._images[index].path))
        for row in self._rng.permutation(rows):
            if is_covered[row]:
                continue
            box, reduction = self._boxes[index][row], self._draw_reduction(index, row)
            candidates = [
                self._draw_around(index, size, box, reduction) for _ in range(_CANDIDATE_COUNT)
            ]
            chip = max(candidates, key=lambda c: (self._mark_contained(c) & ~is_covered).sum())
            is_covered |= self._mark_contained(chip)
            is_covered[row] = True
            yield chip

    def _draw_reduction(self, index: int, row: int) -> int:
        extent = self._extents[index][row]
        fitting = [r for r in _REDUCTIONS if extent <= r * _MAX_OBJECT_EXTENT] or [_REDUCTIONS[-1]]
        is_large = extent > fitting[0] * _LARGE_OBJECT_EXTENT
        is_extra = is_large and self._rng.random() < _EXTRA_REDUCTION_PROBABILITY
        return fitting[:2][-1] if is_extra else fitting[0]

    def _draw_around(self, index: int, size: FloatArray, box: FloatArray, reduction: int) -> Chip:
        span = np.minimum(CHIP_SIDE * reduction, size // reduction * reduction)
        corner = box[:2] - self._rng.uniform(0.1, 0.9, 2) * (span - compute_box_sizes(box))
        corner = np.clip(corner, 0, size - span + _JPEG_BLOCK_SIDE - 1).astype(int)
        corner -= corner % _JPEG_BLOCK_SIDE
        span = np.minimum(span, (size - corner) // reduction * reduction)
        x1, y1, x2, y2 = np.concatenate([corner, corner + span]).tolist()
        return Chip(int(index), (x1, y1, x2, y2), reduction)

    def _mark_contained(self, chip: Chip) -> BoolArray:
        """Mark the objects that are fully inside `chip`, and large enough after its reduction."""
        boxes, extents = self._boxes[chip.image_index], self._extents[chip.image_index]
        is_inside = ((boxes - chip.bounds) * (1, 1, -1, -1) >= 0).all(axis=1)
        min_extent = 0 if chip.reduction == 1 else chip.reduction * _LARGE_OBJECT_EXTENT / 2
        return is_inside & (extents >= min_extent)
