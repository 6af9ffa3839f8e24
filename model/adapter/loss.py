"""The adapter's loss. Labels are partial: most positions are neither positive nor negative."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from hsgdet.model.adapter.mosaics import NEGATIVE, UNLABELLED, Mosaic
from hsgdet.model.adapter.patches import Role
from hsgdet.model.arrays import BoolArray
from hsgdet.model.network.geometry import STRIDES, compute_centres_and_sizes
from hsgdet.model.network.proposals import DenseOutput
from hsgdet.model.training.assignment import assign_cells
from hsgdet.model.training.batch import fit_rectangles
from hsgdet.model.training.box_loss import Targets, compute_box_loss, split_rectangles
from hsgdet.model.training.dense_loss import compute_quality_focal_loss

_MIN_POSITIVE_CELLS = 9
_UNLABELLED_WEIGHT = 0.3
_UPRIGHT_SHAPE_WEIGHT = 0.5
_MIN_DISTILLED_BOX_SCORE = 0.15


class CellTargets(NamedTuple):
    """For each cell of one mosaic, or of a batch."""

    states: Tensor  # (cells, channels)
    channels: Tensor  # (cells,): the channel of a positive cell's object, or -1
    rectangles: Tensor  # (cells, 6)
    has_shape: Tensor  # (cells,)
    box_weights: Tensor  # (cells,)


class TeacherOutput(NamedTuple):
    """The predictions that the adapter preserves where nothing is annotated."""

    scores: Tensor  # (cells, channels); -1 in a channel that has no teacher
    boxes: Tensor  # (cells, 4)
    shapes: Tensor  # (cells, 4)


def build_cell_targets(mosaic: Mosaic, is_trained: BoolArray) -> CellTargets:
    objects = mosaic.objects
    rectangles = fit_rectangles(objects["polygon"])
    rows = assign_cells(
        rectangles, objects["role"] != Role.POSITIVE, np.zeros((0, 4, 2)), len(mosaic.pixels)
    ).clip(min=-1)
    steps = [stride // STRIDES[0] for stride in STRIDES]
    levels = [mosaic.states[:, step // 2 :: step, step // 2 :: step] for step in steps]
    states = np.hstack([level.reshape(len(level), -1) for level in levels]).T.copy()
    roles, channels = np.append(objects["role"], -1)[rows], np.append(objects["channel"], -1)[rows]
    cells = np.flatnonzero(rows >= 0)
    states[cells, channels[cells]] = NEGATIVE
    # An object of one added class is not of another. It can be of a trained class too.
    is_added_object = (roles == Role.POSITIVE) & ~is_trained[channels]
    states[np.ix_(is_added_object, ~is_trained)] = NEGATIVE
    return CellTargets(
        torch.from_numpy(states),
        torch.from_numpy(np.where(roles == Role.REJECTED, -1, channels)),
        torch.from_numpy(np.vstack([rectangles, np.ones((1, 6), np.float32)])[rows]),
        torch.from_numpy(np.append(objects["is_oriented"], False)[rows]),
        torch.from_numpy(np.append(mosaic.box_weights, 0).astype(np.float32)[rows]),
    )


def compute_adapter_loss(
    dense: DenseOutput,
    cell_targets: Sequence[CellTargets],
    teacher_outputs: Sequence[Sequence[TeacherOutput]],
    is_upright: Tensor,
) -> Tensor:
    """`is_upright` marks the channels whose orientation is unknown. They predict envelopes."""
    targets = CellTargets(*map(torch.stack, zip(*cell_targets, strict=True)))
    logits, is_positive = dense.class_logits, targets.channels >= 0
    channels, shapes = targets.channels[is_positive], dense.shapes[is_positive]
    box_targets = Targets(
        split_rectangles(targets.rectangles[is_positive]),
        targets.has_shape[is_positive] & ~is_upright[channels],
        channels,
        targets.box_weights[is_positive],
        torch.ones_like(channels),
    )
    min_count = _MIN_POSITIVE_CELLS * len(logits)
    box_loss, overlaps = compute_box_loss(dense.boxes[is_positive], shapes, box_targets, min_count)
    upright_loss = (shapes.abs().sum(dim=1) * is_upright[channels]).sum()
    quality = torch.zeros_like(logits)
    quality[(*is_positive.nonzero().unbind(1), channels)] = overlaps
    is_unlabelled = targets.states == UNLABELLED
    weights = (targets.states == NEGATIVE) + _UNLABELLED_WEIGHT * is_unlabelled
    count, loss = max(len(channels), min_count), box_loss
    for outputs in teacher_outputs:
        teacher = TeacherOutput(*map(torch.stack, zip(*outputs, strict=True)))
        is_distilled = is_unlabelled & (teacher.scores >= 0)
        weights = weights * ~is_distilled
        loss = loss + _compute_distillation_loss(dense, teacher, is_distilled, count)
    class_loss = (compute_quality_focal_loss(logits, quality) * weights).sum()
    return loss + (class_loss + _UPRIGHT_SHAPE_WEIGHT * upright_loss) / count


def _compute_distillation_loss(
    dense: DenseOutput, teacher: TeacherOutput, is_distilled: Tensor, min_count: int
) -> Tensor:
    scores = teacher.scores.clamp(min=0) * is_distilled
    entropy = functional.binary_cross_entropy_with_logits(
        dense.class_logits, scores, reduction="none"
    )
    is_object = scores.amax(dim=-1) > _MIN_DISTILLED_BOX_SCORE
    boxes = teacher.boxes[is_object]
    box_errors = (dense.boxes[is_object] - boxes) / compute_centres_and_sizes(boxes)[1].repeat(1, 2)
    shape_errors = (dense.shapes - teacher.shapes)[is_object]
    total = (entropy * is_distilled).sum() + box_errors.abs().sum() + shape_errors.abs().sum() / 2
    return total / max(len(boxes), min_count)
