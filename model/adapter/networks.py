"""The networks of a training run: the frozen base, the initial adapter and its teachers."""

import copy
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from timm.layers import BatchNormAct2d
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_eval

from hsgdet.model.adapter.samples import AdaptedClass
from hsgdet.model.adapter.weights import Adapter
from hsgdet.model.arrays import BoolArray, FloatArray, ImageArray, IntArray
from hsgdet.model.boxes import compute_iou, polygons_to_boxes, suppress_overlaps
from hsgdet.model.embeddings import APPEARANCE_WIDTH, get_appearance_embedding
from hsgdet.model.metrics import MIN_IOU
from hsgdet.model.network.adapter import AdaptedDetector, AdapterNetwork
from hsgdet.model.network.hsgdet import HSGDet
from hsgdet.model.network.proposals import DenseOutput, select_cells
from hsgdet.model.runtime.interface import ALL_OUTPUTS, RawOutputs

_DUPLICATE_IOU = 0.45
_CONTEXT_QUERY_COUNT = 32


class Detections(NamedTuple):
    polygons: FloatArray
    scores: FloatArray
    channels: IntArray
    embeddings: FloatArray
    """Appearance embeddings."""

    @classmethod
    def concatenate(cls, parts: Sequence["Detections"]) -> "Detections":
        empty = cls(
            np.zeros((0, 4, 2)), np.zeros(0), np.zeros(0, int), np.zeros((0, APPEARANCE_WIDTH))
        )
        return cls._make(map(np.concatenate, zip(empty, *parts, strict=True)))

    def select_rows(self, rows: IntArray) -> "Detections":
        return Detections._make(column[rows] for column in self)

    def find_match(self, polygon: FloatArray, channel: int) -> "Detections":
        """Return one row: the best in `channel` whose envelope matches, or one with score 0."""
        iou = compute_iou(polygons_to_boxes(self.polygons), polygons_to_boxes(polygon))
        scores = self.scores * ((iou >= MIN_IOU) & (self.channels == channel))
        return self._replace(scores=scores).select_rows(scores.argmax(keepdims=True))


class BaseFeatures(NamedTuple):
    """What the base network computes for one image before its decoder."""

    maps: list[Tensor]
    pyramid: list[Tensor]
    dense: DenseOutput


class Teacher(NamedTuple):
    """A network whose predictions in some channels are preserved where nothing is annotated."""

    network: AdapterNetwork
    is_taught: BoolArray


class FrozenNetwork:
    """A copy of the base network on `device`, with the encoder's batch norms folded for speed."""

    def __init__(self, network: HSGDet, device: str) -> None:
        self.config, self.device = network.config, torch.device(device)
        self._network = copy.deepcopy(network).eval()
        for module in list(self._network.encoder.modules()):
            for (name, layer), (norm_name, norm) in pairwise(list(module.named_children())):
                if isinstance(layer, nn.Conv2d) and isinstance(norm, BatchNormAct2d):
                    setattr(module, name, fuse_conv_bn_eval(layer, norm))
                    setattr(module, norm_name, norm.act)
        move_to_device(self._network, self.device)

    @torch.no_grad()
    def compute_maps(self, pixels: ImageArray) -> list[Tensor]:
        return self._network.encoder(self._to_batch(pixels))

    @torch.no_grad()
    def compute_features(self, pixels: ImageArray) -> BaseFeatures:
        maps = self.compute_maps(pixels)
        pyramid = self._network.pyramid(maps)
        dense = self._network.dense_head(pyramid)
        return BaseFeatures(maps, [level.contiguous() for level in pyramid], dense)

    @torch.no_grad()
    def compute_outputs(self, pixels: ImageArray) -> RawOutputs:
        arrays = (output[0].cpu().numpy() for output in self._network(self._to_batch(pixels)))
        return RawOutputs(**dict(zip(ALL_OUTPUTS, arrays, strict=True)))

    @torch.no_grad()
    def embed_polygons(self, features: BaseFeatures, polygons: FloatArray) -> FloatArray:
        """Return the appearance embedding of each of (n, 4, 2) `polygons`."""
        boxes = self._to_batch(polygons_to_boxes(polygons).astype(np.float32))
        cells, is_kept = select_cells(features.dense, _CONTEXT_QUERY_COUNT)
        output = self._network.decode_proposals(*features, cells, is_kept, boxes)
        embeddings = self._network.compute_embeddings(output)[0, _CONTEXT_QUERY_COUNT:]
        return get_appearance_embedding(embeddings.cpu().numpy())

    @torch.no_grad()
    def detect_objects(self, adapter: AdapterNetwork, features: BaseFeatures) -> Detections:
        """Return the detections of `adapter` as it is served, without duplicates."""
        outputs = AdaptedDetector(self._network, adapter).compute_adapter_outputs(*features)
        polygons, scores, channels, embeddings = (output[0].cpu().numpy() for output in outputs)
        found = Detections(polygons, scores, channels, get_appearance_embedding(embeddings))
        rows = suppress_overlaps(polygons_to_boxes(found.polygons), found.scores, _DUPLICATE_IOU)
        return found.select_rows(rows)

    def _to_batch(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array)[None].to(self.device)


def move_to_device(module: nn.Module, device: torch.device) -> None:
    module.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]


def build_base_adapter(network: HSGDet, classes: Sequence[AdaptedClass]) -> AdapterNetwork:
    """A trained class has its own logit of `network`, and an added one the objectness logit."""
    names = network.config.taxonomy.classes
    adapter = AdapterNetwork(network.pyramid, network.dense_head).fold_batch_norms()
    adapter.select_channels(
        [names.index(c.trained_name) if c.trained_name else -1 for c in classes]
    )
    for channel, adapted in enumerate(classes):
        if adapted.trained_name:
            adapter.appearance_weights[channel, -1] = network.config.thresholds.known_logit_offset
    return adapter


def build_continued_adapter(
    network: HSGDet, classes: Sequence[AdaptedClass], previous: Adapter
) -> AdapterNetwork:
    """Load `previous`. A class that it lacks has the logit of `build_base_adapter`."""
    adapter = AdapterNetwork.from_adapter(network, previous)
    ids = previous.class_ids
    adapter.select_channels([ids.index(c.class_id) if c.class_id in ids else -1 for c in classes])
    is_missing = np.array([c.class_id not in ids for c in classes])
    base_adapter = build_base_adapter(network, classes)
    base_parameters = base_adapter.get_class_parameters()
    for own, base in zip(adapter.get_class_parameters(), base_parameters, strict=True):
        own[is_missing] = base[is_missing]
    missing = np.flatnonzero(is_missing)
    adapter.appearance_weights[missing] = base_adapter.appearance_weights[missing]
    adapter.trained_channels = base_adapter.trained_channels
    return adapter


def interpolate_adapter(
    base: AdapterNetwork, adapter: AdapterNetwork, fraction: float
) -> AdapterNetwork:
    """Return a copy of `adapter` with `fraction` of its convolutions' difference from `base`."""
    result = copy.deepcopy(adapter)
    for layer, base_layer in zip(result.modules(), base.modules(), strict=True):
        if isinstance(layer, nn.Conv2d):
            for own, origin in zip(layer.parameters(), base_layer.parameters(), strict=True):
                own.data.lerp_(origin.data, 1 - fraction)
    return result
