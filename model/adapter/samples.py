"""The input and the output of an adapter's training. This module does not import PyTorch."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Literal

from hsgdet.model.arrays import BoolArray, FloatArray, ImageArray

Baseline = Literal["adapter", "prototypes", "network"]
"""What detects a class before training: the previous adapter, prototypes, or the base network."""


@dataclass(frozen=True)
class Annotation:
    """A person's statement that a polygon is, or is not, an object of a class."""

    key: Hashable
    """The caller's identifier. An object that is in several samples has one key."""
    class_id: int
    polygon: FloatArray
    """(4, 2) corners in the sample's pixels. An upright one does not teach an orientation."""
    is_rejected: bool = False
    is_drawn: bool = True
    """False if the model predicted the polygon and a person only accepted it."""
    is_new: bool = True
    """False if the previous adapter was trained on it."""


@dataclass(frozen=True)
class CompleteArea:
    """An upright area in which every object of a class has an annotation."""

    class_id: int
    box: tuple[float, float, float, float]


@dataclass(frozen=True)
class TrainingSample:
    """An image patch of any size. Outside `complete_areas`, it can hold unannotated objects."""

    pixels: ImageArray
    annotations: Sequence[Annotation] = ()
    complete_areas: Sequence[CompleteArea] = ()
    scale: float = 1.0
    """The patch's scale relative to the fine slices: 1 / 3 for a coarse slice."""
    gsd: float | None = None
    """The size of one of `pixels` in metres."""
    valid: BoolArray | None = None
    """(height, width), false where the image has no data."""


@dataclass(frozen=True)
class AdaptedClass:
    class_id: int
    trained_name: str | None = None
    """Its name in the base network's taxonomy, if it is a trained class."""


@dataclass(frozen=True)
class ClassReport:
    class_id: int
    is_published: bool
    """Whether the result's adapter detects the class."""
    baseline: Baseline
    held_back_count: int
    """The annotations that both scores are measured on. With 0, the scores are None."""
    adapter_score: float | None
    baseline_score: float | None
    missed_keys: tuple[Hashable, ...]
    """The objects that the new weights do not detect at the default `min_score`."""
