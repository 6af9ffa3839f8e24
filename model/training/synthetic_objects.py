"""Paint synthetic objects onto crops.

Labels cover about a dozen shapes and the teachers add mostly roofs, so a model trained on them
classifies any thin, bright object as an airplane and any round one as a tank. Random shapes
are positives for objectness and negatives for every trained class.
"""

import cv2
import numpy as np

from hsgdet.model.arrays import FloatArray, ImageArray
from hsgdet.model.boxes import as_boxes, clip_boxes, compute_intersection, scale_boxes

_MIN_SIDE, _MAX_SIDE = 40, 240
_MIN_CONTRAST = 25
_CANDIDATE_COUNT = 16
_MIN_AREA = 80
_BOX_SCALE = 1.15  # matches the margin of dataset labels


def paint_synthetic_object(
    pixels: ImageArray, occupied_boxes: FloatArray, rng: np.random.Generator
) -> FloatArray:
    """Paint in place, outside `occupied_boxes`. Returns (1, 4) boxes, or (0, 4) if none fits."""
    max_side = min(_MAX_SIDE, 0.9 * len(pixels))
    side = int(np.exp(rng.uniform(np.log(_MIN_SIDE), np.log(max_side))))
    corners = rng.integers(0, len(pixels) - side, (_CANDIDATE_COUNT, 2))
    candidates = np.hstack([corners, corners + side])
    free = candidates[
        compute_intersection(candidates[:, None], occupied_boxes[None]).sum(axis=1) == 0
    ]
    if not len(free):
        return as_boxes([])
    x, y = free[0, :2]
    background = pixels[y : y + side, x : x + side]
    parts = _draw_parts(side, rng)
    outline, colour = np.max(parts, axis=0), _draw_colour(rng)
    solid = outline > 0.4
    if solid.sum() < _MIN_AREA or np.abs(colour - background[solid]).mean() < _MIN_CONTRAST:
        return as_boxes([])

    _cast_shadow(pixels, outline, np.array([x, y]), rng)
    painted = background.astype(np.float32)
    for part in parts:
        noise = rng.normal(0, rng.uniform(2, 20), rng.integers(2, side // 2, 2))
        painted += (colour + cv2.resize(noise, (side, side))[..., None] - painted) * part[..., None]
        colour = colour if rng.random() < 0.7 else _draw_colour(rng)
    background[:] = painted.clip(0, 255)
    left, top, width, height = cv2.boundingRect(solid.astype(np.uint8))
    box = as_boxes([x + left, y + top, x + left + width, y + top + height])
    return clip_boxes(scale_boxes(box, _BOX_SCALE), *pixels.shape[:2])


def _draw_parts(side: int, rng: np.random.Generator) -> list[FloatArray]:
    """Coverage in 0..1 of joined bars, polygons and ellipses, each starting at an earlier joint."""
    bar_fraction, blur = rng.choice([0.15, 0.8], p=[0.4, 0.6]), rng.uniform(0.4, 1.0)
    joints, parts = [side * rng.uniform(0.6, 1.4, 2)], []
    for _ in range(rng.integers(1, 4) if bar_fraction < 0.5 else rng.integers(2, 8)):
        canvas = np.zeros((2 * side, 2 * side), dtype=np.uint8)
        joint = joints[rng.integers(len(joints))]
        size = side * rng.uniform(0.5, 1) * (1 - bar_fraction)
        if rng.random() < bar_fraction:
            joints.append(side * rng.uniform(0.1, 1.9, 2))
            thickness = max(3, round(side * np.exp(rng.uniform(-3.4, -1.6))))
            cv2.line(
                canvas, joint.astype(int).tolist(), joints[-1].astype(int).tolist(), 255, thickness
            )
        elif rng.random() < 0.65:
            corners = joint + rng.uniform(-size, size, (rng.integers(4, 9), 2))
            cv2.fillConvexPoly(canvas, cv2.convexHull(corners.astype(np.int32)), 255)
        else:
            axes = (size * rng.uniform(0.7, 1.8, 2)).tolist()
            cv2.ellipse(canvas, (joint.tolist(), axes, rng.uniform(0, 180)), 255, -1)
        shrunk = cv2.resize(canvas, (side, side), interpolation=cv2.INTER_AREA)
        parts.append(
            np.asarray(cv2.GaussianBlur(shrunk.astype(np.float32) / 255, (0, 0), blur), np.float32)
        )
    return parts


def _cast_shadow(
    pixels: ImageArray, outline: FloatArray, corner: FloatArray, rng: np.random.Generator
) -> None:
    """Darken `pixels` with a shifted and stretched copy of `outline`, of random length."""
    side = len(outline)
    offset = rng.normal(0, rng.choice([0.05, 0.3]), 2)
    stretch = np.eye(2) + np.outer(offset, offset) / np.linalg.norm(offset)
    shift = corner + side * (offset + 0.5) - stretch @ np.full(2, side / 2)
    shadow = cv2.warpAffine(outline, np.column_stack([stretch, shift]), pixels.shape[:2])
    shaded = shadow > 0
    pixels[shaded] = pixels[shaded] * (1 - rng.uniform(0.1, 0.8) * shadow[shaded])[:, None]


def _draw_colour(rng: np.random.Generator) -> FloatArray:
    """Sample an RGB colour. Half are near white, as many artificial objects are."""
    if rng.random() < 0.5:
        return rng.uniform(190, 255) + rng.normal(0, 4, 3)
    return rng.uniform(20, 230) + rng.normal(0, rng.choice([4, 25]), 3)
