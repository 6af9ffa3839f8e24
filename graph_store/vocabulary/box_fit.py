"""Rescale a taught class's predicted boxes to match the user's annotations.

The network is not trained on the extent of a novel class, and may box only part of an object.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from hsgdet.graph_store.vectors import Vector

# Priors added to both variances, which a small sample underestimates.
_BOX_VARIANCE_PRIOR = 0.04
_SIZE_VARIANCE_PRIOR = 0.3
_MAX_SCALE_FACTOR = 2.5


class BoxFit(NamedTuple):
    """A linear map from the log size of a predicted box to that of the returned box."""

    slope: float = 1
    offset: float = 0
    gsd: float = 0
    """The metres per pixel at which the map applies; 0 if no example had a resolution."""

    def compute_scale_factor(self, box: Vector, gsd: float | None = None) -> float:
        """`box` is in pixels of `gsd` metres. With no resolution, it is taken as the examples'."""
        size = compute_box_size(box) * (gsd / self.gsd if gsd and self.gsd else 1)
        scale_factor = np.exp((self.slope - 1) * np.log(size) + self.offset)
        return float(np.clip(scale_factor, 1 / _MAX_SCALE_FACTOR, _MAX_SCALE_FACTOR))


def compute_box_size(box: Sequence[float] | Vector) -> float:
    return max(1.0, float((box[2] - box[0]) * (box[3] - box[1]))) ** 0.5


def fit_box_sizes(
    sizes: Sequence[tuple[float, float]], gsds: Sequence[float | None] = ()
) -> BoxFit:
    """Fit a `BoxFit` to the (annotated, predicted) box `sizes` of the examples.

    The fit is the inverse-variance weighted mean of the bias-corrected predicted size and the
    class's mean size. The sizes are in pixels, and `gsds` has each example's metres per pixel.
    """
    if not sizes:
        return BoxFit()
    known_gsds = [gsd for gsd in gsds if gsd]
    mean_gsd = float(np.exp(np.log(known_gsds).mean())) if known_gsds else 0
    ratios = [gsd / mean_gsd if gsd else 1 for gsd in gsds] or 1
    annotated, predicted = np.log(np.transpose(sizes) * ratios)
    error = annotated - predicted
    box_variance, size_variance = (
        error.var() + _BOX_VARIANCE_PRIOR,
        annotated.var() + _SIZE_VARIANCE_PRIOR / len(sizes) ** 2,
    )
    shrinkage = box_variance / (box_variance + size_variance)
    offset = (1 - shrinkage) * error.mean() + shrinkage * annotated.mean()
    return BoxFit(float(1 - shrinkage), float(offset), mean_gsd)
