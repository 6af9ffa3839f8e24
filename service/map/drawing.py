"""Convert a box that was drawn on the map to the pixels of the image under it."""

from datetime import date

import numpy as np
import shapely

from hsgdet.graph_store.catalog.geometry import wrap_longitudes
from hsgdet.graph_store.catalog.reader import CatalogReader, ImageCoverage
from hsgdet.graph_store.catalog.records import StoredImage
from hsgdet.graph_store.catalog.selection import Selection
from hsgdet.model.arrays import FloatArray
from hsgdet.model.boxes import boxes_to_polygons, clip_boxes, compute_box_sizes
from hsgdet.service.catalog.ground import decode_georeference
from hsgdet.service.review.editing import ReviewError

_MAX_AREA_IMAGE_COUNT = 64
_MIN_AREA_SIDE = 2


def locate_drawn_box(
    reader: CatalogReader, selection: Selection, is_undated: bool
) -> tuple[int, FloatArray] | None:
    """Return the latest image that covers the centre of `selection.bbox`, and the box's corners."""
    assert selection.bbox
    [corners] = boxes_to_polygons(np.array([selection.bbox]))
    longitude, latitude = corners.mean(axis=0)
    candidates = _list_latest_first(reader, selection, is_undated)
    areas = reader.read_searched_areas([image.id for image in candidates])
    for image in candidates:
        if shapely.intersects_xy(areas[image.id], wrap_longitudes(longitude), latitude):
            return image.id, _to_pixels(corners, reader.read_images([image.id])[image.id])
    return None


def split_drawn_area(
    reader: CatalogReader, selection: Selection, is_undated: bool
) -> dict[int, list[float]]:
    """Return a box inside `selection.bbox` for each image of the latest date under it, by id.

    A box is upright in its image's pixels, so it is smaller than `bbox` if the image is rotated.

    Raises:
        ReviewError: `bbox` meets more than `_MAX_AREA_IMAGE_COUNT` images.
    """
    assert selection.bbox
    [corners] = boxes_to_polygons(np.array([selection.bbox]))
    candidates = _list_latest_first(reader, selection, is_undated)
    image_ids = [i.id for i in candidates if i.acquired_on == candidates[0].acquired_on]
    if len(image_ids) > _MAX_AREA_IMAGE_COUNT:
        raise ReviewError(
            f"The area meets over {_MAX_AREA_IMAGE_COUNT} images. Draw a smaller one."
        )
    boxes_by_image = {}
    for image in reader.read_images(image_ids).values():
        size = image.geometry["width"], image.geometry["height"]
        box = clip_boxes(_inscribe_box(_to_pixels(corners, image)), *size)
        if compute_box_sizes(box).min() >= _MIN_AREA_SIDE:
            boxes_by_image[image.id] = box.tolist()
    return boxes_by_image


def _list_latest_first(
    reader: CatalogReader, selection: Selection, is_undated: bool
) -> list[ImageCoverage]:
    images = [i for i in reader.read_coverage(selection) if not (is_undated and i.acquired_on)]
    return sorted(images, key=lambda i: (i.acquired_on or date.min, i.id), reverse=True)


def _to_pixels(lon_lat: FloatArray, image: StoredImage) -> FloatArray:
    return decode_georeference(image.geometry).lon_lat_to_pixels(lon_lat)


def _inscribe_box(corners: FloatArray) -> FloatArray:
    """Shrink the envelope of the convex (4, 2) `corners` about their centre until it is inside."""
    centre, half_sizes = corners.mean(axis=0), np.ptp(corners, axis=0) / 2
    normals = (np.roll(corners, 1, axis=0) - corners)[:, ::-1] * (1, -1)
    distances = np.abs((normals * (corners - centre)).sum(axis=1))
    half_sizes *= (distances / (np.abs(normals) @ half_sizes)).min()
    return np.concatenate([centre - half_sizes, centre + half_sizes])
