"""Metrics for known and unknown objects."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from pydantic import BaseModel

from hsgdet.model import open_world_metrics
from hsgdet.model.arrays import FloatArray
from hsgdet.model.artifact import ModelFiles
from hsgdet.model.data.images import LabelledImage
from hsgdet.model.embeddings import get_semantic_embedding
from hsgdet.model.metrics import MIN_IOU, ScoredBoxes, find_box_overlaps
from hsgdet.model.predictions import Predictions
from hsgdet.service.evaluation.precision import KnownScores, score_known_classes
from hsgdet.service.inference.text_encoder import embed_name
from hsgdet.service.options import DEFAULT_MIN_SCORE

_BOXES_PER_IMAGE = (20, 100)


class OpenWorldScores(BaseModel):
    hidden: list[str]
    unknown_recall: dict[int, float]
    """Keyed by the maximum number of boxes per image."""
    recall_by_class: dict[str, float]
    """At 20 boxes per image."""
    unknown_recall_per_tile: float
    """At 100 boxes for each 1024 px cell of an image."""
    recall_per_tile_by_class: dict[str, float]
    unknown_ap50: float
    wilderness_impact: float
    open_set_errors: int
    text_alignment: dict[str, float] | None
    semantic_coherence: dict[str, float | None]


def extract_known_predictions(predictions: Predictions, files: ModelFiles) -> ScoredBoxes:
    rows = np.flatnonzero(predictions.is_known)
    names = [files.config.taxonomy.names[node] for node in predictions.nodes[rows]]
    return ScoredBoxes.from_polygons(predictions.polygons[rows], predictions.scores[rows], names)


class ScoreAccumulator:
    """Accumulates, per image, the predictions and embeddings that the metrics need."""

    def __init__(self, files: ModelFiles, hidden: Sequence[str]) -> None:
        self._files = files
        self._hidden = hidden
        self._images: list[LabelledImage] = []
        self._known: list[ScoredBoxes] = []
        self._unknown: list[ScoredBoxes] = []
        self._embeddings: dict[str, list[FloatArray]] = defaultdict(list)

    def add_image(self, image: LabelledImage, predictions: Predictions) -> None:
        unknown = predictions[~predictions.is_known]
        self._images.append(image)
        self._known.append(extract_known_predictions(predictions, self._files))
        self._unknown.append(
            ScoredBoxes(
                unknown.boxes, unknown.scores, [open_world_metrics.UNKNOWN_LABEL] * len(unknown)
            )
        )
        hidden = image.select_labels([label in self._hidden for label in image.labels])
        pairs = find_box_overlaps(hidden.boxes, predictions.boxes, MIN_IOU)
        for index in pairs.find_best_pairs():
            semantic_embedding = get_semantic_embedding(
                predictions.embeddings[pairs.second[index]]
            ).copy()
            self._embeddings[hidden.labels[pairs.first[index]]].append(semantic_embedding)

    def compute_known_scores(self) -> KnownScores:
        return score_known_classes(self._images, self._known, self._hidden)

    def compute_open_world_scores(self) -> OpenWorldScores:
        images, known, unknown, hidden = self._images, self._known, self._unknown, self._hidden
        embeddings = {name: np.stack(rows) for name, rows in self._embeddings.items()}
        return OpenWorldScores(
            hidden=hidden,
            unknown_recall={
                count: open_world_metrics.compute_unknown_recall(images, unknown, hidden, count)
                for count in _BOXES_PER_IMAGE
            },
            recall_by_class={
                name: open_world_metrics.compute_unknown_recall(
                    images, unknown, [name], _BOXES_PER_IMAGE[0]
                )
                for name in hidden
            },
            unknown_recall_per_tile=open_world_metrics.compute_tile_recall(images, unknown, hidden),
            recall_per_tile_by_class={
                name: open_world_metrics.compute_tile_recall(images, unknown, [name])
                for name in hidden
            },
            unknown_ap50=open_world_metrics.compute_unknown_precision(images, unknown, hidden),
            wilderness_impact=open_world_metrics.compute_wilderness_impact(images, known, hidden),
            open_set_errors=open_world_metrics.count_open_set_errors(
                images, known, hidden, DEFAULT_MIN_SCORE
            ),
            text_alignment=self._compute_alignment(embeddings) if embeddings else None,
            semantic_coherence=open_world_metrics.compute_semantic_coherence(embeddings),
        )

    def _compute_alignment(self, embeddings: dict[str, FloatArray]) -> dict[str, float]:
        lexicon = self._files.lexicon
        texts = {name: embed_name(lexicon, name) for name in embeddings}
        return open_world_metrics.compute_text_alignment(embeddings, texts, lexicon.text_mean)
