"""Class-agnostic boxes from stable colour regions: good on tanks, courts and roofs."""

from collections.abc import Mapping
from typing import Any, ClassVar

import cv2
import numpy as np

from hsgdet.model.arrays import FloatArray, ImageArray
from hsgdet.model.boxes import suppress_overlaps
from hsgdet.model.teachers.interface import Proposals
from hsgdet.model.teachers.outlines import build_hull_proposals

_MIDPOINT_SCORE = 30.0  # about half of the boxes with this score lie on an object


class MserTeacher:
    settings: ClassVar[Mapping[str, Any]] = {
        "detector": {"delta": 4, "min_area": 150, "max_area": 40_000},
        "max_elongation": 5,
        # Lab's a and b channels have too narrow a range for MSER without a gain.
        "channel_gains": [1, 2.5, 2.5],
        "candidate_count": 600,
    }
    max_proposals: ClassVar[int] = 12
    needs_transformers: ClassVar[bool] = False

    def __init__(self, device: str) -> None:
        self._detector = cv2.MSER.create(**self.settings["detector"])

    def propose(self, pixels: ImageArray) -> Proposals:
        """A region's score is fill² x √(edge contrast) x area^¼."""
        lab = cv2.cvtColor(cv2.GaussianBlur(pixels, (3, 3), 0), cv2.COLOR_RGB2Lab)
        gains = np.array(self.settings["channel_gains"], dtype=np.float32)
        amplified = np.clip((lab.astype(np.float32) - 128) * gains + 128, 0, 255).astype(np.uint8)
        gradient = cv2.morphologyEx(amplified, cv2.MORPH_GRADIENT, np.ones((3, 3), np.uint8))
        edges = gradient.max(axis=2)
        height, width = edges.shape

        hulls, scores = [], []
        for channel in cv2.split(amplified):
            for region, (x, y, w, h) in zip(*self._detector.detectRegions(channel), strict=True):
                if x <= 1 or y <= 1 or x + w >= width - 1 or y + h >= height - 1:
                    continue
                hull = cv2.convexHull(np.asarray(region))
                short, long = sorted(side + 1 for side in cv2.minAreaRect(hull)[1])
                if long > self.settings["max_elongation"] * short:
                    continue
                fill = len(region) / (short * long)
                contrast = edges[hull[:, 0, 1], hull[:, 0, 0]].mean()
                hulls.append(hull)
                scores.append(fill**2 * np.sqrt(contrast) * len(region) ** 0.25)

        best = np.argsort(scores)[::-1][: self.settings["candidate_count"]]
        proposals = build_hull_proposals(
            [hulls[row] for row in best], [scores[row] for row in best]
        )
        return proposals.select_rows(suppress_overlaps(proposals.boxes, proposals.scores, 0.3))

    @staticmethod
    def estimate_confidence(scores: FloatArray) -> FloatArray:
        return 0.9 / (1 + (_MIDPOINT_SCORE / scores.clip(1e-3)) ** 3)
