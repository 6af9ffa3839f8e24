"""Turn detections in the user's imagery into pseudo-labels, ignored areas and hard negatives."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from hsgdet.model.adapter.calibration import compute_appearance_logits
from hsgdet.model.adapter.networks import Detections
from hsgdet.model.adapter.patches import OBJECT_DTYPE, Patch, Role
from hsgdet.model.adapter.windows import Window
from hsgdet.model.arrays import BoolArray, FloatArray
from hsgdet.model.boxes import polygons_to_boxes, suppress_overlaps
from hsgdet.model.polygons import find_overlaps

_MIN_SCORE = 0.08
_MIN_SIMILAR_SCORE = 0.13
_MIN_SIMILAR_LOGIT = -0.5
_MIN_IGNORED_SCORE = 0.33
_MIN_PSEUDO_SCORE = 0.45
_MAX_IOU = 0.2
_MAX_ANNOTATION_COVERAGE = 0.3


def add_mined_objects(
    patches: Sequence[Patch],
    windows: Sequence[Window],
    detections: Sequence[Detections],
    appearance_weights: FloatArray,
    has_teacher: BoolArray,
    is_fitted: BoolArray,
) -> list[Patch]:
    """Return `patches` with the unannotated `detections` of each window as further objects.

    Args:
        has_teacher: marks the channels that get distractors only; a teacher labels those.
        is_fitted: false for a channel that still has the objectness logit, so that only its
            appearance term tells whether a detection is of the class.
    """
    by_patch = defaultdict(list)
    for window, found in zip(windows, detections, strict=True):
        by_patch[window.patch_index].append(
            found._replace(polygons=window.to_patch(found.polygons))
        )
    mined = list(patches)
    for index, parts in by_patch.items():
        patch, found = (
            patches[index],
            Detections.concatenate(parts),
        )
        objects = _assign_roles(
            patch, _select_unannotated(patch, found), appearance_weights, has_teacher, is_fitted
        )
        mined[index] = replace(patch, objects=np.concatenate([patch.objects, objects]))
    return mined


def _select_unannotated(patch: Patch, found: Detections) -> Detections:
    found = found.select_rows(np.flatnonzero(found.scores > _MIN_SCORE))
    rows = suppress_overlaps(polygons_to_boxes(found.polygons), found.scores, _MAX_IOU)
    pairs = find_overlaps(found.polygons[rows], patch.objects["polygon"], _MAX_ANNOTATION_COVERAGE)
    coverage = np.maximum(pairs.first_coverage, pairs.second_coverage)
    return found.select_rows(np.delete(rows, pairs.first[coverage > _MAX_ANNOTATION_COVERAGE]))


def _assign_roles(
    patch: Patch,
    found: Detections,
    appearance_weights: FloatArray,
    has_teacher: BoolArray,
    is_fitted: BoolArray,
) -> np.ndarray:
    polygons, scores, channels, embeddings = found
    appearance_logits = compute_appearance_logits(embeddings, appearance_weights[channels])
    objects = np.zeros(len(scores), OBJECT_DTYPE)
    objects["polygon"], objects["channel"], objects["key"] = polygons, channels, -1
    objects["rate"] = np.minimum(scores / _MIN_PSEUDO_SCORE, 1) ** 3
    is_labelled = has_teacher[channels] | patch.mark_complete(polygons.mean(axis=1), channels)
    is_similar = (appearance_logits > _MIN_SIMILAR_LOGIT) & (scores > _MIN_SIMILAR_SCORE)
    fitted_scores = scores * is_fitted[channels]
    is_likely = is_similar | (fitted_scores > _MIN_IGNORED_SCORE)
    objects["role"] = np.select(
        [is_labelled, fitted_scores > _MIN_PSEUDO_SCORE, is_likely],
        [Role.DISTRACTOR, Role.PSEUDO, Role.IGNORED],
        Role.DISTRACTOR,
    )
    return objects
