"""Geometry on (n, 4, 2) arrays of quadrilaterals, whose corners are in order around each."""

from typing import NamedTuple

import numpy as np
import shapely

from hsgdet.model.arrays import BoolArray, FloatArray, IntArray
from hsgdet.model.boxes import compute_intersection, polygons_to_boxes

_NEXT_CORNER = np.array([1, 2, 3, 0])
_NEIGHBOURS = np.array([_NEXT_CORNER, [3, 0, 1, 2]])
_PAIRS_PER_CHUNK = 1024
_EPSILON = 1e-9


class Overlaps(NamedTuple):
    """Pairs of polygons, sorted by `first`. Each array has an element for each pair."""

    first: IntArray
    second: IntArray
    shared_areas: FloatArray
    first_areas: FloatArray
    second_areas: FloatArray

    @property
    def iou(self) -> FloatArray:
        union = self.first_areas + self.second_areas - self.shared_areas
        return self.shared_areas / np.maximum(union, _EPSILON)

    @property
    def first_coverage(self) -> FloatArray:
        """The fraction of the first polygon that is inside the second."""
        return self.shared_areas / np.maximum(self.first_areas, _EPSILON)

    @property
    def second_coverage(self) -> FloatArray:
        """The fraction of the second polygon that is inside the first."""
        return self.shared_areas / np.maximum(self.second_areas, _EPSILON)

    def select_pairs(self, is_selected: BoolArray) -> "Overlaps":
        return Overlaps._make(column[is_selected] for column in self)

    def find_best_pairs(self) -> IntArray:
        """For each distinct `first`, the index of its pair of highest IoU."""
        order = np.lexsort((self.second, -self.iou))
        return order[np.unique(self.first[order], return_index=True)[1]]


def compute_edge_midpoints(polygons: FloatArray) -> FloatArray:
    """(n, 4, 2). Edge i joins corners i and i + 1."""
    return (polygons + polygons.take(_NEXT_CORNER, axis=1)) / 2


def compute_side_vectors(polygons: FloatArray) -> FloatArray:
    """(n, 2, 2): the two vectors between the midpoints of opposite edges; a rectangle's sides."""
    midpoints = compute_edge_midpoints(polygons)
    return midpoints[:, 2:] - midpoints[:, :2]


def compute_spanned_areas(side_vectors: FloatArray) -> FloatArray:
    """The cross product of (n, 2, 2) side vectors, which is the area of any quadrilateral."""
    u, v = side_vectors[:, 0], side_vectors[:, 1]
    return np.abs(u[:, 0] * v[:, 1] - u[:, 1] * v[:, 0])


def compute_polygon_areas(polygons: FloatArray) -> FloatArray:
    return compute_spanned_areas(compute_side_vectors(polygons.astype(np.float64)))


def scale_polygons(polygons: FloatArray, factor: float | FloatArray) -> FloatArray:
    """Scale each about the centre of its envelope."""
    boxes = polygons_to_boxes(polygons)[..., None, :]
    centres = (boxes[..., :2] + boxes[..., 2:]) / 2
    return centres + (polygons - centres) * factor


def clip_polygons(polygons: FloatArray, width: float, height: float) -> FloatArray:
    """Fit each inside [0, width] x [0, height], with four corners still.

    An outside corner moves along one of its edges, so a convex polygon stays convex and an
    elongated one keeps its direction.
    """
    boxes, clipped = polygons_to_boxes(polygons), polygons.copy()
    limits = np.array([width, height], dtype=polygons.dtype)
    rows = np.flatnonzero(((boxes[:, :2] < 0) | (boxes[:, 2:] > limits)).any(axis=1))
    if not len(rows):
        return clipped
    corners = np.ascontiguousarray(polygons[rows].T)
    for axis, limit, sign in ((0, 0, -1), (1, 0, -1), (0, width, 1), (1, height, 1)):
        excess = (corners[axis] - limit) * sign
        if excess.max() > 0:
            corners = _clip_to_half_plane(corners, excess)
    clipped[rows] = np.minimum(np.maximum(corners.T, 0), limits)
    return clipped


def sample_polygon_grids(polygons: FloatArray, points_per_side: int) -> FloatArray:
    """(n, points_per_side ** 2, 2) points that are spread evenly over each polygon."""
    steps = (np.arange(points_per_side) + 0.5) / points_per_side
    u, v = (grid.ravel() for grid in np.meshgrid(steps, steps))
    return np.column_stack([(1 - u) * (1 - v), u * (1 - v), u * v, (1 - u) * v]) @ polygons


def find_overlaps(
    polygons: FloatArray, others: FloatArray | None = None, min_coverage: float = 0
) -> Overlaps:
    """Find intersecting pairs through an R-tree of envelopes, in near-linear time.

    Args:
        others: the polygons that `second` indexes. By default `polygons` is paired with itself,
            each pair once, with `first` < `second`.
        min_coverage: a pair may be omitted if it shares less than this fraction of its smaller
            polygon. IoU is at most that fraction.
    """
    is_self_join = others is None
    others = polygons if others is None else others
    corners, boxes, areas = _describe_polygons(polygons)
    other_corners, other_boxes, other_areas = (
        (corners, boxes, areas) if is_self_join else _describe_polygons(others)
    )
    envelopes = shapely.box(*boxes.T)
    tree = shapely.STRtree(envelopes if is_self_join else shapely.box(*other_boxes.T))
    first, second = tree.query(envelopes)
    if is_self_join:
        first, second = first[first < second], second[first < second]
    upper_bounds = compute_intersection(boxes.take(first, axis=0), other_boxes.take(second, axis=0))
    min_areas = np.minimum(areas[first], other_areas[second])
    is_candidate = upper_bounds > min_coverage * min_areas * (1 - 1e-4)
    first, second = first[is_candidate], second[is_candidate]
    shared_areas = np.empty(len(first))
    for start in range(0, len(first), _PAIRS_PER_CHUNK):
        chunk = slice(start, start + _PAIRS_PER_CHUNK)
        shared_areas[chunk] = _intersect_areas(
            corners.take(first[chunk], axis=2), other_corners.take(second[chunk], axis=2)
        )
    return Overlaps(first, second, shared_areas, areas[first], other_areas[second])


def _describe_polygons(polygons: FloatArray) -> tuple[FloatArray, FloatArray, FloatArray]:
    """(2, 4, n) float64 corners, (n, 4) envelopes and (n,) areas."""
    corners = np.ascontiguousarray(polygons.T, dtype=np.float64)
    return corners, polygons_to_boxes(polygons), compute_polygon_areas(corners.T)


def _clip_to_half_plane(corners: FloatArray, excess: FloatArray) -> FloatArray:
    """Clip (2, 4, n) `corners`. `excess`, (4, n), is their signed distance outside."""
    neighbour_excess = excess.take(_NEIGHBOURS, axis=0)  # (2, 4, n)
    can_move = (excess > 0) & (neighbour_excess <= 0)
    fractions = excess / np.maximum(excess - neighbour_excess, _EPSILON)
    moved = corners[:, None] + fractions * (corners.take(_NEIGHBOURS, axis=1) - corners[:, None])
    uses_previous = can_move[1] & ~(can_move[0] & (fractions[0] <= fractions[1]))
    clipped = np.where(uses_previous, moved[:, 1], np.where(can_move[0], moved[:, 0], corners))
    # With both neighbours outside too, a corner goes between their new positions.
    midpoints = clipped.take(_NEIGHBOURS, axis=1).sum(axis=1) / 2
    return np.where((excess > 0) & ~(can_move[0] | can_move[1]), midpoints, clipped)


def _intersect_areas(a: FloatArray, b: FloatArray) -> FloatArray:
    """The exact area shared by pairs of (2, 4, n) polygons, concave or wound either way.

    A polygon is a signed sum of the trapezoids under its edges, so the area is half the signed
    sum, over the 16 pairs of edges, of the area between the two. Unlike a GEOS overlay, this is
    vectorised and does not raise on an invalid polygon.
    """
    (ax, ay), (bx, by) = a, b
    a_left, a_right, a_slope, a_sign = (value[:, None] for value in _describe_edges(ax, ay))
    b_left, b_right, b_slope, b_sign = _describe_edges(bx, by)
    left = np.maximum(a_left, b_left)  # (4, 4, n)
    width = np.maximum(np.minimum(a_right, b_right) - left, 0)
    left_gap = ay[:, None] + a_slope * (left - ax[:, None]) - by - b_slope * (left - bx)
    right_gap = left_gap + (a_slope - b_slope) * width
    total_gap = np.abs(left_gap) + np.abs(right_gap)
    crossing = 2 * np.minimum(left_gap * right_gap, 0) / np.maximum(total_gap, _EPSILON)
    return np.abs((a_sign * b_sign * width * (total_gap + crossing)).sum(axis=(0, 1))) / 4


def _describe_edges(
    x: FloatArray, y: FloatArray
) -> tuple[FloatArray, FloatArray, FloatArray, FloatArray]:
    """Minimum x, maximum x, slope and x direction of each edge, from (4, n) coordinates."""
    next_x = x.take(_NEXT_CORNER, axis=0)
    slopes = (y.take(_NEXT_CORNER, axis=0) - y) / np.where(next_x == x, 1, next_x - x)
    return np.minimum(x, next_x), np.maximum(x, next_x), slopes, np.sign(next_x - x)
