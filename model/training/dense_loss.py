"""The dense head's loss, and the score losses that the decoder shares with it."""

import torch
from torch import Tensor
from torch.nn import functional

from hsgdet.model.network.proposals import DenseOutput
from hsgdet.model.training.batch import IGNORED_CELL, PSEUDO_BOX, Batch
from hsgdet.model.training.box_loss import Targets, compute_box_loss, gather_targets

_MIN_POSITIVES_PER_CROP = 4


def compute_quality_focal_loss(logits: Tensor, quality: Tensor) -> Tensor:
    entropy = functional.binary_cross_entropy_with_logits(logits, quality, reduction="none")
    return entropy * (logits.sigmoid() - quality).square()


def compute_class_loss(
    logits: Tensor,
    quality: Tensor,
    targets: Targets,
    is_scored: Tensor,
    batch: Batch,
    min_positives: int,
) -> Tensor:
    """The loss of (batch, n, classes) logits. Without a label, only labelled classes count."""
    is_class = targets.classes[..., None] == torch.arange(logits.shape[-1], device=logits.device)
    is_other_label = (targets.classes != PSEUDO_BOX)[..., None] & ~batch.retained
    is_supervised = batch.labelled[:, None] | is_class | is_other_label
    losses = compute_quality_focal_loss(logits, is_class * quality[..., None])
    # A class's negatives have the weight of its positives, which keeps its scores calibrated.
    weights = batch.compute_density_weights()[0][:, None] * (is_supervised & is_scored[..., None])
    return (losses * weights).sum() / (is_class * weights).sum().clamp(min=min_positives)


def compute_objectness_weights(class_logits: Tensor, targets: Targets, batch: Batch) -> Tensor:
    """A position with no target is not background if it resembles a class unlabelled there."""
    unlabelled = class_logits.detach().sigmoid() * ~batch.labelled[:, None]
    background = (1 - 2 * unlabelled.amax(dim=-1)).relu() * batch.background_weight[:, None]
    # Labelled objects are down-weighted: they are frequent, and the class scores detect them.
    positive = torch.where(targets.classes >= 0, 0.3, 1)
    return torch.where(targets.confidence > 0, positive, background)


def compute_dense_losses(dense: DenseOutput, batch: Batch) -> dict[str, Tensor]:
    rows, is_scored = batch.cell_targets, batch.cell_targets != IGNORED_CELL
    targets = gather_targets(batch, rows.clamp(min=0), rows >= 0)
    min_positives = _MIN_POSITIVES_PER_CROP * len(batch.pixels)
    box_loss, overlap = compute_box_loss(dense.boxes, dense.shapes, targets, min_positives)
    class_logits = dense.logits[..., 1:]
    class_loss = compute_class_loss(class_logits, overlap, targets, is_scored, batch, min_positives)
    weights = compute_objectness_weights(class_logits, targets, batch) * is_scored
    objectness = compute_quality_focal_loss(dense.logits[..., 0], targets.confidence * overlap)
    return {
        "dense_class": 1.5 * class_loss,
        "dense_object": 2
        * (objectness * weights).sum()
        / (weights * (rows >= 0)).sum().clamp(min=min_positives),
        "dense_box": 1.5 * box_loss,
    }
