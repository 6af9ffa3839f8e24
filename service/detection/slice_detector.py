"""Detect objects in one slice."""

from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace
from functools import partial

import numpy as np

from hsgdet.model.adapter.weights import Adapter
from hsgdet.model.arrays import FloatArray, ImageArray
from hsgdet.model.boxes import as_boxes, compute_box_sizes, compute_intersection
from hsgdet.model.config import ModelConfig
from hsgdet.model.image_ops import pad_to_multiple
from hsgdet.model.polygons import clip_polygons
from hsgdet.model.postprocess import OutputDecoder, decode_adapter_predictions, decode_predictions
from hsgdet.model.predictions import Predictions
from hsgdet.model.runtime.interface import RawOutputs
from hsgdet.service.detection.merge import merge_predictions
from hsgdet.service.detection.tiling import Slice, plan_quarters
from hsgdet.service.inference.batcher import SliceRunner

SCORE_FLOOR = 0.01
_MIN_BOX_SIDE = 2
_CROWDED_SCORE = 0.35
_CROWDED_FRACTION = 0.5
_MIN_CROWDED_SIDE = 256
_PREDICTED_CROWDED_FRACTION = 0.65  # `_CROWDED_FRACTION`, with a margin for the prediction's error


class SliceDetector:
    def __init__(
        self,
        batcher: SliceRunner,
        config: ModelConfig,
        decode_outputs: OutputDecoder = decode_predictions,
        adapter: Adapter | None = None,
    ) -> None:
        self._adapter = adapter
        self._batcher = batcher
        self._config = config
        self._decode_outputs = decode_outputs
        self.max_in_flight = batcher.concurrency + 1
        """The number of queued slices that saturates the runtime."""

    def submit_slice(self, pixels: ImageArray, image_slice: Slice) -> Callable[[], Predictions]:
        """Queue a slice's pixels. The result blocks for unmerged predictions in slice pixels."""
        future = self._batcher.submit(
            pad_to_multiple(pixels, self._config.side_multiple), self._adapter
        )
        return partial(self._collect_predictions, future, pixels, image_slice)

    def _collect_predictions(
        self, future: Future[RawOutputs], pixels: ImageArray, image_slice: Slice
    ) -> Predictions:
        parts = [self._decode_outputs(future.result(), self._config.taxonomy)]
        if self._adapter:
            parts.append(decode_adapter_predictions(future.result(), self._adapter))
        parts = [clip_and_filter_predictions(part, image_slice) for part in parts]
        crowds = [self._find_crowded_boxes(part, image_slice) for part in parts]
        is_crowded = np.array([boxes is not None for boxes in crowds])
        if is_crowded.any():
            # Only a crowded network gains rows, so an adapter never changes the base network's.
            boxes = _merge_confident_boxes(parts[0]) if crowds[0] is None else crowds[0]
            quarters = self._detect_in_quarters(pixels, boxes)
            parts += [rows[is_crowded[rows.is_from_adapter.astype(int)]] for rows in quarters]
        return resolve_slice_edges(Predictions.concatenate(parts), image_slice)

    def _find_crowded_boxes(
        self, predictions: Predictions, image_slice: Slice
    ) -> FloatArray | None:
        """Return the merged confident boxes if objects may outnumber the queries, or else None."""
        max_count = _CROWDED_FRACTION * self._config.queries
        confident_count = np.count_nonzero(predictions.scores > _CROWDED_SCORE)
        if confident_count <= max_count or not _is_divisible(image_slice):
            return None
        boxes = _merge_confident_boxes(predictions)
        return boxes if len(boxes) > max_count else None

    def _detect_in_quarters(self, pixels: ImageArray, boxes: FloatArray) -> list[Predictions]:
        """Search the quarters of a slice, in which the base network has detected `boxes`.

        The quarter with the most `boxes` goes first, and shows what fraction of the objects they
        are. A quarter that this predicts to be crowded is subdivided with no pass of its own.
        """
        quarters = plan_quarters(pixels.shape[1], pixels.shape[0])
        box_counts = [
            int(np.count_nonzero(compute_intersection(boxes, as_boxes(q.bounds)))) for q in quarters
        ]
        densest = quarters[np.argmax(box_counts)]
        densest_rows = self.submit_slice(densest.crop_image(pixels), densest)()
        object_count = len(_merge_confident_boxes(densest_rows[~densest_rows.is_from_adapter]))
        objects_per_box = object_count / max(*box_counts, 1)
        max_count = _PREDICTED_CROWDED_FRACTION * self._config.queries

        def submit_quarter(quarter: Slice, box_count: int) -> Callable[[], Predictions]:
            if quarter is densest:
                return lambda: densest_rows
            crop = quarter.crop_image(pixels)
            if not (_is_divisible(quarter) and box_count * objects_per_box > max_count):
                return self.submit_slice(crop, quarter)
            parts = plan_quarters(quarter.width, quarter.height)
            collectors = [self.submit_slice(part.crop_image(crop), part) for part in parts]
            return lambda: resolve_slice_edges(
                Predictions.concatenate(_collect_quarters(parts, collectors)), quarter
            )

        return _collect_quarters(quarters, list(map(submit_quarter, quarters, box_counts)))


def _collect_quarters(
    quarters: list[Slice], collectors: list[Callable[[], Predictions]]
) -> list[Predictions]:
    """Return each quarter's predictions in the pixels of the whole."""
    return [
        replace(
            predictions := collect(),
            polygons=predictions.polygons + np.array([quarter.left, quarter.top]),
        )
        for quarter, collect in zip(quarters, collectors, strict=True)
    ]


def _is_divisible(image_slice: Slice) -> bool:
    return max(image_slice.width, image_slice.height) > _MIN_CROWDED_SIDE


def _merge_confident_boxes(predictions: Predictions) -> FloatArray:
    confident = predictions.drop_embeddings()[predictions.scores > _CROWDED_SCORE]
    return merge_predictions(confident).boxes


def clip_and_filter_predictions(predictions: Predictions, image_slice: Slice) -> Predictions:
    """Clip polygons to the slice, then apply `SCORE_FLOOR` and `_MIN_BOX_SIDE`."""
    polygons = clip_polygons(predictions.polygons, image_slice.width, image_slice.height)
    predictions = replace(predictions, polygons=polygons)
    min_sides = compute_box_sizes(predictions.boxes).min(axis=1)
    return predictions[(predictions.scores >= SCORE_FLOOR) & (min_sides >= _MIN_BOX_SIDE)]


def resolve_slice_edges(predictions: Predictions, image_slice: Slice) -> Predictions:
    """Drop predictions in the overlap margin, and mark the sides that an interior edge cuts."""
    if (image_slice.width, image_slice.height) == image_slice.frame_size:
        return predictions
    predictions = predictions[~image_slice.compute_overlap_margin_mask(predictions.boxes)]
    cut_sides = predictions.cut_sides | image_slice.mark_cut_sides(predictions.boxes)
    return replace(predictions, cut_sides=cut_sides)
