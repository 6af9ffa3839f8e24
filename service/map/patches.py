"""Encode a slice's pixels for storage, and decode them at the resolution that is needed."""

import math

import cv2
import numpy as np

from hsgdet.graph_store.catalog.geometry import compute_envelopes, merge_envelopes
from hsgdet.graph_store.catalog.imagery import NewPatch, PixelBounds
from hsgdet.model.arrays import ImageArray
from hsgdet.model.boxes import boxes_to_polygons
from hsgdet.model.imagery.raster import Patch
from hsgdet.model.imagery.scene_geometry import SceneGeometry

OVERVIEW_REDUCTION = 8
_JPEG_QUALITY = 85
_FLAGS_BY_REDUCTION = {
    8: cv2.IMREAD_REDUCED_COLOR_8,
    4: cv2.IMREAD_REDUCED_COLOR_4,
    2: cv2.IMREAD_REDUCED_COLOR_2,
}


def encode_patch(
    patch: Patch, slice_index: int, bounds: PixelBounds, geometry: SceneGeometry
) -> NewPatch:
    height, width = patch.valid.shape
    bgr = cv2.cvtColor(patch.pixels, cv2.COLOR_RGB2BGR)
    overview_size = [math.ceil(side / OVERVIEW_REDUCTION) for side in (width, height)]
    overview = cv2.resize(bgr, overview_size, interpolation=cv2.INTER_AREA)
    mask = None
    if not patch.valid.all():
        bilevel = [cv2.IMWRITE_PNG_BILEVEL, 1]
        mask = cv2.imencode(".png", patch.valid.astype(np.uint8), bilevel)[1].tobytes()
    corners = geometry.to_lon_lat(boxes_to_polygons(np.array([bounds])))
    envelope = None if corners is None else merge_envelopes(compute_envelopes(corners))
    return NewPatch(
        slice_index, width, bounds, envelope, mask, encode_jpeg(overview), encode_jpeg(bgr)
    )


def encode_jpeg(bgr: np.ndarray) -> bytes:
    return cv2.imencode(".jpg", bgr, [cv2.IMWRITE_JPEG_QUALITY, _JPEG_QUALITY])[1].tobytes()


def decode_to_bgra(content: bytes, mask: bytes | None, max_reduction: float) -> ImageArray:
    """Decode a JPEG at the lowest resolution that is at least 1 / `max_reduction` of its own."""
    flags = (flag for reduction, flag in _FLAGS_BY_REDUCTION.items() if reduction <= max_reduction)
    bgra = cv2.cvtColor(_decode_image(content, next(flags, cv2.IMREAD_COLOR)), cv2.COLOR_BGR2BGRA)
    if mask:
        alpha = _decode_image(mask, cv2.IMREAD_GRAYSCALE)
        bgra[..., 3] = cv2.resize(alpha, bgra.shape[1::-1], interpolation=cv2.INTER_NEAREST)
    return np.asarray(bgra, np.uint8)


def _decode_image(content: bytes, flags: int) -> np.ndarray:
    return np.asarray(cv2.imdecode(np.frombuffer(content, np.uint8), flags))
