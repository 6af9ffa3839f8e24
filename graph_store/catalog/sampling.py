"""Select detections to review, and read the model's rows of those that are reviewed."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
from sqlalchemy import ColumnElement, exists, func, select

from hsgdet.graph_store.catalog.blocks import BLOCKS_PER_SCAN, iter_batches
from hsgdet.graph_store.catalog.reader import CatalogReader
from hsgdet.graph_store.catalog.records import (
    DETECTION_COLUMNS,
    HIDDEN_SCORE_OFFSET,
    rows_to_detections,
)
from hsgdet.graph_store.catalog.selection import Selection
from hsgdet.graph_store.catalog.tables import (
    blocks,
    detections,
    images,
    overridden_detections,
    reviews,
)

_Ids = TypeVar("_Ids", np.ndarray, ColumnElement[int])
_MODULUS, _MULTIPLIER, _INCREMENT = 2**31 - 1, 1_583_458_089, 784_588_716
_IS_UNREVIEWED = ~exists().where(overridden_detections.c.id == detections.c.id) & ~exists().where(
    reviews.c.id == detections.c.id
)


def compute_random_ranks(ids: _Ids) -> _Ids:
    """Hash an int64 array or SQL column of detection ids. No intermediate exceeds 63 bits."""
    linear = (ids % _MODULUS * _MULTIPLIER + _INCREMENT) % _MODULUS
    return linear * linear % _MODULUS


def read_random_unreviewed(reader: CatalogReader, selection: Selection, limit: int) -> np.ndarray:
    """Return the selection's unreviewed detections of lowest random rank, in that order."""
    rank = compute_random_ranks(detections.c.id)
    return _read_lowest(reader, selection, reader.list_candidate_blocks(selection), rank, limit)


def read_unreviewed_near_score(
    reader: CatalogReader, selection: Selection, score: int, limit: int
) -> np.ndarray:
    """Return the unreviewed detections closest to `score`, in evenly spaced blocks."""
    block_ids = reader.list_candidate_blocks(selection)
    block_ids = block_ids[:: len(block_ids) // BLOCKS_PER_SCAN + 1]
    return _read_lowest(reader, selection, block_ids, func.abs(detections.c.score - score), limit)


def read_overridden(reader: CatalogReader, selection: Selection) -> np.ndarray:
    """Return the model's rows that reviews override, of the selected labels, score and images."""
    table = overridden_detections
    any_label = replace(selection, label_clauses=None, min_score=-HIDDEN_SCORE_OFFSET)
    query = select(*(table.c[column.name] for column in DETECTION_COLUMNS))
    query = query.join_from(table, detections, detections.c.id == table.c.id)
    query = query.join(blocks, blocks.c.id == table.c.block_id)
    query = query.join(images, images.c.id == blocks.c.image_id).where(
        detections.c.id.in_(select(table.c.id).correlate(None)),  # keeps SQLite from a full scan
        selection.build_image_condition(),
        reader.build_detection_condition(any_label),
        selection.build_label_condition(table),
        table.c.score >= selection.min_score,
    )
    return rows_to_detections(reader.connection.execute(query.order_by(table.c.id)).all())


def count_reviewed(reader: CatalogReader, selection: Selection) -> int:
    """Count the selected detections that a review has replaced or added."""
    reviewed_ids = select(reviews.c.id).union(select(overridden_detections.c.id))
    return len(reader.read_by_ids(reader.connection.scalars(reviewed_ids).all(), selection))


def _read_lowest(
    reader: CatalogReader,
    selection: Selection,
    block_ids: Sequence[int],
    key: ColumnElement[int],
    limit: int,
) -> np.ndarray:
    query = select(*DETECTION_COLUMNS, key).order_by(key, detections.c.id).limit(limit)
    condition = reader.build_detection_condition(selection)
    lowest: list[Any] = []
    for batch in iter_batches(block_ids, BLOCKS_PER_SCAN):
        bounded = query.where(key <= lowest[-1][-1]) if len(lowest) == limit else query
        bounded = bounded.where(detections.c.block_id.in_(batch), condition, _IS_UNREVIEWED)
        rows = [*lowest, *reader.connection.execute(bounded)]
        lowest = sorted(rows, key=lambda row: (row[-1], row[0]))[:limit]
    return rows_to_detections([row[:-1] for row in lowest])
