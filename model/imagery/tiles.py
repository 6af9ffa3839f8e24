"""Decide which files are adjacent tiles of one scene."""

import sys
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from enum import Enum
from functools import cached_property, lru_cache
from pathlib import PurePath
from typing import NamedTuple, Self

import numpy as np
import shapely
from pyproj import CRS
from rasterio import DatasetReader
from rasterio.enums import ColorInterp
from rasterio.windows import Window

from hsgdet.model.arrays import FloatArray
from hsgdet.model.boxes import boxes_to_polygons
from hsgdet.model.imagery.acquisition_time import read_acquisition_time
from hsgdet.model.imagery.errors import ImageError
from hsgdet.model.imagery.exif import read_exif
from hsgdet.model.imagery.gdal_errors import translate_read_errors
from hsgdet.model.imagery.georeference import Georeference
from hsgdet.model.imagery.memory import estimate_decoder_bytes
from hsgdet.model.imagery.scene_geometry import SceneGeometry
from hsgdet.model.imagery.source import ImageSource

_GRID_TOLERANCE = 0.25
"""In pixels."""
_MAX_BUFFER_FRACTION = 0.6
_COMPARED_SIDE = 1024
_MAX_MEAN_ERROR, _MAX_ERROR = 0.15, 1.5
"""The difference between two encodings of the same pixels, in standard deviations."""


@dataclass(frozen=True, eq=False)
class TileHeader:
    source: ImageSource
    width: int
    height: int
    georeference: Georeference | None
    acquired_at: datetime | None
    band_layout: Hashable
    decoder_bytes: int

    @classmethod
    def read(cls, source: ImageSource, max_pixels: int) -> Self:
        with source.inspect_dataset(max_pixels) as dataset, translate_read_errors():
            return cls(
                source,
                dataset.width,
                dataset.height,
                source.read_georeference(dataset),
                source.acquired_at or read_acquisition_time(dataset, read_exif(source.content)),
                (source.band_names, _describe_bands(dataset)),
                estimate_decoder_bytes(dataset, source.content),
            )

    @cached_property
    def corners(self) -> FloatArray:
        """(4, 2), in the file's own pixels."""
        return boxes_to_polygons(np.array([[0.0, 0.0, self.width, self.height]]))[0]

    @property
    def geometry(self) -> SceneGeometry:
        return SceneGeometry(self.width, self.height, self.georeference, None)

    def locate_on_grid(self, other: "TileHeader") -> tuple[int, int] | None:
        """Return this tile's origin in the pixels of `other`; None if their grids differ."""
        assert self.georeference and other.georeference
        offsets = (
            other.georeference.to_pixels(self.georeference.to_map(self.corners)) - self.corners
        )
        origin = offsets[0].round()
        is_aligned = np.abs(offsets - origin).max() <= _GRID_TOLERANCE
        return (int(origin[0]), int(origin[1])) if is_aligned else None


class Contact(Enum):
    """How two touching files relate. Any but ADJACENT is the reason not to join them."""

    ADJACENT = "are adjacent"
    OTHER_DATE = "have different acquisition dates"
    OTHER_GRID = "have different pixel grids"
    OTHER_BANDS = "have different bands"
    OVERLAPPING = "are different images of the same ground"


class TilePair(NamedTuple):
    first: TileHeader
    second: TileHeader
    contact: Contact

    def describe(self) -> str:
        return f"{self.first.source.name} and {self.second.source.name} {self.contact.value}"


def find_touching_pairs(headers: Sequence[TileHeader]) -> list[TilePair]:
    """Classify the pairs of files of one CRS that touch or overlap."""
    headers_by_crs = defaultdict(list)
    for header in headers:
        if header.georeference:
            headers_by_crs[identify_crs(header.georeference)].append(header)
    pairs = []
    for group in headers_by_crs.values():
        outlines = np.array(list(map(_build_padded_outline, group)))
        for first, second in shapely.STRtree(outlines).query(outlines, "intersects").T:
            if first < second:
                contact = classify_contact(group[first], group[second])
                pairs.append(TilePair(group[first], group[second], contact))
    return pairs


def identify_crs(georeference: Georeference) -> str | None:
    """Return a key that is equal for the same CRS from a GeoTIFF, a `.prj` and an option."""
    return _identify_crs_definition(georeference.crs.srs) if georeference.crs else None


def classify_contact(first: TileHeader, second: TileHeader) -> Contact:
    if len({header.acquired_at and header.acquired_at.date() for header in (first, second)}) > 1:
        return Contact.OTHER_DATE
    if first.band_layout != second.band_layout:
        return Contact.OTHER_BANDS
    if (origin := second.locate_on_grid(first)) is None:
        return Contact.OTHER_GRID
    left, top = max(origin[0], 0), max(origin[1], 0)
    width = min(first.width, origin[0] + second.width) - left
    height = min(first.height, origin[1] + second.height) - top
    if min(width, height) <= 0:
        return Contact.ADJACENT
    # Tiles are often cut with a buffer, in which they repeat each other's pixels.
    smaller_area, larger_area = sorted(header.width * header.height for header in (first, second))
    if width * height < min(smaller_area, _MAX_BUFFER_FRACTION * larger_area):
        size = min(width, _COMPARED_SIDE), min(height, _COMPARED_SIDE)
        left, top = left + (width - size[0]) // 2, top + (height - size[1]) // 2
        with suppress(ImageError):
            expected = _read_window(first, Window(left, top, *size))
            actual = _read_window(second, Window(left - origin[0], top - origin[1], *size))
            errors = np.abs(expected - actual) / (expected.std() or 1)
            if errors.mean() <= _MAX_MEAN_ERROR and errors.max() <= _MAX_ERROR:
                return Contact.ADJACENT
    return Contact.OVERLAPPING


def group_tiles(headers: Sequence[TileHeader], pairs: Sequence[TilePair]) -> list[list[TileHeader]]:
    """Partition `headers` into connected groups, in none of which two images overlap.

    Where images overlap, as two undated surveys do, only files of one directory are joined, and a
    file that overlaps another of its directory stays alone.
    """
    links = [pair for pair in pairs if pair.contact is Contact.ADJACENT]
    overlaps = [pair for pair in pairs if pair.contact is Contact.OVERLAPPING]
    ambiguous = {header for pair in overlaps for header in (pair.first, pair.second)}
    for group in _iter_components(headers, links):
        if not ambiguous.isdisjoint(group):
            ambiguous.update(group)
    isolated = {h for pair in overlaps if _share_directory(pair) for h in (pair.first, pair.second)}
    links = [
        pair
        for pair in links
        if pair.first not in ambiguous
        or (_share_directory(pair) and isolated.isdisjoint((pair.first, pair.second)))
    ]
    return list(_iter_components(headers, links))


def is_truncated(header: TileHeader) -> bool:
    try:
        _read_window(header, Window(header.width - 1, header.height - 1, 1, 1))
    except ImageError:
        return True
    return False


def _iter_components(
    headers: Sequence[TileHeader], links: Iterable[TilePair]
) -> Iterator[list[TileHeader]]:
    neighbours = defaultdict(list)
    for first, second, _ in links:
        neighbours[first].append(second)
        neighbours[second].append(first)
    visited = set()
    for header in headers:
        if header not in visited:
            visited.add(header)
            component = [header]
            for member in component:
                component += [h for h in neighbours[member] if h not in visited]
                visited.update(neighbours[member])
            yield component


def _share_directory(pair: TilePair) -> bool:
    return len({PurePath(h.source.name or "").parent for h in (pair.first, pair.second)}) == 1


def _build_padded_outline(header: TileHeader) -> shapely.Polygon:
    assert header.georeference
    padding = np.sign(header.corners - header.corners.mean(axis=0)) * _GRID_TOLERANCE
    return shapely.Polygon(header.georeference.to_map(header.corners + padding))


def _read_window(header: TileHeader, window: Window) -> FloatArray:
    with header.source.inspect_dataset(sys.maxsize) as dataset, translate_read_errors():
        values = dataset.read(dataset.indexes[:3], window=window)
    return np.nan_to_num(values.astype(np.float64))


def _describe_bands(dataset: DatasetReader) -> Hashable:
    has_palette = dataset.colorinterp[0] == ColorInterp.palette
    return (
        dataset.dtypes,
        dataset.colorinterp,
        dataset.descriptions,
        str(dataset.nodata),
        dataset.tags(1, ns="IMAGE_STRUCTURE").get("NBITS"),
        tuple(dataset.colormap(1).values()) if has_palette else None,
    )


@lru_cache(maxsize=64)
def _identify_crs_definition(definition: str) -> str:
    return ":".join(CRS(definition).to_authority() or [definition])
