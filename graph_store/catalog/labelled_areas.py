"""Areas of an image in which every object of a class has an accepted review."""

from collections.abc import Sequence
from datetime import UTC, datetime
from typing import NamedTuple

from sqlalchemy import Connection, select

from hsgdet.graph_store.catalog.collections import increment_review_revision
from hsgdet.graph_store.catalog.errors import CatalogNotFoundError
from hsgdet.graph_store.catalog.geometry import Envelope
from hsgdet.graph_store.catalog.images import build_envelope_values
from hsgdet.graph_store.catalog.tables import BOUNDS_COLUMNS, images, labelled_areas
from hsgdet.graph_store.database import Database


class LabelledArea(NamedTuple):
    id: int
    image_id: int
    class_id: int
    created_at: datetime
    x1: int
    y1: int
    x2: int
    y2: int

    @property
    def box(self) -> tuple[int, int, int, int]:
        return self.x1, self.y1, self.x2, self.y2


_COLUMNS = labelled_areas.c[LabelledArea._fields]


def read_labelled_areas(connection: Connection, collection_id: int) -> list[LabelledArea]:
    query = select(*_COLUMNS).join(images, images.c.id == labelled_areas.c.image_id)
    query = query.where(images.c.collection_id == collection_id).order_by(labelled_areas.c.id)
    return list(map(LabelledArea._make, connection.execute(query)))


def insert_labelled_area(
    connection: Connection,
    image_id: int,
    class_id: int,
    box: Sequence[int],
    envelope: Envelope | None,
) -> LabelledArea:
    """Return the new area, or an equal one that is stored already."""
    values = {"image_id": image_id, "class_id": class_id}
    values |= dict(zip(BOUNDS_COLUMNS, box, strict=True))
    if not (row := connection.execute(select(*_COLUMNS).filter_by(**values)).first()):
        insert = labelled_areas.insert().values(created_at=datetime.now(UTC), **values)
        insert = insert.values(build_envelope_values(envelope))
        row = connection.execute(insert.returning(*_COLUMNS)).one()
        owner = select(images.c.collection_id).filter_by(id=image_id)
        increment_review_revision(connection, connection.execute(owner).scalar_one())
    return LabelledArea._make(row)


def delete_labelled_area(database: Database, collection_id: int, area_id: int) -> None:
    image_ids = select(images.c.id).filter_by(collection_id=collection_id)
    delete = labelled_areas.delete().filter_by(id=area_id)
    with database.begin() as connection:
        increment_review_revision(connection, collection_id)
        if not connection.execute(delete.where(labelled_areas.c.image_id.in_(image_ids))).rowcount:
            raise CatalogNotFoundError(f"the collection has no labelled area {area_id}")
