"""Context-Aware Region-to-Text (CR2T): embeds a region in CLIP's centred space."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from hsgdet.model.config import ModelConfig
from hsgdet.model.embeddings import CLIP_WIDTH
from hsgdet.model.network.decoder import LayerOutput
from hsgdet.model.network.geometry import STRIDES, average_in_boxes

_PARENT_WIDTH = 32


class RegionToText(nn.Module):
    """Eq. 9, plus box-pooled encoder features, which generalise beyond the trained classes."""

    def __init__(self, config: ModelConfig, map_channels: list[int]) -> None:
        super().__init__()
        query_width, self._without = config.query_width, config.without
        self.query_norm = nn.LayerNorm(query_width)
        self.map_norms = nn.ModuleList(nn.LayerNorm(channels) for channels in map_channels)
        self.parent = nn.Linear(CLIP_WIDTH, _PARENT_WIDTH)
        self.fuse = nn.Sequential(
            nn.Linear(2 * query_width + _PARENT_WIDTH + sum(map_channels), 768),
            nn.ReLU(),
            nn.Dropout(0.1),
            nn.Linear(768, 512),
            nn.ReLU(),
            nn.Linear(512, CLIP_WIDTH),
        )

    def forward(
        self, final: LayerOutput, parent_text: Tensor, maps: list[Tensor], boxes: Tensor
    ) -> list[Tensor]:
        """Unit vectors, (batch, n, 512), followed by the region's own inputs to them."""
        pooled = [
            norm(average_in_boxes(features, boxes, stride))
            for norm, features, stride in zip(self.map_norms, maps, STRIDES[1:], strict=True)
        ]
        queries = self.query_norm(final.queries)
        if "cr2t" in self._without:
            return [parent_text, queries, *pooled]
        scene, parent = final.scene.expand_as(queries), self.parent(parent_text)
        scene = torch.zeros_like(scene) if "cr2t-scene" in self._without else scene
        parent = torch.zeros_like(parent) if "cr2t-parent" in self._without else parent
        inputs = [queries, scene, parent, *pooled]
        fused = self.fuse(torch.cat(inputs, dim=-1)).float()
        return [functional.normalize(fused, dim=-1), queries, *pooled]
