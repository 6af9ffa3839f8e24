"""Class-agnostic boxes from centre-surround contrast: good on tree crowns and roof equipment."""

from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, NamedTuple

import cv2
import numpy as np

from hsgdet.model.arrays import FloatArray, ImageArray, IntArray
from hsgdet.model.boxes import suppress_overlaps
from hsgdet.model.teachers.interface import Proposals
from hsgdet.model.teachers.outlines import build_hull_proposals

_MIDPOINT_SCORE = 2.1  # about half of the boxes with this score lie on an object
# Each scale is searched in a copy of the image in which its blobs have `_LEVEL_RADIUS`.
_LEVEL_RADIUS, _RING_RADIUS = 2.5, 4
_REFERENCE_RADIUS = 8
_RING_ANGLES = np.arange(8) * np.pi / 4
_RING_ROWS, _RING_COLUMNS = (
    np.rint(_RING_RADIUS * function(_RING_ANGLES)).astype(int) for function in (np.sin, np.cos)
)


class _Blob(NamedTuple):
    score: float
    centre: IntArray
    radius: float
    colour: FloatArray
    surround_colour: FloatArray


class BlobTeacher:
    settings: ClassVar[Mapping[str, Any]] = {
        "radii": [6, 8, 10.5, 14, 18, 24, 31, 40, 52],
        "channel_gains": [1, 2, 2],
        "noise_floor": 5,
        "candidate_count": 250,
        "window_radii": 2.2,
        "min_side": 14,
        "radius_exponent": 0.3,
    }
    max_proposals: ClassVar[int] = 120
    needs_transformers: ClassVar[bool] = False

    def __init__(self, device: str) -> None:
        self._gains = np.array(self.settings["channel_gains"], np.float32)

    def propose(self, pixels: ImageArray) -> Proposals:
        lab = cv2.cvtColor(pixels, cv2.COLOR_RGB2Lab) * self._gains
        blobs = [
            blob for radius in self.settings["radii"] for blob in self._find_blobs(lab, radius)
        ]
        blobs = sorted(blobs, key=lambda blob: -blob.score)[: self.settings["candidate_count"]]
        hulls, scores = [], []
        for blob in blobs:
            if (hull := self._trace_hull(lab, blob)) is not None:
                hulls.append(hull)
                scores.append(blob.score)
        proposals = build_hull_proposals(hulls, scores)
        return proposals.select_rows(suppress_overlaps(proposals.boxes, proposals.scores, 0.2))

    @staticmethod
    def estimate_confidence(scores: FloatArray) -> FloatArray:
        return 0.9 / (1 + (_MIDPOINT_SCORE / scores.clip(1e-3)) ** 5)

    def _find_blobs(self, lab: FloatArray, radius: float) -> Iterator[_Blob]:
        """The score is the contrast in all directions but one, over the surround's deviation.

        The deviation includes fine texture, which lowers the scores of shadows in a forest.
        A larger blob scores higher, since fewer of them arise by chance.
        """
        scale = _LEVEL_RADIUS / radius

        def reduce_plane(plane: FloatArray) -> FloatArray:
            reduced = cv2.resize(plane, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
            return np.asarray(cv2.GaussianBlur(reduced, (0, 0), 0.9))

        level = reduce_plane(lab)
        variances = (reduce_plane(np.square(lab[..., 0])) - np.square(level[..., 0])).clip(0)
        contrast = np.linalg.norm(level - cv2.GaussianBlur(level, (0, 0), _RING_RADIUS), axis=2)
        is_peak = contrast >= cv2.dilate(contrast, np.ones((3, 3))).clip(
            self.settings["noise_floor"]
        )
        inner = slice(_RING_RADIUS, -_RING_RADIUS)
        rows, columns = np.array(np.nonzero(is_peak[inner, inner])) + _RING_RADIUS
        ring_cells = rows + _RING_ROWS[:, None], columns + _RING_COLUMNS[:, None]
        colours, ring = level[rows, columns], level[ring_cells]
        surrounds = ring.mean(axis=0)
        distances = np.linalg.norm(colours - surrounds, axis=1).clip(1e-6)
        contrasts = ((colours - ring) * (colours - surrounds)).sum(axis=2) / distances
        variance = ring.var(axis=0).sum(axis=1) + np.median(variances[ring_cells], axis=0)
        scores = np.sort(contrasts, axis=0)[1] / (np.sqrt(variance) + self.settings["noise_floor"])
        scores *= (radius / _REFERENCE_RADIUS) ** self.settings["radius_exponent"]
        centres = ((np.column_stack([columns, rows]) + 0.5) / scale).astype(int)
        for row in np.flatnonzero(scores > 0.7 * _MIDPOINT_SCORE):
            yield _Blob(scores[row], centres[row], radius, colours[row], surrounds[row])

    def _trace_hull(self, lab: FloatArray, blob: _Blob) -> FloatArray | None:
        """Return the hull of the region with the blob's colour, unless it is small or unbounded."""
        extent = round(self.settings["window_radii"] * blob.radius)
        (left, top), (right, bottom) = np.maximum(blob.centre - extent, 0), blob.centre + extent + 1
        window = cv2.GaussianBlur(lab[top:bottom, left:right], (0, 0), blob.radius / 7)
        axis = blob.colour - blob.surround_colour
        is_similar = (window - blob.surround_colour) @ axis > 0.45 * (axis @ axis)
        _, components = cv2.connectedComponents(is_similar.astype(np.uint8))
        seed = blob.centre[1] - top, blob.centre[0] - left
        region = components == components[seed]
        if not is_similar[seed] or region[[0, -1]].any() or region[:, [0, -1]].any():
            return None
        points = (np.argwhere(region)[:, ::-1] + (left, top)).astype(np.float32)
        is_large = np.ptp(points, axis=0).max() + 1 >= self.settings["min_side"]
        return np.asarray(cv2.convexHull(points)) if is_large else None
