"""Assign the dense head's cells to targets."""

import cv2
import numpy as np

from hsgdet.model.arrays import BoolArray, FloatArray, IntArray
from hsgdet.model.network.geometry import STRIDES
from hsgdet.model.training.batch import BACKGROUND_CELL, IGNORED_CELL

_CELLS_PER_TARGET = 9
_MIN_CELLS_PER_TARGET = 2
_CELLS_ACROSS_TARGET = (2.6, 8.0)
_MIN_RADIUS_IN_CELLS = 0.6
_STRIDES = np.array(STRIDES)[:, None]
_STEPS_X, _STEPS_Y = (grid.ravel() for grid in np.mgrid[-2:3, -2:3])


def assign_cells(
    rectangles: FloatArray, is_pseudo_box: BoolArray, ignored_polygons: FloatArray, side: int
) -> IntArray:
    """For each cell of each level: a row of `rectangles`, BACKGROUND_CELL or IGNORED_CELL.

    A target takes its most central cells, on the one or two levels that suit its size.
    """
    ignored = np.zeros((side // STRIDES[0],) * 2, np.uint8)
    for polygon in (ignored_polygons / STRIDES[0] - 0.5).round().astype(np.int32):
        cv2.fillConvexPoly(ignored, polygon, 1)
    steps = [stride // STRIDES[0] for stride in STRIDES]
    levels = [ignored[step // 2 :: step, step // 2 :: step].ravel() for step in steps]
    targets = np.where(np.concatenate(levels), IGNORED_CELL, BACKGROUND_CELL)

    cells, costs = _rank_candidates(rectangles, side, np.cumsum([0, *map(len, levels[:-1])]))
    rows, ranks = np.nonzero(np.isfinite(costs))
    order = np.argsort(-(costs[rows, ranks] + 2 * is_pseudo_box[rows]), kind="stable")
    targets[cells[rows, ranks][order]] = rows[order]  # the lowest cost is written last
    # Reserve cells for a target that is centred inside a larger one and would get none.
    is_unassigned = ~np.isin(rows, targets) & ~is_pseudo_box[rows] & (ranks < _MIN_CELLS_PER_TARGET)
    targets[cells[rows, ranks][is_unassigned]] = rows[is_unassigned]
    return targets


def _rank_candidates(
    rectangles: FloatArray, side: int, level_starts: IntArray
) -> tuple[IntArray, FloatArray]:
    """Each target's best cells, (n, 9), and their costs, which are infinite for unusable ones."""
    x, y, length, width, cosine, sine = rectangles.T[..., None, None]
    columns, rows = x // _STRIDES + _STEPS_X, y // _STRIDES + _STEPS_Y  # (n, levels, 25)
    dx, dy = (columns + 0.5) * _STRIDES - x, (rows + 0.5) * _STRIDES - y
    along = (dx * cosine + dy * sine) / np.maximum(length / 2, _MIN_RADIUS_IN_CELLS * _STRIDES)
    across = (dy * cosine - dx * sine) / np.maximum(width / 2, _MIN_RADIUS_IN_CELLS * _STRIDES)
    is_own_cell = (_STEPS_X == 0) & (_STEPS_Y == 0)
    is_usable = (np.maximum(np.abs(along), np.abs(across)) < 1) | is_own_cell

    cells_across = (np.sqrt(length * width) + np.maximum(length, width)) / 2 / _STRIDES
    is_usable &= (cells_across >= _CELLS_ACROSS_TARGET[0]) | (STRIDES[0] == _STRIDES)
    is_usable &= (cells_across <= _CELLS_ACROSS_TARGET[1]) | (STRIDES[-1] == _STRIDES)
    counts = side // _STRIDES
    is_usable &= (np.minimum(columns, rows) >= 0) & (np.maximum(columns, rows) < counts)

    shape = len(rectangles), len(STRIDES) * len(_STEPS_X)
    costs = np.where(is_usable, along**2 + across**2, np.inf).reshape(shape)
    cells = (level_starts[:, None] + rows * counts + columns).astype(np.int64).reshape(shape)
    best = np.argsort(costs, axis=1)[:, :_CELLS_PER_TARGET]
    return np.take_along_axis(cells, best, 1), np.take_along_axis(costs, best, 1)
