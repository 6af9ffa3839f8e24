"""The decoder's losses: Eq. 11-14, with objectness, partial labels and distillation."""

from typing import NamedTuple

import torch
from torch import Tensor

from hsgdet.model.network.decoder import LayerOutput
from hsgdet.model.network.geometry import compute_pairwise_iou, gather_rows
from hsgdet.model.network.graph import SemanticGraph
from hsgdet.model.network.hsgdet import NetworkOutput
from hsgdet.model.training.batch import OTHER_CLASS, Batch
from hsgdet.model.training.box_loss import (
    Targets,
    compute_box_loss,
    gather_targets,
    split_rectangles,
)
from hsgdet.model.training.dense_loss import (
    compute_class_loss,
    compute_objectness_weights,
    compute_quality_focal_loss,
)

_HIERARCHY_WEIGHT = 0.5  # λ1
_CR2T_WEIGHT = 0.3  # λ2
_CONTRAST_WEIGHT = 0.1  # λc
_MARGIN = 0.2  # γ
_DISTILLATION_WEIGHT = 2.0
_EMPTY_QUERY_WEIGHT = 0.1
_MATCH_IOU = 0.35
_IGNORED_IOU = 0.3
_SAME_REGION_IOU = 0.6


class _Matches(NamedTuple):
    """Each query matches the target of highest IoU with its proposal; matching is many-to-one."""

    targets: Targets
    leaves: Tensor  # (batch, n), a node where `is_label`
    is_label: Tensor  # (batch, n)
    is_masked: Tensor  # (batch, n), a label of a masked class
    is_ignored: Tensor  # (batch, n)
    is_scored: Tensor  # (batch, n); false for given boxes and ignored objects
    objectness_weights: Tensor  # (batch, n)


def compute_query_losses(
    graph: SemanticGraph, output: NetworkOutput, batch: Batch
) -> dict[str, Tensor]:
    matches = _match_queries(graph, output, batch)
    by_layer = [_compute_layer_losses(graph, layer, matches, batch) for layer in output.layers]
    box, objectness, class_score, hierarchy = torch.stack(by_layer).mean(dim=0)
    return {  # Eq. 11
        "box": 1.5 * box,
        "object": 3 * objectness,
        "class": 2 * class_score,
        "hierarchy": _HIERARCHY_WEIGHT * hierarchy,
        "cr2t": _CR2T_WEIGHT * _compute_cr2t_loss(graph, output.features[0], matches),
        "distil": _DISTILLATION_WEIGHT * _compute_distillation_loss(output, batch),
    }


def _match_queries(graph: SemanticGraph, output: NetworkOutput, batch: Batch) -> _Matches:
    envelopes = split_rectangles(batch.rectangles).compute_envelopes()
    overlaps = compute_pairwise_iou(output.start_boxes, envelopes)
    overlap, rows = (overlaps * (batch.confidence > 0)[:, None]).max(dim=2)
    has_target = overlap >= _MATCH_IOU
    targets = gather_targets(batch, rows, has_target)
    is_ignored = ((overlaps * batch.is_ignored[:, None]).amax(dim=2) > _IGNORED_IOU) & ~has_target
    is_proposal = torch.arange(rows.shape[1], device=rows.device) < output.is_kept.shape[1]
    is_scored = is_proposal & ~is_ignored
    leaves, is_label = graph.leaves[targets.classes.clamp(min=0)], targets.classes >= 0
    weights = compute_objectness_weights(output.start_logits[..., 1:], targets, batch) * is_scored
    is_masked = is_label & batch.masked[leaves]
    return _Matches(targets, leaves, is_label, is_masked, is_ignored, is_scored, weights)


def _compute_layer_losses(
    graph: SemanticGraph, layer: LayerOutput, matches: _Matches, batch: Batch
) -> Tensor:
    """L_det's box, objectness and class score terms, and the hierarchy loss."""
    targets, weights, min_positives = matches.targets, matches.objectness_weights, len(batch.pixels)
    box_loss, overlap = compute_box_loss(layer.boxes, layer.shapes, targets, min_positives)
    quality = ((overlap - 0.25) / 0.6).clamp(0, 1)
    objectness = compute_quality_focal_loss(layer.objectness, targets.confidence * quality)
    class_loss = compute_class_loss(
        layer.class_logits, quality, targets, matches.is_scored, batch, min_positives
    )
    losses = [
        box_loss,
        (objectness * weights).sum()
        / (weights * (targets.confidence > 0)).sum().clamp(min=min_positives),
        class_loss,
        _compute_hierarchy_loss(graph, layer, matches, batch),
    ]
    return torch.stack(losses)


def _compute_hierarchy_loss(
    graph: SemanticGraph, layer: LayerOutput, matches: _Matches, batch: Batch
) -> Tensor:
    """Eq. 12 among siblings. An unlabelled query is a negative for its image's classes."""
    targets, leaves = matches.targets, matches.leaves[..., None]
    log_confidence = graph.compute_log_confidence(layer.option_logits)
    on_path = log_confidence.gather(2, leaves)[..., 0] * matches.is_label

    is_negative = batch.labelled[:, None] | (targets.classes == OTHER_CLASS)[..., None]
    negative_probability = (log_confidence.index_select(2, graph.leaves).exp() * is_negative).sum(
        dim=-1
    )
    weights = (targets.confidence + _EMPTY_QUERY_WEIGHT * matches.is_scored).clamp(max=1)
    off_path = (
        (1 + 1e-5 - negative_probability).log() * weights * ~(matches.is_label | matches.is_ignored)
    )

    # With its own node masked, an object belongs to its parent's "other".
    as_other = graph.compute_log_confidence(layer.option_logits, batch.masked)
    as_other = as_other.gather(2, graph.other_options[leaves])[..., 0] * matches.is_masked
    total = ((on_path + off_path + 0.3 * as_other) * targets.density_weights).sum()
    label_weight = (matches.is_label * targets.density_weights).sum()
    return -total / label_weight.clamp(min=2 * len(batch.pixels))


def _compute_cr2t_loss(graph: SemanticGraph, embeddings: Tensor, matches: _Matches) -> Tensor:
    """Eq. 13-14 on the masked classes, against the nearest sibling."""
    leaves, cosines = matches.leaves, embeddings @ graph.text.T
    own_cosine = cosines.gather(2, leaves[..., None])[..., 0]
    is_own = leaves[..., None] == torch.arange(graph.node_count, device=leaves.device)
    is_sibling = (graph.siblings[leaves][..., : graph.node_count] > 0) & ~is_own
    contrast = (
        cosines.masked_fill(~is_sibling, -1).amax(dim=2) - own_cosine + _MARGIN
    ).relu()  # Eq. 14
    losses = 1 - own_cosine + _CONTRAST_WEIGHT * contrast  # Eq. 13
    return (losses * matches.is_masked).sum() / matches.is_masked.sum().clamp(min=8)


def _compute_distillation_loss(output: NetworkOutput, batch: Batch) -> Tensor:
    """Match each region's embedding: CLIP's of its crop, or that of its label's name."""
    overlap, rows = compute_pairwise_iou(output.start_boxes, batch.regions).max(dim=2)
    cosines = (output.features[0] * gather_rows(batch.embeddings, rows)).sum(dim=-1)
    is_matched = overlap > _SAME_REGION_IOU
    return ((1 - cosines) * is_matched).sum() / is_matched.sum().clamp(min=8)
