"""Metrics for the classes that a detector was not trained on."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from itertools import combinations
from statistics import fmean

import numpy as np

from hsgdet.model.arrays import BoolArray, FloatArray
from hsgdet.model.data.images import LabelledImage
from hsgdet.model.embeddings import centre_embeddings, l2_normalize
from hsgdet.model.metrics import (
    ScoredBoxes,
    compute_class_average_precisions,
    mark_overlapping_boxes,
    rank_class,
)

UNKNOWN_LABEL = "unknown"
BOXES_PER_TILE, TILE_SIZE = 100, 1024
_WILDERNESS_RECALL = 0.8


def compute_unknown_recall(
    images: Sequence[LabelledImage],
    unknowns: Sequence[ScoredBoxes],
    hidden: Collection[str],
    boxes_per_image: int,
) -> float:
    return _compute_recall(
        images, [predictions.select_best(boxes_per_image) for predictions in unknowns], hidden
    )


def compute_tile_recall(
    images: Sequence[LabelledImage], unknowns: Sequence[ScoredBoxes], hidden: Collection[str]
) -> float:
    """Unknown recall with `BOXES_PER_TILE` boxes for each `TILE_SIZE` px cell of a scene."""
    best = [predictions.select_best_per_tile(BOXES_PER_TILE, TILE_SIZE) for predictions in unknowns]
    return _compute_recall(images, best, hidden)


def _compute_recall(
    images: Sequence[LabelledImage], unknowns: Sequence[ScoredBoxes], hidden: Collection[str]
) -> float:
    ranking = rank_class(relabel_as_unknown(images, hidden), unknowns, UNKNOWN_LABEL)
    return float(ranking.hits.sum() / ranking.object_count)


def compute_unknown_precision(
    images: Sequence[LabelledImage], unknowns: Sequence[ScoredBoxes], hidden: Collection[str]
) -> float:
    """AP50 with all hidden classes as one. Unlabelled objects count as false positives."""
    return compute_class_average_precisions(relabel_as_unknown(images, hidden), unknowns)[
        UNKNOWN_LABEL
    ]


def compute_wilderness_impact(
    images: Sequence[LabelledImage], known: Sequence[ScoredBoxes], hidden: Collection[str]
) -> float:
    """The fraction of known-class detections on a hidden object, at recall 0.8 per class."""
    on_hidden = [
        _mark_on_hidden_objects(image, predictions, hidden)
        for image, predictions in zip(images, known, strict=True)
    ]
    error_count = detection_count = 0
    for name in {label for image in images for label in image.labels} - set(hidden):
        ranking = rank_class(images, known, name)
        required_hits = _WILDERNESS_RECALL * ranking.object_count - 1e-9
        kept = slice(int(np.searchsorted(np.cumsum(ranking.hits), required_hits)) + 1)
        detection_count += len(ranking.hits[kept])
        false_positives = ranking.sources[kept][~ranking.hits[kept]]
        error_count += sum(bool(on_hidden[image][row]) for image, row in false_positives)
    return error_count / max(detection_count, 1)


def count_open_set_errors(
    images: Sequence[LabelledImage],
    known: Sequence[ScoredBoxes],
    hidden: Collection[str],
    min_score: float,
) -> int:
    """A-OSE: detections with a known label that lie on a hidden object."""
    return sum(
        int(
            (
                _mark_on_hidden_objects(image, predictions, hidden)
                & (predictions.scores >= min_score)
            ).sum()
        )
        for image, predictions in zip(images, known, strict=True)
    )


def compute_text_alignment(
    embeddings: Mapping[str, FloatArray], texts: Mapping[str, FloatArray], text_mean: FloatArray
) -> dict[str, float]:
    """The mean cosine of objects' embeddings to their class's CLIP text, which is not centred.

    Raw text embeddings are all similar, so `constant` is the baseline that their mean scores.
    """
    actual = np.concatenate(list(embeddings.values()))
    expected = np.stack([texts[name] for name, rows in embeddings.items() for _ in rows])
    radius = np.sqrt(1 - text_mean @ text_mean)  # of unit vectors around their mean
    pairs = {
        "centred": (actual, centre_embeddings(expected, text_mean)),
        "raw": (l2_normalize(text_mean + radius * actual), expected),
        "constant": (l2_normalize(text_mean), expected),
    }
    return {name: float((a * b).sum(axis=1).mean()) for name, (a, b) in pairs.items()}


def compute_semantic_coherence(embeddings: Mapping[str, FloatArray]) -> dict[str, float | None]:
    """The mean cosine between two objects of one class, and between two classes' objects."""
    class_embeddings = [rows.astype(np.float64) for rows in embeddings.values() if len(rows)]
    # From sums, because a class can have tens of thousands of objects.
    within = [
        (np.square(g.sum(axis=0)).sum() - np.square(g).sum()) / (len(g) * (len(g) - 1))
        for g in class_embeddings
        if len(g) > 1
    ]
    between = [a.mean(axis=0) @ b.mean(axis=0) for a, b in combinations(class_embeddings, 2)]
    return {
        "within": fmean(within) if within else None,
        "between": fmean(between) if between else None,
    }


def relabel_as_unknown(
    images: Sequence[LabelledImage], hidden: Collection[str]
) -> list[LabelledImage]:
    kept = (image.select_labels([label in hidden for label in image.labels]) for image in images)
    return [
        replace(
            image,
            labels=(UNKNOWN_LABEL,) * len(image.labels),
            labelled_classes=frozenset({UNKNOWN_LABEL}),
        )
        for image in kept
    ]


def _mark_on_hidden_objects(
    image: LabelledImage, predictions: ScoredBoxes, hidden: Collection[str]
) -> BoolArray:
    truth = image.select_labels([label in hidden for label in image.labels]).boxes
    return mark_overlapping_boxes(predictions.boxes, truth)
