"""Embed sightings' crops with CLIP. Each model loads on first use, so an idle worker needs none."""

import logging
import math
import time
from collections.abc import Sequence
from functools import cached_property

import numpy as np
import onnxruntime
from cachetools import LRUCache

from hsgdet.graph_store.sightings.sighting import Sighting
from hsgdet.model.arrays import FloatArray, ImageArray
from hsgdet.model.artifact import ModelFiles
from hsgdet.model.clip.files import ClipSize
from hsgdet.model.embeddings import centre_embeddings, l2_normalize
from hsgdet.model.errors import ModelError
from hsgdet.model.image_ops import crop_for_clip
from hsgdet.service.settings import Settings
from hsgdet.service.sightings.context_crops import decode_context_crop
from hsgdet.service.worker.clip_session import load_clip_session

_CLOSE_CONTEXT, _WIDE_CONTEXT, _LARGE_MODEL_CONTEXT = 1.2, 2.2, 1.8
_CACHE_SIZE = 1024
_RETRY_SECONDS = 3600
log = logging.getLogger(__name__)


class _ViewEncoder:
    def __init__(self, settings: Settings, size: ClipSize) -> None:
        self._settings, self._size = settings, size
        # A concurrent edit makes the worker retry its batch, with the same crops.
        self._cache = LRUCache[int, FloatArray](_CACHE_SIZE)

    def embed_views(self, sighting: Sighting) -> FloatArray:
        """Run one sighting at a time, since int8 activations are scaled by the batch's range."""
        if sighting.id not in self._cache:
            pixels = np.stack(render_views(sighting, self._size))
            [self._cache[sighting.id]] = self._session.run(None, {"pixels": pixels})
        return self._cache[sighting.id]

    @cached_property
    def _session(self) -> onnxruntime.InferenceSession:
        return load_clip_session(self._settings, self._size)


class ClipCropEmbedder:
    """A `CropEmbedder`, with ViT-B/32."""

    def __init__(self, settings: Settings) -> None:
        self._encoder = _ViewEncoder(settings, "base")
        self._mean = ModelFiles.find(settings.model).load_tensor("image_mean")

    def __call__(self, sightings: Sequence[Sighting]) -> FloatArray:
        """Return the (n, 512) centred CLIP embeddings of `sightings`."""
        views = (centre_embeddings(self._encoder.embed_views(s), self._mean) for s in sightings)
        return np.stack([l2_normalize(embeddings.sum(axis=0)) for embeddings in views])


class LargeClipEmbedder:
    """A `LargeEmbedder`, with ViT-L/14, which costs ten times as much a crop."""

    def __init__(self, settings: Settings) -> None:
        self._encoder = _ViewEncoder(settings, "large")
        self._retry_at = -math.inf

    def __call__(self, sightings: Sequence[Sighting]) -> FloatArray | None:
        if time.monotonic() < self._retry_at:
            return None
        try:
            return np.concatenate(list(map(self._encoder.embed_views, sightings))).mean(axis=0)
        except (ChildProcessError, ModelError) as error:
            log.warning("ViT-B/32 names classes for the next %d s: %s", _RETRY_SECONDS, error)
            self._retry_at = time.monotonic() + _RETRY_SECONDS
            return None


def create_large_embedder(settings: Settings) -> LargeClipEmbedder | None:
    return LargeClipEmbedder(settings) if settings.large_clip else None


def render_views(sighting: Sighting, size: ClipSize = "base") -> list[ImageArray]:
    """For the base model, a close crop, and a wide one that shows the shadow and surroundings.

    The close crop's rotation varies, to reduce the orientation bias of a cluster's mean. The wide
    one is not rotated: in most north-up imagery, a tall object's shadow is an upright silhouette.
    """
    pixels, box = decode_context_crop(sighting)
    if size == "large":
        return [crop_for_clip(pixels, box, _LARGE_MODEL_CONTEXT)]
    close, wide = (crop_for_clip(pixels, box, c) for c in (_CLOSE_CONTEXT, _WIDE_CONTEXT))
    return [np.rot90(close, sighting.id % 4), wide]
