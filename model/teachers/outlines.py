"""Fit a bounding rectangle to a region's outline."""

from collections.abc import Sequence

import cv2
import numpy as np

from hsgdet.model.arrays import FloatArray
from hsgdet.model.boxes import as_boxes, boxes_to_polygons
from hsgdet.model.teachers.interface import Proposals

_MAX_ROUND_ASPECT = 1.3
_MAX_ROUND_FILL = 0.86  # a disc fills 0.785 of its square


def build_hull_proposals(hulls: Sequence[FloatArray], scores: Sequence[float]) -> Proposals:
    """Fit a rectangle to each of `hulls`, whose points are pixel indices."""
    fitted = [fit_polygon(hull, margin=1.5) for hull in hulls]
    return Proposals(
        np.array([polygon for polygon, _ in fitted], np.float32).reshape(-1, 4, 2) + 0.5,
        np.array(scores, np.float32),
        np.array([is_oriented for _, is_oriented in fitted], bool),
    )


def fit_polygon(hull: FloatArray, margin: float) -> tuple[FloatArray, bool]:
    """The (4, 2) rectangle around a convex hull, and whether it is oriented.

    A round region has no direction, so it gets its upright box.
    """
    centre, sides, angle = cv2.minAreaRect(hull)
    short, long = sorted(sides)
    if (
        long <= _MAX_ROUND_ASPECT * short
        and cv2.contourArea(hull) <= _MAX_ROUND_FILL * short * long
    ):
        points = hull.reshape(-1, 2)
        box = as_boxes([points.min(axis=0) - margin, points.max(axis=0) + margin])
        return boxes_to_polygons(box)[0], False
    padded_sides = tuple(np.add(sides, 2 * margin).tolist())
    return np.asarray(cv2.boxPoints((centre, padded_sides, angle))), True
