"""Open a file with GDAL, within the limits on size and on what an untrusted file may do."""

import os
import shutil
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import BinaryIO

import rasterio
from rasterio._err import CPLE_BaseError
from rasterio.errors import CRSError, NodataShadowWarning, NotGeoreferencedWarning

from hsgdet.model.imagery.errors import ImageError, NotAnImageError, TooLargeError
from hsgdet.model.imagery.external_references import reject_external_overviews
from hsgdet.model.imagery.file_content import (
    FileContent,
    RemoteContent,
    get_content_size,
    read_content_head,
)
from hsgdet.model.imagery.gdal_errors import GDAL_ERRORS, raise_allocation_failure
from hsgdet.model.imagery.jpeg import measure_coefficient_bytes
from hsgdet.model.imagery.jpeg_reader import JpegReader
from hsgdet.model.imagery.memory import (
    BLOCK_CACHE_BYTES,
    MAX_DUPLICATED_COEFFICIENT_BYTES,
    measure_block_bytes,
)
from hsgdet.model.imagery.tiled_copy import TiledCopy, needs_tiled_copy

# The only drivers that may open an untrusted file. `external_references` covers their exceptions
# to reading no other file or URL.
_DRIVER_SIGNATURES = {
    "GTiff": (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"),
    "JPEG": (b"\xff\xd8",),
    "PNG": (b"\x89PNG",),
    "WEBP": (b"RIFF",),
    "JP2OpenJPEG": (b"\0\0\0\x0cjP  ", b"\xff\x4f\xff\x51"),
    "BMP": (b"BM",),
    "NITF": (b"NITF", b"NSIF"),
    "HFA": (b"EHFA_HEADER_TAG",),
    "GPKG": (b"SQLite format 3",),
}
_SIGNATURE_BYTES = 16
_NOT_AN_IMAGE = (
    "the file is not a JPEG, PNG, TIFF, WebP, JPEG 2000, BMP, NITF, ERDAS IMG or GeoPackage "
    "image, or its header is cut short"
)
_GDAL_OPTIONS = {
    "GDAL_CACHEMAX": BLOCK_CACHE_BYTES,
    # Without these two options, a truncated JPEG or PNG decodes with no error.
    "GDAL_ERROR_ON_LIBJPEG_WARNING": "TRUE",
    "GDAL_PNG_WHOLE_IMAGE_OPTIM": "NO",
}
_NO_SIDECARS = {"GDAL_DISABLE_READDIR_ON_OPEN": "EMPTY_DIR", "GDAL_PAM_ENABLED": "NO"}
_REMOTE_PATH = "remote/image.tif"
_MAX_BANDS = 256
_MAX_SIDE = 2**20
_MAX_BLOCK_BYTES = 2**30
_MAX_OVERVIEW_BLOCK_BYTES = 2**25
_MAX_COEFFICIENT_BYTES = 2 * 10**9

warnings.filterwarnings("ignore", category=NotGeoreferencedWarning)
warnings.filterwarnings("ignore", category=NodataShadowWarning)
# libjpeg reads its limit from the environment alone. GDAL's default is 500 MB.
os.environ.setdefault("JPEGMEM", "2100M")


def configure_gdal(is_trusted: bool) -> rasterio.Env:
    """Return the environment in which a dataset must be opened and read."""
    return rasterio.Env(**_GDAL_OPTIONS, **({} if is_trusted else _NO_SIDECARS))


def identify_driver(content: FileContent) -> str | None:
    """Return the driver for the file's signature, if an upload may have that format."""
    head = read_content_head(content, _SIGNATURE_BYTES)
    return next(
        (name for name, signatures in _DRIVER_SIGNATURES.items() if head.startswith(signatures)),
        None,
    )


@contextmanager
def open_dataset(
    content: FileContent, is_trusted: bool, max_pixels: int
) -> Iterator[rasterio.DatasetReader]:
    """Open a trusted file with any driver. Another must have passed `reject_external_files`."""
    if not get_content_size(content):
        raise ImageError("the file is empty")
    driver = identify_driver(content)
    if not (driver or is_trusted):
        raise NotAnImageError(_NOT_AN_IMAGE)
    with ExitStack() as stack:
        if driver == "HFA" and not is_trusted and isinstance(content, Path):
            # The driver opens any file of the same directory that the image names as overviews.
            directory = stack.enter_context(TemporaryDirectory(prefix="hsgdet-"))
            content = shutil.copyfile(content, Path(directory, "image.img"))
        options = _choose_jpeg_options(content) if driver == "JPEG" else {}
        open_reader = partial(
            _open_reader, stack, content, None if is_trusted else driver, **options
        )
        dataset = open_reader()
        if not is_trusted:
            reject_external_overviews(dataset)
        _check_layout(dataset, max_pixels)
        if driver == "GTiff" and not is_trusted:
            _check_overview_blocks(dataset, open_reader)
        if dataset.driver == "JPEG":
            dataset = JpegReader(dataset, open_reader, content)
        if dataset.driver != "VRT" and needs_tiled_copy(dataset):
            dataset = stack.enter_context(closing(TiledCopy(dataset)))
        yield dataset


def check_pixel_limits(width: int, height: int, max_pixels: int) -> None:
    if width * height > max_pixels:
        raise TooLargeError(
            f"the image is {width} x {height}, over the limit of {max_pixels:,} pixels"
        )
    if max(width, height) > _MAX_SIDE:
        raise ImageError(f"a side of the image is over the limit of {_MAX_SIDE:,} pixels")


def _open_reader(
    stack: ExitStack, content: FileContent, driver: str | None, **options: object
) -> rasterio.DatasetReader:
    try:
        if isinstance(content, bytes):
            extension = ".gpkg" if driver == "GPKG" else ".tif"
            file = stack.enter_context(rasterio.MemoryFile(content, ext=extension))
            dataset = file.open(driver=driver, **options)
        elif isinstance(content, Path):
            dataset = rasterio.DatasetReader(content.resolve(), driver=driver, **options)
        else:
            dataset = rasterio.open(
                _REMOTE_PATH, driver=driver, opener=partial(_open_remote_file, content), **options
            )
    except (*GDAL_ERRORS, CRSError, UnicodeDecodeError) as error:
        raise_allocation_failure(error)
        raise NotAnImageError(_NOT_AN_IMAGE) from error
    stack.enter_context(dataset)
    with suppress(CPLE_BaseError):  # the first access raises for invalid EXIF
        _ = dataset.colorinterp
    return dataset


def _open_remote_file(content: RemoteContent, path: str, mode: str = "rb") -> BinaryIO:
    if path != _REMOTE_PATH:
        raise FileNotFoundError(path)
    return content.open()


def _check_layout(dataset: rasterio.DatasetReader, max_pixels: int) -> None:
    if not dataset.count:
        raise ImageError(
            f"the file holds {len(dataset.subdatasets)} rasters; "
            "extract one with gdal_translate -sds"
        )
    check_pixel_limits(dataset.width, dataset.height, max_pixels)
    if dataset.count > _MAX_BANDS:
        raise ImageError(f"the image has {dataset.count} bands, over the limit of {_MAX_BANDS}")
    if dataset.dtypes[0].startswith("complex"):
        raise ImageError("the image holds complex numbers; send an optical image")
    if measure_block_bytes(dataset) > _MAX_BLOCK_BYTES:
        raise ImageError(
            "the image is stored in blocks too large to decode; save it as a tiled TIFF"
        )


def _check_overview_blocks(
    dataset: rasterio.DatasetReader, open_reader: Callable[..., rasterio.DatasetReader]
) -> None:
    """The memory estimate counts only the blocks of the full-resolution image."""
    max_bytes = max(measure_block_bytes(dataset), _MAX_OVERVIEW_BLOCK_BYTES)
    for level in range(len(dataset.overviews(1))):
        with closing(open_reader(overview_level=level)) as overview:
            if measure_block_bytes(overview) > max_bytes:
                raise ImageError(
                    "the image's overviews have blocks too large to decode; remove them"
                )


def _choose_jpeg_options(content: FileContent) -> dict[str, str]:
    if (coefficient_bytes := measure_coefficient_bytes(content)) > _MAX_COEFFICIENT_BYTES:
        raise TooLargeError(
            f"the progressive JPEG needs over {_MAX_COEFFICIENT_BYTES:,} bytes to decode; "
            "save it as a baseline JPEG or a tiled TIFF"
        )
    is_large = coefficient_bytes > MAX_DUPLICATED_COEFFICIENT_BYTES
    return {"USE_INTERNAL_OVERVIEWS": "NO"} if is_large else {}
