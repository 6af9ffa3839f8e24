"""Envelopes and areas in longitude and latitude, also across the antimeridian."""

from functools import cache
from typing import NamedTuple

import numpy as np
import shapely
from pyproj import Transformer

from hsgdet.graph_store.vectors import Vector

_LONGITUDE_SHIFTS = (-360, 0, 360)
_EQUAL_AREA_CRS = "EPSG:6933"


class Envelope(NamedTuple):
    """`west` is in [-180, 180), and `east` exceeds 180 across the antimeridian."""

    west: float
    south: float
    east: float
    north: float

    def shift(self, degrees: float) -> "Envelope":
        return self._replace(west=self.west + degrees, east=self.east + degrees)

    def to_bbox(self) -> tuple[float, float, float, float]:
        """As in GeoJSON, where west exceeds east across the antimeridian."""
        return self.west, self.south, self.east - 360 * (self.east > 180), self.north


def wrap_longitudes(longitudes: Vector, centre: Vector | float = 0) -> Vector:
    """Add multiples of 360, so that each is within 180 degrees of `centre`."""
    return longitudes - 360 * np.floor((longitudes - centre + 180) / 360)


def compute_envelopes(footprints: Vector) -> Vector:
    """(n, 4) envelopes of (n, k, 2) corners."""
    x, y = wrap_longitudes(footprints[..., 0], footprints[:, :1, 0]), footprints[..., 1]
    x = x + 360 * (x.min(axis=1, keepdims=True) < -180)
    return np.column_stack([x.min(axis=1), y.min(axis=1), x.max(axis=1), y.max(axis=1)])


def merge_envelopes(envelopes: Vector) -> Envelope | None:
    """Return the narrowest envelope of (n, 4) `envelopes`. Rows with NaN are ignored."""
    envelopes = envelopes[~np.isnan(envelopes).any(axis=1)]
    if not len(envelopes):
        return None
    west, south, east, north = envelopes[envelopes[:, 0].argsort()].T
    reached = np.maximum(np.maximum.accumulate(east), east.max() - 360)
    gaps = np.append(west[0] + 360 - reached[-1], west[1:] - reached[:-1])
    if gaps[first := gaps.argmax()] <= 0:
        return Envelope(-180, float(south.min()), 180, float(north.max()))
    east_limit = reached[first - 1] + 360 * (first > 0)
    return Envelope(*map(float, (west[first], south.min(), east_limit, north.max())))


def compute_geometry_envelope(geometry: shapely.Geometry) -> Envelope | None:
    """The envelope of a geometry that is split at the antimeridian, or None if it is empty."""
    return merge_envelopes(shapely.bounds(shapely.get_parts(geometry)))


def split_at_antimeridian(geometry: shapely.Geometry) -> shapely.Geometry:
    """Move the parts of a polygonal `geometry` that lie beyond ±180 degrees into that range."""
    west, _, east, _ = geometry.bounds
    if not (west < -180 or east > 180):
        return geometry
    world = shapely.box(-180, -90, 180, 90)
    parts = [shapely.affinity.translate(geometry, shift) & world for shift in _LONGITUDE_SHIFTS]
    return shapely.union_all([part for part in parts if part.area > 0])


def measure_area(geometry: shapely.Geometry) -> float:
    """Square metres on the WGS 84 ellipsoid."""
    transform = _get_equal_area_transformer().transform
    return float(shapely.transform(geometry, transform, interleaved=False).area)


@cache
def _get_equal_area_transformer() -> Transformer:
    return Transformer.from_crs("EPSG:4326", _EQUAL_AREA_CRS, always_xy=True)
