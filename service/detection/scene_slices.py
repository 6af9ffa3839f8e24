"""The slices of a scene: a fine pass at its working scale, and a coarse pass."""

import math
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from hsgdet.model.arrays import BoolArray, FloatArray
from hsgdet.model.boxes import compute_box_sizes, polygons_to_boxes
from hsgdet.model.imagery.orientation import Bounds
from hsgdet.model.imagery.scene import Scene
from hsgdet.model.pass_scales import COARSE_SCALE, MAX_FINE_SIDE
from hsgdet.model.predictions import Predictions
from hsgdet.service.detection.tiling import SLICE_OVERLAP, Slice, plan_slices

# Training has few large objects, so the fine pass detects only parts of a large unknown one.
LARGE_UNKNOWN_SIDE = 128
_MIN_COARSE_FRAME_SIDE = 2 * LARGE_UNKNOWN_SIDE
_CONTAINMENT_MARGIN = 12


@dataclass(frozen=True)
class SceneSlice:
    image_slice: Slice
    scene_size: tuple[int, int]
    fine_bounds: FloatArray | None = field(default=None, repr=False, compare=False)
    """For a coarse slice: the fine slices' bounds, infinite at the scene's edges."""

    def mark_owned_predictions(self, predictions: Predictions) -> BoolArray:
        """Mark the `predictions`, in slice pixels, to keep. A coarse slice keeps large ones."""
        if self.fine_bounds is None:
            return np.ones(len(predictions), dtype=bool)
        sides = compute_box_sizes(predictions.boxes).max(axis=1) / COARSE_SCALE
        scene_boxes = polygons_to_boxes(self.to_scene(predictions.polygons))
        margins = (scene_boxes[:, None] - self.fine_bounds) * (1, 1, -1, -1)
        is_contained = (margins.min(axis=2) > _CONTAINMENT_MARGIN).any(axis=1)
        is_large = sides > np.where(predictions.is_known, MAX_FINE_SIDE, LARGE_UNKNOWN_SIDE)
        return is_large | ((sides > 0.9 * SLICE_OVERLAP) & ~is_contained)

    def to_scene(self, points: FloatArray) -> FloatArray:
        """(..., 2) points in the slice's pixels to the scene's. The scale can differ by axis."""
        offset = np.array([self.image_slice.left, self.image_slice.top], np.float64)
        return (points + offset) * self.scene_size / self.image_slice.frame_size

    @cached_property
    def bounds(self) -> Bounds:
        """The slice's bounds in scene pixels."""
        corners = np.array([[0, 0], [self.image_slice.width, self.image_slice.height]])
        left, top, right, bottom = self.to_scene(corners).ravel().tolist()
        return left, top, right, bottom


def plan_scene_slices(scene: Scene) -> list[SceneSlice]:
    """Return the fine and coarse slices, sorted by top edge."""
    size = scene.width, scene.height

    def plan_at_scale(pass_scale: float) -> list[Slice]:
        width, height = (
            math.ceil(side * scale * pass_scale)
            for side, scale in zip(size, scene.scale, strict=True)
        )
        return plan_slices(width, height)

    fine = [SceneSlice(image_slice, size) for image_slice in plan_at_scale(1)]
    bounds = np.array([scene_slice.bounds for scene_slice in fine])
    bounds = np.where(bounds == (0, 0, *size), (-np.inf, -np.inf, np.inf, np.inf), bounds)
    # The coarse pass also detects objects longer than the overlap, which every slice may cut.
    has_coarse_pass = max(fine[0].image_slice.frame_size) >= _MIN_COARSE_FRAME_SIDE
    coarse = (
        [SceneSlice(image_slice, size, bounds) for image_slice in plan_at_scale(COARSE_SCALE)]
        if has_coarse_pass
        else []
    )
    return sorted(fine + coarse, key=lambda scene_slice: scene_slice.bounds[1])
