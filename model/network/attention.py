"""The decoder's self-attention, deformable attention and scene attention."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from hsgdet.model.network.geometry import STRIDES, compute_centres_and_sizes, sample_points
from hsgdet.model.network.layers import make_zero_linear

_HEADS = 4
_POINTS = 4


class SelfAttention(nn.Module):
    """Position is encoded only as pairwise distance, for invariance to the slice's origin."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.project = nn.Linear(width, 3 * width)
        self.output = make_zero_linear(width, width)
        self.log_falloff = nn.Parameter(-torch.linspace(3, 6, _HEADS).view(-1, 1, 1))

    def forward(self, queries: Tensor, distances: Tensor, key_bias: Tensor) -> Tensor:
        """Takes (batch, n, width), (batch, n, n) in pixels and (batch, n)."""
        batch, count, _ = queries.shape
        q, k, v = self.project(queries).view(batch, count, 3, _HEADS, -1).permute(2, 0, 3, 1, 4)
        bias = key_bias[:, None, None] - distances[:, None] * self.log_falloff.exp()
        attended = functional.scaled_dot_product_attention(q, k, v, bias)
        return self.output(attended.transpose(1, 2).flatten(2))


class DeformableAttention(nn.Module):
    """Each head samples `_POINTS` learned points around the query's box, on every level."""

    def __init__(self, width: int, pyramid_width: int) -> None:
        super().__init__()
        self.offsets = make_zero_linear(width, _HEADS * len(STRIDES) * _POINTS * 2)
        self.weights = make_zero_linear(width, _HEADS * len(STRIDES) * _POINTS)
        self.output = nn.Linear(pyramid_width, width)
        # Points start on four rays, each head at its own distance, from the middle to outside.
        angles = torch.arange(_POINTS) * 2 * math.pi / _POINTS
        rays = torch.stack([angles.cos(), angles.sin()], dim=-1).expand(len(STRIDES), -1, -1)
        radii = torch.linspace(0.15, 0.6, _HEADS).view(-1, 1, 1, 1)
        self.offsets.bias = nn.Parameter((rays * radii).flatten() * _POINTS)

    def forward(self, queries: Tensor, boxes: Tensor, pyramid: list[Tensor]) -> Tensor:
        batch, count, _ = queries.shape
        centres, sizes = (part[:, :, None] for part in compute_centres_and_sizes(boxes))
        points = centres + self.offsets(queries).view(batch, count, -1, 2) * (sizes / _POINTS)
        points = points.view(batch, count, _HEADS, -1, _POINTS, 2).transpose(1, 2).flatten(0, 1)
        weights = self.weights(queries).view(batch, count, _HEADS, -1).softmax(dim=-1)
        weights = weights.transpose(1, 2).flatten(0, 1)[:, None]
        # Not `unflatten`, whose export fixes the traced height and width with no error.
        by_head = [x.reshape(batch * _HEADS, -1, x.shape[2], x.shape[3]) for x in pyramid]
        samples = [sample_points(x, points[:, :, i], STRIDES[i]) for i, x in enumerate(by_head)]
        mixed = (torch.cat(samples, dim=-1) * weights).sum(dim=-1)
        return self.output(mixed.reshape(batch, -1, count).transpose(1, 2))


class SceneAttention(nn.Module):
    """Eq. 2: the scene context token attends to all queries."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.query_projection = nn.Linear(width, width)
        self.output = make_zero_linear(width, width)

    def forward(self, scene: Tensor, queries: Tensor, key_bias: Tensor) -> Tensor:
        """From and to (batch, 1, width)."""
        attended = functional.scaled_dot_product_attention(
            self.query_projection(scene), queries, queries, key_bias[:, None]
        )
        return scene + self.output(attended)
