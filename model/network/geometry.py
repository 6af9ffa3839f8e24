"""Box arithmetic and feature sampling that export to ONNX."""

import torch
from torch import Tensor
from torch.nn import functional

STRIDES = (8, 16, 32)


def compute_centres_and_sizes(boxes: Tensor) -> tuple[Tensor, Tensor]:
    return (boxes[..., :2] + boxes[..., 2:]) / 2, (boxes[..., 2:] - boxes[..., :2]).clamp(min=1)


def shift_boxes(centres: Tensor, sizes: Tensor, deltas: Tensor) -> Tensor:
    """Translate by `deltas[..., :2]` x `sizes`, and scale by exp(`deltas[..., 2:]`)."""
    moved = centres + deltas[..., :2] * sizes
    half = sizes * deltas[..., 2:].clamp(-4, 4).exp() / 2
    return torch.cat([moved - half, moved + half], dim=-1)


def compute_pairwise_iou(a: Tensor, b: Tensor) -> Tensor:
    """(..., n, 4) and (..., m, 4) to (..., n, m)."""
    ax1, ay1, ax2, ay2 = a.unsqueeze(-2).unbind(-1)
    bx1, by1, bx2, by2 = b.unsqueeze(-3).unbind(-1)
    width = (torch.minimum(ax2, bx2) - torch.maximum(ax1, bx1)).relu()
    height = (torch.minimum(ay2, by2) - torch.maximum(ay1, by1)).relu()
    intersection = width * height
    return intersection / (
        (ax2 - ax1) * (ay2 - ay1) + 1e-3 + (bx2 - bx1) * (by2 - by1) - intersection
    )


def gather_rows(values: Tensor, indices: Tensor) -> Tensor:
    """Rows of (batch, n, c) by (batch, k) indices."""
    return values.gather(1, indices.unsqueeze(-1).expand(-1, -1, values.shape[-1]))


def sample_points(features: Tensor, points: Tensor, stride: int) -> Tensor:
    """Bilinear samples of (batch, c, h, w) at (batch, n, k, 2) pixels: (batch, c, n, k)."""
    x = points[..., :1] * (2 / stride) / features.shape[3] - 1
    y = points[..., 1:] * (2 / stride) / features.shape[2] - 1
    return functional.grid_sample(features, torch.cat([x, y], dim=-1), align_corners=False)


def average_in_boxes(features: Tensor, boxes: Tensor, stride: int) -> Tensor:
    """The mean of (batch, c, h, w) over each of (batch, n, 4) boxes: (batch, n, c)."""

    def compute_coverage(start: Tensor, end: Tensor, cells: int) -> Tensor:
        edges = torch.arange(cells, device=boxes.device, dtype=boxes.dtype)
        covered = (torch.minimum(end, edges + 1) - torch.maximum(start, edges)).relu()
        return covered / (covered.sum(dim=-1, keepdim=True) + 1e-6)

    x1, y1, x2, y2 = (boxes / stride).split(1, dim=-1)
    rows, columns = (
        compute_coverage(y1, y2, features.shape[2]),
        compute_coverage(x1, x2, features.shape[3]),
    )
    weights = (rows.unsqueeze(-1) * columns.unsqueeze(-2)).flatten(2)
    return weights @ features.flatten(2).transpose(1, 2)
