"""The sampler's input and output types."""

from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hsgdet.model.arrays import BoolArray, FloatArray, IntArray
from hsgdet.model.data.images import LabelledImage

PSEUDO_BOX = -1
"""In place of a class index: a teacher's box, which may be of a class that is not labelled here."""
OTHER_CLASS = -2
"""In place of a class index: an object that is of no trained class."""
BACKGROUND_CELL = -1
IGNORED_CELL = -2
_FULL_WEIGHT_COUNT, _DENSITY_EXPONENT = 3, 0.6


class BoxKind(IntEnum):
    ORIENTED = 0
    ROUND = 1
    """It stays upright when the image is rotated."""
    UPRIGHT = 2
    """Only the envelope is known."""


@dataclass(frozen=True)
class Example:
    image: LabelledImage
    polygons: FloatArray  # (n, 4, 2): the labels, then the pseudo-boxes
    kinds: IntArray  # (n,), each a BoxKind
    classes: IntArray  # (n,), an index into the model's classes, PSEUDO_BOX or OTHER_CLASS
    confidence: FloatArray  # (n,), that the box is an object: 1 for a label
    regions: FloatArray  # (k, 4, 2), upright: objects and background that have an embedding
    embeddings: FloatArray  # (k, 512), in CLIP's centred space
    labelled: BoolArray  # (classes,), which classes may give negative loss here
    has_teacher_targets: bool
    """If false, a position with no box may still be an object."""


class Batch(NamedTuple):
    """Shapes depend on the crop size and count alone. Padding rows have zero confidence."""

    pixels: Tensor  # (batch, side, side, 3)
    rectangles: Tensor  # (batch, n, 6), as `fit_rectangles` gives them
    has_shape: Tensor  # (batch, n); false where only the envelope is known
    classes: Tensor  # (batch, n)
    confidence: Tensor  # (batch, n); 0 where the box is no target
    is_ignored: Tensor  # (batch, n); too truncated or small to be a target or background
    cell_targets: Tensor  # (batch, cells): a row of the above, BACKGROUND_CELL or IGNORED_CELL
    regions: Tensor  # (batch, k, 4)
    embeddings: Tensor  # (batch, k, 512); zero in padding rows
    labelled: Tensor  # (batch, classes)
    background_weight: Tensor  # (batch,), of the objectness loss where there is no box
    masked: Tensor  # (nodes,), true for classes hidden from the graph as pseudo-unknowns
    retained: Tensor  # (classes,), true for those that get negative loss only where labelled

    def compute_density_weights(self) -> tuple[Tensor, Tensor]:
        """Return a loss weight for each input's classes, (batch, classes), and rows, (batch, n).

        It falls with the class's target count in that input. Otherwise one car park would
        outweigh all the rare classes of a batch.
        """
        bins = self.classes - OTHER_CLASS
        counts = self.confidence.new_zeros(len(bins), self.labelled.shape[1] - OTHER_CLASS)
        counts.scatter_add_(1, bins, (self.confidence > 0).to(counts.dtype))
        weights = (counts / _FULL_WEIGHT_COUNT).clamp(min=1) ** -_DENSITY_EXPONENT
        return weights[:, -OTHER_CLASS:], weights.gather(1, bins)

    def to(self, device: torch.device) -> "Batch":
        return Batch._make(tensor.to(device, non_blocking=True) for tensor in self)


def fit_rectangles(polygons: FloatArray) -> FloatArray:
    """(n, 4, 2) corners in order to (n, 6): centre, side lengths, and the first side's axis."""
    a, b, c, d = polygons.transpose(1, 0, 2)
    along, across = (b - a + c - d) / 2, (d - a + c - b) / 2
    length, width = (np.hypot(*side.T).clip(1)[:, None] for side in (along, across))
    normal = across[:, ::-1] * (1, -1)
    direction = along * length + normal * width * np.sign((along * normal).sum(1, keepdims=True))
    angle = np.arctan2(direction[:, 1:], direction[:, :1])
    columns = [(a + b + c + d) / 4, length, width, np.cos(angle), np.sin(angle)]
    return np.hstack(columns).astype(np.float32)
