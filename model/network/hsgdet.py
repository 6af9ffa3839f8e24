"""The whole detector: encoder, proposals, decoder, graph and CR2T."""

from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import load_file, save
from torch import Tensor, nn
from torch.nn import functional

from hsgdet.model.artifact import ModelFiles
from hsgdet.model.config import WEIGHTS_FILE, ModelConfig
from hsgdet.model.embeddings import CLIP_WIDTH
from hsgdet.model.errors import ModelError
from hsgdet.model.network.appearance import AppearanceHead
from hsgdet.model.network.cr2t import RegionToText
from hsgdet.model.network.decoder import Decoder, LayerOutput
from hsgdet.model.network.encoders import make_encoder
from hsgdet.model.network.geometry import gather_rows
from hsgdet.model.network.graph import MASKED_LOGIT, SemanticGraph
from hsgdet.model.network.proposals import (
    DenseHead,
    DenseOutput,
    find_cells_for_boxes,
    select_cells,
)
from hsgdet.model.network.pyramid import Pyramid
from hsgdet.model.network.rectangles import decode_rectangles

_FROZEN_CLIP_PREFIX = "encoder.clip."
# Submodules whose keys in weight files and checkpoints differ from their attribute names.
_STORED_NAMES = {
    "appearance_head.": "look.",
    "start.feature_projection.": "start.look.",
    "start.proposal_projection.": "start.opinion.",
    "scene_attention.query_projection.": "scene_attention.ask.",
}


class NetworkOutput(NamedTuple):
    dense: DenseOutput
    start_boxes: Tensor  # (batch, n, 4): the proposals, then any given boxes
    start_logits: Tensor  # (batch, n, 1 + classes)
    is_kept: Tensor  # (batch, proposals): whether it ranks over the floor
    layers: list[LayerOutput]
    confidence: Tensor  # (batch, n, nodes)
    features: list[Tensor]  # CR2T's embeddings, (batch, n, 512), and its inputs
    maps: list[Tensor]  # the encoder's
    pyramid: list[Tensor]


class HSGDet(nn.Module):
    image_mean: Tensor
    precedence: Tensor

    def __init__(self, config: ModelConfig, *, pretrained: bool = False) -> None:
        super().__init__()
        self.config = config
        self.prune_queries = True
        """Whether queries under `proposal_floor` are pruned. It affects only shapes and speed."""
        self.encoder = make_encoder(config, pretrained=pretrained)
        self.pyramid = Pyramid(self.encoder.channels, config.pyramid_width)
        self.dense_head = DenseHead(
            config.pyramid_width,
            len(config.taxonomy.leaves),
            is_oriented=config.has_refinement_heads,
        )
        self.graph = SemanticGraph(config.taxonomy, config.query_width, config.top_k)
        self.decoder = Decoder(config)
        self.cr2t = RegionToText(config, self.encoder.channels[2:])
        self.appearance_head = AppearanceHead(
            [CLIP_WIDTH, config.query_width, *self.encoder.channels[2:]]
        )
        # The mean that CLIP's crop embeddings were centred with; naming needs the same one.
        self.register_buffer("image_mean", torch.zeros(CLIP_WIDTH))
        classes = config.taxonomy.classes
        precedence = [[b in config.class_precedence.get(a, ()) for b in classes] for a in classes]
        self.register_buffer("precedence", torch.tensor(precedence).float(), persistent=False)

    def compute_outputs(
        self,
        pixels: Tensor,
        queries: int,
        given_boxes: Tensor | None = None,
        masked: Tensor | None = None,
        floor: float = 0,
    ) -> NetworkOutput:
        """Run on (batch, height, width, 3) uint8.

        Args:
            given_boxes: (batch, k, 4), each of which gets an extra query that none attends to.
            masked: (nodes,), true for classes hidden from the graph as pseudo-unknowns.
            floor: no query attends to a proposal that ranks under this.
        """
        maps = self.encoder(pixels)
        pyramid = self.pyramid(maps)
        dense = self.dense_head(pyramid)
        cells, is_kept = select_cells(dense, queries, floor, prune=self.prune_queries and floor > 0)
        pyramid = [level.float().contiguous() for level in pyramid]
        return self.decode_proposals(maps, pyramid, dense, cells, is_kept, given_boxes, masked)

    def decode_proposals(
        self,
        maps: list[Tensor],
        pyramid: list[Tensor],
        dense: DenseOutput,
        cells: Tensor,
        is_kept: Tensor,
        given_boxes: Tensor | None = None,
        masked: Tensor | None = None,
    ) -> NetworkOutput:
        """Run the decoder and CR2T on the proposals that `select_cells` chose from `dense`."""
        boxes, logits = (
            gather_rows(dense.boxes.detach(), cells),
            gather_rows(dense.logits.detach(), cells),
        )
        # Low-scoring proposals get little attention, so outputs barely depend on the query count.
        key_bias = 2 * logits.amax(dim=-1).clamp(min=-10).sigmoid().log()
        key_bias = torch.where(is_kept, key_bias, MASKED_LOGIT)
        if given_boxes is not None:
            cells = torch.cat([cells, find_cells_for_boxes(dense, given_boxes)], dim=1)
            boxes, logits = (
                torch.cat([boxes, given_boxes], 1),
                gather_rows(dense.logits.detach(), cells),
            )
            key_bias = functional.pad(key_bias, (0, given_boxes.shape[1]), value=MASKED_LOGIT)

        shapes = gather_rows(dense.shapes.detach(), cells)
        layers = self.decoder(pyramid, self.graph, boxes, shapes, logits, key_bias, masked)
        log_confidence = self.graph.compute_log_confidence(layers[-1].option_logits, masked)
        confidence = log_confidence[..., : self.graph.node_count].exp()
        features = self.cr2t(layers[-1], self.graph.get_parent_text(confidence), maps[2:], boxes)
        return NetworkOutput(
            dense, boxes, logits, is_kept, layers, confidence, features, maps, pyramid
        )

    def forward(self, pixels: Tensor) -> tuple[Tensor, ...]:
        output = self.compute_outputs(pixels, self.config.queries, floor=self.config.proposal_floor)
        return self.select_inference_outputs(output)

    def select_inference_outputs(self, output: NetworkOutput) -> tuple[Tensor, ...]:
        """Return the tensors of `ALL_OUTPUTS`, in that order."""
        final = output.layers[-1]
        rectangles = decode_rectangles(final.boxes, final.shapes)
        objectness = final.objectness.sigmoid() * output.is_kept
        class_scores = final.class_logits.sigmoid() * output.is_kept[..., None]
        if not self.config.has_refinement_heads:
            class_scores = output.confidence[..., self.graph.leaves] * objectness[..., None]
        if self.config.class_precedence:
            # Such a class's score is conditional on the object being of none of the earlier ones.
            earlier_scores = (class_scores[..., None, :] * self.precedence).amax(dim=-1)
            class_scores = class_scores * (1 - earlier_scores)
        return (
            rectangles.compute_envelopes(),
            objectness,
            output.confidence,
            self.compute_embeddings(output),
            output.start_boxes,
            output.start_logits[..., 1:].sigmoid() * output.is_kept[..., None],
            rectangles.compute_corners(),
            class_scores,
        )

    def compute_embeddings(self, output: NetworkOutput) -> Tensor:
        """Return each query's semantic and appearance embeddings, concatenated."""
        return torch.cat([output.features[0], self.appearance_head(output.features)], dim=-1)

    def get_stored_state(self) -> dict[str, Tensor]:
        """Return all tensors but the frozen CLIP tower's, by their keys in a weight file."""
        return {
            _to_stored_key(key): tensor
            for key, tensor in self.state_dict().items()
            if not key.startswith(_FROZEN_CLIP_PREFIX)
        }

    def load_stored_state(self, state: dict[str, Tensor]) -> None:
        state = self.appearance_head.state_dict(prefix="look.") | state  # format 1 has none
        if {k: v.shape for k, v in state.items()} != {
            k: v.shape for k, v in self.get_stored_state().items()
        }:
            raise ModelError("the weights' keys or shapes do not match the model configuration")
        keys = {_to_stored_key(key): key for key in self.state_dict()}
        self.load_state_dict({keys[k]: v for k, v in state.items()}, strict=False)

    def save(self, directory: Path) -> None:
        directory.mkdir(parents=True, exist_ok=True)
        # Matrices lose nothing measurable in half precision; running variances would.
        state = {
            k: (v.half() if v.ndim > 1 else v).cpu().contiguous()
            for k, v in self.get_stored_state().items()
        }
        (directory / WEIGHTS_FILE).write_bytes(save(state))
        self.config.save(directory)

    @classmethod
    def load(cls, files: ModelFiles) -> "HSGDet":
        network = cls(files.config)
        network.load_stored_state(load_file(files.weights_path))
        return network.eval()


def _to_stored_key(key: str) -> str:
    for attribute_name, stored_name in _STORED_NAMES.items():
        key = key.replace(attribute_name, stored_name)
    return key
