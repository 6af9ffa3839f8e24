"""Open an upload, a local file or a remote file as a scene."""

import re
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Protocol

from pyproj import CRS
from rasterio import DatasetReader

from hsgdet.model.arrays import FloatArray
from hsgdet.model.imagery.acquisition_time import read_acquisition_time
from hsgdet.model.imagery.datasets import (
    check_pixel_limits,
    configure_gdal,
    identify_driver,
    open_dataset,
)
from hsgdet.model.imagery.errors import ImageError
from hsgdet.model.imagery.exif import read_exif
from hsgdet.model.imagery.external_references import reject_external_files
from hsgdet.model.imagery.file_content import (
    FileContent,
    combine_digests,
    compute_content_digest,
    open_content,
)
from hsgdet.model.imagery.georeference import Georeference
from hsgdet.model.imagery.memory import estimate_read_bytes
from hsgdet.model.imagery.options import ReadOptions
from hsgdet.model.imagery.orientation import Orientation, get_orientation
from hsgdet.model.imagery.plain_jpeg import PlainJpeg
from hsgdet.model.imagery.raster import Raster
from hsgdet.model.imagery.scene import Scene
from hsgdet.model.imagery.sidecars import read_sidecar_crs, read_sidecar_transform

_VRT_FILENAME = re.compile(rb"<SourceFilename[^<]*")


class SceneSource(Protocol):
    """One image file, or a mosaic of several."""

    @property
    def name(self) -> str | None: ...

    @property
    def digest(self) -> str: ...

    @property
    def member_digests(self) -> list[str]:
        """The digest of each file."""

    def estimate_decode_bytes(self, max_pixels: int) -> int: ...

    def open(self, options: ReadOptions, max_pixels: int) -> AbstractContextManager[Scene]: ...

    def locate_box(self, box: FloatArray) -> tuple["ImageSource", FloatArray]:
        """Return the file that holds the centre of `box`, and `box` in that file's pixels."""


@dataclass(frozen=True)
class ImageSource:
    name: str | None
    content: FileContent
    sidecars: bool = False
    """Whether the file is trusted to have sidecar files, and to reference others as a VRT does."""
    crs: CRS | None = None
    """For a file that has coordinates and no CRS."""
    acquired_at: datetime | None = None
    """Overrides the file's own acquisition time."""
    band_names: tuple[str | None, ...] = ()
    """Override the file's own band descriptions."""

    @cached_property
    def digest(self) -> str:
        """The file's SHA-256. For a VRT, it covers the referenced files' content, not names."""
        if not self._referenced_digests:
            return compute_content_digest(self.content)
        with open_content(self.content) as file:
            definition = _VRT_FILENAME.sub(b"", file.read())
        return combine_digests([compute_content_digest(definition), *self._referenced_digests])

    @property
    def member_digests(self) -> list[str]:
        return [self.digest, *self._referenced_digests]

    def list_referenced_paths(self) -> list[Path]:
        """Return the local files from which a trusted VRT reads its pixels."""
        if not self.sidecars or identify_driver(self.content):
            return []
        with suppress(ImageError), self.inspect_dataset(sys.maxsize) as dataset:
            if dataset.driver == "VRT":
                return [path for path in map(Path, dataset.files[1:]) if path.is_file()]
        return []

    def locate_box(self, box: FloatArray) -> tuple["ImageSource", FloatArray]:
        return self, box

    def estimate_decode_bytes(self, max_pixels: int) -> int:
        """Estimate the peak memory of `open` and its reads, from the header alone.

        Raises the ImageError that `open` would raise for the header.
        """
        with self._prefix_errors(), ExitStack() as stack:
            dataset = self._parse_jpeg(max_pixels) or self._enter_dataset(stack, max_pixels)
            return estimate_read_bytes(dataset, self.content)

    @contextmanager
    def open(self, options: ReadOptions, max_pixels: int) -> Iterator[Scene]:
        """Open the scene. Any ImageError, also from the caller's block, gets `name` as a prefix."""
        with self._prefix_errors(), ExitStack() as stack:
            jpeg = self._parse_jpeg(max_pixels)
            pixels = jpeg.decode_pixels() if jpeg else None
            needs_gdal = pixels is None or self.sidecars
            dataset: DatasetReader = self._enter_dataset(stack, max_pixels) if needs_gdal else jpeg
            georeference, exif = self.read_georeference(dataset), read_exif(self.content)
            # Like GIS software, ignore the EXIF orientation of a georeferenced file.
            orientation = Orientation() if georeference else get_orientation(exif)
            scene = Scene(
                Raster(dataset, options.band_numbers, self.band_names, pixels),
                (dataset.width, dataset.height),
                orientation,
                georeference,
                options.gsd,
                self.acquired_at or read_acquisition_time(dataset, exif),
            )
            if not georeference and (dataset.gcps[0] or dataset.rpcs):
                scene.add_warning(
                    "control_points_ignored",
                    "control points and RPCs are not used; run gdalwarp first",
                )
            if len(dataset.subdatasets) > 1:
                scene.add_warning(
                    "pages_ignored",
                    f"only the first of the file's {len(dataset.subdatasets)} images was searched; "
                    "split it with gdal_translate -sds",
                )
            yield scene

    @contextmanager
    def inspect_dataset(self, max_pixels: int) -> Iterator[DatasetReader]:
        """Open the dataset in its GDAL environment, and prefix any ImageError with `name`."""
        with self._prefix_errors(), ExitStack() as stack:
            yield self._enter_dataset(stack, max_pixels)

    def open_dataset(self, max_pixels: int) -> AbstractContextManager[DatasetReader]:
        """Open the dataset. The caller must be within `configure_gdal`."""
        return open_dataset(self._vetted_content, self.sidecars, max_pixels)

    def read_georeference(self, dataset: DatasetReader) -> Georeference | None:
        """The file's own transform and CRS take precedence over sidecars, and those over `crs`."""
        transform = dataset.transform
        crs = CRS(dataset.crs.to_wkt()) if dataset.crs else None
        if self.sidecars and isinstance(self.content, Path):
            if transform.is_identity:
                transform = read_sidecar_transform(self.content) or transform
            if not (crs or transform.is_identity):
                crs = read_sidecar_crs(self.content)
        if transform.is_identity or transform.is_degenerate:
            return None
        return Georeference(transform, crs or self.crs)

    def _enter_dataset(self, stack: ExitStack, max_pixels: int) -> DatasetReader:
        stack.enter_context(configure_gdal(self.sidecars))
        return stack.enter_context(self.open_dataset(max_pixels))

    def _parse_jpeg(self, max_pixels: int) -> PlainJpeg | None:
        if jpeg := PlainJpeg.parse(self.content):
            check_pixel_limits(jpeg.width, jpeg.height, max_pixels)
        return jpeg

    @contextmanager
    def _prefix_errors(self) -> Iterator[None]:
        try:
            yield
        except ImageError as error:
            if self.name:
                error.args = (f"{self.name}: {error}",)
            raise

    @cached_property
    def _referenced_digests(self) -> list[str]:
        return list(map(compute_content_digest, self.list_referenced_paths()))

    @cached_property
    def _vetted_content(self) -> FileContent:
        """`content`, scanned once for references. A remote file's header is scanned on fetching."""
        content = self.content
        if not self.sidecars and isinstance(content, bytes | Path):
            reject_external_files(content, identify_driver(content))
        return content
