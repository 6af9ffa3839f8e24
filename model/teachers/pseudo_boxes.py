"""Merge and filter the teachers' proposals into pseudo-boxes."""

from collections.abc import Sequence

import numpy as np

from hsgdet.model.arrays import BoolArray, FloatArray, IntArray
from hsgdet.model.boxes import (
    MIN_PART_AREA_FRACTION,
    compute_box_areas,
    compute_box_sizes,
    compute_intersection,
    compute_pairwise_iou,
    suppress_overlaps,
)
from hsgdet.model.teachers.interface import Proposals

_AGREEMENT_IOU = 0.5
_MAX_LABEL_IOU = 0.3
_MIN_SIDE = 5
_MIN_CONFIDENCE = 0.25
_INSIDE_FRACTION = 0.8


def merge_proposals(by_teacher: Sequence[Proposals]) -> Proposals:
    """Merge proposals that are scored by confidence. Overlapping scores combine by noisy-OR."""
    empty = Proposals(np.zeros((0, 4, 2), np.float32), np.zeros(0, np.float32), np.zeros(0, bool))
    joined = Proposals._make(map(np.concatenate, zip(empty, *by_teacher, strict=True)))
    merged = joined.select_rows(suppress_overlaps(joined.boxes, joined.scores, _AGREEMENT_IOU))
    is_overlapping = compute_pairwise_iou(merged.boxes, joined.boxes) > _AGREEMENT_IOU
    confidence = np.maximum(merged.scores, 1 - (1 - is_overlapping * joined.scores).prod(axis=1))
    return merged._replace(scores=confidence.astype(np.float32))


def select_pseudo_boxes(
    boxes: FloatArray, confidence: FloatArray, labelled_boxes: FloatArray
) -> IntArray:
    """Return the confident rows that duplicate neither a label nor a higher-scoring row."""
    is_usable = (confidence > _MIN_CONFIDENCE) & (compute_box_sizes(boxes).min(axis=1) >= _MIN_SIDE)
    is_usable &= compute_pairwise_iou(boxes, labelled_boxes).max(axis=1, initial=0) < _MAX_LABEL_IOU
    is_usable &= ~_find_parts(boxes, labelled_boxes).any(axis=1)
    is_usable &= ~_find_parts(labelled_boxes, boxes).any(axis=0)
    rows = np.flatnonzero(is_usable)
    is_better = confidence[rows][None] > confidence[rows][:, None]
    is_nested = _find_parts(boxes[rows], boxes[rows])
    is_duplicate = compute_pairwise_iou(boxes[rows], boxes[rows]) > _AGREEMENT_IOU
    return rows[~((is_nested | is_nested.T | is_duplicate) & is_better).any(axis=1)]


def _find_parts(inner: FloatArray, outer: FloatArray) -> BoolArray:
    """Mark (inner, outer) part-whole pairs. A far smaller box is a separate object."""
    areas = compute_box_areas(inner)[:, None]
    is_inside = compute_intersection(inner[:, None], outer[None]) > _INSIDE_FRACTION * areas
    return is_inside & (areas > MIN_PART_AREA_FRACTION * compute_box_areas(outer))
