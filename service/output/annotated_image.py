"""Render the network's RGB input, with oriented boxes drawn on it."""

import math
import sys
from collections.abc import Iterable
from typing import BinaryIO

import numpy as np
from PIL import Image, ImageDraw

from hsgdet.model.imagery.options import ReadOptions
from hsgdet.model.imagery.source import ImageSource, SceneSource
from hsgdet.service.output.report import Report
from hsgdet.service.schemas import Detection

_MAX_SIDE = 4096
_COLOURS = {"known": "#00e676", "discovered": "#ff4fd8", "unknown": "#ffc400"}
_MIN_CAPTIONED_SIDE = 28
_CAPTION_HEIGHT, _CAPTION_PADDING = 13, 2
_RENDER_BYTES_PER_PIXEL = 24  # the float32 stretch, the masks, the RGB array and Pillow's copy


def estimate_render_bytes(source: ImageSource, max_pixels: int) -> int:
    """Estimate from the header what `render_image` holds in addition to the decoder."""
    with source.inspect_dataset(max_pixels) as dataset:
        pixel_count = min(dataset.width * dataset.height, _MAX_SIDE**2)
        sample_bytes = np.dtype(dataset.dtypes[0]).itemsize
    return int(pixel_count * (_RENDER_BYTES_PER_PIXEL + 3 * sample_bytes))


def render_image(
    source: SceneSource, options: ReadOptions, max_pixels: int
) -> tuple[Image.Image, float]:
    """Return the image, downscaled to at most `_MAX_SIDE`, and the scale factor."""
    with source.open(options, max_pixels) as scene:
        scale = min(1, _MAX_SIDE / max(scene.width, scene.height))
        width, height = (max(1, round(side * scale)) for side in (scene.width, scene.height))
        pixels = scene.read((0, 0, scene.width, scene.height), width, height).pixels
    return Image.fromarray(pixels), scale


def write_annotated_image(report: Report, file: BinaryIO) -> None:
    [image] = report.images
    assert image.source
    canvas, scale = render_image(image.source, report.options, sys.maxsize)
    draw, captioned = ImageDraw.Draw(canvas), []
    for detection in image.detections:
        x1, y1, x2, y2 = (value * scale for value in detection.box)
        is_large = max(x2 - x1, y2 - y1) >= _MIN_CAPTIONED_SIDE
        corners = [(x * scale, y * scale) for x, y in detection.polygon]
        draw.line([*corners, corners[0]], _COLOURS[detection.status], width=2 if is_large else 1)
        if is_large and detection.status != "unknown":
            captioned.append(detection)
    _draw_captions(canvas, sorted(captioned, key=lambda detection: -detection.score), scale)
    canvas.save(file, "PNG", compress_level=1)


def _draw_captions(canvas: Image.Image, detections: Iterable[Detection], scale: float) -> None:
    """Centre each caption above its box, or else below it. One that fits in neither is omitted."""
    draw, is_occupied = ImageDraw.Draw(canvas), np.zeros((canvas.height, canvas.width), bool)
    for detection in detections:
        caption = f"{detection.subclass or detection.label} {detection.score:.2f}"
        x1, y1, x2, y2 = (round(value * scale) for value in detection.box)
        width = math.ceil(draw.textlength(caption)) + 2 * _CAPTION_PADDING
        left = max(min((x1 + x2 - width) // 2, canvas.width - width), 0)
        for top in (max(y1 - _CAPTION_HEIGHT, 0), min(y2 + 1, canvas.height - _CAPTION_HEIGHT)):
            region = is_occupied[top : top + _CAPTION_HEIGHT, left : left + width]
            if not region.any():
                region[:], colour = True, _COLOURS[detection.status]
                position = left + _CAPTION_PADDING, top
                draw.text(position, caption, colour, stroke_width=1, stroke_fill="black")
                break
