"""Find local image files, and open them with their sidecar files."""

import os
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from pyproj import CRS
from pyproj.exceptions import CRSError

from hsgdet.model.imagery.datasets import identify_driver
from hsgdet.model.imagery.errors import ImageError, NotAnImageError
from hsgdet.model.imagery.sidecars import list_sidecar_names
from hsgdet.model.imagery.source import ImageSource

IMAGE_EXTENSIONS = {
    ".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".tif", ".tiff", ".gtif", ".gtiff", ".geotiff",
    ".webp", ".jp2", ".j2k", ".bmp", ".ntf", ".nitf", ".img",
}  # fmt: skip
# These are opened too, so that an image in an unsupported format is an error.
_OTHER_RASTER_EXTENSIONS = {
    ".vrt", ".gif", ".ppm", ".pgm", ".pix", ".bil", ".bsq", ".bip",
    ".ecw", ".sid", ".heic", ".heif", ".avif", ".jxl",
}  # fmt: skip
_OVERVIEW_EXTENSIONS = {".ovr", ".msk", ".rrd", ".aux"}


class DirectoryListing(NamedTuple):
    images: list[Path]
    skipped: dict[Path, str]
    """The reason for each file that is neither in `images` nor a sidecar of one."""


def list_images(paths: Iterable[Path]) -> DirectoryListing:
    """List each file once. A directory is searched recursively, by extension and by content."""
    images_by_real_path: dict[Path, Path] = {}
    skipped: dict[Path, str] = {}
    found_vrts = []
    for path in paths:
        if not path.is_dir():
            images_by_real_path.setdefault(path.resolve(), path)
            continue
        for file in sorted(path.rglob("*")):
            if reason := _find_skip_reason(file):
                skipped[file] = reason
            elif file.is_file():
                images_by_real_path.setdefault(file.resolve(), file)
                found_vrts += [file] if file.suffix.lower() == ".vrt" else []
    for vrt in found_vrts:
        with suppress(ImageError, OSError):  # it is reported when the file is searched
            referenced_paths = make_local_source(vrt, None).list_referenced_paths()
            if any(path.resolve() in images_by_real_path for path in referenced_paths):
                images_by_real_path.pop(vrt.resolve(), None)
                skipped[vrt] = "a VRT of files that are searched themselves"
    images = list(images_by_real_path.values())
    sidecars = {(image.parent, name) for image in images for name in list_sidecar_names(image)}
    return DirectoryListing(
        images,
        {
            file: reason
            for file, reason in skipped.items()
            if (file.parent, file.name.lower()) not in sidecars
            and file.resolve() not in images_by_real_path
        },
    )


def make_local_source(path: Path, crs: str | None) -> ImageSource:
    """`crs` applies if neither the file nor a sidecar has one."""
    return ImageSource(format_path(path), path, sidecars=True, crs=parse_crs(crs))


def format_path(path: Path) -> str:
    """Escape the bytes of `path` that are not UTF-8."""
    return str(path).encode(errors="backslashreplace").decode()


def parse_crs(text: str | None) -> CRS | None:
    try:
        return CRS(text) if text else None
    except CRSError as error:
        raise ImageError(f"crs={text!r} is not a CRS, such as EPSG:32633") from error


def _find_skip_reason(path: Path) -> str | None:
    if path.is_dir():
        is_unreadable = not os.access(path, os.R_OK | os.X_OK)
        return "a directory link" if path.is_symlink() else "unreadable" if is_unreadable else None
    if not path.is_file():
        return "not a regular file"
    if path.name.startswith("."):
        return "a hidden file"
    extension = path.suffix.lower()
    if extension in IMAGE_EXTENSIONS | _OTHER_RASTER_EXTENSIONS:
        return None
    if extension in _OVERVIEW_EXTENSIONS:
        return "overviews or a mask of another file"
    return None if _has_image_content(path) else "not an image"


def _has_image_content(path: Path) -> bool:
    """A signature is not enough: a GeoPackage may hold only vectors, and text may start "BM"."""
    try:
        if not identify_driver(path):
            return False
        with make_local_source(path, None).inspect_dataset(sys.maxsize):
            return True
    except NotAnImageError:
        return False
    except (ImageError, OSError):  # it is reported when the file is searched
        return True
