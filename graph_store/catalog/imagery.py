"""The imagery that collections keep for display. A patch is the pixels of one slice."""

from collections.abc import Sequence
from typing import NamedTuple

from sqlalchemy import ColumnElement, Connection, bindparam, func, select

from hsgdet.graph_store.adapters.weights import erase_collection_adapters
from hsgdet.graph_store.catalog.collections import increment_review_revision, lock_collection
from hsgdet.graph_store.catalog.geometry import Envelope
from hsgdet.graph_store.catalog.images import build_envelope_values
from hsgdet.graph_store.catalog.spatial import build_intersects_condition
from hsgdet.graph_store.catalog.tables import BOUNDS_COLUMNS, imagery_sizes, images, patches
from hsgdet.graph_store.database import Database

PixelBounds = tuple[float, float, float, float]

_SELECT_TOTAL_BYTES = select(func.coalesce(func.sum(imagery_sizes.c.byte_count), 0))
_SELECT_SLICE_INDICES = select(patches.c.slice_index).filter_by(image_id=bindparam("image_id"))
_SELECT_CONTENT = {
    is_overview: select(column, patches.c.mask).filter_by(
        image_id=bindparam("image_id"), slice_index=bindparam("slice_index")
    )
    for is_overview, column in ((True, patches.c.overview), (False, patches.c.content))
}
_ADD_BYTES = (
    imagery_sizes.update()
    .filter_by(collection_id=bindparam("id"))
    .values(byte_count=imagery_sizes.c.byte_count + bindparam("amount"))
)


class NewPatch(NamedTuple):
    slice_index: int
    width: int
    bounds: PixelBounds
    envelope: Envelope | None
    mask: bytes | None
    overview: bytes
    content: bytes

    @property
    def byte_count(self) -> int:
        return len(self.mask or b"") + len(self.overview) + len(self.content)


class StoredPatch(NamedTuple):
    image_id: int
    slice_index: int
    width: int
    bounds: PixelBounds


def insert_patches(
    connection: Connection,
    collection_id: int,
    image_id: int,
    new_patches: Sequence[NewPatch],
    max_total_bytes: int,
) -> bool:
    """Insert those of `new_patches` that the image lacks. The caller holds the collection's lock.

    Returns False, and inserts none, if the store's imagery would exceed `max_total_bytes`.
    """
    stored_indices = set(connection.scalars(_SELECT_SLICE_INDICES, {"image_id": image_id}))
    if not (missing := [p for p in new_patches if p.slice_index not in stored_indices]):
        return True
    added_bytes = sum(patch.byte_count for patch in missing)
    if read_total_bytes(connection) + added_bytes > max_total_bytes:
        return False
    names = ("slice_index", "byte_count", "width", "mask", "overview", "content")
    rows = [
        {name: getattr(patch, name) for name in names}
        | dict(zip(BOUNDS_COLUMNS, patch.bounds, strict=True))
        | build_envelope_values(patch.envelope)
        | {"image_id": image_id}
        for patch in missing
    ]
    connection.execute(patches.insert(), rows)
    _add_bytes(connection, collection_id, added_bytes)
    if not stored_indices:
        increment_review_revision(connection, collection_id, only_if_reviewed=True)
    return True


def delete_patches(
    connection: Connection,
    collection_id: int,
    image_ids: Sequence[int],
    envelope: Envelope | None = None,
) -> None:
    """Delete the images' patches, or those that intersect `envelope`, under the caller's lock."""
    condition: ColumnElement[bool] = patches.c.image_id.in_(image_ids)
    if envelope:
        condition &= build_intersects_condition(patches, envelope)
    deleted = connection.scalars(patches.delete().where(condition).returning(patches.c.byte_count))
    if deleted_bytes := sum(deleted):
        _add_bytes(connection, collection_id, -deleted_bytes)
    increment_review_revision(connection, collection_id, only_if_reviewed=True)


def delete_collection_imagery(database: Database, collection_id: int) -> None:
    """Use one transaction for each image, so that other writers do not wait for long."""
    query = select(images.c.id).where(
        images.c.collection_id == collection_id, images.c.id.in_(select(patches.c.image_id))
    )
    with database.connect() as connection:
        image_ids = connection.scalars(query).all()
    for image_id in image_ids:
        with database.begin() as connection:
            lock_collection(connection, collection_id)
            erase_collection_adapters(connection, collection_id, image_id)
            delete_patches(connection, collection_id, [image_id])


def read_total_bytes(connection: Connection) -> int:
    return int(connection.scalar(_SELECT_TOTAL_BYTES) or 0)


def read_bytes_by_collection(connection: Connection) -> dict[int, int]:
    return {row.collection_id: row.byte_count for row in connection.execute(select(imagery_sizes))}


def find_patches_in_envelope(
    connection: Connection, image_condition: ColumnElement[bool], envelope: Envelope, limit: int
) -> list[StoredPatch]:
    """Return up to `limit` patches, from the most recently acquired image to the least."""
    return _find_patches(
        connection,
        limit,
        image_condition,
        *(build_intersects_condition(table, envelope) for table in (images, patches)),
    )


def find_patches_in_bounds(
    connection: Connection, image_id: int, bounds: PixelBounds, limit: int
) -> list[StoredPatch]:
    (x1, y1, x2, y2), columns = bounds, patches.c
    overlaps = (columns.x1 < x2) & (columns.x2 > x1) & (columns.y1 < y2) & (columns.y2 > y1)
    return _find_patches(connection, limit, images.c.id == image_id, overlaps)


def read_patch_content(
    connection: Connection, patch: StoredPatch, *, is_overview: bool
) -> tuple[bytes, bytes | None]:
    """Return the patch's JPEG and its mask."""
    key = {"image_id": patch.image_id, "slice_index": patch.slice_index}
    content, mask = connection.execute(_SELECT_CONTENT[is_overview], key).one()
    return content, mask


def _find_patches(
    connection: Connection, limit: int, *conditions: ColumnElement[bool]
) -> list[StoredPatch]:
    columns = patches.c["image_id", "slice_index", "width", *BOUNDS_COLUMNS]
    query = select(*columns).join_from(images, patches, patches.c.image_id == images.c.id)
    query = query.where(*conditions).order_by(
        images.c.acquired_at.desc().nulls_last(), images.c.id.desc(), patches.c.slice_index
    )
    return [
        StoredPatch(image_id, slice_index, width, (x1, y1, x2, y2))
        for image_id, slice_index, width, x1, y1, x2, y2 in connection.execute(query.limit(limit))
    ]


def _add_bytes(connection: Connection, collection_id: int, amount: int) -> None:
    if not connection.execute(_ADD_BYTES, {"id": collection_id, "amount": amount}).rowcount:
        values = {"collection_id": collection_id, "byte_count": amount}
        connection.execute(imagery_sizes.insert(), values)
