"""Read stored images, and encode their searched areas."""

from collections.abc import Sequence

import shapely
from sqlalchemy import Connection, select

from hsgdet.graph_store.catalog.blocks import iter_batches
from hsgdet.graph_store.catalog.geometry import (
    Envelope,
    compute_geometry_envelope,
    measure_area,
    wrap_longitudes,
)
from hsgdet.graph_store.catalog.records import StoredImage
from hsgdet.graph_store.catalog.tables import ENVELOPE_COLUMNS, blocks, collections, images, sources
from hsgdet.graph_store.vectors import Vector

_IMAGE_QUERY = select(
    *(
        collections.c.name if name == "collection" else images.c[name]
        for name in StoredImage._fields
    )
).join_from(images, collections, images.c.collection_id == collections.c.id)


def read_images(connection: Connection, image_ids: Sequence[int]) -> dict[int, StoredImage]:
    return {
        row.id: StoredImage(*row)
        for batch in iter_batches(image_ids)
        for row in connection.execute(_IMAGE_QUERY.where(images.c.id.in_(batch)))
    }


def read_images_by_block(
    connection: Connection, block_ids: Sequence[int]
) -> dict[int, StoredImage]:
    image_ids_by_block = {
        row.id: row.image_id
        for batch in iter_batches(block_ids)
        for row in connection.execute(
            select(blocks.c.id, blocks.c.image_id).where(blocks.c.id.in_(batch))
        )
    }
    images_by_id = read_images(connection, list(set(image_ids_by_block.values())))
    return {block_id: images_by_id[id_] for block_id, id_ in image_ids_by_block.items()}


def read_block_sources(connection: Connection, block_ids: Sequence[int]) -> dict[int, str]:
    query = select(blocks.c.id, blocks.c.source)
    return {
        row.id: row.source
        for batch in iter_batches(block_ids)
        for row in connection.execute(query.where(blocks.c.id.in_(batch)))
    }


def find_sources(connection: Connection, image_id: int, lon_lats: Vector) -> list[str]:
    """For each of the (n, 2) points, the SHA-256 of the image's file or of its nearest tile."""
    query = select(sources.c.source, sources.c.footprint).filter_by(image_id=image_id)
    rows = connection.execute(query).all()
    if not (tiles := [row for row in rows if row.footprint]):
        return [rows[0].source] * len(lon_lats)
    points = shapely.points(wrap_longitudes(lon_lats[:, 0]), lon_lats[:, 1])
    tree = shapely.STRtree(shapely.from_wkb([tile.footprint for tile in tiles]))
    return [tiles[index].source for index in tree.nearest(points)]


def build_envelope_values(envelope: Envelope | None) -> dict[str, object]:
    return dict(zip(ENVELOPE_COLUMNS, envelope or (None,) * 4, strict=True))


def build_area_values(searched_area: shapely.Geometry) -> dict[str, object]:
    """The columns of `catalog_images` that derive from a georeferenced `searched_area`."""
    return build_envelope_values(compute_geometry_envelope(searched_area)) | {
        "searched_area": searched_area.wkb,
        "searched_area_m2": measure_area(searched_area),
    }
