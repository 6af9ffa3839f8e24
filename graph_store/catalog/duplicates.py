"""Links between predictions of one object in overlapping images, of which one is counted."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np
from sqlalchemy import BigInteger, Connection, bindparam, cast, select

from hsgdet.graph_store.catalog.blocks import iter_batches, read_detections, refresh_counts
from hsgdet.graph_store.catalog.records import (
    IDS_PER_BLOCK,
    SLOTS_PER_PREDICTION,
    get_block_ids,
    get_prediction_ids,
)
from hsgdet.graph_store.catalog.tables import blocks, detections, duplicates


def link_duplicates(connection: Connection, originals_by_duplicate: Mapping[int, int]) -> None:
    """Mark predictions as duplicates. Their own duplicates move to their originals."""
    if not originals_by_duplicate:
        return
    links = [{"duplicate": d, "original": o} for d, o in originals_by_duplicate.items()]
    update = duplicates.update().filter_by(original_id=bindparam("duplicate"))
    connection.execute(update.values(original_id=bindparam("original")), links)
    connection.execute(
        duplicates.insert(),
        [{"prediction_id": d, "original_id": o} for d, o in originals_by_duplicate.items()],
    )
    _set_duplicate_flags(connection, list(originals_by_duplicate), True)


def read_duplicate_ids(connection: Connection, block_ids: Sequence[int]) -> list[int]:
    """Return the ids of the blocks' predictions that are duplicates."""
    return [id_ for id_, _ in _read_links(connection, "prediction_id", block_ids)]


def read_duplicate_groups(
    connection: Connection, prediction_ids: Sequence[int]
) -> dict[int, list[int]]:
    """For each prediction that has links, return its object's predictions, the original first."""
    originals = dict(_read_links(connection, "prediction_id", _list_block_ids(prediction_ids)))
    original_ids = [originals.get(id_, id_) for id_ in prediction_ids]
    groups: dict[int, list[int]] = {}
    for id_, original_id in _read_links(connection, "original_id", _list_block_ids(original_ids)):
        groups.setdefault(original_id, [original_id]).append(id_)
    pairs = zip(prediction_ids, original_ids, strict=True)
    return {id_: groups[original_id] for id_, original_id in pairs if original_id in groups}


def unlink_blocks(connection: Connection, block_ids: Sequence[int]) -> None:
    """Before the blocks are deleted: of each original's duplicates, count the best instead."""
    _delete_links(connection, read_duplicate_ids(connection, block_ids))
    links = _read_links(connection, "original_id", block_ids)
    ids = [id_ for id_, _ in links]
    _delete_links(connection, ids)
    rows = read_detections(connection, _list_block_ids(ids))
    rows = rows[rows["score"].argsort()]
    best_scores = dict(zip(get_prediction_ids(rows["id"]).tolist(), rows["score"], strict=True))
    groups = defaultdict(list)
    for id_, original_id in sorted(links, key=lambda link: -best_scores.get(link[0], 0)):
        groups[original_id].append(id_)
    _set_duplicate_flags(connection, [group[0] for group in groups.values()], False)
    link_duplicates(connection, {id_: group[0] for group in groups.values() for id_ in group[1:]})


def _read_links(
    connection: Connection, column_name: str, block_ids: Sequence[int]
) -> list[tuple[int, int]]:
    """Return the (prediction_id, original_id) pairs whose `column_name` is in the blocks."""
    first_id = cast(blocks.c.id, BigInteger) * IDS_PER_BLOCK
    is_in_block = duplicates.c[column_name].between(first_id, first_id + IDS_PER_BLOCK - 1)
    query = select(duplicates).select_from(blocks.join(duplicates, is_in_block))
    return [
        (row.prediction_id, row.original_id)
        for batch in iter_batches(block_ids)
        for row in connection.execute(query.where(blocks.c.id.in_(batch)))
    ]


def _delete_links(connection: Connection, prediction_ids: Sequence[int]) -> None:
    for batch in iter_batches(prediction_ids):
        connection.execute(duplicates.delete().where(duplicates.c.prediction_id.in_(batch)))


def _set_duplicate_flags(connection: Connection, prediction_ids: list[int], value: bool) -> None:
    ids = [id_ + slot for id_ in prediction_ids for slot in range(SLOTS_PER_PREDICTION)]
    for batch in iter_batches(ids):
        update = detections.update().where(detections.c.id.in_(batch))
        connection.execute(update.values(is_duplicate=value))
    refresh_counts(connection, _list_block_ids(prediction_ids))


def _list_block_ids(prediction_ids: Sequence[int]) -> list[int]:
    return np.unique(get_block_ids(np.array(prediction_ids, int))).tolist()
