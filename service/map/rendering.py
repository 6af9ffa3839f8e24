"""Render map tiles and detections' crops from the stored patches."""

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np

from hsgdet.graph_store.catalog.imagery import (
    PixelBounds,
    StoredPatch,
    find_patches_in_bounds,
    find_patches_in_envelope,
    read_patch_content,
)
from hsgdet.graph_store.catalog.outlines import build_date_condition
from hsgdet.graph_store.catalog.reader import CatalogReader
from hsgdet.graph_store.catalog.selection import Selection
from hsgdet.model.arrays import FloatArray, ImageArray
from hsgdet.model.boxes import boxes_to_polygons
from hsgdet.service.catalog.ground import decode_georeference
from hsgdet.service.map.patches import OVERVIEW_REDUCTION, decode_to_bgra, encode_jpeg
from hsgdet.service.map.world import WORLD_PIXELS, compute_tile_envelope, project_to_world

TILE_SIDE = 512
CROP_SIDE = 256
MAX_PATCHES_PER_TILE = 2000
_CROP_CONTEXT_RATIO, _MIN_CROP_PIXELS = 1.8, 48
_UNIT_SQUARE = np.array([[0, 0], [1, 0], [1, 1], [0, 1]])
_OUTLINE_COLOURS_BY_THICKNESS = {4: (0, 0, 0), 2: (0, 255, 255)}


class EncodedImage(NamedTuple):
    content: bytes
    media_type: str


def render_map_tile(
    reader: CatalogReader, selection: Selection, is_undated: bool, z: int, x: int, y: int
) -> EncodedImage | None:
    """Render a Web Mercator tile, with the latest imagery on top. Returns None if it is empty."""
    envelope = compute_tile_envelope(z, x, y)
    condition = build_date_condition(selection, is_undated)
    patches = find_patches_in_envelope(reader.connection, condition, envelope, MAX_PATCHES_PER_TILE)
    image_ids = np.array([patch.image_id for patch in patches], int)
    corners = _get_corners(patches)
    for image in reader.read_images(np.unique(image_ids).tolist()).values():
        is_of_image = image_ids == image.id
        corners[is_of_image] = decode_georeference(image.geometry).to_lon_lat(corners[is_of_image])
    world = project_to_world(corners, (envelope.west + envelope.east) / 2)
    corners = (world * 2**z - (x, y)) * TILE_SIDE
    return _encode_tile(_draw_patches(reader, patches, corners, (TILE_SIDE, TILE_SIDE)))


def render_image_tile(
    reader: CatalogReader, image_id: int, z: int, x: int, y: int
) -> EncodedImage | None:
    """Render a tile in the image's own pixels. Returns None if it is empty."""
    side = WORLD_PIXELS / 2**z
    return _encode_tile(draw_square(reader, image_id, np.array([x, y]) * side, side, TILE_SIDE))


def render_crop(reader: CatalogReader, image_id: int, polygon: FloatArray) -> EncodedImage | None:
    """Render the surroundings of `polygon`, with its outline. Returns None with no imagery."""
    side = max(np.ptp(polygon, axis=0).max() * _CROP_CONTEXT_RATIO, _MIN_CROP_PIXELS)
    origin = polygon.mean(axis=0) - side / 2
    canvas = draw_square(reader, image_id, origin, side, CROP_SIDE)
    if not canvas[CROP_SIDE // 2, CROP_SIDE // 2, 3]:
        return None
    bgr = cv2.cvtColor(canvas, cv2.COLOR_BGRA2BGR)
    outline = np.rint((polygon - origin) * CROP_SIDE / side).astype(np.int32)
    for thickness, colour in _OUTLINE_COLOURS_BY_THICKNESS.items():
        cv2.polylines(bgr, [outline], True, colour, thickness, cv2.LINE_AA)
    return EncodedImage(encode_jpeg(bgr), "image/jpeg")


def draw_square(
    reader: CatalogReader, image_id: int, origin: FloatArray, side: float, canvas_side: int
) -> ImageArray:
    """Draw the square of `side` image pixels whose top left corner is `origin`."""
    left, top = origin.tolist()
    bounds = left, top, left + float(side), top + float(side)
    return draw_window(reader, image_id, bounds, (canvas_side, canvas_side))


def draw_window(
    reader: CatalogReader, image_id: int, bounds: PixelBounds, size: tuple[int, int]
) -> ImageArray:
    """Draw `bounds`, in the image's pixels, on a BGRA canvas of the width and height `size`."""
    patches = find_patches_in_bounds(reader.connection, image_id, bounds, MAX_PATCHES_PER_TILE)
    corners = (_get_corners(patches) - bounds[:2]) * size / np.subtract(bounds[2:], bounds[:2])
    return _draw_patches(reader, patches, corners, size)


def _draw_patches(
    reader: CatalogReader,
    patches: Sequence[StoredPatch],
    all_corners: FloatArray,
    size: tuple[int, int],
) -> ImageArray:
    """Draw each patch at its (4, 2) corners, under the earlier ones, on a BGRA canvas."""
    canvas = np.zeros((size[1], size[0], 4), np.uint8)
    all_corners = np.where(np.isfinite(all_corners).all((1, 2), keepdims=True), all_corners, 0)
    starts = np.floor(all_corners.min(axis=1)).clip(0, size).astype(int).tolist()
    ends = np.ceil(all_corners.max(axis=1)).clip(0, size).astype(int).tolist()
    widths = np.linalg.norm(all_corners[:, 1] - all_corners[:, 0], axis=1).tolist()
    for patch, corners, (left, top), (right, bottom), drawn_width in zip(
        patches, all_corners, starts, ends, widths, strict=True
    ):
        region = canvas[top:bottom, left:right]
        if drawn_width < 1 or region[..., 3].all():
            continue
        reduction = patch.width / drawn_width
        is_overview = reduction >= OVERVIEW_REDUCTION
        content, mask = read_patch_content(reader.connection, patch, is_overview=is_overview)
        bgra = decode_to_bgra(content, mask, reduction / (OVERVIEW_REDUCTION if is_overview else 1))
        warped = _warp_image(bgra, corners - (left, top), (right - left, bottom - top))
        is_drawn = warped[..., 3:] > region[..., 3:]
        np.copyto(region.view(np.uint32), warped.view(np.uint32), where=is_drawn)
    return canvas


def _warp_image(bgra: ImageArray, corners: FloatArray, size: tuple[int, int]) -> ImageArray:
    source_corners = _UNIT_SQUARE * bgra.shape[1::-1]
    # OpenCV's coordinates are those of pixel centres.
    source, target = ((points - 0.5).astype(np.float32) for points in (source_corners, corners))
    matrix = cv2.getPerspectiveTransform(source, target)
    warped = cv2.warpPerspective(bgra, matrix, size, borderMode=cv2.BORDER_REPLICATE)
    warped[..., 3] = cv2.warpPerspective(bgra[..., 3], matrix, size, flags=cv2.INTER_NEAREST)
    return np.asarray(warped, np.uint8)


def _encode_tile(canvas: ImageArray) -> EncodedImage | None:
    if not canvas[..., 3].any():
        return None
    if canvas[..., 3].all():
        return EncodedImage(encode_jpeg(canvas[..., :3]), "image/jpeg")
    return EncodedImage(cv2.imencode(".png", canvas)[1].tobytes(), "image/png")


def _get_corners(patches: Sequence[StoredPatch]) -> FloatArray:
    return boxes_to_polygons(np.array([patch.bounds for patch in patches], float).reshape(-1, 4))
