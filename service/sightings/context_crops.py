"""The context crop of a sighting: a JPEG of the object and its surroundings."""

import io

import cv2
import numpy as np
from PIL import Image

from hsgdet.graph_store.sightings.sighting import Box, Sighting
from hsgdet.graph_store.vectors import unpack_vector
from hsgdet.model.arrays import FloatArray, ImageArray
from hsgdet.model.boxes import clip_boxes, compute_box_sizes
from hsgdet.model.embeddings import APPEARANCE_WIDTH, CLIP_WIDTH, EMBEDDING_WIDTH
from hsgdet.model.imagery.scene import Scene

_MIN_MARGIN = 48
_MAX_SIDE = 384
_JPEG_PARAMETERS = (cv2.IMWRITE_JPEG_QUALITY, 90)


def encode_context_crop(scene: Scene, box: FloatArray) -> tuple[bytes, Box, float]:
    """Return the JPEG, `box` in its pixels, and its scale relative to the network's input."""
    margin = max(_MIN_MARGIN, 0.6 * (compute_box_sizes(box) * scene.scale).max()) / np.array(
        scene.scale
    )
    crop_bounds = np.concatenate([np.floor(box[:2] - margin), np.ceil(box[2:] + margin)])
    crop_bounds = clip_boxes(crop_bounds, scene.width, scene.height)
    return encode_crop(scene, box, crop_bounds, _MAX_SIDE)


def encode_crop(
    scene: Scene, box: FloatArray, crop_bounds: FloatArray, max_side: int
) -> tuple[bytes, Box, float]:
    """As `encode_context_crop`, for any `crop_bounds`, reduced to at most `max_side` pixels."""
    scale = min(1.0, max_side / (compute_box_sizes(crop_bounds) * scene.scale).max())
    size = np.maximum(compute_box_sizes(crop_bounds) * scene.scale * scale, 1).round().astype(int)
    crop = scene.read(tuple(crop_bounds.tolist()), *size.tolist()).pixels
    crop_box = (box - np.tile(crop_bounds[:2], 2)) * np.tile(
        size / compute_box_sizes(crop_bounds), 2
    )
    jpeg = cv2.imencode(".jpg", cv2.cvtColor(crop, cv2.COLOR_RGB2BGR), _JPEG_PARAMETERS)[
        1
    ].tobytes()
    return jpeg, tuple(crop_box.tolist()), scale


def decode_context_crop(sighting: Sighting) -> tuple[ImageArray, FloatArray]:
    """Return the crop's RGB pixels at the stored scale, and the box in those pixels."""
    return decode_crop(sighting.window), np.array(sighting.window_box, dtype=np.float32)


def decode_crop(content: bytes) -> ImageArray:
    pixels = cv2.imdecode(np.frombuffer(content, np.uint8), cv2.IMREAD_COLOR)
    if pixels is None:
        raise ValueError("a sighting's window is not a JPEG")
    return np.asarray(cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB), np.uint8)


def validate_sighting(sighting: Sighting) -> None:
    """Raise ValueError if the embeddings, crop or box of `sighting` are malformed."""
    embedding = unpack_vector(sighting.embedding)
    clip_embedding = unpack_vector(sighting.clip) if sighting.clip else np.ones(CLIP_WIDTH)
    # Format 1 models output only the semantic embedding. Such sightings are re-embedded.
    if len(embedding) not in (CLIP_WIDTH, EMBEDDING_WIDTH) or len(clip_embedding) != CLIP_WIDTH:
        raise ValueError("a sighting's embedding has the wrong length")
    if not all(
        np.isfinite(v).all() and v[-APPEARANCE_WIDTH:].any() for v in (embedding, clip_embedding)
    ):
        raise ValueError("a sighting's embedding is zero or not finite")
    validate_crop(sighting.window, sighting.window_box, _MAX_SIDE)


def validate_crop(content: bytes, box: Box, max_side: int) -> None:
    """Raise ValueError unless `content` is a JPEG of at most `max_side` that contains `box`."""
    try:
        with Image.open(io.BytesIO(content), formats=["JPEG"]) as header:
            size = header.size
    except OSError as error:
        raise ValueError("a sighting's window is not a JPEG") from error
    left, top, right, bottom = box
    fits = -1 <= left < right <= size[0] + 1 and -1 <= top < bottom <= size[1] + 1
    if max(size) > max_side or not fits:
        raise ValueError("a sighting's box does not fit its window")
    decode_crop(content)
