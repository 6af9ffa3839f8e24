"""Make tiles, and time them through HTTP."""

import io
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from PIL import Image

from hsgdet.model.data.images import load_image_directory
from tests.support.processes import Server

TILE_SIZE = 768


def cut_tiles(directory: Path, side: int, count: int) -> list[bytes]:
    """Crop `count` JPEGs from distinct images, so that the worker deduplicates none of them."""
    tiles = []
    for image in load_image_directory(directory):
        pixels = image.read_pixels()
        if min(pixels.shape[:2]) >= side:
            tiles.append(encode_image(pixels[:side, :side]))
        if len(tiles) == count:
            return tiles
    raise SystemExit(f"{directory} holds fewer than {count} images of {side} px or more")


def encode_image(pixels: np.ndarray, image_format: str = "JPEG") -> bytes:
    file = io.BytesIO()
    Image.fromarray(pixels).save(
        file, image_format, **({"quality": 90} if image_format == "JPEG" else {})
    )
    return file.getvalue()


def time_call(function: Callable[..., object], *arguments: object, **options: object) -> float:
    start = time.perf_counter()
    function(*arguments, **options)
    return time.perf_counter() - start


def summarise_latencies(seconds: list[float]) -> dict[str, float]:
    return {
        f"p{percentile}_seconds": float(np.percentile(seconds, percentile))
        for percentile in (50, 99)
    }


def post_all(
    server: Server, images: list[bytes], client_count: int, learn: bool = True
) -> dict[str, float]:
    start = time.perf_counter()
    with ThreadPoolExecutor(client_count) as pool:
        seconds = list(pool.map(lambda image: time_call(server.detect, image, learn=learn), images))
    response_seconds = time.perf_counter() - start
    server.wait_until_drained()
    return summarise_latencies(seconds) | {
        "images_per_second": len(images) / response_seconds,
        "images_per_second_until_drained": len(images) / (time.perf_counter() - start),
    }
