"""The training samples as arrays, and the scale at which the service detects each object."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from enum import IntEnum

import cv2
import numpy as np

from hsgdet.model.adapter.samples import TrainingSample
from hsgdet.model.arrays import BoolArray, FloatArray, ImageArray, IntArray
from hsgdet.model.boxes import as_boxes, compute_box_sizes, polygons_to_boxes
from hsgdet.model.image_ops import PADDING_VALUE
from hsgdet.model.pass_scales import COARSE_SCALE, MAX_FINE_SIDE
from hsgdet.model.polygons import compute_polygon_areas

_MAX_UPRIGHT_FILL = 0.99
_MIN_VISIBLE_FRACTION = 0.8


class Role(IntEnum):
    POSITIVE = 0
    REJECTED = 1
    IGNORED = 2
    """It gives no loss: it is held back, truncated, or likely to be an unannotated object."""
    PSEUDO = 3
    """A confident detection that is trained on as a positive."""
    DISTRACTOR = 4
    """A weak detection. It is sampled more often than other unlabelled positions."""


OBJECT_DTYPE = np.dtype(
    [
        ("polygon", np.float32, (4, 2)),
        ("channel", int),  # the index of its class in the adapter
        ("role", int),
        ("key", int),  # an index into the annotations' keys; -1 for a detection
        ("is_drawn", bool),
        ("is_oriented", bool),
        ("is_new", bool),
        ("rate", float),  # how often it is sampled, relative to others of its class and role
    ]
)


@dataclass(frozen=True)
class Patch:
    sample: TrainingSample
    objects: np.ndarray
    """`OBJECT_DTYPE`, in the sample's pixels."""
    area_boxes: FloatArray
    area_channels: IntArray

    @property
    def size(self) -> IntArray:
        return np.array(self.sample.pixels.shape[1::-1])

    def mark_complete(self, points: FloatArray, channels: IntArray) -> BoolArray:
        """Mark the (n, 2) points that are in a complete area of their channel."""
        is_inside = (points[:, None] >= self.area_boxes[:, :2]) & (
            points[:, None] <= self.area_boxes[:, 2:]
        )
        return (is_inside.all(axis=2) & (channels[:, None] == self.area_channels)).any(axis=1)

    def choose_zoom(self, polygon: FloatArray, jitter: float = 1) -> float:
        """Return the factor from the patch's pixels to the slices that detect `polygon`."""
        zoom = jitter / self.sample.scale
        return zoom * COARSE_SCALE if compute_long_sides(polygon) * zoom > MAX_FINE_SIDE else zoom

    def warp(self, matrix: FloatArray, size: Sequence[int]) -> tuple[ImageArray, BoolArray]:
        """Apply a (2, 3) similarity transform. Returns pixels of `size`, and which have data."""
        pixels: np.ndarray = self.sample.pixels
        valid = np.ones(pixels.shape[:2], bool) if self.sample.valid is None else self.sample.valid
        # OpenCV's integer coordinates are pixel centres, and a polygon's are pixel corners.
        linear = matrix[:, :2]
        shift = matrix[:, 2] + linear.sum(axis=1) / 2 - 0.5
        mask = cv2.warpAffine(
            valid.view(np.uint8), np.c_[linear, shift], tuple(size), flags=cv2.INTER_NEAREST
        )
        reduction = round(1 / np.hypot(*linear[0]))
        if 1 < reduction <= min(pixels.shape[:2]):  # `warpAffine` has no anti-aliasing
            height, width = np.array(pixels.shape[:2]) // reduction
            pixels = pixels[: height * reduction, : width * reduction]
            pixels = cv2.resize(pixels, (width, height), interpolation=cv2.INTER_AREA)
            linear = linear * reduction
            shift = matrix[:, 2] + linear.sum(axis=1) / 2 - 0.5
        warped = cv2.warpAffine(
            pixels, np.c_[linear, shift], tuple(size), borderMode=cv2.BORDER_REPLICATE
        )
        warped[mask == 0] = PADDING_VALUE
        return np.asarray(warped, np.uint8), mask > 0


def compute_long_sides(polygons: FloatArray) -> FloatArray:
    """The longer side of each polygon's envelope."""
    return compute_box_sizes(polygons_to_boxes(polygons)).max(axis=-1)


def list_pass_scales(patches: Sequence[Patch]) -> list[float]:
    """Return the scales of the slices that detect the annotations: fine, coarse or both."""
    scales = {
        COARSE_SCALE if side / patch.sample.scale > MAX_FINE_SIDE else 1.0
        for patch in patches
        for side in compute_long_sides(patch.objects["polygon"])
    }
    return sorted(scales)


def build_matrix(linear: FloatArray, source: FloatArray, destination: FloatArray) -> FloatArray:
    """The (2, 3) transform with that linear part that maps `source` to `destination`."""
    return np.c_[linear, destination - linear @ source]


def build_patches(
    samples: Sequence[TrainingSample], class_ids: Sequence[int]
) -> tuple[list[Patch], list[Hashable]]:
    """Also returns the annotations' keys. Annotations of other classes are dropped."""
    channels = {class_id: channel for channel, class_id in enumerate(class_ids)}
    key_indices: dict[tuple[Hashable, int], int] = {}
    patches = []
    for sample in samples:
        rows = [
            (
                annotation.polygon,
                channels[annotation.class_id],
                Role.REJECTED if annotation.is_rejected else Role.POSITIVE,
                key_indices.setdefault((annotation.key, annotation.class_id), len(key_indices)),
                annotation.is_drawn,
                False,
                annotation.is_new,
                1,
            )
            for annotation in sample.annotations
            if annotation.class_id in channels
        ]
        objects = np.array(rows, OBJECT_DTYPE)
        boxes = polygons_to_boxes(objects["polygon"])
        areas = compute_box_sizes(boxes).prod(axis=1)
        objects["is_oriented"] = (
            compute_polygon_areas(objects["polygon"]) < _MAX_UPRIGHT_FILL * areas
        )
        visible_boxes = boxes.clip(0, np.tile(sample.pixels.shape[1::-1], 2))
        visible_areas = compute_box_sizes(visible_boxes).prod(axis=1)
        objects["role"][visible_areas <= _MIN_VISIBLE_FRACTION * areas] = Role.IGNORED
        complete = [area for area in sample.complete_areas if area.class_id in channels]
        area_channels = np.array([channels[area.class_id] for area in complete], int)
        patches.append(Patch(sample, objects, as_boxes([a.box for a in complete]), area_channels))
    return patches, [key for key, _ in key_indices]
