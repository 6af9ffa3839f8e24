"""Decode a whole image file for training or evaluation, as the service reads an upload."""

import sys
from contextlib import AbstractContextManager, suppress
from pathlib import Path

import numpy as np
from PIL import Image

from hsgdet.model.arrays import ImageArray
from hsgdet.model.imagery.exif import read_exif
from hsgdet.model.imagery.local_files import make_local_source
from hsgdet.model.imagery.masks import find_black_collar
from hsgdet.model.imagery.options import ReadOptions
from hsgdet.model.imagery.orientation import Orientation, get_orientation
from hsgdet.model.imagery.plain_jpeg import PlainJpeg
from hsgdet.model.imagery.radiometry import is_well_exposed
from hsgdet.model.imagery.resampling import view_as_bands
from hsgdet.model.imagery.scene import Scene
from hsgdet.model.imagery.sidecars import read_sidecar_transform

_PILLOW_ERRORS = (OSError, ValueError, SyntaxError)


def open_scene(path: Path) -> AbstractContextManager[Scene]:
    """Open `path` with the default read options, its sidecar files and no pixel limit."""
    return make_local_source(path, None).open(ReadOptions(), sys.maxsize)


def decode_image(path: Path) -> ImageArray:
    """Return 8-bit RGB pixels at native resolution, in display orientation. Raises ImageError."""
    if (pixels := _decode_plain_jpeg(path)) is not None:
        return pixels
    with open_scene(path) as scene:
        return scene.read((0, 0, scene.width, scene.height), scene.width, scene.height).pixels


def read_image_size(path: Path) -> tuple[int, int]:
    """Return the width and height of `decode_image(path)`. Raises ImageError."""
    with suppress(*_PILLOW_ERRORS), Image.open(path, formats=["JPEG", "PNG"]) as image:
        return (image.height, image.width) if _read_orientation(path).swap else image.size
    with open_scene(path) as scene:
        return scene.width, scene.height


def _decode_plain_jpeg(path: Path) -> ImageArray | None:
    """Decode a JPEG that needs no mask or stretch without opening it in GDAL; else return None."""
    jpeg = PlainJpeg.parse(path)
    if jpeg is None or (pixels := jpeg.decode_pixels()) is None:
        return None
    bands = view_as_bands(pixels)
    if not is_well_exposed(bands[:, ::4]) or find_black_collar(bands).any():
        return None
    return np.ascontiguousarray(_read_orientation(path).to_display(pixels))


def _read_orientation(path: Path) -> Orientation:
    """A JPEG or PNG has a georeference, which overrides its orientation, only in a sidecar."""
    orientation = get_orientation(read_exif(path))
    is_overridden = orientation != Orientation() and read_sidecar_transform(path)
    return Orientation() if is_overridden else orientation
