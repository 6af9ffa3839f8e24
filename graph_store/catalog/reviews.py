"""Read and write reviews. A writer holds the collection's lock."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields, replace
from datetime import datetime

import numpy as np
from sqlalchemy import Connection, bindparam, select

from hsgdet.graph_store.catalog.blocks import iter_batches
from hsgdet.graph_store.catalog.records import (
    DETECTION_COLUMNS,
    DETECTION_DTYPE,
    SLOTS_PER_PREDICTION,
    detections_to_columns,
    rows_to_detections,
)
from hsgdet.graph_store.catalog.tables import reviews


@dataclass(frozen=True, eq=False)
class Review:
    """A user's decision on one object in one image. A prediction has at most one."""

    detection: np.void
    """A `DETECTION_DTYPE` element: the reviewed polygon, with the model's label and score."""
    key: str
    """Shared by the reviews of one object in overlapping images."""
    image_id: int
    source: str
    accepted_class_id: int | None
    """The root class for an object of unknown class."""
    rejected_class_ids: list[int]
    """In order of rejection. The root class means that there is no object."""
    is_added: bool
    uncorrected_polygon: list[list[int]] | None
    """The model's polygon, in tenths of a pixel, if the user corrected it."""
    reviewed_at: datetime

    @property
    def detection_id(self) -> int:
        return int(self.detection["id"])

    @property
    def prediction_id(self) -> int:
        return self.detection_id - self.detection_id % SLOTS_PER_PREDICTION

    def with_detection_id(self, detection_id: int) -> "Review":
        detection = self.detection.copy()
        detection["id"] = detection_id
        return replace(self, detection=detection)


_DECISION_FIELDS = [field.name for field in fields(Review)[1:]]
_SELECT_BY_COLUMN = {
    name: select(*reviews.c[*(c.name for c in DETECTION_COLUMNS), *_DECISION_FIELDS]).where(
        reviews.c[name].in_(bindparam("values"))
    )
    for name in ("block_id", "image_id", "key")
}


def read_reviews(
    connection: Connection, column_name: str, values: Sequence[object]
) -> list[Review]:
    """Return the reviews whose `block_id`, `image_id` or `key` is in `values`, by detection id."""
    rows = [
        row
        for batch in iter_batches(values)
        for row in connection.execute(_SELECT_BY_COLUMN[column_name], {"values": batch})
    ]
    rows.sort(key=lambda row: row.id)
    width = len(DETECTION_COLUMNS)
    detections = rows_to_detections([row[:width] for row in rows])
    return [Review(found, *row[width:]) for found, row in zip(detections, rows, strict=True)]


def insert_reviews(connection: Connection, new_reviews: Sequence[Review]) -> None:
    if not new_reviews:
        return
    columns = detections_to_columns(stack_detections(new_reviews))
    columns |= {name: [getattr(r, name) for r in new_reviews] for name in _DECISION_FIELDS}
    rows = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    connection.execute(reviews.insert(), rows)


def delete_reviews(connection: Connection, old_reviews: Iterable[Review]) -> None:
    for batch in iter_batches([review.detection_id for review in old_reviews]):
        connection.execute(reviews.delete().where(reviews.c.id.in_(batch)))


def stack_detections(some_reviews: Iterable[Review]) -> np.ndarray:
    """Return each review's `detection`, as a new `DETECTION_DTYPE` array."""
    return np.array([review.detection for review in some_reviews], DETECTION_DTYPE)
