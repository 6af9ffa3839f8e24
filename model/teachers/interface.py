"""The interface of a source of class-agnostic boxes."""

from collections.abc import Mapping
from typing import ClassVar, NamedTuple, Protocol

import numpy as np

from hsgdet.model.arrays import BoolArray, FloatArray, ImageArray, IntArray
from hsgdet.model.boxes import polygons_to_boxes

INPUT_SIDE = 768


class Proposals(NamedTuple):
    """One image's boxes, best first."""

    polygons: FloatArray  # (n, 4, 2)
    scores: FloatArray  # (n,), on the teacher's own scale
    is_oriented: BoolArray  # (n,); false where the polygon is only an upright envelope

    @property
    def boxes(self) -> FloatArray:
        return polygons_to_boxes(self.polygons)

    def select_rows(self, rows: BoolArray | IntArray | slice) -> "Proposals":
        return Proposals._make(np.ascontiguousarray(column[rows]) for column in self)


class Teacher(Protocol):
    settings: ClassVar[Mapping[str, object]]
    """Every input of `propose` except the pixels. It is part of the cache key."""
    max_proposals: ClassVar[int]
    """How many proposals of a whole input are candidates for training."""
    needs_transformers: ClassVar[bool]

    def __init__(self, device: str) -> None: ...

    def propose(self, pixels: ImageArray) -> Proposals:
        """Propose boxes in a square image of `INPUT_SIDE` pixels."""

    @staticmethod
    def estimate_confidence(scores: FloatArray) -> FloatArray:
        """The probability that each of one image's proposals is an object."""
