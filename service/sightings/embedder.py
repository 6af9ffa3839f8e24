"""Embed a stored sighting with the current weights."""

from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace
from functools import cache
from pathlib import Path

import cv2
import numpy as np

from hsgdet.graph_store.sightings.sighting import Sighting
from hsgdet.graph_store.vectors import pack_vector
from hsgdet.graph_store.vocabulary.box_fit import compute_box_size
from hsgdet.graph_store.vocabulary.tree import EditError
from hsgdet.model.adapter.weights import Adapter
from hsgdet.model.arrays import ImageArray
from hsgdet.model.artifact import ModelFiles
from hsgdet.model.boxes import compute_iou
from hsgdet.model.image_ops import resize_image
from hsgdet.model.imagery.options import ReadOptions
from hsgdet.model.imagery.source import ImageSource
from hsgdet.model.postprocess import decode_predictions
from hsgdet.model.predictions import Predictions
from hsgdet.model.runtime.factory import open_runtime
from hsgdet.model.runtime.interface import RawOutputs, Runtime
from hsgdet.model.taxonomy import Taxonomy
from hsgdet.service.detection.scene_scanner import SceneScanner
from hsgdet.service.detection.slice_detector import SCORE_FLOOR, SliceDetector
from hsgdet.service.inference.batcher import SliceRunner
from hsgdet.service.sightings.context_crops import decode_context_crop

SightingEmbedder = Callable[[Sighting], Sighting]
_MAX_SIDE = 2048


def embed_sighting(files: ModelFiles, runner: SliceRunner, sighting: Sighting) -> Sighting:
    """Scan the context crop as a scene, and take the embedding of the prediction on the object.

    Raises:
        ValueError: the crop is not a JPEG, or is blank (EditError).
    """
    pixels, box = decode_context_crop(sighting)
    scale = min(1 / sighting.window_scale, _MAX_SIDE / max(pixels.shape))
    pixels = resize_image(pixels, round(pixels.shape[1] * scale), round(pixels.shape[0] * scale))
    if not len(predictions := _scan_pixels(files, runner, pixels)):
        raise EditError("the image is blank around the box, so there is no object to embed")
    boxes = predictions.boxes / scale
    best = (compute_iou(boxes, box) * predictions.objectness).argmax()
    update: dict[str, object] = {"embedding": pack_vector(predictions.embeddings[best])}
    if sighting.found_size:
        size_ratio = compute_box_size(boxes[best]) / compute_box_size(box)
        update["found_size"] = size_ratio * compute_box_size(sighting.box)
    return sighting.model_copy(update=update)


def _scan_pixels(files: ModelFiles, runner: SliceRunner, pixels: ImageArray) -> Predictions:
    def decode_every_query(outputs: RawOutputs, taxonomy: Taxonomy) -> Predictions:
        """An annotated object needs an embedding, however low the network scores it."""
        predictions = decode_predictions(outputs, taxonomy, files.config.thresholds)
        return replace(predictions, scores=np.maximum(predictions.scores, SCORE_FLOOR))

    bitmap = cv2.imencode(".bmp", cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR))[1].tobytes()
    detector = SliceDetector(runner, files.config, decode_every_query)
    with ImageSource(None, bitmap).open(ReadOptions(), _MAX_SIDE**2) as scene:
        return SceneScanner(detector, scene).collect_predictions()


class _InlineRunner:
    """Runs each slice on the calling thread."""

    def __init__(self, runtime: Runtime) -> None:
        self.concurrency = 1
        self._runtime = runtime

    def submit(self, pixels: ImageArray, adapter: Adapter | None = None) -> Future[RawOutputs]:
        assert adapter is None, "sightings are embedded by the base network alone"
        future = Future[RawOutputs]()
        future.set_result(self._runtime.run(pixels[None])[0])
        return future


def build_lazy_embedder(files: ModelFiles, cache_dir: Path) -> SightingEmbedder:
    """Return an embedder that loads the network on its first call."""
    get_runner = cache(lambda: _InlineRunner(open_runtime(files, "onnx", "cpu", cache_dir)))
    return lambda sighting: embed_sighting(files, get_runner(), sighting)
