"""Detect repeated sightings of the same physical object."""

import cv2
import numpy as np

from hsgdet.graph_store.sightings.sighting import Sighting
from hsgdet.model.arrays import ImageArray
from hsgdet.model.boxes import compute_box_sizes
from hsgdet.model.image_ops import resize_image
from hsgdet.model.imagery.georeference import compute_geodesic_distance
from hsgdet.service.sightings.context_crops import decode_context_crop

_OBJECT_SIDE = 24
_PATCH_SIDE = 40
_SEARCH_MARGIN = 8
_SAME_CORRELATION = 0.9


def is_same_location(a: Sighting, b: Sighting) -> bool:
    """Whether boxes from two images have a similar size and the same geographic location."""
    if (
        a.source == b.source
        or not (a.size_metres and b.size_metres)
        or a.latitude is None
        or b.latitude is None
    ):
        return False
    smaller, larger = sorted([a.size_metres, b.size_metres])
    distance_metres = compute_geodesic_distance(
        np.array([a.longitude, a.latitude]), np.array([b.longitude, b.latitude])
    )
    return larger < 2 * smaller and bool(distance_metres < smaller / 2)


def is_same_image(a: Sighting, b: Sighting) -> bool:
    """Whether the crops match up to compression, translation, scale, rotation or reflection."""
    if a.source == b.source:
        return False
    search_region, patch = (
        _make_thumbnail(a, _PATCH_SIDE + _SEARCH_MARGIN),
        _make_thumbnail(b, _PATCH_SIDE),
    )
    orientations = (
        np.rot90(side, rotation_count).copy()
        for side in (patch, patch.T)
        for rotation_count in range(4)
    )
    return any(
        cv2.matchTemplate(search_region, template, cv2.TM_CCOEFF_NORMED).max() > _SAME_CORRELATION
        for template in orientations
    )


def _make_thumbnail(sighting: Sighting, side: int) -> ImageArray:
    """Return a greyscale `side` x `side` crop, with the object scaled to `_OBJECT_SIDE`."""
    pixels, box = decode_context_crop(sighting)
    span = round(float(compute_box_sizes(box).max()) * side / _OBJECT_SIDE)
    grey = cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY)
    crop = cv2.getRectSubPix(grey, (span, span), ((box[:2] + box[2:]) / 2).tolist())
    return resize_image(np.asarray(crop), side, side)
