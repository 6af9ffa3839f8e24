"""The images and options that `Detector.detect` and `Client.detect` accept."""

import os
import warnings
from collections.abc import Mapping, Sequence
from datetime import date
from pathlib import Path
from typing import Any, TypedDict

import numpy as np
import pystac
from numpy.typing import NDArray

from hsgdet.model.imagery.errors import ImageError
from hsgdet.service.options import DetectOptions
from hsgdet.service.schemas import Status
from hsgdet.service.sources.location import Location

ImageInput = Location | bytes | bytearray | memoryview | NDArray[Any]
_MAX_CHANNELS = 16


class DetectKeywords(TypedDict, total=False):
    """The query options of `POST /detect`, as keyword arguments."""

    min_score: float
    label: str | Sequence[str] | None
    status: Status | Sequence[Status] | None
    bands: str | Sequence[int] | None
    gsd: float | None
    learn: bool
    vocabulary_version: int | None
    collection: str | None
    keep_imagery: bool
    datetime: str | date | None


def parse_options(keywords: Mapping[str, object]) -> DetectOptions:
    """Validate `DetectKeywords`. None selects the default.

    Raises:
        ValueError: a keyword is unknown, or its value is invalid.
    """
    fields = {name: value for name, value in keywords.items() if value is not None}
    for name in ("label", "status"):
        if isinstance(value := fields.get(name), str):
            fields[name] = [value]
    if isinstance(bands := fields.get("bands"), Sequence) and not isinstance(bands, str):
        fields["bands"] = ",".join(map(str, bands))
    if isinstance(time := fields.get("datetime"), date):
        fields["datetime"] = time.isoformat()
    return DetectOptions.model_validate(fields)


def normalize_image(image: ImageInput) -> Location | bytes:
    """Convert `image` to a `Path`, a URL, a STAC object or the bytes of an image file."""
    if isinstance(image, str | os.PathLike):
        return image if isinstance(image, str) and "://" in image else Path(image)
    if isinstance(image, pystac.Item | pystac.ItemCollection):
        return image
    if isinstance(image, bytes | bytearray | memoryview):
        return bytes(image)
    if isinstance(image, np.ndarray):
        return _encode_array(image)
    raise TypeError(
        "image must be a path, a URL, a STAC item or item collection, bytes or a NumPy array, "
        f"not {type(image).__name__}"
    )


def _encode_array(pixels: NDArray[Any]) -> bytes:
    """Encode as a lossless TIFF, so that arrays and files share one reader."""
    import rasterio  # deferred: a client that sends files does not need GDAL

    shape = pixels.shape
    pixels = pixels[..., None] if pixels.ndim == 2 else pixels
    if pixels.ndim != 3 or not pixels.size or pixels.shape[2] > _MAX_CHANNELS:
        raise ImageError(
            f"the array has shape {shape}; expected (height, width) or (height, width, channels) "
            f"with at most {_MAX_CHANNELS} channels. Use transpose(1, 2, 0) if channels come first"
        )
    if pixels.dtype.kind not in "uif":
        raise ImageError(f"the array has dtype {pixels.dtype}; expected integers or floats")
    dtype = np.dtype(np.float32) if pixels.dtype.kind == "f" else pixels.dtype.newbyteorder("=")
    height, width, channel_count = pixels.shape
    profile = {"width": width, "height": height, "count": channel_count, "dtype": dtype}
    if channel_count == 3:
        profile["photometric"] = "RGB"
    with (
        warnings.catch_warnings(action="ignore", category=rasterio.errors.NotGeoreferencedWarning),
        rasterio.MemoryFile() as file,
    ):
        with file.open(driver="GTiff", **profile) as dataset:
            dataset.write(pixels.astype(dtype, copy=False).transpose(2, 0, 1))
        return bytes(file.read())
