"""Turn a URL, a VRT or a STAC item into one local file that can be uploaded."""

import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory
from typing import NamedTuple

import rasterio
import rasterio.shutil

from hsgdet.model.imagery.bands import find_described_colours
from hsgdet.model.imagery.errors import ImageError
from hsgdet.model.imagery.file_content import open_content
from hsgdet.model.imagery.gdal_errors import translate_read_errors
from hsgdet.service.sources.location import Location
from hsgdet.service.sources.resolver import SourceResolver


class ExportedImage(NamedTuple):
    name: str
    path: Path
    options: dict[str, str]
    """The options of `/detect` that a STAC item's metadata implies."""


@contextmanager
def export_image(location: Location) -> Iterator[ExportedImage]:
    """Yield a temporary copy of the one image at `location`."""
    with (
        SourceResolver(None, sys.maxsize) as resolver,
        TemporaryDirectory(prefix="hsgdet-") as directory,
    ):
        if len(sources := resolver.resolve(location)) != 1:
            raise ImageError(f"image holds {len(sources)} images; pass one, or use a Detector")
        source, path = sources[0], Path(directory, "image.tif")
        with source.inspect_dataset(sys.maxsize) as dataset, translate_read_errors():
            if dataset.driver == "VRT":
                rasterio.shutil.copy(dataset, path, "GTiff", tiled=True, compress="deflate")
            else:
                with open_content(source.content) as file, path.open("wb") as copy:
                    shutil.copyfileobj(file, copy)
        options = {}
        if bands := find_described_colours(source.band_names):
            options["bands"] = ",".join(map(str, bands))
        if source.acquired_at:
            options["datetime"] = source.acquired_at.isoformat()
        yield ExportedImage(PurePosixPath(source.name or "").name, path, options)
