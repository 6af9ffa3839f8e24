"""Find blocks whose labels are out of date, and replace their detections."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np
from sqlalchemy import ColumnElement, Connection, bindparam, func, select

from hsgdet.graph_store.catalog.blocks import (
    delete_detections,
    insert_detections,
    iter_batches,
    read_predictions,
    refresh_counts,
)
from hsgdet.graph_store.catalog.collections import lock_collection
from hsgdet.graph_store.catalog.duplicates import read_duplicate_ids
from hsgdet.graph_store.catalog.geometry import Envelope
from hsgdet.graph_store.catalog.images import build_envelope_values, read_images
from hsgdet.graph_store.catalog.overrides import (
    filter_reviewed_blocks,
    read_model_detections,
    write_reviewed_detections,
)
from hsgdet.graph_store.catalog.records import (
    STANDALONE_SLICE_ROW,
    BlockPredictions,
    StoredImage,
    get_block_ids,
    get_prediction_ids,
)
from hsgdet.graph_store.catalog.selection import Selection
from hsgdet.graph_store.catalog.tables import blocks, images
from hsgdet.graph_store.database import Database
from hsgdet.graph_store.vocabulary.snapshot import Vocabulary

_PREDICTIONS_PER_BATCH = 8192


class StaleBlock(NamedTuple):
    id: int
    collection_id: int
    image_id: int
    slice_row: int
    prediction_count: int
    label_key: int
    is_from_adapter: bool


class LabelTarget(NamedTuple):
    """Blocks of the model of `fingerprint` are stale unless they have `label_key`."""

    fingerprint: str
    label_key: int
    collection_id: int | None = None

    def build_condition(self) -> ColumnElement[bool]:
        is_selected = Selection(self.collection_id).build_image_condition()
        is_stale = (blocks.c.label_key < self.label_key) | (blocks.c.label_key > self.label_key)
        is_stale &= blocks.c.slice_row != STANDALONE_SLICE_ROW
        return is_stale & is_selected & (images.c.fingerprint == self.fingerprint)


class StoredBatch(NamedTuple):
    """Whole rows of slices of one collection."""

    blocks: list[StaleBlock]
    images: dict[int, StoredImage]
    predictions: dict[int, BlockPredictions]
    detections: np.ndarray
    adapter_class_ids: dict[int, list[int]]
    """For each block whose row an adapter searched, that adapter's classes."""


class LabelChanges(NamedTuple):
    blocks: Sequence[StaleBlock]
    label_key: int
    removed_ids: np.ndarray
    added: np.ndarray
    envelopes_by_block: dict[int, Envelope | None]


def count_stale_predictions(database: Database, target: LabelTarget) -> int:
    query = select(func.sum(blocks.c.prediction_count))
    query = query.join_from(blocks, images, images.c.id == blocks.c.image_id)
    extremes = (select(f(blocks.c.label_key)).scalar_subquery() for f in (func.min, func.max))
    with database.connect() as connection:
        # After relabelling, outdated statistics can make Postgres scan every image to find none.
        if set(connection.execute(select(*extremes)).one()) == {target.label_key}:
            return 0
        return connection.scalar(query.where(target.build_condition())) or 0


def iter_stale_batches(
    database: Database, target: LabelTarget, first_id: int = 0
) -> Iterator[list[StaleBlock]]:
    """Yield the stale blocks by id, from `first_id` and wrapping around, in whole rows."""
    query = select(*(blocks.c[name] for name in StaleBlock._fields))
    query = query.join(images, images.c.id == blocks.c.image_id).where(target.build_condition())
    with database.connect() as connection:
        stale = list(map(StaleBlock._make, connection.execute(query).all()))
    stale.sort(key=lambda block: (block.collection_id, block.image_id, block.slice_row, block.id))
    rows = [list(row) for _, row in groupby(stale, lambda b: (b.image_id, b.slice_row))]
    start = next((index for index, row in enumerate(rows) if row[0].id == first_id), 0)
    batch, count = list[StaleBlock](), 0
    for row in rows[start:] + rows[:start]:
        if batch and (
            count >= _PREDICTIONS_PER_BATCH or row[0].collection_id != batch[0].collection_id
        ):
            yield batch
            batch, count = [], 0
        batch += row
        count += sum(block.prediction_count for block in row)
    if batch:
        yield batch


def read_row_blocks(connection: Connection, image_id: int, slice_row: int) -> list[StaleBlock]:
    query = select(*(blocks.c[name] for name in StaleBlock._fields)).order_by(blocks.c.id)
    rows = connection.execute(query.filter_by(image_id=image_id, slice_row=slice_row))
    return list(map(StaleBlock._make, rows))


def read_batch(
    connection: Connection, stale: Sequence[StaleBlock], *, with_semantic: bool
) -> StoredBatch:
    """Read those of the blocks that no other process has relabelled or deleted."""
    unchanged = _filter_unchanged(connection, stale)
    ids = [block.id for block in unchanged]
    query = select(blocks.c.id, blocks.c.adapter_class_ids).where(
        blocks.c.adapter_digest.is_not(None)
    )
    return StoredBatch(
        unchanged,
        read_images(connection, list({block.image_id for block in unchanged})),
        read_predictions(connection, ids, with_semantic=with_semantic),
        read_model_detections(connection, ids),
        {
            row.id: row.adapter_class_ids
            for batch in iter_batches(ids)
            for row in connection.execute(query.where(blocks.c.id.in_(batch)))
        },
    )


def write_labels(connection: Connection, changes: LabelChanges, vocabulary: Vocabulary) -> None:
    """Apply `changes` to those of the blocks that are still as they were read."""
    stale, label_key, removed_ids, added, envelopes_by_block = changes
    lock_collection(connection, stale[0].collection_id)
    ids = [block.id for block in _filter_unchanged(connection, stale)]
    if reviewed_ids := filter_reviewed_blocks(connection, ids):
        model = read_model_detections(connection, reviewed_ids)
        model = np.concatenate([model[~np.isin(model["id"], removed_ids)], added])
        write_reviewed_detections(connection, reviewed_ids, model, vocabulary)
    unreviewed_ids = np.setdiff1d(ids, reviewed_ids)
    removed_ids = removed_ids[np.isin(get_block_ids(removed_ids), unreviewed_ids)]
    added = added[np.isin(get_block_ids(added["id"]), unreviewed_ids)]
    changed_ids = np.unique(get_block_ids(np.append(removed_ids, added["id"]))).tolist()
    duplicate_ids = read_duplicate_ids(connection, changed_ids)
    added["is_duplicate"] = np.isin(get_prediction_ids(added["id"]), duplicate_ids)
    delete_detections(connection, removed_ids.tolist())
    insert_detections(connection, added)
    refresh_counts(connection, changed_ids)
    if changed_ids:
        connection.execute(
            blocks.update().where(blocks.c.id == bindparam("block_id")),
            [
                {"block_id": id_} | build_envelope_values(envelopes_by_block[id_])
                for id_ in changed_ids
            ],
        )
    for batch in iter_batches(ids):
        update = blocks.update().where(blocks.c.id.in_(batch))
        connection.execute(update.values(label_key=label_key))


def _filter_unchanged(connection: Connection, stale: Sequence[StaleBlock]) -> list[StaleBlock]:
    query = select(*(blocks.c[name] for name in StaleBlock._fields))
    current = {
        StaleBlock._make(row)
        for batch in iter_batches([block.id for block in stale])
        for row in connection.execute(query.where(blocks.c.id.in_(batch)))
    }
    return [block for block in stale if block in current]
