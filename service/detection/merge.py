"""Non-maximum suppression of all slices' predictions, by polygon overlap."""

from collections.abc import Sequence

import numpy as np

from hsgdet.model.arrays import BoolArray, FloatArray, IntArray
from hsgdet.model.polygons import Overlaps, find_overlaps
from hsgdet.model.predictions import Predictions
from hsgdet.service.detection.stitching import stitch_fragments
from hsgdet.service.options import DEFAULT_MIN_SCORE

_SAME_CLASS_IOU = 0.45
_ANY_CLASS_IOU = 0.7
_UNKNOWN_IOU = 0.35
_COVERED_FRACTION = 0.4  # an obliquely cut fragment is a triangle, which fills half its rectangle
_PART_FRACTION = 0.85
_ADDED_PART_FRACTION = 0.5
_OVERSIZED_COVERAGE, _OVERSIZED_AREA_RATIO = 0.5, 1.5
_CONFIDENT_SCORE = 0.5
_FAINT_SCORE = 0.15
"""The scanner's default floor. A prediction under it never affects one above it."""
_MIN_PART_AREA_RATIO = 0.15
"""Under this ratio of areas, nested detections of one class can be separate objects."""


def merge_predictions(predictions: Predictions) -> Predictions:
    """Return one prediction per object, by descending score, in near-linear time.

    A prediction nested in one of another class is kept. An adapter's rows and the base network's
    do not suppress each other.
    """
    if not (is_from_adapter := predictions.is_from_adapter).any():
        return _merge_one_network(predictions)
    merged = Predictions.concatenate(
        [_merge_one_network(predictions[rows]) for rows in (~is_from_adapter, is_from_adapter)]
    )
    return merged[np.argsort(-merged.scores, kind="stable")]


def _merge_one_network(predictions: Predictions) -> Predictions:
    # Known and unknown scores have different scales, so a returned known detection goes first.
    has_priority = _mark_returned_known(predictions)
    order = np.lexsort((-predictions.scores, ~has_priority, _mark_faint(predictions)))
    ranked = predictions.drop_embeddings()[order]
    pairs = find_overlaps(ranked.polygons, min_coverage=_UNKNOWN_IOU)
    is_kept = (ranked.is_known | ~ranked.is_cut) & ~_mark_completed_fragments(ranked, pairs)
    is_duplicate = _mark_duplicate_pairs(ranked, pairs)
    kept = order[_apply_suppression(is_kept, pairs.first[is_duplicate], pairs.second[is_duplicate])]
    return stitch_fragments(predictions[kept[np.argsort(-predictions.scores[kept], kind="stable")]])


def suppress_nested_polygons(
    polygons: Sequence[FloatArray] | FloatArray, classes: Sequence[int] | IntArray
) -> list[int]:
    """Return the indices that neither contain nor lie in an earlier polygon of the same class.

    `polygons` must be sorted by descending score.
    """
    if not len(polygons):
        return []
    pairs = find_overlaps(np.array(polygons), min_coverage=_ADDED_PART_FRACTION)
    class_ids = np.array(classes)
    is_duplicate = np.maximum(pairs.first_coverage, pairs.second_coverage) > _ADDED_PART_FRACTION
    is_duplicate &= class_ids[pairs.first] == class_ids[pairs.second]
    is_kept = _apply_suppression(
        np.ones(len(polygons), bool), pairs.first[is_duplicate], pairs.second[is_duplicate]
    )
    return np.flatnonzero(is_kept).tolist()


def _mark_returned_known(predictions: Predictions) -> BoolArray:
    return predictions.is_known & (predictions.scores >= DEFAULT_MIN_SCORE)


def _mark_faint(predictions: Predictions) -> BoolArray:
    return np.asarray(np.maximum(predictions.objectness, predictions.scores) < _FAINT_SCORE)


def _mark_completed_fragments(predictions: Predictions, pairs: Overlaps) -> BoolArray:
    """Mark fragments covered by an uncut detection of their class with over half their score."""
    is_completed, is_cut, scores = (
        np.zeros(len(predictions), bool),
        predictions.is_cut,
        predictions.scores,
    )
    if not is_cut.any():
        return is_completed
    is_same_class = predictions.have_same_class(pairs.first, pairs.second)
    is_faint = _mark_faint(predictions)
    for uncut, fragment, coverage in (
        (pairs.first, pairs.second, pairs.second_coverage),
        (pairs.second, pairs.first, pairs.first_coverage),
    ):
        completes = (
            is_same_class & is_cut[fragment] & ~is_cut[uncut] & (coverage > _COVERED_FRACTION)
        )
        completes &= is_faint[fragment] | ~is_faint[uncut]
        is_completed[fragment[completes & (scores[uncut] > 0.5 * scores[fragment])]] = True
    return is_completed


def _mark_duplicate_pairs(predictions: Predictions, pairs: Overlaps) -> BoolArray:
    """Mark the pairs in which `first` suppresses `second`."""
    first, second, iou = pairs.first, pairs.second, pairs.iou
    scores, is_known = predictions.scores, predictions.is_known
    is_confident = is_known & (scores >= _CONFIDENT_SCORE) & ~predictions.is_cut
    is_weaker_unknown = ~is_known[second] & (scores[second] <= scores[first])
    across_classes = iou > np.where(is_weaker_unknown, _UNKNOWN_IOU, _ANY_CLASS_IOU)

    first_areas, second_areas = pairs.first_areas, pairs.second_areas
    is_separate = is_confident[second] & (second_areas <= _MIN_PART_AREA_RATIO * first_areas)
    is_part = (pairs.second_coverage > _PART_FRACTION) & ~is_separate
    # The coarse pass can put one box over several objects that the fine pass separates.
    is_oversized = is_confident[first] & (pairs.first_coverage > _OVERSIZED_COVERAGE)
    is_returned = _mark_returned_known(predictions) & ~predictions.is_cut
    is_oversized |= is_returned[first] & (pairs.first_coverage > _PART_FRACTION)
    is_oversized &= second_areas > _OVERSIZED_AREA_RATIO * first_areas
    is_oversized &= first_areas > _MIN_PART_AREA_RATIO * second_areas
    return np.where(
        predictions.have_same_class(first, second),
        (iou > _SAME_CLASS_IOU) | is_part | is_oversized,
        across_classes & ~is_confident[second],
    )


def _apply_suppression(is_kept: BoolArray, suppressors: IntArray, targets: IntArray) -> BoolArray:
    flags = is_kept.tolist()
    for suppressor, target in zip(suppressors.tolist(), targets.tolist(), strict=True):
        if flags[suppressor]:
            flags[target] = False
    return np.array(flags, bool)
