"""Compare the adapter with the detector that it would replace, on held-back annotations."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import product
from typing import NamedTuple

import numpy as np

from hsgdet.model.adapter.networks import Detections, FrozenNetwork
from hsgdet.model.adapter.patches import Patch, Role
from hsgdet.model.adapter.windows import build_centred_window, list_annotations
from hsgdet.model.arrays import FloatArray, ImageArray
from hsgdet.model.embeddings import get_appearance_embedding, l2_normalize
from hsgdet.model.runtime.interface import RawOutputs

_HELD_BACK_PERIOD = 5
_MAX_HELD_BACK_PER_CLASS = 8
_MAX_VIEW_PIXELS = 1.6e6
_ROTATIONS = [np.linalg.matrix_power(np.array([[0.0, -1], [1, 0]]), n) for n in (0, 2, 1, 3)]

Detector = Callable[[ImageArray], Detections]


class View(NamedTuple):
    """An image of one annotation."""

    pixels: ImageArray
    polygon: FloatArray
    key: int
    is_positive: bool


class Comparison(NamedTuple):
    """Each score is the fraction of views in which a detector agrees with the annotation."""

    annotation_count: int
    adapter_score: float
    baseline_score: float

    @property
    def is_worse(self) -> bool:
        """Whether the deficit exceeds the largest standard error of such a fraction."""
        return self.baseline_score - self.adapter_score > 0.5 / self.annotation_count**0.5


def select_held_back_views(patches: Sequence[Patch], multiple: int) -> dict[int, list[View]]:
    """Hold back every fifth new positive and rejection of each channel, in up to four rotations."""
    counts: Counter[tuple[int, int]] = Counter()
    channel_counts: Counter[int] = Counter()
    held_back = []
    for index, row in list_annotations(patches):
        counts[group := (row["channel"], row["role"])] += 1
        is_due = row["is_new"] and counts[group] % _HELD_BACK_PERIOD == 0
        if is_due and channel_counts[row["channel"]] < _MAX_HELD_BACK_PER_CLASS:
            channel_counts[row["channel"]] += 1
            held_back.append((index, row))
    views, pixel_count = defaultdict(list), 0
    for rotation, (index, row) in product(_ROTATIONS, held_back):
        window = build_centred_window(patches, index, row["polygon"], rotation, multiple)
        pixel_count += window.pixel_count
        if pixel_count > _MAX_VIEW_PIXELS:
            break
        pixels, polygon = window.read_pixels(patches), window.from_patch(row["polygon"])
        is_positive = bool(row["role"] == Role.POSITIVE)
        views[int(row["channel"])].append(View(pixels, polygon, int(row["key"]), is_positive))
    return dict(views)


def hide_annotations(patches: Sequence[Patch], keys: Sequence[int]) -> list[Patch]:
    hidden = [replace(patch, objects=patch.objects.copy()) for patch in patches]
    for patch in hidden:
        patch.objects["role"][np.isin(patch.objects["key"], keys)] = Role.IGNORED
    return hidden


def compare_detectors(
    views: Sequence[View], channel: int, adapter: Detector, baseline: Detector, min_score: float
) -> Comparison:
    def compute_accuracy(detect: Detector) -> float:
        scores = [detect(view.pixels).find_match(view.polygon, channel).scores[0] for view in views]
        return float(np.mean(np.greater_equal(scores, min_score) == [v.is_positive for v in views]))

    key_count = len({view.key for view in views})
    return Comparison(key_count, compute_accuracy(adapter), compute_accuracy(baseline))


def build_trained_detector(base: FrozenNetwork, channel: int, name: str) -> Detector:
    index = base.config.taxonomy.classes.index(name)

    def detect(pixels: ImageArray) -> Detections:
        outputs = base.compute_outputs(pixels)
        scores = outputs.class_scores[:, index] * (outputs.class_scores.argmax(axis=1) == index)
        return _build_detections(outputs, scores, channel)

    return detect


def build_prototype_detector(
    base: FrozenNetwork, channel: int, embeddings: FloatArray, min_similarity: float
) -> Detector:
    """It keeps the queries whose appearance embedding is near the mean of `embeddings`."""
    prototype = l2_normalize(embeddings.sum(axis=0))

    def detect(pixels: ImageArray) -> Detections:
        outputs = base.compute_outputs(pixels)
        is_match = get_appearance_embedding(outputs.embeddings) @ prototype > min_similarity
        return _build_detections(outputs, outputs.objectness * is_match, channel)

    return detect


def _build_detections(outputs: RawOutputs, scores: FloatArray, channel: int) -> Detections:
    embeddings = get_appearance_embedding(outputs.embeddings)
    return Detections(outputs.polygons, scores, np.full(len(scores), channel), embeddings)
