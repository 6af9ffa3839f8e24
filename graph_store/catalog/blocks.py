"""Read and write the predictions and detections of blocks. A writer holds the collection's lock."""

from collections.abc import Iterator, Sequence
from functools import cache
from typing import TypeVar

import numpy as np
from pydantic_core import to_json
from sqlalchemy import (
    BindParameter,
    ColumnElement,
    Connection,
    Delete,
    Insert,
    Table,
    bindparam,
    func,
    literal_column,
    select,
)

from hsgdet.graph_store.catalog import tables
from hsgdet.graph_store.catalog.records import (
    DETECTION_COLUMNS,
    PREDICTION_DTYPE,
    SCORE_BUCKET_WIDTH,
    BlockPredictions,
    detections_to_columns,
    rows_to_detections,
)
from hsgdet.graph_store.catalog.spatial import build_envelope_aggregates
from hsgdet.graph_store.vectors import STORED_DTYPE, Vector, pack_vector

_MAX_IDS_PER_STATEMENT = 5000
_COUNT_KEYS = ("block_id", "class_id", "subclass_id", "status", "is_duplicate")
BLOCKS_PER_SCAN = 500
_SELECT_DETECTIONS = {
    table: select(*(table.c[column.name] for column in DETECTION_COLUMNS)).where(
        table.c.block_id.in_(bindparam("block_ids"))
    )
    for table in (tables.detections, tables.overridden_detections)
}
ItemT = TypeVar("ItemT")


def iter_batches(
    items: Sequence[ItemT], size: int = _MAX_IDS_PER_STATEMENT
) -> Iterator[Sequence[ItemT]]:
    """By default, each batch fits in the parameters of one statement."""
    return (items[start : start + size] for start in range(0, len(items), size))


def insert_predictions(
    connection: Connection, block_id: int, predictions: BlockPredictions
) -> None:
    assert predictions.semantic_embeddings is not None
    row = {
        "block_id": block_id,
        "attributes": predictions.attributes.tobytes(),
        "appearance_embeddings": pack_vector(predictions.appearance_embeddings),
        "semantic_embeddings": pack_vector(predictions.semantic_embeddings),
    }
    connection.execute(tables.predictions.insert(), row)


def read_predictions(
    connection: Connection, block_ids: Sequence[int], *, with_semantic: bool = False
) -> dict[int, BlockPredictions]:
    """Return the predictions by block id. Embeddings are float16."""
    columns = tables.predictions.c
    semantic = [columns.semantic_embeddings] if with_semantic else []
    query = select(columns.block_id, columns.attributes, columns.appearance_embeddings, *semantic)
    predictions_by_block = {}
    for batch in iter_batches(block_ids):
        for row in connection.execute(query.where(columns.block_id.in_(batch))):
            attributes = np.frombuffer(row.attributes, PREDICTION_DTYPE)
            predictions_by_block[row.block_id] = BlockPredictions(
                attributes,
                _unpack_matrix(row.appearance_embeddings, len(attributes)),
                _unpack_matrix(row.semantic_embeddings, len(attributes)) if semantic else None,
            )
    return predictions_by_block


def read_detections(
    connection: Connection,
    block_ids: Sequence[int],
    *conditions: ColumnElement[bool],
    table: Table = tables.detections,
) -> np.ndarray:
    """Return the blocks' detections that meet `conditions`, as a `DETECTION_DTYPE` array by id."""
    query = _SELECT_DETECTIONS[table].where(*conditions)
    parts = [
        rows_to_detections(connection.execute(query, {"block_ids": batch}).all())
        for batch in iter_batches(block_ids, BLOCKS_PER_SCAN)
    ]
    detections = np.concatenate([rows_to_detections([]), *parts])
    return detections[detections["id"].argsort()]


def insert_detections(
    connection: Connection, detections: np.ndarray, table: Table = tables.detections
) -> None:
    """Insert a `DETECTION_DTYPE` array. The driver's SQL is several times faster than Core's."""
    if not len(detections):
        return
    columns = detections_to_columns(detections)
    insert = f"INSERT INTO {table.name} ({', '.join(columns)})"
    if connection.dialect.name == "sqlite":
        rows = list(zip(*columns.values(), strict=True))
        connection.exec_driver_sql(f"{insert} VALUES ({', '.join('?' * len(columns))})", rows)
    else:
        columns["polygon"] = [f"\\x{polygon.hex()}" for polygon in columns["polygon"]]
        # In braces, a JSON array is an array literal.
        literals = tuple(f"{{{to_json(values).decode()[1:-1]}}}" for values in columns.values())
        types = (table.c[name].type.compile(connection.dialect) for name in columns)
        arrays = ", ".join(f"%s::{type_}[]" for type_ in types)
        connection.exec_driver_sql(f"{insert} SELECT * FROM unnest({arrays})", [literals])


def delete_detections(connection: Connection, ids: Sequence[int]) -> None:
    for batch in iter_batches(ids):
        connection.execute(tables.detections.delete().where(tables.detections.c.id.in_(batch)))


def refresh_counts(connection: Connection, block_ids: Sequence[int]) -> None:
    """Derive the blocks' rows of `catalog_counts` from their detections."""
    for batch in iter_batches(block_ids):
        for statement in _build_count_statements():
            connection.execute(statement, {"block_ids": batch})


@cache
def _build_count_statements() -> tuple[Delete, Insert]:
    columns, counts = tables.detections.c, tables.counts
    block_ids: BindParameter[list[int]] = bindparam("block_ids")
    groups: dict[str, ColumnElement[int]] = {name: columns[name] for name in _COUNT_KEYS}
    groups["score"] = columns.score - columns.score % literal_column(str(SCORE_BUCKET_WIDTH))
    totals = select(*groups.values(), func.count(), *build_envelope_aggregates(tables.detections))
    # No group spans the antimeridian, where the extremes of longitude would be wrong.
    totals = totals.where(columns.block_id.in_(block_ids)).group_by(
        *groups.values(), columns.west < 0
    )
    return (
        counts.delete().where(counts.c.block_id.in_(block_ids)),
        counts.insert().from_select([*groups, "total", *tables.ENVELOPE_COLUMNS], totals),
    )


def _unpack_matrix(data: bytes, row_count: int) -> Vector:
    return np.frombuffer(data, STORED_DTYPE).reshape(row_count, -1)
