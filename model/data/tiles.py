"""Replace training images that are very large, or that serving resamples, by cached tiles."""

import math
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from importlib.metadata import version
from itertools import product
from pathlib import Path

import numpy as np
from PIL import Image

from hsgdet.model.atomic_files import replace_atomically
from hsgdet.model.data.images import DataError, LabelledImage, read_display_size
from hsgdet.model.imagery.errors import ImageError
from hsgdet.model.imagery.local_files import make_local_source
from hsgdet.model.imagery.options import ReadOptions
from hsgdet.model.imagery.scene import Scene
from hsgdet.model.imagery.sidecars import read_sidecar_transform

_MAX_PIXELS = 32_000_000
_TILE_SIDE = 2048
_MIN_OVERLAP = 256
_PLAIN_EXTENSIONS = (".jpg", ".jpeg", ".png")


def tile_large_images(images: Sequence[LabelledImage], directory: Path) -> list[LabelledImage]:
    """Return `images`, with tiles in place of those that cannot be used whole.

    The tiles hold the pixels that serving reads: one stretch for the scene, at the serving scale.
    They are cached under `directory`. Raises DataError.
    """
    try:
        return [tile for image in images for tile in _tile_image(image, directory)]
    except ImageError as error:
        raise DataError(f"cannot read image: {error}") from error


def _tile_image(image: LabelledImage, directory: Path) -> list[LabelledImage]:
    is_large = math.prod(read_display_size(image.path)) > _MAX_PIXELS
    if not (is_large or _may_have_georeference(image.path)):
        return [image]
    source = make_local_source(image.path, None)
    with source.open(ReadOptions(), sys.maxsize) as scene:
        if not is_large and scene.scale == (1, 1):
            return [image]
        name = "{}-{}-{:.6g}-{:.6g}".format(version("hsgdet"), source.digest, *scene.scale)
        return list(_write_tiles(image, scene, directory / name))


def _may_have_georeference(path: Path) -> bool:
    return path.suffix.lower() not in _PLAIN_EXTENSIONS or bool(read_sidecar_transform(path))


def _write_tiles(image: LabelledImage, scene: Scene, directory: Path) -> Iterator[LabelledImage]:
    directory.mkdir(parents=True, exist_ok=True)
    rows, columns = (
        _plan_spans(scene.height, scene.scale[1]),
        _plan_spans(scene.width, scene.scale[0]),
    )
    for (top, bottom, height), (left, right, width) in product(rows, columns):
        bounds, path = (left, top, right, bottom), directory / f"{left}-{top}.png"
        if not path.exists():
            pixels, valid = scene.read(bounds, width, height)
            if not valid.any():
                continue
            with replace_atomically(path) as partial_path:
                Image.fromarray(pixels).save(partial_path, "PNG", compress_level=1)
        yield replace(image.crop_labels(bounds, (width, height)), path=path, is_decoded=True)


def _plan_spans(length: int, scale: float) -> list[tuple[int, int, int]]:
    """Return the start and end in the scene, and the length at `scale`, of overlapping tiles."""
    span = min(length, round(_TILE_SIDE / scale))
    count = 1 + math.ceil((length - span) * scale / (_TILE_SIDE - _MIN_OVERLAP))
    starts = np.linspace(0, length - span, count).round().astype(int).tolist()
    return [(start, start + span, max(1, round(span * scale))) for start in starts]
