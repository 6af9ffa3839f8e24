"""Join the fragments of a known object that no slice, fine or coarse, detected whole."""

from dataclasses import replace

import cv2
import numpy as np

from hsgdet.model.arrays import FloatArray
from hsgdet.model.polygons import compute_polygon_areas, find_overlaps
from hsgdet.model.predictions import Predictions
from hsgdet.service.options import DEFAULT_MIN_SCORE

_MIN_COVERAGE = 0.05
_MAX_AREA_GROWTH = 1.3


def stitch_fragments(predictions: Predictions) -> Predictions:
    """Extend each fragment over its lower-scoring continuations. The input is sorted by score.

    Two fragments are joined if they have one class, are cut on opposite sides, overlap, and
    have a bounding rectangle of at most `_MAX_AREA_GROWTH` times the area of their union.
    """
    rows = np.flatnonzero(predictions.is_cut & (predictions.scores >= DEFAULT_MIN_SCORE))
    if len(rows) < 2:
        return predictions
    pairs = find_overlaps(predictions.polygons[rows], min_coverage=_MIN_COVERAGE)
    first, second = rows[pairs.first], rows[pairs.second]
    opposite_sides = np.roll(predictions.cut_sides[second], 2, axis=1)
    is_candidate = (predictions.cut_sides[first] & opposite_sides).any(axis=1)
    is_candidate &= predictions.have_same_class(first, second)
    is_candidate &= np.maximum(pairs.first_coverage, pairs.second_coverage) > _MIN_COVERAGE
    union_areas = pairs.first_areas + pairs.second_areas - pairs.shared_areas

    polygons, cut_sides = predictions.polygons.copy(), predictions.cut_sides.copy()
    owners = np.arange(len(predictions))
    for index in np.flatnonzero(is_candidate):
        pair = [first[index], second[index]]
        [area] = compute_polygon_areas(_fit_rectangle(predictions.polygons[pair])[None])
        if area <= _MAX_AREA_GROWTH * union_areas[index]:
            owner, absorbed = sorted(owners[pair])
            polygons[owner] = _fit_rectangle(polygons[[owner, absorbed]])
            cut_sides[owner] |= cut_sides[absorbed]
            owners[owners == absorbed] = owner
    stitched = replace(predictions, polygons=polygons, cut_sides=cut_sides)
    return stitched[owners == np.arange(len(predictions))]


def _fit_rectangle(polygons: FloatArray) -> FloatArray:
    """The (4, 2) corners of the minimum-area rectangle around all of `polygons`."""
    points = polygons.reshape(-1, 2)
    origin = points.min(axis=0)  # OpenCV computes in float32
    return cv2.boxPoints(cv2.minAreaRect((points - origin).astype(np.float32))) + origin
