"""The deformable decoder, which turns proposals into boxes, objectness and graph paths."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from hsgdet.model.config import ModelConfig
from hsgdet.model.network.attention import DeformableAttention, SceneAttention, SelfAttention
from hsgdet.model.network.geometry import (
    STRIDES,
    compute_centres_and_sizes,
    sample_points,
    shift_boxes,
)
from hsgdet.model.network.graph import SemanticGraph
from hsgdet.model.network.layers import make_mlp, make_zero_linear

_BOX_STEP = 0.1
_SHAPE_STEP = 0.2


class LayerOutput(NamedTuple):
    boxes: Tensor  # (batch, n, 4)
    objectness: Tensor  # (batch, n), a logit
    shapes: Tensor  # (batch, n, 4), as `decode_rectangles` takes them
    class_logits: Tensor  # (batch, n, classes)
    option_logits: Tensor  # (batch, n, options)
    queries: Tensor  # (batch, n, width)
    scene: Tensor  # (batch, 1, width)


class QueryInitializer(nn.Module):
    """Initializes a query from its proposal's sampled features, size and dense-head logits."""

    sample_offsets: Tensor

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        sample_offsets = torch.tensor([[0, 0], [-1, -1], [1, -1], [-1, 1], [1, 1]]) * 0.3
        self.register_buffer("sample_offsets", sample_offsets, persistent=False)
        self.feature_projection = nn.Linear(
            len(sample_offsets) * len(STRIDES) * config.pyramid_width, config.query_width
        )
        self.proposal_projection = make_mlp(
            len(config.taxonomy.leaves) + 3, config.query_width, config.query_width
        )
        self.shape = (
            make_zero_linear(4, config.query_width) if config.has_refinement_heads else None
        )

    def forward(
        self, pyramid: list[Tensor], boxes: Tensor, shapes: Tensor, logits: Tensor
    ) -> Tensor:
        centres, sizes = compute_centres_and_sizes(boxes)
        points = centres[:, :, None] + sizes[:, :, None] * self.sample_offsets
        samples = [sample_points(x, points, s) for x, s in zip(pyramid, STRIDES, strict=True)]
        features = torch.cat(samples, dim=1).transpose(1, 2).flatten(2)
        proposal_features = torch.cat([logits.clamp(min=-6) / 2 + 2, (sizes / 48).log()], dim=-1)
        queries = self.feature_projection(features) + self.proposal_projection(proposal_features)
        return queries + self.shape(shapes) if self.shape else queries


class DecoderLayer(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        width, self._without = config.query_width, config.without
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(5))
        self.self_attention = SelfAttention(width)
        self.deformable = DeformableAttention(width, config.pyramid_width)
        self.scene_attention = SceneAttention(width)
        self.feed_forward = make_mlp(width, 2 * width, width)
        self.corrections = make_zero_linear(width, 4 + 1)
        self.shape_corrections = self.class_corrections = None
        if config.has_refinement_heads:
            self.shape_corrections = make_zero_linear(width, 4)
            self.class_corrections = make_zero_linear(width, len(config.taxonomy.leaves))

    def forward(
        self,
        previous: LayerOutput,
        pyramid: list[Tensor],
        graph: SemanticGraph,
        distances: Tensor,
        key_bias: Tensor,
        masked: Tensor | None,
    ) -> LayerOutput:
        queries, boxes = previous.queries, previous.boxes.detach()
        queries = queries + self.self_attention(self.norms[0](queries), distances, key_bias)
        queries = queries + self.deformable(self.norms[1](queries), boxes, pyramid)
        normed = self.norms[2](queries)
        scene = previous.scene
        if "scene" not in self._without:
            scene = self.scene_attention(scene, normed, key_bias)  # Eq. 2
        if "dhga" not in self._without:
            queries = queries + graph.compute_query_update(normed + scene, masked)  # Eq. 3-7
        queries = queries + self.feed_forward(self.norms[3](queries))
        normed = self.norms[4](queries)
        corrections = self.corrections(normed).float()
        shapes, class_logits = previous.shapes.detach(), previous.class_logits
        if self.shape_corrections and self.class_corrections:
            shapes = shapes + self.shape_corrections(normed).float() * _SHAPE_STEP
            class_logits = class_logits + self.class_corrections(normed).float()
        return LayerOutput(
            shift_boxes(*compute_centres_and_sizes(boxes), corrections[..., :4] * _BOX_STEP),
            previous.objectness + corrections[..., 4],
            shapes,
            class_logits,
            graph.compute_option_logits(normed + scene),
            queries,
            scene,
        )


class Decoder(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        width = config.query_width
        self.start = QueryInitializer(config)
        self.scene = nn.Parameter(torch.zeros(1, 1, width))
        self.layers = nn.ModuleList(DecoderLayer(config) for _ in range(config.layers))

    def forward(
        self,
        pyramid: list[Tensor],
        graph: SemanticGraph,
        boxes: Tensor,
        shapes: Tensor,
        logits: Tensor,
        key_bias: Tensor,
        masked: Tensor | None,
    ) -> list[LayerOutput]:
        """Refine the proposals iteratively, and return the output of every layer.

        Args:
            key_bias: (batch, n), added to the logit of attention to each query.
            masked: (nodes,), true for classes hidden from the graph as pseudo-unknowns.
        """
        x, y = compute_centres_and_sizes(boxes)[0].split(1, dim=-1)
        distances = ((x - x.transpose(1, 2)).square() + (y - y.transpose(1, 2)).square()).sqrt()
        queries = self.start(pyramid, boxes, shapes, logits)
        scene = self.scene.expand(boxes.shape[0], -1, -1)
        objectness = logits.amax(dim=-1)
        outputs = [LayerOutput(boxes, objectness, shapes, logits[..., 1:], logits, queries, scene)]
        for layer in self.layers:
            outputs.append(layer(outputs[-1], pyramid, graph, distances, key_bias, masked))
        return outputs[1:]
