"""Cut an image into overlapping slices."""

import math
from dataclasses import dataclass

import numpy as np

from hsgdet.model.arrays import BoolArray, FloatArray, ImageArray

MAX_SLICE_SIDE = 1280
SLICE_OVERLAP = 96
# The network's coarsest stride: slices that start on it give an object the same score.
_ALIGNMENT = 32
_EDGE_MARGIN = 4
_OVERLAP_MARGIN_FRACTION = 0.5


@dataclass(frozen=True)
class Slice:
    """A rectangular region of an image of size `frame_size`."""

    left: int
    top: int
    width: int
    height: int
    frame_size: tuple[int, int]
    overlap: int

    @property
    def bounds(self) -> tuple[int, int, int, int]:
        return self.left, self.top, self.left + self.width, self.top + self.height

    def crop_image(self, image: ImageArray) -> ImageArray:
        return image[self.top : self.top + self.height, self.left : self.left + self.width]

    def mark_cut_sides(self, boxes: FloatArray) -> BoolArray:
        """(n, 4): the sides of boxes, in slice pixels, that touch an interior slice edge."""
        return self._mark_near_interior_edges(boxes, _EDGE_MARGIN)

    def compute_overlap_margin_mask(self, boxes: FloatArray) -> BoolArray:
        """Mark the (n, 4) boxes that lie within `overlap / 2` pixels of an interior slice edge.

        The adjacent slice has more context for them, and keeping both would bias scores upward.
        """
        far_edges = boxes[:, [2, 3, 0, 1]]
        return np.asarray(
            self._mark_near_interior_edges(far_edges, _OVERLAP_MARGIN_FRACTION * self.overlap).any(
                axis=1
            )
        )

    def _mark_near_interior_edges(self, edges: FloatArray, distance: float) -> BoolArray:
        left, top, right, bottom = self.bounds
        near = (edges - (0, 0, self.width, self.height)) * (1, 1, -1, -1) < distance
        is_interior = [left > 0, top > 0, right < self.frame_size[0], bottom < self.frame_size[1]]
        return near & is_interior


def plan_slices(
    width: int, height: int, max_side: int = MAX_SLICE_SIDE, overlap: int = SLICE_OVERLAP
) -> list[Slice]:
    """The fewest slices that cover the frame, with near-equal sizes, in row-major order."""
    x_spans, y_spans = (_plan_spans(length, max_side, overlap) for length in (width, height))
    return [
        Slice(left, top, w, h, (width, height), overlap)
        for top, h in y_spans
        for left, w in x_spans
    ]


def plan_quarters(width: int, height: int) -> list[Slice]:
    """Subdivide a slice that has more objects than the decoder has queries."""
    overlap = min(SLICE_OVERLAP, max(width, height) // 4)
    return plan_slices(width, height, math.ceil((max(width, height) + overlap) / 2), overlap)


def _plan_spans(length: int, max_side: int, overlap: int) -> list[tuple[int, int]]:
    if length <= max_side:
        return [(0, length)]
    count = math.ceil((length - overlap) / (max_side - overlap))
    step = math.ceil((length - overlap) / count / _ALIGNMENT) * _ALIGNMENT
    starts = range(0, length - overlap, step)
    return [(start, min(step + overlap, length - start)) for start in starts]
