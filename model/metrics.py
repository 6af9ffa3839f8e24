"""Average precision: upright and oriented, at one IoU, with no cap on detections."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from hsgdet.model.arrays import BoolArray, FloatArray, IntArray
from hsgdet.model.boxes import boxes_to_polygons, polygons_to_boxes
from hsgdet.model.data.images import LabelledImage
from hsgdet.model.polygons import Overlaps, find_overlaps

MIN_IOU = 0.5


class ScoredBoxes(NamedTuple):
    """The detections of one image."""

    boxes: FloatArray
    scores: FloatArray
    labels: Sequence[str]
    corners: FloatArray | None = None
    """(n, 4, 2), if the detections are oriented."""

    @classmethod
    def from_polygons(
        cls, polygons: FloatArray, scores: FloatArray, labels: Sequence[str]
    ) -> "ScoredBoxes":
        polygons = np.asarray(polygons, np.float32).reshape(-1, 4, 2)
        return cls(polygons_to_boxes(polygons), scores, labels, polygons)

    @classmethod
    def concatenate(cls, parts: Sequence["ScoredBoxes"]) -> "ScoredBoxes":
        return cls.from_polygons(
            np.concatenate([part.polygons for part in parts]),
            np.concatenate([part.scores for part in parts]),
            [label for part in parts for label in part.labels],
        )

    @property
    def polygons(self) -> FloatArray:
        return boxes_to_polygons(self.boxes) if self.corners is None else self.corners

    def select_rows(self, rows: IntArray) -> "ScoredBoxes":
        corners = None if self.corners is None else self.corners[rows]
        labels = [self.labels[row] for row in rows.tolist()]
        return ScoredBoxes(self.boxes[rows], self.scores[rows], labels, corners)

    def select_best(self, count: int) -> "ScoredBoxes":
        return self.select_rows(np.argsort(-self.scores, kind="stable")[:count])

    def select_best_per_tile(self, count: int, tile_size: int) -> "ScoredBoxes":
        """The `count` best in each cell of a grid of `tile_size` pixels, by box centre."""
        columns, rows = ((self.boxes[:, :2] + self.boxes[:, 2:]) / 2 // tile_size).astype(int).T
        cells = rows * (columns.max(initial=0) + 1) + columns
        order = np.lexsort((-self.scores, cells))
        ranks = np.arange(len(order)) - np.searchsorted(cells[order], cells[order])
        return self.select_rows(order[ranks < count])


class Ranking(NamedTuple):
    """One class's detections in all images, best first."""

    scores: FloatArray
    hits: BoolArray
    sources: IntArray  # (n, 2): the image, and the row among its predictions
    object_count: int


def find_box_overlaps(boxes: FloatArray, others: FloatArray, min_iou: float) -> Overlaps:
    """The pairs of upright boxes whose IoU is at least `min_iou`."""
    pairs = find_overlaps(boxes_to_polygons(boxes), boxes_to_polygons(others), min_iou)
    return pairs.select_pairs(pairs.iou >= min_iou)


def mark_overlapping_boxes(boxes: FloatArray, others: FloatArray) -> BoolArray:
    """Mark the boxes that have an IoU of at least `MIN_IOU` with any of `others`."""
    return np.isin(np.arange(len(boxes)), find_box_overlaps(boxes, others, MIN_IOU).first)


def match_truth(
    boxes: FloatArray, scores: FloatArray, truth: FloatArray, min_iou: float
) -> BoolArray:
    """Mark the true positives: by descending score, each takes its best unmatched true box."""
    pairs = find_box_overlaps(boxes, truth, min_iou)
    order = np.lexsort((pairs.second, -pairs.iou, pairs.first, -scores[pairs.first]))
    hits, is_matched = np.zeros(len(boxes), bool), np.zeros(len(truth), bool)
    for row, truth_row in zip(pairs.first[order], pairs.second[order], strict=True):
        if not (hits[row] or is_matched[truth_row]):
            hits[row] = is_matched[truth_row] = True
    return hits


def match_oriented_truth(
    polygons: FloatArray, scores: FloatArray, truth: FloatArray, is_difficult: BoolArray
) -> tuple[BoolArray, BoolArray]:
    """Mark the true positives and the ignored detections, as DOTA's task 1 defines them.

    A detection is assigned to the true polygon of highest IoU, if that exceeds `MIN_IOU`, even
    if it is already matched. It is ignored if that polygon is difficult. Of the detections
    assigned to any other, only the best-scoring is a true positive.
    """
    pairs = find_overlaps(polygons, truth, MIN_IOU)
    best = pairs.find_best_pairs()
    best = best[pairs.iou[best] > MIN_IOU]
    best = best[np.argsort(-scores[pairs.first[best]], kind="stable")]
    rows, truth_rows = pairs.first[best], pairs.second[best]
    hits, is_ignored = np.zeros((2, len(polygons)), bool)
    hits[rows[np.unique(truth_rows, return_index=True)[1]]] = True
    is_ignored[rows] = is_difficult[truth_rows]
    return hits & ~is_ignored, is_ignored


def compute_average_precision(scores: FloatArray, hits: BoolArray, object_count: int) -> float:
    """All-point: the area under the precision envelope."""
    return float(_interpolate_precisions(scores, hits).sum() / object_count)


def compute_voc07_average_precision(
    scores: FloatArray, hits: BoolArray, object_count: int
) -> float:
    """The mean of the precision envelope at recall 0, 0.1, ..., 1, which DOTA reports."""
    precisions = _interpolate_precisions(scores, hits)
    required_hits = np.maximum(-(-np.arange(11) * object_count // 10), 1)
    return float(precisions[required_hits[required_hits <= len(precisions)] - 1].sum() / 11)


def rank_class(
    images: Sequence[LabelledImage],
    predictions: Sequence[ScoredBoxes],
    name: str,
    oriented: bool = False,
) -> Ranking:
    """Rank the detections of `name` in images that label it, except on difficult objects.

    Args:
        oriented: match polygons by `match_oriented_truth`, not envelopes by `match_truth`.
    """
    empty = np.zeros(0), np.zeros(0, bool), np.zeros((0, 2), int)
    parts: list[tuple[FloatArray, BoolArray, IntArray]] = [empty]
    object_count = 0
    for index, (image, predicted) in enumerate(zip(images, predictions, strict=True)):
        if name not in image.labelled_classes:
            continue
        truth = image.select_labels([label == name for label in image.labels])
        is_difficult = np.isin(np.arange(len(truth.labels)), list(truth.difficult))
        rows = np.flatnonzero([label == name for label in predicted.labels])
        boxes, scores = predicted.boxes[rows], predicted.scores[rows]
        if oriented:
            polygons = predicted.polygons[rows]
            hits, is_ignored = match_oriented_truth(polygons, scores, truth.polygons, is_difficult)
        else:
            hits = match_truth(boxes, scores, truth.boxes[~is_difficult], MIN_IOU)
            is_ignored = ~hits & mark_overlapping_boxes(boxes, truth.boxes[is_difficult])
        sources = np.column_stack([np.full_like(rows, index), rows])
        parts.append((scores[~is_ignored], hits[~is_ignored], sources[~is_ignored]))
        object_count += int((~is_difficult).sum())
    scores, hits, sources = map(np.concatenate, zip(*parts, strict=True))
    order = np.argsort(-scores, kind="stable")
    return Ranking(scores[order], hits[order], sources[order], object_count)


def list_scored_classes(images: Sequence[LabelledImage]) -> list[str]:
    """Return the classes with a non-difficult box in an image that labels them fully."""
    rows = ((image, row, name) for image in images for row, name in enumerate(image.labels))
    return sorted(
        {n for image, row, n in rows if row not in image.difficult and n in image.labelled_classes}
    )


def rank_classes(
    images: Sequence[LabelledImage], predictions: Sequence[ScoredBoxes], oriented: bool = False
) -> dict[str, Ranking]:
    return {
        name: rank_class(images, predictions, name, oriented)
        for name in list_scored_classes(images)
    }


def compute_class_average_precisions(
    images: Sequence[LabelledImage], predictions: Sequence[ScoredBoxes]
) -> dict[str, float]:
    rankings = rank_classes(images, predictions)
    return {
        name: compute_average_precision(r.scores, r.hits, r.object_count)
        for name, r in rankings.items()
    }


def _interpolate_precisions(scores: FloatArray, hits: BoolArray) -> FloatArray:
    """For each true positive, best first: the highest precision at that recall or above."""
    hits = hits[np.argsort(-scores, kind="stable")]
    precision = np.cumsum(hits) / np.arange(1, len(hits) + 1)
    return np.maximum.accumulate(precision[::-1])[::-1][hits]
