"""A selection of stored detections, and its SQL conditions."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Literal, NamedTuple

import shapely
from sqlalchemy import ColumnElement, FromClause, and_, false, func, or_, select, true

from hsgdet.graph_store.catalog.geometry import Envelope, compute_geometry_envelope
from hsgdet.graph_store.catalog.records import IDS_PER_BLOCK, SLOTS_PER_PREDICTION
from hsgdet.graph_store.catalog.spatial import build_intersects_condition
from hsgdet.graph_store.catalog.tables import blocks, collections, detections, duplicates, images

_EMPTY_ENVELOPE = Envelope(0, 91, 0, 91)  # it intersects nothing on Earth


class LabelClause(NamedTuple):
    """Detections of `status` whose `column` is in `ids` or, with `is_negated`, is not."""

    status: int
    column: Literal["class_id", "subclass_id"] = "class_id"
    ids: Collection[int] = ()
    is_negated: bool = False


@dataclass(frozen=True)
class Selection:
    """Each field that is set narrows the selection."""

    collection_id: int | None = None
    image_id: int | None = None
    start: datetime | None = None
    end: datetime | None = None
    """Inclusive, like `start`."""
    label_clauses: Sequence[LabelClause] | None = None
    min_score: int = 0
    """In units of 1 / SCORE_SCALE."""
    min_length_m: float | None = None
    max_length_m: float | None = None
    bbox: Envelope | None = None
    """It must intersect a detection's envelope."""
    area: shapely.Geometry | None = None
    """It must contain a detection's centre. The reader tests that; SQL tests only its envelope."""
    excluded_ids: Collection[int] = ()

    def list_envelopes(self) -> list[Envelope]:
        envelopes = [self.bbox] if self.bbox else []
        if self.area is not None:
            envelopes.append(compute_geometry_envelope(self.area) or _EMPTY_ENVELOPE)
        return envelopes

    def build_image_condition(
        self, table: FromClause = images, *, hide_collection_index: bool = True
    ) -> ColumnElement[bool]:
        """With `hide_collection_index`, the planner prefers a spatial or a primary key index."""
        columns = table.c
        collection_id = (
            columns.collection_id + 0 if hide_collection_index else columns.collection_id
        )
        conditions = [
            columns.collection_id.in_(
                select(collections.c.id).where(collections.c.name.is_not(None))
            )
            if self.collection_id is None
            else collection_id == self.collection_id
        ]
        if self.image_id is not None:
            conditions.append(columns.id == self.image_id)
        if self.start:
            conditions.append(columns.acquired_at >= self.start)
        if self.end:
            conditions.append(columns.acquired_at <= self.end)
        return and_(*conditions)

    def build_label_condition(self, table: FromClause) -> ColumnElement[bool]:
        """For `catalog_detections` or `catalog_counts`."""
        if self.label_clauses is None:
            return true()
        conditions = []
        for status, column, ids, is_negated in self.label_clauses:
            is_listed = table.c[column].in_(ids) if ids else false()
            conditions.append(
                (table.c.status == status) & (~is_listed if is_negated else is_listed)
            )
        return or_(false(), *conditions)

    def build_detection_condition(self) -> ColumnElement[bool]:
        """All conditions on `catalog_detections`, except that on duplicates."""
        columns = detections.c
        conditions = [columns.score >= self.min_score, self.build_label_condition(detections)]
        conditions += [build_intersects_condition(detections, e) for e in self.list_envelopes()]
        if self.min_length_m is not None:
            conditions.append(columns.length_m >= self.min_length_m)
        if self.max_length_m is not None:
            conditions.append(columns.length_m <= self.max_length_m)
        if self.excluded_ids:
            conditions.append(columns.id.not_in(self.excluded_ids))
        return and_(*conditions)

    def build_substitute_condition(self) -> ColumnElement[bool]:
        """Whether a detection is the first selected duplicate of an unselected original."""
        own_block, own_image = blocks.alias(), images.alias()
        original_block, original_image = blocks.alias(), images.alias()
        links = duplicates.c
        substitutes = (
            select(func.min(links.prediction_id))
            .join(own_block, own_block.c.id == links.prediction_id // IDS_PER_BLOCK)
            .join(own_image, own_image.c.id == own_block.c.image_id)
            .join(original_block, original_block.c.id == links.original_id // IDS_PER_BLOCK)
            .join(original_image, original_image.c.id == original_block.c.image_id)
            .where(self.build_image_condition(own_image))
            .where(~self.build_image_condition(original_image))
            .group_by(links.original_id)
        )
        return (detections.c.id - detections.c.id % SLOTS_PER_PREDICTION).in_(substitutes)
