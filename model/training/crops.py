"""An augmented crop of one example, and a mosaic of several."""

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from hsgdet.model.arrays import BoolArray, FloatArray, ImageArray, IntArray, Scalar
from hsgdet.model.boxes import boxes_to_polygons, compute_box_sizes, polygons_to_boxes
from hsgdet.model.image_ops import PADDING_VALUE
from hsgdet.model.training.augment import (
    apply_photometric_augmentation,
    draw_rotation,
    transform_polygons,
)
from hsgdet.model.training.batch import OTHER_CLASS, BoxKind, Example
from hsgdet.model.training.synthetic_groups import paint_crowns, paint_fixtures
from hsgdet.model.training.synthetic_objects import paint_synthetic_object

_DOWNSCALE_PROBABILITY = 0.12
_ANY_ANGLE_PROBABILITY = 0.6
_SYNTHETIC_OBJECT_CONFIDENCE = 0.95
_FIXTURE_RATE_FACTOR = 2  # most crops have no roof
_TARGET_VISIBILITY, _IGNORED_VISIBILITY, _REGION_VISIBILITY = 0.6, 0.3, 0.8
_MIN_OBJECT_SIDE = 7
_GRID_U, _GRID_V = (np.mgrid[:5, :5].reshape(2, -1, 1) + 0.5) / 5


class SyntheticRates(NamedTuple):
    """Mean counts for one crop."""

    shapes: float
    groups: float


class Crop(NamedTuple):
    """Coordinates are in the crop's pixels."""

    pixels: ImageArray  # (side, side, 3)
    polygons: FloatArray  # (n, 4, 2)
    has_shape: BoolArray  # (n,); false where only the envelope is known
    classes: IntArray  # (n,)
    confidence: FloatArray  # (n,)
    is_target: BoolArray  # (n,); false where the object is too truncated or small
    regions: FloatArray  # (k, 4, 2)
    embeddings: FloatArray  # (k, 512)


def draw_crop(
    rng: np.random.Generator,
    example: Example,
    image: ImageArray,
    anchor: FloatArray,
    side: int,
    rates: SyntheticRates,
) -> Crop:
    """Crop `image` around the `anchor` box, and paint synthetic objects at `rates`."""
    size = np.array(image.shape[1::-1])
    can_rotate = example.image.is_oriented or not example.image.labels
    any_angle = can_rotate and rng.random() < _ANY_ANGLE_PROBABILITY
    matrix = _draw_transform(rng, anchor, size, side, any_angle=any_angle)
    pixels = _warp_image(image, matrix, side)

    polygons = transform_polygons(example.polygons, example.kinds == BoxKind.ORIENTED, matrix)
    visibility = _compute_visibility(example.polygons, size, matrix, side)
    extents = compute_box_sizes(polygons_to_boxes(polygons)).max(axis=1)
    is_target = (visibility >= _TARGET_VISIBILITY) & (extents >= _MIN_OBJECT_SIDE)
    is_visible = visibility >= _IGNORED_VISIBILITY
    painted = _paint_objects(
        pixels, polygons[visibility > 0], example.classes[visibility > 0], rates, rng
    )

    def join_rows(painted_value: float, values: NDArray[Scalar]) -> NDArray[Scalar]:
        first = np.full(len(painted), painted_value, values.dtype)
        return np.concatenate([first, values[is_visible]])

    has_region = _compute_visibility(example.regions, size, matrix, side) >= _REGION_VISIBILITY
    return Crop(
        apply_photometric_augmentation(pixels, rng),
        np.concatenate([painted, polygons[is_visible]]),
        join_rows(BoxKind.UPRIGHT, example.kinds) != BoxKind.UPRIGHT,
        join_rows(OTHER_CLASS, example.classes),
        join_rows(_SYNTHETIC_OBJECT_CONFIDENCE, example.confidence),
        join_rows(True, is_target),
        transform_polygons(example.regions[has_region], np.zeros(has_region.sum(), bool), matrix),
        example.embeddings[has_region],
    )


def join_crops(grid: Sequence[Sequence[Crop]]) -> Crop:
    """Join rows of crops of one size into a mosaic."""
    side = len(grid[0][0].pixels)
    offsets = [
        (crop, np.array([column, row], np.float32) * side)
        for row, crops in enumerate(grid)
        for column, crop in enumerate(crops)
    ]
    shifted = [
        crop._replace(polygons=crop.polygons + offset, regions=crop.regions + offset)
        for crop, offset in offsets
    ]
    _, *tables = zip(*shifted, strict=True)
    pixels = np.vstack([np.hstack([crop.pixels for crop in crops]) for crops in grid])
    return Crop(pixels, *map(np.concatenate, tables))


def _draw_transform(
    rng: np.random.Generator, anchor: FloatArray, size: IntArray, side: int, *, any_angle: bool
) -> FloatArray:
    """Sample a (2, 3) affine matrix from an image of `size` to a crop that contains `anchor`."""
    low, high = (0.45, 0.7) if rng.random() < _DOWNSCALE_PROBABILITY else (0.7, 1.45)
    scale = max(np.exp(rng.uniform(np.log(low), np.log(high))), 0.75 * side / size.max())
    extent = max(float(compute_box_sizes(anchor).max()), 1)
    scale = min(max(scale, min(13 / extent, 1.5)), rng.uniform(0.8, 1) * side / extent)
    span = side / scale
    max_offset = (span - extent) * (0.38 if any_angle else 0.5)
    centre = (anchor[:2] + anchor[2:]) / 2 + rng.uniform(-1, 1, 2) * max_offset
    margin = np.minimum(0.46 * span, size / 2)
    centre = np.clip(centre, margin, size - margin)
    linear = draw_rotation(rng, any_angle=any_angle) * scale * np.exp(rng.normal(0, 0.03, 2))
    return np.column_stack([linear, side / 2 - linear @ centre])


def _warp_image(image: ImageArray, matrix: FloatArray, side: int) -> ImageArray:
    # OpenCV puts the origin at the centre of the first pixel, and boxes put it at its corner.
    shift = matrix[:, 2] + matrix[:, :2].sum(axis=1) / 2 - 0.5
    warp = np.column_stack([matrix[:, :2], shift])
    return np.asarray(cv2.warpAffine(image, warp, (side, side), borderValue=(PADDING_VALUE,) * 3))


def _compute_visibility(
    polygons: FloatArray, size: IntArray, matrix: FloatArray, side: int
) -> FloatArray:
    """The fraction of each polygon that lies both in its image and in the crop."""
    origin = polygons[:, :1]
    points = origin + _GRID_U * (polygons[:, 1:2] - origin) + _GRID_V * (polygons[:, 3:] - origin)
    moved = points @ matrix[:, :2].T + matrix[:, 2]
    is_inside = (points >= 0) & (points <= size) & (moved >= 0) & (moved <= side)
    return (is_inside[..., 0] & is_inside[..., 1]).mean(axis=1)


def _paint_objects(
    pixels: ImageArray,
    occupied: FloatArray,
    classes: IntArray,
    rates: SyntheticRates,
    rng: np.random.Generator,
) -> FloatArray:
    """Paint in place, and return the new objects' polygons.

    Only fixtures lie on an `occupied` polygon, and never on one of a trained class.
    """
    boxes = polygons_to_boxes(occupied)
    if rng.random() < _FIXTURE_RATE_FACTOR * rates.groups:
        fixtures = paint_fixtures(pixels, boxes[classes < 0], boxes[classes >= 0], rng)
        boxes = np.concatenate([boxes, fixtures])
    for paint, rate in ((paint_synthetic_object, rates.shapes), (paint_crowns, rates.groups)):
        for _ in range(rng.poisson(rate)):
            boxes = np.concatenate([boxes, paint(pixels, boxes, rng)])
    return boxes_to_polygons(boxes[len(occupied) :])
