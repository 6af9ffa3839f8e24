"""Delete collections and images, and purge a source file's detections."""

from collections.abc import Sequence

import shapely
from sqlalchemy import ColumnElement, Connection, select

from hsgdet.graph_store.adapters.weights import erase_collection_adapters
from hsgdet.graph_store.catalog import tables
from hsgdet.graph_store.catalog.blocks import iter_batches
from hsgdet.graph_store.catalog.collections import (
    add_to_prediction_count,
    exclude_writers,
    lock_collection,
)
from hsgdet.graph_store.catalog.duplicates import unlink_blocks
from hsgdet.graph_store.catalog.errors import CatalogNotFoundError
from hsgdet.graph_store.catalog.geometry import compute_geometry_envelope
from hsgdet.graph_store.catalog.imagery import (
    delete_collection_imagery,
    delete_patches,
)
from hsgdet.graph_store.catalog.images import build_area_values
from hsgdet.graph_store.catalog.spatial import build_intersects_condition
from hsgdet.graph_store.catalog.tables import (
    blocks,
    collections,
    imagery_sizes,
    images,
    labelled_areas,
    sources,
)
from hsgdet.graph_store.database import Database

_BLOCKS_PER_TRANSACTION = 64
_BLOCK_TABLES = (
    tables.detections,
    tables.counts,
    tables.predictions,
    tables.reviews,
    tables.overridden_detections,
)


def delete_collection(database: Database, name: str) -> None:
    """Hide the collection in one transaction, and erase its rows in many short ones."""
    with database.begin() as connection:
        hide = collections.update().filter_by(name=name).values(name=None)
        if (collection_id := connection.scalar(hide.returning(collections.c.id))) is None:
            raise CatalogNotFoundError(f"there is no collection {name!r}")
        erase_collection_adapters(connection, collection_id)
    erase_deleted_collections(database)


def erase_deleted_collections(database: Database) -> None:
    """Erase the rows of hidden collections, also those that a crash interrupted."""
    with database.connect() as connection:
        ids = connection.scalars(select(collections.c.id).filter_by(name=None)).all()
    for collection_id in ids:
        delete_collection_imagery(database, collection_id)
        # The newest blocks go first: a duplicate is usually newer than its original.
        query = select(blocks.c.id).filter_by(collection_id=collection_id).order_by(-blocks.c.id)
        with database.connect() as connection:
            block_ids = connection.scalars(query).all()
        for batch in iter_batches(block_ids, _BLOCKS_PER_TRANSACTION):
            with database.begin() as connection:
                lock_collection(connection, collection_id)
                delete_blocks(connection, collection_id, blocks.c.id.in_(batch))
        with database.begin() as connection:
            lock_collection(connection, collection_id)
            image_ids = connection.scalars(
                select(images.c.id).filter_by(collection_id=collection_id)
            )
            delete_images(connection, collection_id, image_ids.all())
            connection.execute(imagery_sizes.delete().filter_by(collection_id=collection_id))
            connection.execute(collections.delete().filter_by(id=collection_id))


def delete_image(database: Database, collection_id: int, image_id: int) -> None:
    with database.begin() as connection:
        lock_collection(connection, collection_id)
        query = select(images.c.id).filter_by(id=image_id, collection_id=collection_id)
        if connection.scalar(query) is None:
            raise CatalogNotFoundError(f"the collection has no image {image_id}")
        erase_collection_adapters(connection, collection_id, image_id)
        delete_images(connection, collection_id, [image_id])


def delete_images(connection: Connection, collection_id: int, image_ids: Sequence[int]) -> None:
    """Delete the images and their detections. The caller holds the collection's lock."""
    for batch in iter_batches(image_ids):
        delete_blocks(connection, collection_id, blocks.c.image_id.in_(batch))
        delete_patches(connection, collection_id, batch)
        for table in (sources, labelled_areas):
            connection.execute(table.delete().where(table.c.image_id.in_(batch)))
        connection.execute(images.delete().where(images.c.id.in_(batch)))


def delete_source_images(connection: Connection, source: str) -> int:
    """Delete what every collection holds of the file with SHA-256 `source`.

    A mosaic keeps its other tiles, but for the pixels of the slices that touch this one. Returns
    the number of images that were deleted or reduced.
    """
    exclude_writers(connection)
    query = select(images.c.id, images.c.collection_id, images.c.searched_area, sources.c.footprint)
    query = query.join(sources, sources.c.image_id == images.c.id).where(sources.c.source == source)
    rows = connection.execute(query).all()
    for image_id, collection_id, searched_area, footprint in rows:
        lock_collection(connection, collection_id)
        connection.execute(sources.delete().filter_by(image_id=image_id, source=source))
        other_sources = select(sources.c.source).filter_by(image_id=image_id)
        if footprint and connection.scalar(other_sources.limit(1)):
            is_from_source = (blocks.c.image_id == image_id) & (blocks.c.source == source)
            delete_blocks(connection, collection_id, is_from_source)
            envelope = compute_geometry_envelope(shapely.from_wkb(footprint))
            delete_patches(connection, collection_id, [image_id], envelope)
            if envelope:
                is_on_tile = build_intersects_condition(labelled_areas, envelope)
                delete_areas = labelled_areas.delete().filter_by(image_id=image_id)
                connection.execute(delete_areas.where(is_on_tile))
            area = shapely.difference(*shapely.from_wkb([searched_area, footprint]))
            # With no search_key, the mosaic is replaced if it is sent again.
            values = build_area_values(area) | {"search_key": ""}
            connection.execute(images.update().filter_by(id=image_id).values(values))
        else:
            delete_images(connection, collection_id, [image_id])
    return len(rows)


def delete_blocks(
    connection: Connection, collection_id: int, condition: ColumnElement[bool]
) -> None:
    """Delete the blocks that meet `condition`. The caller holds the collection's lock."""
    rows = connection.execute(select(blocks.c.id, blocks.c.prediction_count).where(condition)).all()
    block_ids = [row.id for row in rows]
    unlink_blocks(connection, block_ids)
    for batch in iter_batches(block_ids):
        for table in _BLOCK_TABLES:
            connection.execute(table.delete().where(table.c.block_id.in_(batch)))
        connection.execute(blocks.delete().where(blocks.c.id.in_(batch)))
    add_to_prediction_count(connection, collection_id, -sum(row.prediction_count for row in rows))
