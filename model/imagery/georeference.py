"""Convert pixels to map coordinates, in float64. All lengths are geodesic."""

from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np
from pyproj import CRS, Geod, Transformer
from pyproj.exceptions import ProjError
from rasterio import Affine

from hsgdet.model.arrays import FloatArray
from hsgdet.model.boxes import boxes_to_polygons
from hsgdet.model.polygons import compute_edge_midpoints

_ELLIPSOID = Geod(ellps="WGS84")


def compute_geodesic_distance(start: FloatArray, end: FloatArray) -> FloatArray:
    """Metres between (..., 2) longitudes and latitudes."""
    return np.asarray(_ELLIPSOID.inv(start[..., 0], start[..., 1], end[..., 0], end[..., 1])[2])


@lru_cache(maxsize=64)
def _build_wgs84_transformer(crs_definition: str) -> Transformer | None:
    try:
        return Transformer.from_crs(crs_definition, "EPSG:4326", always_xy=True)
    except ProjError:  # a local engineering CRS, or a non-Earth CRS
        return None


@dataclass(frozen=True)
class Georeference:
    transform: Affine
    crs: CRS | None

    @cached_property
    def _to_wgs84(self) -> Transformer | None:
        return None if self.crs is None else _build_wgs84_transformer(self.crs.srs)

    def to_map(self, points: FloatArray) -> FloatArray:
        """(..., 2) pixels to the file's own coordinates."""
        matrix = np.array(self.transform).reshape(3, 3)
        return points @ matrix[:2, :2].T + matrix[:2, 2]

    def to_pixels(self, points: FloatArray) -> FloatArray:
        """The inverse of `to_map`."""
        matrix = np.array(self.transform).reshape(3, 3)
        return (points - matrix[:2, 2]) @ np.linalg.inv(matrix[:2, :2]).T

    def shift_origin(self, pixel: FloatArray) -> "Georeference":
        """Return the georeference of an image whose top left corner is at `pixel`."""
        a, b, _, d, e, _ = self.transform[:6]
        x, y = self.to_map(pixel).tolist()
        return Georeference(Affine(a, b, x, d, e, y), self.crs)

    def to_lon_lat(self, points: FloatArray) -> FloatArray:
        """Convert (..., 2) pixels to WGS 84; NaN where a point has no valid position."""
        if self._to_wgs84 is None:
            return np.full(points.shape, np.nan)
        mapped = self.to_map(points)
        lon, lat = map(np.asarray, self._to_wgs84.transform(mapped[..., 0], mapped[..., 1]))
        is_valid = (np.abs(lon) <= 360) & (np.abs(lat) <= 90)
        lon = (np.where(is_valid, lon, np.nan) + 180) % 360 - 180
        return np.stack([lon, np.where(is_valid, lat, np.nan)], axis=-1)

    def lon_lat_to_pixels(self, points: FloatArray) -> FloatArray:
        """The inverse of `to_lon_lat`, for a CRS on Earth."""
        assert self._to_wgs84
        mapped = self._to_wgs84.transform(points[..., 0], points[..., 1], direction="INVERSE")
        return self.to_pixels(np.stack(mapped, axis=-1))

    def measure_box_sizes(self, boxes: FloatArray) -> FloatArray:
        """Return each box's width and height in metres, (n, 2)."""
        corners = self.to_lon_lat(boxes_to_polygons(boxes.astype(np.float64)))
        return compute_geodesic_distance(corners[:, [0, 0]], corners[:, [1, 3]])

    def measure_side_vectors(self, polygons: FloatArray) -> FloatArray:
        """`compute_side_vectors` of (n, 4, 2) pixel polygons, in metres east and true north."""
        midpoints = self.to_lon_lat(compute_edge_midpoints(polygons))
        start, end = midpoints[:, :2], midpoints[:, 2:]
        azimuths, _, lengths = _ELLIPSOID.inv(
            start[..., 0], start[..., 1], end[..., 0], end[..., 1]
        )
        angles = np.radians(azimuths)
        return np.stack([lengths * np.sin(angles), lengths * np.cos(angles)], axis=-1)
