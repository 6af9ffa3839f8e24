"""Fit the terms that a detection's appearance embedding adds to its logit.

A few examples leave the dense head confident on kinds of object that their images lack. The base
network's appearance embedding tells those apart, so the cosine to the examples' mean is added to
the logit.
"""

import numpy as np
import torch

from hsgdet.model.adapter.networks import Detections
from hsgdet.model.adapter.patches import Role
from hsgdet.model.arrays import BoolArray, FloatArray
from hsgdet.model.embeddings import APPEARANCE_WIDTH, l2_normalize
from hsgdet.model.network.adapter import MAX_EXEMPLAR_COUNT, compute_exemplar_kernel

_COSINE_GAIN = 4
_OWN_EXAMPLE_COSINE = 0.5
"""Divided by the example count, it is how much nearer an example is to the mean than others are."""
_SCORE_MARGIN = 0.07
_EXEMPLAR_SCORE_MARGIN = 0.22
"""For a positive. A slice has another grid and more context than a window, which can lower an
object's score by 0.1 and halve its exemplar's kernel."""
_MAX_EXEMPLAR_WEIGHT = 4.0
_DUAL_PASS_COUNT = 5
PARTIAL_LABEL_OFFSET = -0.3
"""For the logit of a class with positives only, whose background loss has a low weight."""


def fit_appearance_weights(embeddings: FloatArray) -> FloatArray:
    """Return a row of `appearance_weights` that gives 0 for a typical object of the class."""
    if not len(embeddings):
        return np.zeros(APPEARANCE_WIDTH + 1)
    prototype = l2_normalize(embeddings.sum(axis=0))
    typical_cosine = (embeddings @ prototype).mean() - _OWN_EXAMPLE_COSINE / len(embeddings)
    return _COSINE_GAIN * np.append(prototype, -typical_cosine)


def compute_appearance_logits(embeddings: FloatArray, weights: FloatArray) -> FloatArray:
    """Apply a row of `appearance_weights` to each of `embeddings`."""
    return (embeddings * weights[:, :-1]).sum(axis=1) + weights[:, -1]


def mark_errors(annotations: np.ndarray, scores: FloatArray, min_score: float) -> BoolArray:
    """Mark the positives that are not clearly over `min_score`, and the rejections not under it."""
    signs = np.where(annotations["role"] == Role.POSITIVE, 1, -1)
    return (scores - min_score) * signs < _SCORE_MARGIN


def fit_exemplars(annotations: np.ndarray, matches: Detections, min_score: float) -> FloatArray:
    """Return `MAX_EXEMPLAR_COUNT` rows of `exemplars` that fix the errors on `annotations`.

    It is a kernel SVM on top of the present logits, solved by dual coordinate descent. The kernel
    is narrow: a linear one fitted the same errors, and cost ship 17 AP50 on other images.

    Args:
        matches: for each of `annotations`, its detection; the score is 0 if it has none.
    """
    rows = np.flatnonzero(matches.scores > 0)
    _, scores, channels, embeddings = matches.select_rows(rows)
    signs = np.where(annotations["role"][rows] == Role.POSITIVE, 1, -1)
    margins = np.where(signs > 0, _EXEMPLAR_SCORE_MARGIN, -_SCORE_MARGIN)
    deficits = signs * (_to_logits(min_score + margins) - _to_logits(scores))
    duals = np.zeros(len(rows))
    for _ in range(_DUAL_PASS_COUNT):
        for index in np.flatnonzero((deficits > 0) | (duals > 0)):
            step = np.clip(deficits[index], -duals[index], _MAX_EXEMPLAR_WEIGHT - duals[index])
            kernel = compute_exemplar_kernel(torch.from_numpy(embeddings @ embeddings[index]))
            duals[index] += step
            deficits -= step * signs[index] * signs * kernel.numpy() * (channels == channels[index])
    largest = np.argsort(-duals, kind="stable")[: min(np.count_nonzero(duals), MAX_EXEMPLAR_COUNT)]
    exemplars = np.c_[embeddings, channels, signs * duals][largest]
    return np.pad(exemplars, ((0, MAX_EXEMPLAR_COUNT - len(exemplars)), (0, 0)))


def _to_logits(scores: FloatArray) -> FloatArray:
    return np.log(scores / (1 - scores + 1e-6))
