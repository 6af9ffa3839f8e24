"""Apply reviews to `catalog_detections` on writing, so that no query has to join them.

An accepted object has the score 1. A rejected detection is *hidden*: `HIDDEN_SCORE_OFFSET` is
subtracted from its score, which puts it under every `min_score`. The model's own rows are kept in
`catalog_overridden_detections`.
"""

from collections.abc import Sequence

import numpy as np
import shapely
from sqlalchemy import Connection, select

from hsgdet.graph_store.catalog.blocks import (
    delete_detections,
    insert_detections,
    iter_batches,
    read_detections,
    refresh_counts,
)
from hsgdet.graph_store.catalog.decisions import UNKNOWN, DecisionRules
from hsgdet.graph_store.catalog.duplicates import read_duplicate_ids
from hsgdet.graph_store.catalog.images import build_envelope_values
from hsgdet.graph_store.catalog.records import (
    DETECTION_DTYPE,
    HIDDEN_SCORE_OFFSET,
    SCORE_SCALE,
    compute_total_envelope,
    get_block_ids,
    get_prediction_ids,
)
from hsgdet.graph_store.catalog.reviews import Review, read_reviews, stack_detections
from hsgdet.graph_store.catalog.tables import (
    ENVELOPE_COLUMNS,
    blocks,
    overridden_detections,
    reviews,
)
from hsgdet.graph_store.vocabulary.snapshot import Vocabulary

_SAME_OBJECT_IOU = 0.5
_COUNTERPART_IOU = 0.3
_ROW_BYTES = np.dtype((np.void, DETECTION_DTYPE.itemsize))
_LOCATION_FIELDS = (*ENVELOPE_COLUMNS, "length_m", "polygon")


def read_model_detections(connection: Connection, block_ids: Sequence[int]) -> np.ndarray:
    """Return the blocks' detections as they are without reviews, by id."""
    current = read_detections(connection, block_ids)
    overridden = read_detections(connection, block_ids, table=overridden_detections)
    reviewed_ids = [r.detection_id for r in read_reviews(connection, "block_id", block_ids)]
    is_replaced = np.isin(current["id"], [*overridden["id"], *reviewed_ids])
    detections = np.concatenate([current[~is_replaced], overridden])
    return detections[detections["id"].argsort()]


def filter_reviewed_blocks(connection: Connection, block_ids: Sequence[int]) -> list[int]:
    """Return those of `block_ids` whose image has a review."""
    query = select(blocks.c.id).where(
        select(reviews.c.id).where(reviews.c.image_id == blocks.c.image_id).exists()
    )
    return [
        block_id
        for batch in iter_batches(block_ids)
        for block_id in connection.scalars(query.where(blocks.c.id.in_(batch)))
    ]


def write_reviewed_detections(
    connection: Connection,
    block_ids: Sequence[int],
    model_detections: np.ndarray,
    vocabulary: Vocabulary,
) -> None:
    """Replace the blocks' detections with `model_detections`, as their images' reviews amend them.

    The caller holds the collection's lock.
    """
    block_ids_by_image: dict[int, list[int]] = {}
    for batch in iter_batches(block_ids):
        query = select(blocks.c.image_id, blocks.c.id).where(blocks.c.id.in_(batch))
        for image_id, block_id in connection.execute(query):
            block_ids_by_image.setdefault(image_id, []).append(block_id)
    rules = DecisionRules(vocabulary)
    for image_id, ids in block_ids_by_image.items():
        model = model_detections[np.isin(get_block_ids(model_detections["id"]), ids)]
        image_reviews = read_reviews(connection, "image_id", [image_id])
        amended, is_overridden = _apply_reviews(
            model, image_reviews, ids, read_adapter_block_ids(connection, image_id), rules
        )
        duplicate_ids = read_duplicate_ids(connection, ids)
        amended["is_duplicate"] = np.isin(get_prediction_ids(amended["id"]), duplicate_ids)
        stored = read_detections(connection, ids)
        stored_bytes, amended_bytes = (rows.view(_ROW_BYTES) for rows in (stored, amended))
        removed = stored[~np.isin(stored_bytes, amended_bytes)]
        added = amended[~np.isin(amended_bytes, stored_bytes)]
        delete_detections(connection, removed["id"].tolist())
        insert_detections(connection, added)
        for batch in iter_batches(ids):
            is_in_batch = overridden_detections.c.block_id.in_(batch)
            connection.execute(overridden_detections.delete().where(is_in_batch))
        insert_detections(connection, model[is_overridden], overridden_detections)
        changed_ids = np.unique(get_block_ids(np.append(removed["id"], added["id"]))).tolist()
        refresh_counts(connection, changed_ids)
        both = np.concatenate([amended, model[is_overridden]])
        for block_id in changed_ids:
            envelope = compute_total_envelope(both[get_block_ids(both["id"]) == block_id])
            update = blocks.update().filter_by(id=block_id)
            connection.execute(update, build_envelope_values(envelope))


def read_adapter_block_ids(connection: Connection, image_id: int) -> Sequence[int]:
    query = select(blocks.c.id).filter_by(image_id=image_id, is_from_adapter=True)
    return connection.scalars(query).all()


def find_counterpart_reviews(
    model: np.ndarray,
    image_reviews: Sequence[Review],
    adapter_block_ids: Sequence[int],
    rules: DecisionRules,
) -> dict[int, Review]:
    """Return, by index in `model`, a review that has decided that detection's label already.

    The base network and the adapter each have a prediction for an object, and a review of one also
    applies to the other. All arguments are of one image.
    """
    if not adapter_block_ids:
        return {}
    reviewed = stack_detections(image_reviews)
    is_from_adapter, is_review_from_adapter = (
        np.isin(get_block_ids(rows["id"]), adapter_block_ids) for rows in (model, reviewed)
    )
    counterparts = {}
    for index, other in _pair_overlapping(model, reviewed, _COUNTERPART_IOU):
        row, review = model[index], image_reviews[other]
        if is_from_adapter[index] != is_review_from_adapter[other] and (
            rules.rejects(review, row)
            or rules.accepts_class(review, rules.get_claimed_class_id(row))
        ):
            counterparts[index] = review
    return counterparts


def _apply_reviews(
    model: np.ndarray,
    image_reviews: list[Review],
    block_ids: list[int],
    adapter_block_ids: Sequence[int],
    rules: DecisionRules,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the blocks' amended detections, and a mask of the rows of `model` under a review."""
    reviewed = stack_detections(image_reviews)
    prediction_ids = get_prediction_ids(model["id"])
    is_overridden = np.isin(prediction_ids, get_prediction_ids(reviewed["id"]))
    is_hidden = _mark_second_boxes(model, image_reviews, rules)
    is_hidden[list(find_counterpart_reviews(model, image_reviews, adapter_block_ids, rules))] = True
    is_hidden &= ~is_overridden
    amended, replacements = model.copy(), []
    for index in np.flatnonzero(np.isin(get_block_ids(reviewed["id"]), block_ids)):
        review, row = image_reviews[index], reviewed[index]
        own_indices = np.flatnonzero(prediction_ids == review.prediction_id)
        for own_index in own_indices:
            own = amended[own_index]
            if rules.rejects_class(review, own["subclass_id"]):
                own["subclass_id"] = 0
            is_hidden[own_index] = bool(review.accepted_class_id) or rules.rejects(review, own)
        if len(same_id := own_indices[model["id"][own_indices] == row["id"]]):
            own = amended[same_id[0]]
            for name in ("status", "class_id", "subclass_id", "score"):
                row[name] = own[name]
            if not review.uncorrected_polygon and not review.accepted_class_id:
                for name in _LOCATION_FIELDS:
                    row[name] = own[name]
        if review.accepted_class_id:
            row["status"], row["class_id"], row["subclass_id"] = rules.choose_label(review, row)
            row["score"] = SCORE_SCALE
        elif not len(same_id) or is_hidden[same_id[0]]:
            row["score"] -= HIDDEN_SCORE_OFFSET
        replacements.append(index)
    amended["score"][is_hidden] -= HIDDEN_SCORE_OFFSET
    amended = amended[~np.isin(amended["id"], reviewed["id"])]
    return np.concatenate([amended, reviewed[replacements]]), is_overridden | is_hidden


def _mark_second_boxes(
    model: np.ndarray, image_reviews: list[Review], rules: DecisionRules
) -> np.ndarray:
    """Mark the detections that would count an accepted object again, under its own class."""
    accepted = [review for review in image_reviews if review.accepted_class_id]
    is_second = np.zeros(len(model), bool)
    for index, other in _pair_overlapping(model, stack_detections(accepted), _SAME_OBJECT_IOU):
        row = model[index]
        is_second[index] |= row["status"] != UNKNOWN and rules.accepts_class(
            accepted[other], row["class_id"]
        )
    return is_second


def _pair_overlapping(
    first_rows: np.ndarray, second_rows: np.ndarray, min_iou: float
) -> list[tuple[int, int]]:
    polygons = shapely.convex_hull(shapely.polygons(first_rows["polygon"]))
    others = shapely.convex_hull(shapely.polygons(second_rows["polygon"]))
    first, second = shapely.STRtree(others).query(polygons, "intersects")
    shared = shapely.area(shapely.intersection(polygons[first], others[second]))
    union = shapely.area(polygons[first]) + shapely.area(others[second]) - shared
    is_paired = shared > min_iou * union
    return list(zip(first[is_paired].tolist(), second[is_paired].tolist(), strict=True))
