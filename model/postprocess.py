"""Decode the network's raw outputs into known and unknown predictions."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Literal

import numpy as np

from hsgdet.model.adapter.weights import Adapter
from hsgdet.model.arrays import FloatArray
from hsgdet.model.artifact import ModelFiles
from hsgdet.model.attributes import compute_hauf_scores
from hsgdet.model.boxes import boxes_to_polygons
from hsgdet.model.embeddings import get_semantic_embedding
from hsgdet.model.polygons import (
    compute_polygon_areas,
    compute_side_vectors,
    find_overlaps,
    scale_polygons,
)
from hsgdet.model.predictions import Predictions
from hsgdet.model.runtime.interface import RawOutputs
from hsgdet.model.taxonomy import Taxonomy
from hsgdet.model.thresholds import Thresholds

_MIN_ANCESTOR_CONFIDENCE = 0.5
_VOTING_IOU = 0.5
_CORNER_OFFSETS = np.array([[-1, 1], [-1, -1], [1, -1], [1, 1]]) / 2  # in side vectors
_HAUF_GAIN = 5  # scales a typical object's score to about its objectness
_DEFAULT_THRESHOLDS = Thresholds()
UnknownScore = Literal["objectness", "hauf", "hauf-objectness"]
AttributeChoice = Literal["vsas", "all"]


OutputDecoder = Callable[[RawOutputs, Taxonomy], Predictions]


def build_output_decoder(
    files: ModelFiles, score: UnknownScore, choice: AttributeChoice
) -> OutputDecoder:
    """`decode_predictions`, with the chosen score for unknown objects."""
    thresholds = files.config.thresholds
    if score == "objectness":
        return partial(decode_predictions, thresholds=thresholds)
    is_chosen = np.isin(files.lexicon.attributes, files.config.attributes)
    attributes = files.lexicon.attribute_embeddings
    attributes = attributes[is_chosen] if choice == "vsas" and is_chosen.any() else attributes

    def compute_hauf(outputs: RawOutputs, taxonomy: Taxonomy) -> FloatArray:
        known = outputs.confidence[:, taxonomy.leaves] * outputs.objectness[:, None]
        return compute_hauf_scores(get_semantic_embedding(outputs.embeddings), attributes, known)

    def decode_with_hauf(outputs: RawOutputs, taxonomy: Taxonomy) -> Predictions:
        predictions = decode_predictions(outputs, taxonomy, thresholds)
        if score == "hauf":
            # Its two terms are halved, and one is small.
            scores = np.minimum(2 * compute_hauf(outputs, taxonomy), 1)
        else:
            scores = thresholds.unknown_gain * predictions.scores ** (1 - thresholds.hauf_weight)
            if thresholds.hauf_weight:
                hauf = _HAUF_GAIN * compute_hauf(outputs, taxonomy) * outputs.objectness
                scores *= hauf**thresholds.hauf_weight
            scores = np.tanh(scores)
        return replace(
            predictions, scores=np.where(predictions.is_known, predictions.scores, scores)
        )

    return decode_with_hauf


def decode_predictions(
    outputs: RawOutputs, taxonomy: Taxonomy, thresholds: Thresholds = _DEFAULT_THRESHOLDS
) -> Predictions:
    """Decode the served predictions. τ_unk compares a query's class and unknown scores.

    Where the class score is objectness x confidence, that is section 3.4's test of the confidence.
    """
    leaves = np.array(taxonomy.leaves)[outputs.class_scores.argmax(axis=1)]
    # Confident nodes form one path from the root, along which indices increase.
    ancestors = (
        (outputs.confidence > _MIN_ANCESTOR_CONFIDENCE) * np.arange(len(taxonomy.names))
    ).argmax(axis=1)
    novelty = (1 - outputs.confidence[:, taxonomy.leaves].max(axis=1)).clip(0)
    known, unknown = outputs.class_scores.max(axis=1), outputs.objectness * novelty
    is_known = known > thresholds.unknown_threshold * (known + unknown)
    shifted = known * math.exp(thresholds.known_logit_offset)
    scores = np.where(is_known, shifted / (shifted + 1 - known), unknown)
    polygons = outputs.polygons.copy()
    voted = _vote_rectangles(polygons[~is_known], scores[~is_known])
    polygons[~is_known] = scale_polygons(voted, thresholds.unknown_growth)
    return Predictions(
        polygons,
        scores,
        outputs.objectness,
        np.where(is_known, leaves, ancestors),
        is_known,
        outputs.embeddings,
        np.zeros((len(scores), 4), bool),
        np.zeros(len(scores), int),
    )


def _vote_rectangles(rectangles: FloatArray, scores: FloatArray) -> FloatArray:
    """Average each rectangle's centre and sides with those of overlapping, lower-scoring ones.

    The best query on a novel object covers its salient part, and weaker ones cover more of it.
    Each rectangle keeps its own angle.
    """
    pairs = find_overlaps(rectangles, min_coverage=_VOTING_IOU)
    first, second = (rows[pairs.iou > _VOTING_IOU] for rows in (pairs.first, pairs.second))
    own_rows = np.arange(len(scores))
    targets = np.concatenate([own_rows, first, second])
    voters = np.concatenate([own_rows, second, first])
    weights = (scores**2 * compute_polygon_areas(rectangles) + 1e-9)[voters]
    weights *= scores[voters] <= scores[targets]

    centres, sides = rectangles.mean(axis=1), compute_side_vectors(rectangles)
    axes = sides / np.maximum(np.linalg.norm(sides, axis=2, keepdims=True), 1e-9)
    # Root sum of squares, so that a square has the same extent along any axis.
    extents = np.linalg.norm(np.einsum("nad,nsd->nas", axes[targets], sides[voters]), axis=2)
    totals = np.zeros((len(scores), 4))
    np.add.at(totals, targets, weights[:, None] * np.hstack([centres[voters], extents]))
    means = totals / np.bincount(targets, weights, len(scores))[:, None]
    return means[:, None, :2] + _CORNER_OFFSETS @ (axes * means[:, 2:, None])


def decode_proposals(outputs: RawOutputs, taxonomy: Taxonomy) -> Predictions:
    """Decode the dense head's outputs alone, as a baseline for the decoder."""
    assert outputs.proposal_boxes is not None and outputs.proposal_scores is not None
    scores = outputs.proposal_scores.max(axis=1)
    nodes = np.array(taxonomy.leaves)[outputs.proposal_scores.argmax(axis=1)]
    is_known = np.ones(len(scores), dtype=bool)
    return Predictions(
        boxes_to_polygons(outputs.proposal_boxes),
        scores,
        scores,
        nodes,
        is_known,
        outputs.embeddings,
        np.zeros((len(scores), 4), bool),
        np.zeros(len(scores), int),
    )


def decode_adapter_predictions(outputs: RawOutputs, adapter: Adapter) -> Predictions:
    """Decode the outputs of a runtime that has `adapter`, without the base network's rows."""
    scores, channels = outputs.adapter_scores, outputs.adapter_channels
    assert scores is not None and channels is not None
    assert outputs.adapter_polygons is not None and outputs.adapter_embeddings is not None
    return Predictions(
        outputs.adapter_polygons,
        scores,
        scores,
        np.zeros(len(scores), int),
        np.ones(len(scores), bool),
        outputs.adapter_embeddings,
        np.zeros((len(scores), 4), bool),
        np.array(adapter.class_ids)[channels.astype(int)],
    )
