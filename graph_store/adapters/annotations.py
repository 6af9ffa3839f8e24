"""Read the reviews and areas that train an adapter, and imagery for its background."""

from collections.abc import Collection

from sqlalchemy import Connection, select

from hsgdet.graph_store.adapters.inputs import build_imagery_condition, select_in_collections
from hsgdet.graph_store.adapters.weights import AdapterSource
from hsgdet.graph_store.catalog.imagery import StoredPatch
from hsgdet.graph_store.catalog.labelled_areas import LabelledArea
from hsgdet.graph_store.catalog.reviews import Review, read_reviews
from hsgdet.graph_store.catalog.tables import (
    BOUNDS_COLUMNS,
    images,
    labelled_areas,
    patches,
    reviews,
    sources,
)
from hsgdet.graph_store.database import Database
from hsgdet.graph_store.tables import sightings


def read_reviews_with_imagery(connection: Connection) -> list[Review]:
    query = select_in_collections(reviews, reviews.c.image_id).distinct()
    image_ids = connection.scalars(query.where(build_imagery_condition(reviews))).all()
    return read_reviews(connection, "image_id", image_ids)


def read_areas_with_imagery(connection: Connection) -> list[LabelledArea]:
    query = select_in_collections(labelled_areas, *labelled_areas.c[LabelledArea._fields])
    query = query.where(build_imagery_condition(labelled_areas)).order_by(labelled_areas.c.id)
    return list(map(LabelledArea._make, connection.execute(query)))


def read_image_sources(connection: Connection, image_id: int) -> set[AdapterSource]:
    query = select_in_collections(sources, sources.c.source, images.c.collection_id)
    return set(map(AdapterSource._make, connection.execute(query.where(images.c.id == image_id))))


def sample_patches(
    connection: Connection, collection_ids: Collection[int], limit: int
) -> list[StoredPatch]:
    """Return patches of the collections, spread over their images."""
    columns = patches.c["image_id", "slice_index", "width", *BOUNDS_COLUMNS]
    query = select_in_collections(patches, *columns).where(
        images.c.collection_id.in_(collection_ids)
    )
    query = query.order_by(patches.c.slice_index, patches.c.image_id.desc()).limit(limit)
    return [
        StoredPatch(image_id, slice_index, width, (x1, y1, x2, y2))
        for image_id, slice_index, width, x1, y1, x2, y2 in connection.execute(query)
    ]


def sample_sighting_ids(
    database: Database, excluded_prototype_ids: Collection[int], limit: int
) -> list[int]:
    """An id is a hash, so the lowest are a random sample."""
    prototype_id = sightings.c.prototype_id
    is_other = prototype_id.is_(None) | prototype_id.not_in(excluded_prototype_ids)
    query = select(sightings.c.id).where(is_other, sightings.c.found_size.is_(None))
    with database.connect() as connection:
        return list(connection.scalars(query.order_by(sightings.c.id).limit(limit)))
