"""Geometry on (n, 4) arrays of x1, y1, x2, y2."""

import numpy as np

from hsgdet.model.arrays import FloatArray, IntArray

MIN_PART_AREA_FRACTION = 0.12
"""An unknown object that covers less of an enclosing one is separate from it, not a part."""


def as_boxes(values: object) -> FloatArray:
    return np.asarray(values, dtype=np.float32).reshape(-1, 4)


def boxes_to_polygons(boxes: FloatArray) -> FloatArray:
    """(n, 4) to (n, 4, 2): top left, top right, bottom right, bottom left."""
    return boxes[:, [0, 1, 2, 1, 2, 3, 0, 3]].reshape(-1, 4, 2)


def polygons_to_boxes(polygons: FloatArray) -> FloatArray:
    """The upright envelope of each of (n, 4, 2) polygons."""
    corners = np.ascontiguousarray(polygons.T)  # NumPy reduces a short inner axis slowly
    return np.ascontiguousarray(np.concatenate([corners.min(axis=1), corners.max(axis=1)]).T)


def compute_box_sizes(boxes: FloatArray) -> FloatArray:
    """Width and height, (n, 2)."""
    return np.maximum(boxes[..., 2:] - boxes[..., :2], 0)


def compute_box_areas(boxes: FloatArray) -> FloatArray:
    return compute_box_sizes(boxes).prod(-1)


def clip_boxes(boxes: FloatArray, width: float, height: float) -> FloatArray:
    return np.clip(boxes, 0, np.array([width, height, width, height], dtype=boxes.dtype))


def scale_boxes(boxes: FloatArray, factor: float | FloatArray) -> FloatArray:
    """Scale each box by `factor` about its centre."""
    centres, half_sizes = (
        (boxes[..., :2] + boxes[..., 2:]) / 2,
        compute_box_sizes(boxes) / 2 * factor,
    )
    return np.concatenate([centres - half_sizes, centres + half_sizes], axis=-1).astype(boxes.dtype)


def compute_intersection(a: FloatArray, b: FloatArray) -> FloatArray:
    """Intersection area of boxes whose leading shapes broadcast."""
    width = np.minimum(a[..., 2], b[..., 2]) - np.maximum(a[..., 0], b[..., 0])
    height = np.minimum(a[..., 3], b[..., 3]) - np.maximum(a[..., 1], b[..., 1])
    return np.maximum(width, 0) * np.maximum(height, 0)


def compute_iou(a: FloatArray, b: FloatArray) -> FloatArray:
    """Intersection over union of boxes whose leading shapes broadcast."""
    intersection = compute_intersection(a, b)
    return intersection / np.maximum(
        compute_box_areas(a) + compute_box_areas(b) - intersection, 1e-9
    )


def compute_pairwise_iou(a: FloatArray, b: FloatArray) -> FloatArray:
    return compute_iou(a[:, None], b[None])


def suppress_overlaps(boxes: FloatArray, scores: FloatArray, max_iou: float) -> IntArray:
    """Greedy non-maximum suppression in O(n²). Returns indices by descending score."""
    order = np.argsort(-scores, kind="stable")
    overlapping = compute_pairwise_iou(boxes[order], boxes[order]) > max_iou
    is_kept = np.ones(len(order), dtype=bool)
    for rank in range(len(order)):
        if is_kept[rank]:
            is_kept[rank + 1 :] &= ~overlapping[rank, rank + 1 :]
    return order[is_kept]
