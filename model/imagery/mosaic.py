"""Search adjacent georeferenced tiles as one scene."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from typing import NamedTuple

import numpy as np
import shapely

from hsgdet.model.arrays import FloatArray, IntArray
from hsgdet.model.imagery.area import Area
from hsgdet.model.imagery.datasets import check_pixel_limits, configure_gdal
from hsgdet.model.imagery.errors import ImageError, MosaicError
from hsgdet.model.imagery.file_content import combine_digests
from hsgdet.model.imagery.georeference import Georeference
from hsgdet.model.imagery.memory import BLOCK_CACHE_BYTES
from hsgdet.model.imagery.mosaic_dataset import OPEN_DECODER_BYTES, MosaicDataset, Tile
from hsgdet.model.imagery.options import ReadOptions
from hsgdet.model.imagery.orientation import Orientation
from hsgdet.model.imagery.raster import Raster
from hsgdet.model.imagery.scene import Scene
from hsgdet.model.imagery.source import ImageSource, SceneSource
from hsgdet.model.imagery.tiles import (
    Contact,
    TileHeader,
    TilePair,
    classify_contact,
    find_touching_pairs,
    group_tiles,
    identify_crs,
    is_truncated,
)


@dataclass(frozen=True)
class MosaicSource:
    """A `SceneSource` of several tiles. The gaps between them are masked."""

    tiles: tuple[Tile, ...]
    """In row-major order."""
    georeference: Georeference
    acquired_at: datetime | None

    @property
    def name(self) -> str:
        return f"mosaic of {self.tiles[0].source.name} and {len(self.tiles) - 1} more"

    @cached_property
    def digest(self) -> str:
        return combine_digests(sorted(tile.source.digest for tile in self.tiles))

    @cached_property
    def member_digests(self) -> list[str]:
        return [digest for tile in self.tiles for digest in tile.source.member_digests]

    def estimate_decode_bytes(self, max_pixels: int) -> int:
        largest = max(self.tiles, key=lambda tile: tile.decoder_bytes)
        other_decoder_bytes = sum(tile.decoder_bytes for tile in self.tiles) - largest.decoder_bytes
        return (
            largest.source.estimate_decode_bytes(max_pixels)
            + min(other_decoder_bytes, OPEN_DECODER_BYTES)
            + BLOCK_CACHE_BYTES
        )

    @contextmanager
    def open(self, options: ReadOptions, max_pixels: int) -> Iterator[Scene]:
        with (
            configure_gdal(all(tile.source.sidecars for tile in self.tiles)),
            closing(MosaicDataset(self.tiles)) as dataset,
        ):
            size = dataset.width, dataset.height
            check_pixel_limits(*size, max_pixels)
            raster = Raster(dataset, options.band_numbers, self.tiles[0].source.band_names)
            yield Scene(
                raster, size, Orientation(), self.georeference, options.gsd, self.acquired_at
            )

    def find_tile_index(self, box: FloatArray) -> int:
        """Return the index of the first tile that holds the centre of `box`, or the nearest."""
        centre = (box[:2] + box[2:]) / 2
        nearest_points = np.clip(centre, self._bounds[:, :2], self._bounds[:, 2:] - 1e-6)
        return int(np.linalg.norm(nearest_points - centre, axis=1).argmin())

    def locate_box(self, box: FloatArray) -> tuple[ImageSource, FloatArray]:
        tile = self.tiles[self.find_tile_index(box)]
        return tile.source, box - np.array([tile.left, tile.top] * 2)

    @cached_property
    def _bounds(self) -> IntArray:
        return np.array([tile.bounds for tile in self.tiles])


class SearchPlan(NamedTuple):
    scenes: list[SceneSource]
    """Every input file, alone or in one mosaic."""
    headers: list[TileHeader]
    """Those of the files that can be opened."""
    separations: list[str]
    """Why files that touch were not joined: one example of each reason."""

    def project_area(self, area: Area | None) -> shapely.Geometry | None:
        """Return `area` in longitude and latitude. Raises AreaError if it intersects no file."""
        return area.project_onto([header.geometry for header in self.headers]) if area else None


def plan_mosaics(sources: Sequence[ImageSource], max_pixels: int) -> SearchPlan:
    """Join the adjacent tiles among `sources`. An unreadable file stays alone."""
    headers = []
    for source in sources:
        with suppress(ImageError, OSError):
            headers.append(TileHeader.read(source, max_pixels))
    pairs = find_touching_pairs(headers) if len(headers) > 1 else []
    linked = {h for p in pairs if p.contact is Contact.ADJACENT for h in (p.first, p.second)}
    truncated = set(filter(is_truncated, linked))
    pairs = [pair for pair in pairs if truncated.isdisjoint((pair.first, pair.second))]
    separations = list(
        {p.contact: p.describe() for p in pairs if p.contact is not Contact.ADJACENT}.values()
    )
    mosaics_by_source_id: dict[int, SceneSource] = {}
    for group in group_tiles(headers, pairs):
        try:
            if len(group) > 1:
                mosaic = _assemble_mosaic(group, max_pixels)
                mosaics_by_source_id |= {id(header.source): mosaic for header in group}
        except ImageError as error:
            separations.append(f"the tiles around {group[0].source.name} form no mosaic: {error}")
    scenes = (mosaics_by_source_id.get(id(source), source) for source in sources)
    return SearchPlan(list({id(scene): scene for scene in scenes}.values()), headers, separations)


def build_mosaic(sources: Sequence[ImageSource], max_pixels: int) -> SceneSource:
    """Join all of `sources`, or raise an ImageError that says why they are not one scene."""
    if len(sources) == 1:
        return sources[0]
    headers = [TileHeader.read(source, max_pixels) for source in sources]
    for header in headers:
        if not header.georeference:
            raise MosaicError(f"{header.source.name} has no map coordinates, so it is not a tile")
    first, *others = headers
    if len({identify_crs(header.georeference) for header in headers if header.georeference}) > 1:
        raise MosaicError("the files have different CRSs, so they are not tiles of one scene")
    pairs = (TilePair(first, other, classify_contact(first, other)) for other in others)
    for pair in (*pairs, *find_touching_pairs(others)):
        if pair.contact is not Contact.ADJACENT:
            raise MosaicError(f"{pair.describe()}, so they are not tiles of one scene")
    return _assemble_mosaic(headers, max_pixels)


def _assemble_mosaic(headers: Sequence[TileHeader], max_pixels: int) -> MosaicSource:
    origins = [header.locate_on_grid(headers[0]) for header in headers]
    if None in origins:
        raise MosaicError("the files have different pixel grids")
    corner = np.array(origins).min(axis=0)
    tiles = [
        Tile(header.source, left, top, header.width, header.height, header.decoder_bytes)
        for header, (left, top) in zip(headers, (np.array(origins) - corner).tolist(), strict=True)
    ]
    width, height = np.max([tile.bounds[2:] for tile in tiles], axis=0).tolist()
    check_pixel_limits(width, height, max_pixels)
    assert headers[0].georeference
    return MosaicSource(
        tuple(sorted(tiles, key=lambda tile: (tile.top, tile.left))),
        headers[0].georeference.shift_origin(corner),
        min((header.acquired_at for header in headers if header.acquired_at), default=None),
    )
