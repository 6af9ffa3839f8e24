"""The dense head, and the selection of the cells that initialize the decoder's queries."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from hsgdet.model.network.geometry import STRIDES, compute_pairwise_iou, gather_rows, shift_boxes
from hsgdet.model.network.layers import make_conv_block
from hsgdet.model.network.rectangles import decode_rectangles, get_normals

_CELLS_PER_BOX_SIDE = 4
_PRIOR_LOGIT = -4.5
_OFF_PEAK_FACTOR = 0.4
_DUPLICATE_FACTOR = 0.1
_MAX_OWN_CELL_OFFSET = 0.6
_DUPLICATE_IOU = 0.6
_CONFIDENT_LOGIT = -1.0
_MIN_QUERY_COUNT = 32  # so that a low-scoring object in a small crop still gets a query


class DenseOutput(NamedTuple):
    """One row for each cell of each level."""

    boxes: Tensor  # (batch, cells, 4)
    logits: Tensor  # (batch, cells, 1 + classes): class-free objectness, then the classes
    shapes: Tensor  # (batch, cells, 4), as `decode_rectangles` takes them
    ranks: Tensor  # (batch, cells): the best score, lowered off its local peak

    @property
    def class_logits(self) -> Tensor:
        return self.logits[..., 1:]


class DenseHead(nn.Module):
    def __init__(self, width: int, classes: int, *, is_oriented: bool) -> None:
        super().__init__()
        self.towers = nn.ModuleList(make_conv_block(width, width, kernel) for kernel in (1, 3, 3))
        self.predict = nn.Conv2d(width, 4 + 1 + classes, 1)
        nn.init.normal_(self.predict.weight, std=0.01)
        self.predict.bias = nn.Parameter(torch.tensor([0.0] * 4 + [_PRIOR_LOGIT] * (1 + classes)))
        self.predict_shape = nn.Conv2d(width, 4, 1) if is_oriented else None
        if self.predict_shape:
            for parameter in self.predict_shape.parameters():
                nn.init.zeros_(parameter)

    def forward(self, pyramid: list[Tensor]) -> DenseOutput:
        outputs, shapes, ranks, centres, strides = [], [], [], [], []
        for tower, features, stride in zip(self.towers, pyramid, STRIDES, strict=True):
            hidden = tower(features)
            output = self.predict(hidden).float()
            shape = self.predict_shape(hidden).float() if self.predict_shape else 0 * output[:, :4]
            shapes.append(shape.flatten(2).transpose(1, 2))
            # Peaks are per class, since one object can be centred inside another.
            scores = output[:, 4:].detach().sigmoid()
            is_peak = scores >= functional.max_pool2d(scores, 3, 1, 1)
            # Adjacent cars can be one cell apart, so a non-peak cell is down-weighted, not dropped.
            # A cell whose box is centred in another cell is a duplicate, and is weighted lower.
            offset = output[:, :2].detach().abs().amax(dim=1, keepdim=True) * _CELLS_PER_BOX_SIDE
            factor = torch.where(offset < _MAX_OWN_CELL_OFFSET, _OFF_PEAK_FACTOR, _DUPLICATE_FACTOR)
            ranks.append(torch.where(is_peak, scores, scores * factor).amax(dim=1).flatten(1))
            outputs.append(output.flatten(2).transpose(1, 2))
            ys, xs = (torch.arange(n, device=output.device).float() + 0.5 for n in output.shape[2:])
            grid = torch.stack(torch.meshgrid(xs, ys, indexing="xy"), dim=-1).flatten(0, 1)
            centres.append(grid * stride)
            strides.append(torch.ones_like(grid[:, 0]) * stride)
        output, centre, cell = torch.cat(outputs, dim=1), torch.cat(centres), torch.cat(strides)
        boxes = shift_boxes(centre, cell[:, None] * _CELLS_PER_BOX_SIDE, output[..., :4])
        return DenseOutput(boxes, output[..., 4:], torch.cat(shapes, 1), torch.cat(ranks, 1))


def select_cells(
    dense: DenseOutput, count: int, floor: float = 0, *, prune: bool = False
) -> tuple[Tensor, Tensor]:
    """Return the top cells, (batch, count), with duplicates of a higher-ranked cell last.

    Also returns a mask of the first `_MIN_QUERY_COUNT` and all that rank at least `floor`.
    With `prune`, the column count is the largest number that any image keeps.
    """
    # A small input has fewer cells than that. The padding ranks last, and is never kept.
    ranks, cells = functional.pad(dense.ranks, (2 * count, 0), value=-1).topk(2 * count, dim=1)
    cells = (cells - 2 * count).clamp(min=0)
    if prune:  # the search for duplicates takes quadratic time
        columns = slice((ranks >= floor).sum(dim=1).max() + 2 * _MIN_QUERY_COUNT)
        ranks, cells = ranks[:, columns], cells[:, columns]
    ranks = torch.where(_find_duplicates(dense, cells), ranks * 1e-3, ranks)
    ranks, rows = (values[:, :count] for values in ranks.sort(dim=1, descending=True))
    is_kept = (ranks >= floor) | (torch.ones_like(ranks).cumsum(dim=1) <= _MIN_QUERY_COUNT)
    columns = slice(is_kept.sum(dim=1).max() if prune else None)
    return cells.gather(1, rows)[:, columns], is_kept[:, columns]


def _find_duplicates(dense: DenseOutput, cells: Tensor) -> Tensor:
    """Mark the (batch, n) cells, sorted by rank, that duplicate an earlier cell's proposal.

    The envelopes of two diagonal neighbours overlap, but neither centre is in the other's
    rectangle. Two boxes that are confidently of different classes are two objects.
    """
    boxes, shapes = (
        gather_rows(dense.boxes.detach(), cells),
        gather_rows(dense.shapes.detach(), cells),
    )
    centres, sizes, axes = decode_rectangles(boxes, shapes)
    short_axes = torch.where(sizes[..., :1] < sizes[..., 1:], axes, get_normals(axes))
    across_x, across_y = (short_axes / sizes.amin(dim=-1, keepdim=True)).split(1, dim=-1)
    x, y = centres.split(1, dim=-1)
    offsets = across_x * (x - x.transpose(1, 2)) + across_y * (y - y.transpose(1, 2))
    logits, classes = gather_rows(dense.logits.detach(), cells)[..., 1:].max(dim=-1)
    is_other_class = (classes[:, :, None] != classes[:, None]) & (
        logits[:, None] > _CONFIDENT_LOGIT
    )
    is_same = (offsets.abs() < 0.5) & ~is_other_class
    return (compute_pairwise_iou(boxes, boxes) * is_same).triu(diagonal=1).amax(
        dim=1
    ) > _DUPLICATE_IOU


def find_cells_for_boxes(dense: DenseOutput, boxes: Tensor) -> Tensor:
    """Return the cell whose proposal best matches each of the (batch, n, 4) `boxes`."""
    return (compute_pairwise_iou(boxes, dense.boxes.detach()) * dense.ranks[:, None] ** 0.1).argmax(
        dim=2
    )
