"""The ground that stored images cover."""

import threading
from collections.abc import Callable, Sequence
from itertools import groupby

import shapely
from cachetools import LRUCache

from hsgdet.graph_store.catalog.geometry import split_at_antimeridian
from hsgdet.graph_store.catalog.reader import CatalogReader, ImageCoverage
from hsgdet.graph_store.catalog.selection import Selection

_IDS_PER_GROUP = 256
_MAX_CACHED_POINTS = 4_000_000
# A key hashes each image's id, area and position, so no write makes an entry stale.
_unions: LRUCache[int, shapely.Geometry] = LRUCache(
    _MAX_CACHED_POINTS,
    lambda area: min(100 + shapely.get_num_coordinates(area), _MAX_CACHED_POINTS),
)
_lock = threading.Lock()


def compute_covered_area(
    reader: CatalogReader, images: Sequence[ImageCoverage]
) -> shapely.Geometry:
    """The union of the searched areas of the georeferenced `images`, which are sorted by id."""

    def compute_image_union(group: Sequence[ImageCoverage]) -> shapely.Geometry:
        areas = reader.read_searched_areas([image.id for image in group])
        return shapely.union_all(list(areas.values()))

    def compute_group_union(located: Sequence[ImageCoverage]) -> shapely.Geometry:
        groups = groupby(located, lambda image: image.id // _IDS_PER_GROUP)
        return shapely.union_all(
            [_get_union(tuple(group), compute_image_union) for _, group in groups]
        )

    return _get_union(
        tuple(image for image in images if image.west is not None), compute_group_union
    )


def build_region(selection: Selection) -> shapely.Geometry | None:
    """The intersection of the selection's box and polygon, or None if it has neither."""
    if selection.bbox is None:
        return selection.area
    box = split_at_antimeridian(shapely.box(*selection.bbox))
    return box if selection.area is None else box & selection.area


def _get_union(
    images: tuple[ImageCoverage, ...],
    compute_union: Callable[[Sequence[ImageCoverage]], shapely.Geometry],
) -> shapely.Geometry:
    with _lock:
        union = _unions.get(key := hash(images))
    if union is None:
        union = compute_union(images)
        with _lock:
            _unions[key] = union
    return union
