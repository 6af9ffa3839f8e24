"""Rotated rectangles, as an upright envelope and a shape code that has no angle discontinuity.

The shape code of a rectangle whose sides p and q lie along and across angle θ is
(ρ cos 2θ, ρ sin 2θ, cos 4θ, sin 4θ), with ρ = log(p / q). A code of zeros gives the envelope.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from hsgdet.model.network.geometry import compute_centres_and_sizes

_MIN_ANGLE_CERTAINTY = 0.3
_MAX_LOG_ASPECT = 4


class Rectangles(NamedTuple):
    centres: Tensor  # (..., 2)
    sizes: Tensor  # (..., 2): along the axis, and across it
    axes: Tensor  # (..., 2), unit vectors

    def compute_corners(self) -> Tensor:
        """(..., 4, 2), clockwise as displayed."""
        along = self.axes * self.sizes[..., :1] / 2
        across = get_normals(self.axes) * self.sizes[..., 1:] / 2
        offsets = [-along - across, along - across, along + across, across - along]
        return torch.stack([self.centres + offset for offset in offsets], dim=-2)

    def compute_envelopes(self) -> Tensor:
        """(..., 4) upright x1, y1, x2, y2."""
        corners = self.compute_corners()
        return torch.cat([corners.amin(dim=-2), corners.amax(dim=-2)], dim=-1)

    def compute_boxes_in_frame(self, axes: Tensor) -> Tensor:
        """Approximate (..., 4) x1, y1, x2, y2 in the frames that have those unit x axes."""
        x, y = _dot(self.centres, axes), _dot(self.centres, get_normals(axes))
        aligned = _dot(self.axes, axes).square().clamp(max=1)
        squares = self.sizes.square()
        half = (squares * aligned + squares.flip(-1) * (1 - aligned)).sqrt() / 2
        centres = torch.cat([x, y], dim=-1)
        return torch.cat([centres - half, centres + half], dim=-1)


def get_normals(vectors: Tensor) -> Tensor:
    return torch.cat([-vectors[..., 1:], vectors[..., :1]], dim=-1)


def encode_shapes(rectangles: Rectangles) -> Tensor:
    sizes, doubled = rectangles.sizes, _double_angle(rectangles.axes)
    return torch.cat(
        [(sizes[..., :1] / sizes[..., 1:]).log() * doubled, _double_angle(doubled)], -1
    )


def decode_rectangles(boxes: Tensor, shapes: Tensor) -> Rectangles:
    """The rectangles of those shapes that best fill (..., 4) upright boxes."""
    elongation = shapes[..., :2]
    quadrupled = shapes[..., 2:] + _double_angle(elongation) / _norm(elongation)
    upright = torch.cat([torch.ones_like(shapes[..., :1]), torch.zeros_like(shapes[..., :1])], -1)
    certainty = _norm(quadrupled)
    doubled = _halve_angle(
        torch.where(certainty > _MIN_ANGLE_CERTAINTY, quadrupled / certainty, upright)
    )
    axes = _halve_angle(doubled)
    log_aspect = _dot(elongation, doubled).clamp(-_MAX_LOG_ASPECT, _MAX_LOG_ASPECT)
    along, across = axes * log_aspect.exp(), get_normals(axes)
    # Stretching to the envelope gives a parallelogram; its sides are averaged into one angle.
    centres, envelope = compute_centres_and_sizes(boxes)
    stretch = envelope / (along.abs() + across.abs())
    along, across = along * stretch, across * stretch
    length, width = _norm(along), _norm(across)
    direction = along * length - get_normals(across) * width
    return Rectangles(centres, torch.cat([length, width], dim=-1), direction / _norm(direction))


def _dot(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).sum(dim=-1, keepdim=True)


def _norm(vectors: Tensor) -> Tensor:
    return (_dot(vectors, vectors) + 1e-12).sqrt()


def _double_angle(vectors: Tensor) -> Tensor:
    x, y = vectors[..., :1], vectors[..., 1:]
    return torch.cat([x * x - y * y, 2 * x * y], dim=-1)


def _halve_angle(unit_vectors: Tensor) -> Tensor:
    cosine = unit_vectors[..., :1].clamp(-1, 1)
    sine = ((1 - cosine) / 2).sqrt()
    sine = torch.where(unit_vectors[..., 1:] < 0, -sine, sine)
    return torch.cat([((1 + cosine) / 2).sqrt(), sine], dim=-1)
