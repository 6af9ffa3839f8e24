"""Predicted objects as parallel arrays."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property

import numpy as np

from hsgdet.model.arrays import BoolArray, FloatArray, IntArray
from hsgdet.model.boxes import polygons_to_boxes
from hsgdet.model.embeddings import EMBEDDING_WIDTH


@dataclass(frozen=True)
class Predictions:
    """Every array has one row per object. Instances share arrays, so never write to one."""

    polygons: FloatArray
    """(n, 4, 2) corners, in order around each object."""
    scores: FloatArray
    objectness: FloatArray
    nodes: IntArray
    """The class of a known object, or the deepest likely ancestor of an unknown one."""
    is_known: BoolArray
    embeddings: FloatArray
    cut_sides: BoolArray
    """(n, 4): whether the envelope ends at a seam between slices: left, top, right, bottom."""
    class_ids: IntArray
    """The class of an adapter's row, which is known and has node 0; 0 for the base network's."""

    @cached_property
    def is_from_adapter(self) -> BoolArray:
        return self.class_ids > 0

    @cached_property
    def boxes(self) -> FloatArray:
        """The upright envelopes, (n, 4)."""
        return polygons_to_boxes(self.polygons)

    @cached_property
    def is_cut(self) -> BoolArray:
        """Whether the object ends at any seam, and so may be a fragment."""
        return np.asarray(self.cut_sides.any(axis=1))

    def have_same_class(self, rows: IntArray, other_rows: IntArray) -> BoolArray:
        """For each pair of rows, whether both are known and of one class."""
        are_known = self.is_known[rows] & self.is_known[other_rows]
        are_known &= self.class_ids[rows] == self.class_ids[other_rows]
        return are_known & (self.nodes[rows] == self.nodes[other_rows])

    def __len__(self) -> int:
        return len(self.scores)

    def __getitem__(self, rows: IntArray | BoolArray | slice) -> "Predictions":
        """Select rows. A mask that selects all of them copies nothing."""
        indices = np.arange(len(self))[rows]
        if len(indices) == len(self) and getattr(rows, "dtype", None) == np.bool_:
            return self
        return Predictions(*(getattr(self, name).take(indices, axis=0) for name in _COLUMNS))

    def drop_embeddings(self) -> "Predictions":
        """Return the rows with zero-width embeddings, which makes selecting rows much cheaper."""
        return replace(self, embeddings=self.embeddings[:, :0])

    @classmethod
    def empty(cls) -> "Predictions":
        numbers, flags = np.zeros(0, np.float32), np.zeros(0, bool)
        embeddings = numbers.reshape(0, EMBEDDING_WIDTH)
        polygons, nodes = numbers.reshape(0, 4, 2), np.zeros(0, int)
        return cls(polygons, numbers, numbers, nodes, flags, embeddings, flags.reshape(0, 4), nodes)

    @classmethod
    def concatenate(cls, parts: Sequence["Predictions"]) -> "Predictions":
        if len(filled := [part for part in parts if len(part)]) == 1:
            return filled[0]
        return cls(*(np.concatenate([getattr(part, name) for part in parts]) for name in _COLUMNS))


_COLUMNS = [column.name for column in fields(Predictions)]
