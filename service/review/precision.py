"""Estimate the model's precision from reviews, without bias from how they were chosen."""

from collections.abc import Sequence
from statistics import NormalDist

import numpy as np

from hsgdet.service.review.schemas import PrecisionEstimate

CONFIDENCE = 0.95
MIN_SAMPLE_SIZE = 5
_Z = NormalDist().inv_cdf((1 + CONFIDENCE) / 2)


def estimate_precision(
    decisions: Sequence[bool], is_sampled: Sequence[bool], detection_count: int
) -> PrecisionEstimate:
    """Return the sample's proportion and its Wilson interval.

    Args:
        decisions: whether each reviewed detection is correct. Those outside the sample only bound
            the result by what is certain.
        is_sampled: whether each belongs to a simple random sample of the detections.
        detection_count: the size of the population.
    """
    sample = np.array(decisions, bool)[np.array(is_sampled, bool)]
    estimate, lower, upper = None, 0.0, 1.0
    if detection_count:
        correct_count = sum(decisions)
        certain = np.array([correct_count, correct_count + detection_count - len(decisions)])
        values = np.array([0.0, 0.0, 1.0])
        if is_large_enough := len(sample) >= min(MIN_SAMPLE_SIZE, detection_count):
            values = np.array(
                [sample.mean(), *_compute_wilson_interval(sample.mean(), len(sample))]
            )
        proportion, lower, upper = values.clip(*certain / detection_count).round(4).tolist()
        estimate = proportion if is_large_enough else None
    return PrecisionEstimate(
        estimate=estimate,
        lower=lower,
        upper=upper,
        confidence=CONFIDENCE,
        sample_size=len(sample),
        reviewed_count=len(decisions),
        detection_count=detection_count,
    )


def _compute_wilson_interval(proportion: float, size: int) -> tuple[float, float]:
    centre, denominator = proportion + _Z**2 / (2 * size), 1 + _Z**2 / size
    margin = _Z * (proportion * (1 - proportion) / size + _Z**2 / (4 * size**2)) ** 0.5
    return (centre - margin) / denominator, (centre + margin) / denominator
