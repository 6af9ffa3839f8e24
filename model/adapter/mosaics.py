"""Compose training images by pasting objects and other cut-outs onto the user's imagery."""

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np

from hsgdet.model.adapter.patches import (
    Patch,
    Role,
    build_matrix,
    compute_long_sides,
)
from hsgdet.model.adapter.windows import Window
from hsgdet.model.arrays import BoolArray, FloatArray, ImageArray, IntArray
from hsgdet.model.boxes import (
    as_boxes,
    boxes_to_polygons,
    clip_boxes,
    compute_box_areas,
    compute_box_sizes,
    compute_intersection,
    polygons_to_boxes,
)
from hsgdet.model.image_ops import PADDING_VALUE
from hsgdet.model.network.geometry import STRIDES
from hsgdet.model.pass_scales import COARSE_SCALE, MAX_FINE_SIDE
from hsgdet.model.polygons import sample_polygon_grids, scale_polygons
from hsgdet.model.training.augment import (
    apply_photometric_augmentation,
    draw_rotation,
    transform_polygons,
)

MIN_MOSAIC_SIDE = 320
_MAX_MOSAIC_SIDE = 512
_PASTE_ATTEMPTS = 12
_POSITION_CANDIDATES = 24
_MAX_BACKGROUND_LAYERS = 5
_MIN_BACKGROUND_COVERAGE = 0.8
_COARSE_BACKGROUND_FRACTION = 0.12
_OBJECT_BACKGROUND_FRACTION = 0.35
_MIN_VISIBLE_FRACTION = 0.8
_MIN_OBJECT_SIDE = 5
_POSITIVE_FRACTION = 0.5
_MINED_FRACTION = 0.7
"""Of the other cut-outs. The rest are from random positions."""
_ANY_ANGLE_FRACTION = 0.5
_LOG_SCALE_DEVIATION = 0.2
_CUT_OUT_SCALES = (1.15, 2.0)
_UNSEARCHED_FRACTION = 0.25
_REJECTED_CORE_SCALE = 0.7
_FEATHER = 6
_GSD_ZOOM_RANGE = (0.5, 2.0)
_UNDRAWN_BOX_WEIGHT = 0.3
_ROTATED_BOX_WEIGHT = 0.5
UNLABELLED, NEGATIVE, NO_LOSS = range(3)
"""The states of a cell that has no target."""


class Mosaic(NamedTuple):
    pixels: ImageArray
    objects: np.ndarray
    """`OBJECT_DTYPE`: the visible positives and rejections."""
    box_weights: FloatArray
    """For each object, the reliability of its extent."""
    states: np.ndarray
    """(channels, rows, columns) at the finest stride: UNLABELLED, NEGATIVE or NO_LOSS."""


class _Layer(NamedTuple):
    patch: Patch
    matrix: FloatArray


class _Canvas:
    def __init__(self, side: int) -> None:
        self.pixels = np.full((side, side, 3), PADDING_VALUE, np.uint8)
        self.owners = np.full((side, side), -1, np.int8)
        """The index of the layer that each pixel shows."""
        self.layers: list[_Layer] = []

    def paste(
        self, layer: _Layer, box: Sequence[int], alpha: FloatArray, rng: np.random.Generator
    ) -> None:
        left, top, right, bottom = box
        matrix = layer.matrix - np.c_[np.zeros((2, 2)), (left, top)]
        pixels, valid = layer.patch.warp(matrix, (right - left, bottom - top))
        alpha, window = (alpha * valid).astype(np.float32), np.s_[top:bottom, left:right]
        pixels = apply_photometric_augmentation(pixels, rng)
        self.pixels[window] = cv2.blendLinear(pixels, self.pixels[window], alpha, 1 - alpha)
        self.owners[window][alpha > 0.5] = len(self.layers)
        self.layers.append(layer)


class MosaicSampler:
    """Background cut-outs are pasted as objects are, so that a seam does not predict a class."""

    def __init__(
        self,
        patches: Sequence[Patch],
        searched_windows: Sequence[Window],
        channel_weights: FloatArray,
        key_weights: FloatArray,
        side: int,
    ) -> None:
        """`key_weights` are the relative sampling rates of the annotations within a class."""
        self._patches, self._side = patches, side
        self._channel_count = len(channel_weights)
        self._objects = objects = np.concatenate([patch.objects for patch in patches])
        self._patch_indices = np.repeat(range(len(patches)), [len(p.objects) for p in patches])
        weights = np.append(key_weights, 1)[objects["key"]] * objects["rate"]

        def balance(*roles: tuple[Role, float]) -> FloatArray:
            result = np.zeros(len(objects))
            for role, role_weight in roles:
                selected = weights * (objects["role"] == role)
                totals = np.bincount(objects["channel"], selected, self._channel_count)
                # One or two objects of a role get less than the role's full rate.
                result += (
                    selected * (role_weight * channel_weights / (totals + 2))[objects["channel"]]
                )
            return result

        self._positive_weights = balance((Role.POSITIVE, 1), (Role.PSEUDO, 0.5))
        self._negative_weights = balance((Role.REJECTED, 1), (Role.DISTRACTOR, 1))
        self._regions, self._region_probabilities = _list_regions(patches, searched_windows)

    def draw_mosaic(self, rng: np.random.Generator) -> Mosaic:
        canvas, side = _Canvas(self._side), self._side
        occupied = as_boxes([])
        while len(canvas.layers) < _MAX_BACKGROUND_LAYERS:
            is_empty = canvas.owners < 0
            if is_empty.mean() < 1 - _MIN_BACKGROUND_COVERAGE:
                break
            layer, boxes = self._draw_background(is_empty, rng)
            canvas.paste(layer, (0, 0, side, side), is_empty.astype(np.float32), rng)
            occupied = np.vstack([occupied, boxes])
        areas = [(canvas.owners == index).sum() for index in range(len(canvas.layers))]
        gsd = _get_fine_gsd(canvas.layers[np.argmax(areas)].patch)
        for _ in range(_PASTE_ATTEMPTS):
            occupied = np.vstack([occupied, self._paste_cut_out(canvas, occupied, gsd, rng)])
        return self._label_canvas(canvas)

    def _draw_object(
        self, weights: FloatArray, rng: np.random.Generator
    ) -> tuple[Patch, np.ndarray]:
        """Return a patch and an array of one of its objects. Zero `weights` act as equal ones."""
        index = rng.choice(len(weights), p=weights / weights.sum() if weights.any() else None)
        return self._patches[self._patch_indices[index]], self._objects[index : index + 1]

    def _draw_position(self, margin: float, rng: np.random.Generator) -> tuple[Patch, FloatArray]:
        patch, box = self._regions[rng.choice(len(self._regions), p=self._region_probabilities)]
        margins = np.minimum(margin * patch.sample.scale, patch.size / 2)
        return patch, rng.uniform(box[:2], box[2:]).clip(margins, patch.size - margins)

    def _draw_rotation(self, rng: np.random.Generator) -> FloatArray:
        return draw_rotation(rng, any_angle=rng.random() < _ANY_ANGLE_FRACTION)

    def _draw_jitter(self, rng: np.random.Generator) -> float:
        return float(np.exp(_LOG_SCALE_DEVIATION * rng.normal()))

    def _draw_background(
        self, is_empty: BoolArray, rng: np.random.Generator
    ) -> tuple[_Layer, FloatArray]:
        """Also returns the box of the object that the layer is centred on, if any."""
        side, rotation, jitter = self._side, self._draw_rotation(rng), self._draw_jitter(rng)
        if is_empty.all() and rng.random() < _OBJECT_BACKGROUND_FRACTION:
            patch, objects = self._draw_object(self._positive_weights, rng)
            polygon = objects["polygon"][0]
            linear = rotation * patch.choose_zoom(polygon, jitter)
            margin = min(float(compute_long_sides(polygon @ linear.T)), side) / 2
            position = rng.uniform(margin, side - margin, 2)
            matrix = build_matrix(linear, polygon.mean(axis=0), position)
            moved = transform_polygons(objects["polygon"], objects["is_oriented"], matrix)
            return _Layer(patch, matrix), polygons_to_boxes(moved)
        zoom = jitter * (COARSE_SCALE if rng.random() < _COARSE_BACKGROUND_FRACTION else 1)
        patch, centre = self._draw_position(side / 2 / zoom, rng)
        position = np.full(2, side / 2)
        if not is_empty.all():
            position = np.array(divmod(rng.choice(np.flatnonzero(is_empty)), side)[::-1])
        matrix = build_matrix(rotation * zoom / patch.sample.scale, centre, position)
        return _Layer(patch, matrix), as_boxes([])

    def _paste_cut_out(
        self, canvas: _Canvas, occupied: FloatArray, gsd: float | None, rng: np.random.Generator
    ) -> FloatArray:
        """Paste a positive, a negative or a random position. Returns its box, if there is room."""
        side, is_positive = self._side, rng.random() < _POSITIVE_FRACTION
        is_mined = (
            not is_positive and self._negative_weights.any() and rng.random() < _MINED_FRACTION
        )
        weights = self._negative_weights if is_mined else self._positive_weights
        patch, objects = self._draw_object(weights, rng)
        polygon, jitter = objects["polygon"][0], self._draw_jitter(rng)
        if gsd and (own_gsd := _get_fine_gsd(patch)):
            jitter *= float(np.clip(own_gsd / gsd, *_GSD_ZOOM_RANGE))
        linear = self._draw_rotation(rng) * patch.choose_zoom(polygon, jitter)
        centre = polygon.mean(axis=0)
        moved = transform_polygons(
            objects["polygon"], objects["is_oriented"], np.c_[linear, (0, 0)]
        )
        size = compute_box_sizes(polygons_to_boxes(moved))[0]
        if size.max() > side - _FEATHER:
            shrink = (side - _FEATHER) / size.max()
            linear, size = linear * shrink, size * shrink
        if not (is_positive or is_mined):
            linear = linear * patch.sample.scale
            patch, centre = self._draw_position(size.max() / 2, rng)
            linear = linear / patch.sample.scale
        size = size * rng.uniform(*_CUT_OUT_SCALES) + 2 * _FEATHER
        size = np.minimum(size.round().astype(int), side)
        corners = rng.integers(0, side - size + 1, (_POSITION_CANDIDATES, 2))
        boxes = np.hstack([corners, corners + size])
        boxes = boxes[compute_intersection(boxes[:, None], occupied[None]).sum(axis=1) == 0][:1]
        for box in boxes:
            ramps = [np.minimum(np.arange(n) + 1, n - np.arange(n)) / _FEATHER for n in size]
            alpha = np.outer(ramps[1].clip(max=1), ramps[0].clip(max=1))
            matrix = build_matrix(linear, centre, box[:2] + size / 2)
            canvas.paste(_Layer(patch, matrix), box.tolist(), alpha, rng)
        # Margins can overlap each other, but not the objects.
        return boxes + np.tile(size * 0.05 + _FEATHER / 2, 2) * (1, 1, -1, -1)

    def _label_canvas(self, canvas: _Canvas) -> Mosaic:
        stride = STRIDES[0]
        cell_owners = canvas.owners[stride // 2 :: stride, stride // 2 :: stride]
        states = np.full((self._channel_count, *cell_owners.shape), NEGATIVE, np.uint8)
        targets, box_weights = [], []
        for index, layer in enumerate(canvas.layers):
            layer_states = np.full_like(states, UNLABELLED)
            objects = _label_layer(layer, canvas.owners == index, layer_states)
            np.copyto(states, layer_states, where=cell_owners == index)
            is_quarter_turn = np.abs(layer.matrix[0, :2]).min() < 1e-6
            weights = np.where(objects["is_oriented"] | is_quarter_turn, 1, _ROTATED_BOX_WEIGHT)
            targets.append(objects)
            box_weights.append(weights * np.where(objects["is_drawn"], 1, _UNDRAWN_BOX_WEIGHT))
        return Mosaic(canvas.pixels, np.concatenate(targets), np.concatenate(box_weights), states)


def _label_layer(layer: _Layer, is_visible: BoolArray, states: np.ndarray) -> np.ndarray:
    """Write the cells' `states`, and return the objects that are targets, in canvas pixels."""
    patch, matrix = layer
    objects = patch.objects[patch.objects["role"] != Role.DISTRACTOR]
    objects["polygon"] = transform_polygons(objects["polygon"], objects["is_oriented"], matrix)
    visibility = _compute_visibility(objects["polygon"], is_visible)
    objects, visibility = objects[visibility > 0], visibility[visibility > 0]
    sides, roles = compute_long_sides(objects["polygon"]), objects["role"]
    # A part of an object that the coarse slices detect is a false positive.
    is_oversized = (roles == Role.POSITIVE) & (sides > max(1.5 * MAX_FINE_SIDE, len(is_visible)))
    is_target = (visibility >= _MIN_VISIBLE_FRACTION) & (sides >= _MIN_OBJECT_SIDE)
    is_target &= (roles != Role.IGNORED) & ~is_oversized

    areas = boxes_to_polygons(patch.area_boxes) @ matrix[:, :2].T + matrix[:, 2]
    _fill_cells(states, areas, patch.area_channels, NEGATIVE)
    for is_selected, scale, state in (
        # The edge of a rejected box can overlap a true object.
        (roles == Role.REJECTED, _REJECTED_CORE_SCALE, NEGATIVE),
        (roles == Role.POSITIVE, 1, NEGATIVE),
        ((roles != Role.REJECTED) & ~is_target & ~is_oversized, 1, NO_LOSS),
    ):
        polygons = scale_polygons(objects["polygon"][is_selected], scale)
        _fill_cells(states, polygons, objects["channel"][is_selected], state)
    return objects[is_target]


def choose_mosaic_side(patches: Sequence[Patch], multiple: int) -> int:
    """Return a side that holds three quarters of the objects, at the scales that detect them."""
    sides = [
        compute_long_sides(polygon) * patch.choose_zoom(polygon)
        for patch in patches
        for polygon in patch.objects["polygon"]
    ]
    side = np.clip(1.2 * np.percentile(sides, 75), MIN_MOSAIC_SIDE, _MAX_MOSAIC_SIDE)
    return int(np.ceil(side / multiple)) * multiple


def _list_regions(
    patches: Sequence[Patch], searched_windows: Sequence[Window]
) -> tuple[list[tuple[Patch, FloatArray]], FloatArray]:
    """Return the boxes from which background is drawn, and their probabilities.

    Most comes from searched windows and complete areas. Elsewhere, an unannotated object of the
    class would be trained on as background.
    """
    whole = [(patch, np.array([0, 0, *patch.size])) for patch in patches]
    known = [(patch, box) for patch in patches for box in patch.area_boxes]
    known += [
        (patches[window.patch_index], window.to_patch(np.array([(0, 0), window.size])).ravel())
        for window in searched_windows
    ]
    known = [(patch, clip_boxes(box, *patch.size)) for patch, box in known]
    parts = []
    for regions, fraction in ((whole, _UNSEARCHED_FRACTION), (known, 1 - _UNSEARCHED_FRACTION)):
        areas = np.array([compute_box_areas(box) for _, box in regions])
        parts.append(fraction * areas / max(areas.sum(), 1))
    weights = np.concatenate(parts)
    return whole + known, weights / weights.sum()


def _get_fine_gsd(patch: Patch) -> float | None:
    return patch.sample.gsd and patch.sample.gsd * patch.sample.scale


def _compute_visibility(polygons: FloatArray, is_visible: BoolArray) -> FloatArray:
    """The fraction of each polygon that lies on `is_visible`."""
    points = np.floor(sample_polygon_grids(polygons, 6)).astype(int).clip(-1, len(is_visible)) + 1
    return np.pad(is_visible, 1)[points[..., 1], points[..., 0]].mean(axis=1)


def _fill_cells(states: np.ndarray, polygons: FloatArray, channels: IntArray, state: int) -> None:
    cell_polygons = (polygons / STRIDES[0] - 0.5).round().astype(np.int32)
    for polygon, channel in zip(cell_polygons, channels, strict=True):
        cv2.fillConvexPoly(states[channel], polygon, state)
