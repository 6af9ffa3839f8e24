"""OW-OVD's attribute selection (VSAS) and attribute-based unknown score (HAUF)."""

from collections.abc import Iterable

import numpy as np

from hsgdet.model.arrays import FloatArray

_ATTRIBUTES_PER_CLASS = 25
_BALANCE = 0.3  # β
_TOP_ATTRIBUTE_COUNT = 10  # γ
_BIN_COUNT = 20
# OW-OVD learns a scale and a bias. These fixed values map centred cosines to 0..1.
_SCALE, _BIAS = 15, -2
_EPSILON = 1e-6


def compute_attribute_scores(embeddings: FloatArray, attributes: FloatArray) -> FloatArray:
    return _sigmoid(_SCALE * embeddings @ attributes.T + _BIAS)


def select_attributes(
    attributes: FloatArray, labelled: Iterable[FloatArray], others: FloatArray
) -> list[int]:
    """VSAS (OW-OVD's Eq. 6): select diverse attributes that score `labelled` like `others`.

    Args:
        labelled: each class's region embeddings.
    """
    similarities, other_histograms = (
        _sigmoid(attributes @ attributes.T),
        _compute_histograms(others, attributes),
    )
    selected_rows: set[int] = set()
    for regions in labelled:
        divergence = _compute_jensen_shannon(
            _compute_histograms(regions, attributes), other_histograms
        )
        class_rows: list[int] = []
        for _ in range(min(_ATTRIBUTES_PER_CLASS, len(attributes))):
            redundancy = similarities[class_rows].mean(axis=0) if class_rows else 0
            cost = _BALANCE * divergence + (1 - _BALANCE) * redundancy
            cost[class_rows] = np.inf
            class_rows.append(int(cost.argmin()))
        selected_rows.update(class_rows)
    return sorted(selected_rows)


def compute_hauf_scores(
    embeddings: FloatArray, attributes: FloatArray, known: FloatArray
) -> FloatArray:
    """(A + H) / 2 x (1 - max p), from each query's (n, classes) known-class probabilities."""
    top_scores = np.sort(compute_attribute_scores(embeddings, attributes), axis=1)[
        :, -_TOP_ATTRIBUTE_COUNT:
    ]
    similarities = np.average(top_scores, axis=1, weights=np.exp(top_scores))  # OW-OVD's Eq. 7
    p = known.clip(_EPSILON, 1 - _EPSILON)
    uncertainty = -(p * np.log(p) + (1 - p) * np.log(1 - p)).mean(axis=1)
    return (similarities + uncertainty) / 2 * (1 - p.max(axis=1))


def _compute_histograms(regions: FloatArray, attributes: FloatArray) -> FloatArray:
    scores = compute_attribute_scores(regions, attributes)
    counts = (
        np.array([np.histogram(column, _BIN_COUNT, (0, 1))[0] for column in scores.T]) + _EPSILON
    )
    return counts / counts.sum(axis=1, keepdims=True)


def _compute_jensen_shannon(p: FloatArray, q: FloatArray) -> FloatArray:
    mixture = (p + q) / 2
    return (p * np.log(p / mixture) + q * np.log(q / mixture)).sum(axis=1) / 2


def _sigmoid(values: FloatArray) -> FloatArray:
    return 1 / (1 + np.exp(-values))
