"""Scan a scene of any size row by row, keeping only unfinalized predictions in memory."""

import math
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal, NamedTuple

import numpy as np
import shapely

from hsgdet.model.arrays import BoolArray, ImageArray
from hsgdet.model.boxes import boxes_to_polygons
from hsgdet.model.imagery.area import footprint_to_geometry
from hsgdet.model.imagery.errors import ImageError, NotGeoreferencedError
from hsgdet.model.imagery.scene import Scene
from hsgdet.model.polygons import sample_polygon_grids
from hsgdet.model.predictions import Predictions
from hsgdet.service.detection.merge import merge_predictions
from hsgdet.service.detection.scene_slices import SceneSlice, plan_scene_slices
from hsgdet.service.detection.slice_detector import SliceDetector
from hsgdet.service.detection.tiling import MAX_SLICE_SIDE
from hsgdet.service.monitoring.process_metrics import Stage

SliceOutcome = Literal["searched", "skipped", "failed"]
_MIN_VALID_FRACTION_KNOWN = 0.5
_MIN_VALID_FRACTION_UNKNOWN = 0.9  # nodata corners cause false unknowns, but rarely false knowns
_MASK_SAMPLES_PER_SIDE = 16


@dataclass(frozen=True)
class ScanStep:
    """The outcome of one slice."""

    outcome: SliceOutcome
    final_predictions: Predictions | None
    """At the end of a row: the merged predictions that no later slice can change, by score."""
    scene_slice: SceneSlice
    valid: BoolArray | None
    """The slice's mask, if it was searched."""
    pixels: ImageArray | None = None
    """The network's input, if the slice was searched."""


class _SubmittedSlice(NamedTuple):
    outcome: SliceOutcome
    valid: BoolArray | None = None
    collect: Callable[[], Predictions] = Predictions.empty
    pixels: ImageArray | None = None


@dataclass(frozen=True)
class SceneScanner:
    detector: SliceDetector
    scene: Scene
    min_score: float = 0
    area: shapely.Geometry | None = None
    tolerate_read_errors: bool = False
    time_stage: Callable[[Stage], AbstractContextManager[object]] = nullcontext

    def iter_steps(self, completed_count: int = 0) -> Iterator[ScanStep]:
        """Yield a step for each slice after the first `completed_count`, which must end a row.

        Raises:
            ImageError: a slice cannot be read, and `tolerate_read_errors` is false.
        """
        if self.area is not None and not self.scene.is_georeferenced:
            raise NotGeoreferencedError
        scene_slices = plan_scene_slices(self.scene)
        frontiers = [scene_slice.bounds[1] for scene_slice in scene_slices] + [math.inf]
        # Recompute the predictions that were not final when an earlier scan stopped.
        resume_top = frontiers[completed_count] - MAX_SLICE_SIDE / self.scene.scale[1]
        pending_indices = [
            i
            for i, scene_slice in enumerate(scene_slices)
            if i >= completed_count or scene_slice.bounds[3] > resume_top
        ]
        pending_predictions = [Predictions.empty()]
        for index, (submitted, predictions) in zip(
            pending_indices,
            self._detect_slices([scene_slices[i] for i in pending_indices]),
            strict=True,
        ):
            pending_predictions.append(predictions)
            final_predictions = None
            if frontiers[index + 1] > frontiers[index]:
                with self.time_stage("merge"):
                    merged = merge_predictions(Predictions.concatenate(pending_predictions))
                is_final = merged.boxes[:, 3] < frontiers[index + 1]
                pending_predictions = [merged[~is_final]]
                final_predictions = self._filter_by_area(
                    merged[is_final & (merged.boxes[:, 3] >= frontiers[completed_count])]
                )
            if index >= completed_count:
                yield ScanStep(
                    submitted.outcome,
                    final_predictions,
                    scene_slices[index],
                    submitted.valid,
                    submitted.pixels,
                )

    def collect_predictions(self) -> Predictions:
        return Predictions.concatenate(
            [
                step.final_predictions
                for step in self.iter_steps()
                if step.final_predictions is not None
            ]
        )

    def _detect_slices(
        self, scene_slices: list[SceneSlice]
    ) -> Iterator[tuple[_SubmittedSlice, Predictions]]:
        """Keep at most `max_in_flight` slices queued, so that a scene cannot starve requests."""
        running: deque[_SubmittedSlice] = deque()
        for count, scene_slice in enumerate(scene_slices, 1):
            with self.time_stage("read"):
                running.append(self._submit_slice(scene_slice))
            while len(running) >= (
                1 if count == len(scene_slices) else self.detector.max_in_flight
            ):
                submitted = running.popleft()
                with self.time_stage("merge"):
                    predictions = submitted.collect()
                yield submitted, predictions

    def _submit_slice(self, scene_slice: SceneSlice) -> _SubmittedSlice:
        if self._is_outside_area(scene_slice):
            return _SubmittedSlice("skipped")
        try:
            pixels, valid = self.scene.read(
                scene_slice.bounds, scene_slice.image_slice.width, scene_slice.image_slice.height
            )
        except ImageError:
            if not self.tolerate_read_errors:
                raise
            return _SubmittedSlice("failed")
        if (pixels[0, 1:] == pixels[0, :-1]).all() and (pixels == pixels[0]).all():
            return _SubmittedSlice("skipped")
        collect = self.detector.submit_slice(pixels, scene_slice.image_slice)
        return _SubmittedSlice(
            "searched",
            valid,
            partial(self._collect_in_scene_pixels, collect, scene_slice, valid),
            pixels,
        )

    def _collect_in_scene_pixels(
        self, collect: Callable[[], Predictions], scene_slice: SceneSlice, valid: BoolArray
    ) -> Predictions:
        predictions = collect()
        is_kept = np.maximum(predictions.objectness, predictions.scores) >= self.min_score
        is_kept &= scene_slice.mark_owned_predictions(predictions)
        if not valid.all():
            is_kept &= _mark_on_valid_pixels(predictions, valid)
        predictions = predictions[is_kept]
        return replace(predictions, polygons=scene_slice.to_scene(predictions.polygons))

    def _is_outside_area(self, scene_slice: SceneSlice) -> bool:
        corners = (
            self.scene.to_lon_lat(boxes_to_polygons(np.array([scene_slice.bounds]))[0])
            if self.area
            else None
        )
        return corners is not None and not shapely.intersects(
            self.area, footprint_to_geometry(corners)
        )

    def _filter_by_area(self, predictions: Predictions) -> Predictions:
        centres = self.scene.to_lon_lat(predictions.polygons.mean(axis=1)) if self.area else None
        return (
            predictions
            if centres is None
            else predictions[shapely.intersects_xy(self.area, centres)]
        )


def _mark_on_valid_pixels(predictions: Predictions, valid: BoolArray) -> BoolArray:
    points = sample_polygon_grids(predictions.polygons, _MASK_SAMPLES_PER_SIDE).astype(int)
    x, y = np.minimum(points, np.array(valid.shape[::-1]) - 1).T
    fractions = valid[y, x].mean(axis=0)
    return fractions > np.where(
        predictions.is_known, _MIN_VALID_FRACTION_KNOWN, _MIN_VALID_FRACTION_UNKNOWN
    )
