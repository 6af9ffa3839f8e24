"""Estimate the offset between two images from the objects that both show."""

import numpy as np
import shapely

from hsgdet.model.arrays import FloatArray, IntArray

DEFAULT_TOLERANCE_METRES = 6
_KERNEL_METRES = 0.6
_MAX_VOTES = 1500
_MIN_LOCAL_SUPPORT = 4


def find_nearby_pairs(
    first: FloatArray, second: FloatArray, distance: FloatArray | float
) -> tuple[IntArray, IntArray]:
    """Return the indices of the pairs of (n, 2) points that are within `distance`."""
    tree = shapely.STRtree(shapely.points(second))
    first_indices, second_indices = tree.query(shapely.points(first), "dwithin", distance)
    return first_indices, second_indices


def estimate_offsets(
    displacements: FloatArray, weights: FloatArray, vote_groups: IntArray, groups: IntArray
) -> FloatArray:
    """Return an offset for each of `groups`: the mode of its group's weighted displacements.

    In rows of similar objects, such as parked cars, the nearest object is often not the same one.
    The true displacement is the one that most pairs agree on. A group with little support gets the
    mode of all groups.

    Args:
        displacements: (m, 2) metres between candidate pairs of objects.
        vote_groups: the group of each displacement.
    """
    offsets = np.tile(find_mode(displacements, weights)[0], (len(groups), 1))
    for group in np.unique(vote_groups):
        is_member = vote_groups == group
        offset, support = find_mode(displacements[is_member], weights[is_member])
        if support >= _MIN_LOCAL_SUPPORT:
            offsets[groups == group] = offset
    return offsets


def find_mode(displacements: FloatArray, weights: FloatArray) -> tuple[FloatArray, float]:
    """Return the mode by a Gaussian kernel, and the effective number of votes for it."""
    if not len(displacements):
        return np.zeros(2), 0
    step = -(-len(displacements) // _MAX_VOTES)
    displacements, weights = displacements[::step], weights[::step]
    points = displacements @ (1, 1j)
    kernel = np.exp(-0.5 * (np.abs(points[:, None] - points) / _KERNEL_METRES) ** 2)
    nearness = kernel[(kernel @ weights).argmax()]
    return np.average(displacements, 0, nearness * weights), float(nearness.sum())
