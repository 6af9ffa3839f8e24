"""Replace reviews, together with the detections and counts that derive from them."""

from collections.abc import Sequence

import numpy as np
from sqlalchemy import Connection, select

from hsgdet.graph_store.catalog.blocks import insert_predictions, iter_batches
from hsgdet.graph_store.catalog.collections import (
    add_to_prediction_count,
    increment_review_revision,
)
from hsgdet.graph_store.catalog.deletion import delete_blocks
from hsgdet.graph_store.catalog.geometry import Envelope
from hsgdet.graph_store.catalog.overrides import read_model_detections, write_reviewed_detections
from hsgdet.graph_store.catalog.records import (
    IDS_PER_BLOCK,
    PREDICTION_DTYPE,
    STANDALONE_SLICE_ROW,
    UNLABELLED_KEY,
    BlockPredictions,
    compute_total_envelope,
    get_block_ids,
)
from hsgdet.graph_store.catalog.reviews import (
    Review,
    delete_reviews,
    insert_reviews,
    stack_detections,
)
from hsgdet.graph_store.catalog.spatial import build_intersects_condition
from hsgdet.graph_store.catalog.tables import blocks
from hsgdet.graph_store.vocabulary.snapshot import Vocabulary


def replace_reviews(
    connection: Connection,
    collection_id: int,
    old_reviews: Sequence[Review],
    new_reviews: Sequence[Review],
    vocabulary: Vocabulary,
) -> None:
    """A standalone block that loses its review is deleted. The caller holds the lock."""
    block_ids = set[int]()
    for image_id in {review.image_id for review in (*old_reviews, *new_reviews)}:
        changed = stack_detections(
            r for r in (*old_reviews, *new_reviews) if r.image_id == image_id
        )
        block_ids.update(get_block_ids(changed["id"]).tolist())
        nearby = read_nearby_detections(connection, image_id, changed)
        block_ids.update(get_block_ids(nearby["id"]).tolist())
    model_detections = read_model_detections(connection, list(block_ids))
    delete_reviews(connection, old_reviews)
    insert_reviews(connection, new_reviews)
    old_ids, new_ids = (
        {review.detection_id // IDS_PER_BLOCK for review in some_reviews}
        for some_reviews in (old_reviews, new_reviews)
    )
    for batch in iter_batches(list(old_ids - new_ids)):
        is_standalone = blocks.c.slice_row == STANDALONE_SLICE_ROW
        delete_blocks(connection, collection_id, blocks.c.id.in_(batch) & is_standalone)
    write_reviewed_detections(connection, list(block_ids), model_detections, vocabulary)
    add_to_prediction_count(connection, collection_id, 0)  # increments the revision
    increment_review_revision(connection, collection_id)


def read_image_detections(
    connection: Connection, image_id: int, envelope: Envelope | None = None
) -> np.ndarray:
    """Return the model detections of the image's blocks, or of those that meet `envelope`."""
    query = select(blocks.c.id).filter_by(image_id=image_id)
    if envelope:
        query = query.where(build_intersects_condition(blocks, envelope))
    return read_model_detections(connection, connection.scalars(query).all())


def read_nearby_detections(connection: Connection, image_id: int, near: np.ndarray) -> np.ndarray:
    """Return the image's model detections that meet the pixel envelope of the rows `near`."""
    found = read_image_detections(connection, image_id, compute_total_envelope(near))
    is_after_start = found["polygon"].max(axis=1) >= near["polygon"].min(axis=(0, 1))
    is_before_end = found["polygon"].min(axis=1) <= near["polygon"].max(axis=(0, 1))
    return found[(is_after_start & is_before_end).all(axis=1)]


def insert_standalone_block(
    connection: Connection, collection_id: int, review: Review, embedding_width: int
) -> Review:
    """Add a block for an object that has no prediction, and return `review` with its new id.

    The block's one prediction has zero embeddings, and is never labelled.
    """
    values = {
        "collection_id": collection_id,
        "image_id": review.image_id,
        "slice_row": STANDALONE_SLICE_ROW,
        "prediction_count": 1,
        "label_key": UNLABELLED_KEY,
        "source": review.source,
    }
    block_id = connection.execute(blocks.insert().returning(blocks.c.id), values).scalar_one()
    zeros = np.zeros((1, embedding_width), np.float32)
    attributes = np.zeros(1, PREDICTION_DTYPE)
    insert_predictions(connection, block_id, BlockPredictions(attributes, zeros, zeros[:, :0]))
    add_to_prediction_count(connection, collection_id, 1)
    return review.with_detection_id(block_id * IDS_PER_BLOCK)
