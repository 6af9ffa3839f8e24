"""What a new search of an image's kept imagery depends on."""

from typing import NamedTuple

import shapely
from sqlalchemy import Connection, select

from hsgdet.graph_store.catalog.imagery import PixelBounds
from hsgdet.graph_store.catalog.records import STANDALONE_SLICE_ROW, AdapterSearch
from hsgdet.graph_store.catalog.tables import BOUNDS_COLUMNS, blocks, images, patches


class SearchState(NamedTuple):
    searched_area: shapely.Geometry
    slice_rows: list[int]
    patch_bounds: list[PixelBounds]


def read_search_state(connection: Connection, image_id: int) -> SearchState | None:
    """Returns None if the image was deleted."""
    query = select(images.c.searched_area, images.c.slice_rows).filter_by(id=image_id)
    if not (image := connection.execute(query).first()):
        return None
    bounds = connection.execute(select(*patches.c[BOUNDS_COLUMNS]).filter_by(image_id=image_id))
    return SearchState(
        shapely.from_wkb(image.searched_area), image.slice_rows, sorted(map(tuple, bounds))
    )


def is_superseded(connection: Connection, image_id: int, search: AdapterSearch) -> bool:
    """Whether `search` supersedes that of a row of the image. With no block, that is unknown."""
    query = select(blocks.c.adapter_digest, blocks.c.vocabulary_version).distinct()
    query = query.where(blocks.c.image_id == image_id, blocks.c.slice_row != STANDALONE_SLICE_ROW)
    stored = connection.execute(query).all()
    return not stored or any(search.supersedes(*row) for row in stored)
