"""Class-balanced crops. A batch depends only on its random generator, so a run resumes exactly."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from os import cpu_count

import numpy as np
import torch
from cachetools import LRUCache
from numpy.typing import NDArray

from hsgdet.model.arrays import BoolArray, FloatArray, ImageArray, IntArray, Scalar
from hsgdet.model.artifact import ModelFiles
from hsgdet.model.boxes import polygons_to_boxes
from hsgdet.model.data.images import read_display_size
from hsgdet.model.taxonomy import Taxonomy
from hsgdet.model.training.assignment import assign_cells
from hsgdet.model.training.batch import (
    OTHER_CLASS,
    PSEUDO_BOX,
    Batch,
    Example,
    fit_rectangles,
)
from hsgdet.model.training.crops import Crop, SyntheticRates, draw_crop, join_crops

# Fractions of crops around a trained label, another label, a pseudo-box and a random point.
_CLASS_FRACTION, _OTHER_CLASS_FRACTION, _PSEUDO_BOX_FRACTION, _RANDOM_FRACTION = (
    0.62,
    0.05,
    0.2,
    0.13,
)
# A mosaic of four crops has four anchors, so rare classes are seen more often for the same
# computation, and batch normalization averages over more images.
_MOSAIC_PROBABILITY, _MIN_MOSAIC_SIDE = 0.75, 448
_SMALL_IMAGE_WEIGHT = 1e-3  # of an image under 0.8 of the crop's side
_SYNTHETIC_RATES = SyntheticRates(shapes=0.7, groups=0.3)
# The weight of objectness negatives. Teachers miss many objects, and labels alone miss most.
_TEACHER_BACKGROUND_WEIGHT, _NO_TEACHER_BACKGROUND_WEIGHT = 0.4, 0.04
_PIXELS_PER_TARGET_ROW = 512
_REGION_COUNT = 32


class CropSampler:
    def __init__(
        self,
        examples: Sequence[Example],
        taxonomy: Taxonomy,
        masked_fraction: float = 0,
        cache_bytes: int = 2**32,
        retained_classes: Sequence[str] = (),
    ) -> None:
        self._retained = np.array([name in retained_classes for name in taxonomy.classes])
        self._examples = examples
        self._taxonomy = taxonomy
        # Crowns and fixtures are negatives for every class, and a user's class may be one of them.
        shipped_classes = ModelFiles.find("default").config.taxonomy.classes
        self._paints_groups = set(taxonomy.classes) <= set(shipped_classes)
        self._masked_count = round(masked_fraction * len(taxonomy.leaves))
        self._cache = LRUCache[int, ImageArray](cache_bytes, getsizeof=_count_bytes)
        self._sizes = np.array([read_display_size(example.image.path) for example in examples])
        self._anchors, self._weights = _list_anchors(examples)
        self._groups = _group_by_supervision(examples)
        self._distributions: dict[tuple[int, int | None], tuple[IntArray, FloatArray]] = {}

    def fill_cache(self) -> None:
        """Decode as many images as fit, so that forked workers share one copy."""
        count = np.searchsorted(np.cumsum(3 * self._sizes.prod(axis=1)), self._cache.maxsize)
        with ThreadPoolExecutor(cpu_count()) as pool:
            decoded = pool.map(
                lambda example: example.image.read_pixels(), self._examples[: int(count)]
            )
            self._cache.update(enumerate(decoded))

    def draw_batch(self, rng: np.random.Generator, side: int, count: int) -> Batch:
        columns = zip(*(self._draw_input(rng, side) for _ in range(count)), strict=True)
        masked = np.zeros(len(self._taxonomy.names), bool)
        masked[rng.permutation(self._taxonomy.leaves)[: self._masked_count]] = True
        return Batch._make(map(torch.from_numpy, [*map(np.stack, columns), masked, self._retained]))

    def _read_image(self, index: int) -> ImageArray:
        if (pixels := self._cache.get(index)) is None:
            pixels = self._examples[index].image.read_pixels()
            if pixels.nbytes <= self._cache.maxsize:
                self._cache[index] = pixels
        return pixels

    def _draw_anchor(
        self, rng: np.random.Generator, side: int, group: int | None
    ) -> tuple[int, FloatArray]:
        """Sample an image index and an anchor box, from the images of `group` if it is given."""
        if (side, group) not in self._distributions:
            images = self._anchors[:, 0]
            rows: IntArray = np.flatnonzero((self._groups[images] == group) | (group is None))
            is_large = self._sizes.max(axis=1)[images[rows]] >= 0.8 * side
            weights = self._weights[rows] * np.where(is_large, 1, _SMALL_IMAGE_WEIGHT)
            self._distributions[side, group] = rows, np.cumsum(weights)
        rows, cumulative = self._distributions[side, group]
        index, row = self._anchors[rows[cumulative.searchsorted(rng.random() * cumulative[-1])]]
        if row < 0:
            point = rng.uniform(0, self._sizes[index])
            return index, np.concatenate([point - 16, point + 16])
        return index, polygons_to_boxes(self._examples[index].polygons[row])

    def _draw_input(self, rng: np.random.Generator, side: int) -> tuple[NDArray[np.generic], ...]:
        """Draw one crop or a mosaic, as a row of each of `Batch`'s per-input tensors."""
        is_mosaic = side >= _MIN_MOSAIC_SIDE and rng.random() < _MOSAIC_PROBABILITY
        count = 2 if is_mosaic else 1
        crop_side, (shape_rate, group_rate) = side // count, _SYNTHETIC_RATES
        rates = SyntheticRates(shape_rate / count, self._paints_groups * group_rate / count)
        # Drawing the others from the first crop's group keeps each crop's marginal distribution.
        anchors = [self._draw_anchor(rng, crop_side, None)]
        first_index = anchors[0][0]
        group = self._groups[first_index]
        anchors += [self._draw_anchor(rng, crop_side, group) for _ in range(count**2 - 1)]
        crops = [
            draw_crop(rng, self._examples[i], self._read_image(i), box, crop_side, rates)
            for i, box in anchors
        ]
        mosaic = join_crops([crops[row * count : (row + 1) * count] for row in range(count)])
        return _encode_crop(rng, mosaic, self._examples[first_index])


def _encode_crop(
    rng: np.random.Generator, crop: Crop, example: Example
) -> tuple[NDArray[np.generic], ...]:
    """Pad `crop`'s tables to fixed shapes, targets first, with the supervision of `example`."""
    side = len(crop.pixels)
    row_count = side**2 // _PIXELS_PER_TARGET_ROW
    target_count = min(crop.is_target.sum(), row_count)
    order = np.argsort(~crop.is_target, kind="stable")
    polygons, classes = crop.polygons[order], crop.classes[order]
    rectangles, is_ignored = fit_rectangles(polygons), np.arange(len(order)) >= target_count
    # A truncated pseudo-box must not suppress the labelled classes' negative loss.
    ignored_polygons = polygons[is_ignored & (classes != PSEUDO_BOX)]
    is_pseudo_box = classes[:target_count] == PSEUDO_BOX
    region_rows = rng.permutation(len(crop.regions))
    return (
        crop.pixels,
        _pad_rows(rectangles, row_count, (-99, -99, 1, 1, 1, 0)),
        _pad_rows(crop.has_shape[order], row_count),
        _pad_rows(classes, row_count, PSEUDO_BOX),
        _pad_rows(crop.confidence[order] * ~is_ignored, row_count),
        _pad_rows(is_ignored, row_count),
        assign_cells(rectangles[:target_count], is_pseudo_box, ignored_polygons, side),
        _pad_rows(polygons_to_boxes(crop.regions[region_rows]), _REGION_COUNT),
        _pad_rows(crop.embeddings[region_rows], _REGION_COUNT),
        example.labelled,
        np.array(_get_background_weight(example), "f"),
    )


def _get_background_weight(example: Example) -> float:
    if example.image.is_background:
        return 1
    if example.has_teacher_targets:
        return _TEACHER_BACKGROUND_WEIGHT
    return _NO_TEACHER_BACKGROUND_WEIGHT


def _group_by_supervision(examples: Sequence[Example]) -> IntArray:
    """Number the sets of examples that can share a mosaic, since their loss masks are equal."""
    masks = [[*example.labelled, _get_background_weight(example)] for example in examples]
    return np.unique(masks, axis=0, return_inverse=True)[1].ravel()


def _count_bytes(pixels: ImageArray) -> int:
    return pixels.nbytes


def _list_anchors(examples: Sequence[Example]) -> tuple[IntArray, FloatArray]:
    """(n, 2) image indices and rows, with row -1 for a random position, and their weights.

    Classes have nearly equal weight, and an image's weight is sublinear in its box count.
    """
    anchors, weights, groups = [], [], []
    for index, example in enumerate(examples):
        rows = np.arange(-1, len(example.classes))
        _, inverse, counts = np.unique(example.classes, return_inverse=True, return_counts=True)
        anchors.append(np.column_stack([np.full_like(rows, index), rows]))
        weights.append([4 if example.image.is_background else 1, *counts[inverse] ** -0.65])
        groups.append([OTHER_CLASS - 1, *example.classes])
    weight, group = np.concatenate(weights).astype(float), np.concatenate(groups)
    is_class = group >= 0
    weight[is_class] /= np.bincount(group[is_class], weight[is_class])[group[is_class]] ** 0.6
    parts: list[tuple[BoolArray, float]] = [
        (is_class, _CLASS_FRACTION),
        (group == OTHER_CLASS, _OTHER_CLASS_FRACTION),
        (group == PSEUDO_BOX, _PSEUDO_BOX_FRACTION),
        (group < OTHER_CLASS, _RANDOM_FRACTION),
    ]
    for is_member, fraction in parts:
        weight[is_member] *= fraction / max(weight[is_member].sum(), 1e-9)
    return np.concatenate(anchors), weight


def _pad_rows(
    values: NDArray[Scalar], count: int, fill: float | tuple[float, ...] = 0
) -> NDArray[Scalar]:
    padded = np.full((count, *values.shape[1:]), fill, values.dtype)
    padded[: len(values)] = values[:count]
    return padded
