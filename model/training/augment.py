"""Geometric and photometric augmentation."""

import cv2
import numpy as np

from hsgdet.model.arrays import BoolArray, FloatArray, ImageArray
from hsgdet.model.boxes import boxes_to_polygons


def draw_rotation(rng: np.random.Generator, *, any_angle: bool) -> FloatArray:
    """A (2, 2) rotation, mirrored half of the time; by quarter turns unless `any_angle`."""
    angle = rng.uniform(0, 2 * np.pi) if any_angle else rng.integers(4) * np.pi / 2
    cosine, sine = np.cos(angle), np.sin(angle)
    return np.array([[cosine, -sine], [sine, cosine]]) * (1, 1 - 2 * rng.integers(2))


def transform_polygons(
    polygons: FloatArray, is_oriented: BoolArray, matrix: FloatArray
) -> FloatArray:
    """Apply a (2, 3) affine matrix. A box that is not oriented moves as its ellipse would."""
    moved = polygons @ matrix[:, :2].T + matrix[:, 2]
    along, across = moved[:, 1] - moved[:, 0], moved[:, 3] - moved[:, 0]
    centres, halves = (moved[:, 0] + moved[:, 2]) / 2, np.hypot(along, across) / 2
    upright = boxes_to_polygons(np.hstack([centres - halves, centres + halves]))
    return np.where(is_oriented[:, None, None], moved, upright).astype(np.float32)


def apply_photometric_augmentation(pixels: ImageArray, rng: np.random.Generator) -> ImageArray:
    """Saturation, colour cast, haze, gamma, focus and compression, as sensors vary."""
    saturation = 0.0 if rng.random() < 0.04 else rng.uniform(0.6, 1.4)
    mixing = saturation * np.eye(3) + (1 - saturation) / 3
    gains = np.exp(rng.normal(0, 0.16) + rng.normal(0, 0.03, (3, 1)))
    image = cv2.transform(pixels, np.hstack([mixing * gains, np.full((3, 1), rng.normal(0, 12))]))
    curve = 255 * np.linspace(0, 1, 256) ** np.exp(rng.normal(0, 0.18))
    image = cv2.LUT(image, curve.round().astype(np.uint8))
    if rng.random() < 0.15:
        image = cv2.GaussianBlur(image, (0, 0), rng.uniform(0.5, 1.2))
    if rng.random() < 0.15:
        _, jpeg = cv2.imencode(".jpg", image, (cv2.IMWRITE_JPEG_QUALITY, int(rng.integers(60, 95))))
        image = np.asarray(cv2.imdecode(jpeg, cv2.IMREAD_COLOR))
    return np.asarray(image)
