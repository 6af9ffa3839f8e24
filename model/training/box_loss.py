"""The box regression loss of the dense head and the decoder."""

from typing import NamedTuple

import torch
from torch import Tensor

from hsgdet.model.network.geometry import compute_centres_and_sizes, gather_rows
from hsgdet.model.network.rectangles import Rectangles, decode_rectangles, encode_shapes
from hsgdet.model.training.batch import PSEUDO_BOX, Batch

_PSEUDO_BOX_WEIGHT = 0.35
_UPRIGHT_LABEL_WEIGHT = 0.6  # upright sets box a slanted object more tightly than its envelope
_SHAPE_WEIGHTS = (0.9, 0.25)  # of the two halves of the shape code


class Targets(NamedTuple):
    """For each prediction, the target that it is compared with."""

    rectangles: Rectangles
    has_shape: Tensor  # (batch, n)
    classes: Tensor  # (batch, n)
    confidence: Tensor  # (batch, n); 0 where the prediction has no target
    density_weights: Tensor  # (batch, n)

    @property
    def box_weights(self) -> Tensor:
        label_weights = torch.where(self.has_shape, 1, _UPRIGHT_LABEL_WEIGHT)
        weights = torch.where(self.classes == PSEUDO_BOX, _PSEUDO_BOX_WEIGHT, label_weights)
        return weights * self.confidence * self.density_weights


def split_rectangles(rows: Tensor) -> Rectangles:
    return Rectangles(*rows.split(2, dim=-1))


def gather_targets(batch: Batch, rows: Tensor, has_target: Tensor) -> Targets:
    return Targets(
        split_rectangles(gather_rows(batch.rectangles, rows)),
        batch.has_shape.gather(1, rows),
        torch.where(has_target, batch.classes.gather(1, rows), PSEUDO_BOX),
        batch.confidence.gather(1, rows) * has_target,
        torch.where(has_target, batch.compute_density_weights()[1].gather(1, rows), 1),
    )


def compute_box_loss(
    boxes: Tensor, shapes: Tensor, targets: Targets, min_weight: float
) -> tuple[Tensor, Tensor]:
    """The mean loss, and each prediction's IoU with its target, (batch, n).

    An oriented target is compared both by its envelope and in its own rotated frame.
    """
    expected, axes = targets.rectangles, targets.rectangles.axes
    upright_iou, upright_loss = _compare_boxes(boxes, expected.compute_envelopes())
    rotated_iou, rotated_loss = _compare_boxes(
        decode_rectangles(boxes, shapes.detach()).compute_boxes_in_frame(axes),
        expected.compute_boxes_in_frame(axes),
    )
    errors = (shapes - encode_shapes(expected)).abs()
    shape_loss = sum(
        w * e.sum(-1) for w, e in zip(_SHAPE_WEIGHTS, errors.split(2, -1), strict=True)
    )
    oriented_loss = (upright_loss + rotated_loss) / 2 + shape_loss
    losses = torch.where(targets.has_shape, oriented_loss, upright_loss)
    overlap = torch.where(targets.has_shape, (upright_iou + 2 * rotated_iou) / 3, upright_iou)
    weights = targets.box_weights
    return (losses * weights).sum() / weights.sum().clamp(min=min_weight), overlap.detach()


def _compare_boxes(predicted: Tensor, expected: Tensor) -> tuple[Tensor, Tensor]:
    """IoU, and the generalised IoU loss."""
    inner = torch.minimum(predicted[..., 2:], expected[..., 2:])
    inner = (inner - torch.maximum(predicted[..., :2], expected[..., :2])).relu()
    outer = torch.maximum(predicted[..., 2:], expected[..., 2:])
    outer = outer - torch.minimum(predicted[..., :2], expected[..., :2])
    sizes = (
        compute_centres_and_sizes(predicted)[1],
        compute_centres_and_sizes(expected)[1],
        inner,
        outer,
    )
    # Not `prod`, whose gradient synchronises with the host.
    first, second, intersection, hull = (size[..., 0] * size[..., 1] for size in sizes)
    union = first + second - intersection
    return intersection / union, 2 - intersection / union - union / hull.clamp(min=1)
