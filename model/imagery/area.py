"""An area of interest, from bounds or a vector file."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import shapely
from pyproj import CRS
from rasterio import Affine
from shapely import affinity

from hsgdet.model.arrays import FloatArray
from hsgdet.model.imagery.errors import AreaError
from hsgdet.model.imagery.georeference import Georeference
from hsgdet.model.imagery.scene_geometry import SceneGeometry

_WORLD = shapely.box(-180, -90, 180, 90)
_WORLD_TWICE = shapely.box(-360, -90, 360, 90)
_WGS84 = CRS(4326)
_OUTLINE_POINT_COUNT = 64


def footprint_to_geometry(corners: FloatArray) -> shapely.Geometry:
    """From (n, 2) longitudes and latitudes; in two parts if it crosses the antimeridian."""
    ring = np.array(corners, dtype=np.float64)
    if np.ptp(ring[:, 0]) <= 180:
        return shapely.Polygon(ring)
    ring[:, 0] %= 360
    polygon = shapely.Polygon(ring)
    parts = [polygon & _WORLD, affinity.translate(polygon, -360) & _WORLD]
    return shapely.union_all([part for part in parts if part.area > 0])


def footprints_to_geometries(footprints: FloatArray) -> np.ndarray:
    """`footprint_to_geometry` for each of (count, n, 2) `footprints`."""
    geometries = shapely.polygons(footprints)
    for row in np.flatnonzero(np.ptp(footprints[..., 0], axis=1) > 180):
        geometries[row] = footprint_to_geometry(footprints[row])
    return np.asarray(geometries)


@dataclass(frozen=True)
class Area:
    geometry: shapely.Geometry
    crs: CRS | None
    """None for map coordinates that state no CRS, which are taken to be in the images' own."""

    def project_onto(self, images: Sequence[SceneGeometry]) -> shapely.Geometry:
        """Return the area in longitude and latitude.

        Raises:
            AreaError: it intersects none of the georeferenced `images`.
        """
        georeferenced = [image for image in images if image.is_georeferenced]
        footprints = [_compute_footprint(image) for image in georeferenced]
        crs = self.crs
        if crs is None and georeferenced and georeferenced[0].georeference:
            crs = georeferenced[0].georeference.crs
        area = _project_to_lon_lat(self.geometry, crs or _WGS84)
        shapely.prepare(area)
        if footprints and not shapely.intersects(area, footprints).any():
            raise AreaError(
                "the area intersects no image. As west,south,east,north, the area is "
                f"{_format_bounds(area if self.crs else self.geometry)} and the images are at "
                f"{_format_bounds(footprints)}; longitude comes first"
            )
        return area


def parse_area(text: str) -> Area:
    """Parse `west,south,east,north`, or read the polygons of a vector file. Raises AreaError."""
    area = _read_area_file(Path(text)) if Path(text).exists() else _parse_bounds(text)
    if not area.geometry.area > 0:
        raise AreaError(f"the area {text} holds no polygon")
    return area


def _parse_bounds(text: str) -> Area:
    try:
        west, south, east, north = bounds = list(map(float, text.split(",")))
        if not np.isfinite(bounds).all():
            raise ValueError
    except ValueError as error:
        raise AreaError(f"{text} is neither a file nor west,south,east,north") from error
    box = shapely.box(west, south, east, north)
    if not _WORLD.covers(box):
        return Area(box, None)
    spans = [(west, east)] if west <= east else [(west, 180), (-180, east)]
    return Area(shapely.union_all([shapely.box(a, south, b, north) for a, b in spans]), _WGS84)


def _read_area_file(path: Path) -> Area:
    import pyogrio  # deferred: it loads a second GDAL

    layers = []
    try:
        for name, geometry_type in pyogrio.list_layers(path):
            if geometry_type is not None:
                metadata, _, shapes, _ = pyogrio.raw.read(path, name, columns=[], force_2d=True)
                layers.append(_build_layer_area(shapes, metadata["crs"]))
    except (RuntimeError, shapely.errors.ShapelyError) as error:
        raise AreaError(
            f"{path} is not a readable GeoJSON, Shapefile, KML or GeoPackage file"
        ) from error
    layers = [layer for layer in layers if not layer.geometry.is_empty]
    if all(layer.crs for layer in layers):
        parts = [_project_to_lon_lat(layer.geometry, layer.crs) for layer in layers if layer.crs]
        return Area(shapely.union_all(parts), _WGS84)
    return Area(shapely.union_all([layer.geometry for layer in layers]), None)


def _build_layer_area(wkb_shapes: FloatArray, crs_text: str | None) -> Area:
    """GDAL reports WGS 84 for any GeoJSON with no `crs` member, even one in metres."""
    shapes = shapely.make_valid(shapely.from_wkb(wkb_shapes, on_invalid="fix"))
    geometry = shapely.union_all(_list_polygons(shapes))
    crs = CRS(crs_text) if crs_text else None
    if crs and (crs.is_projected or (crs.is_geographic and _WORLD_TWICE.covers(geometry))):
        return Area(geometry, crs)
    return Area(geometry, _WGS84 if _WORLD.covers(geometry) else None)


def _list_polygons(shapes: object) -> list[shapely.Polygon]:
    """Flatten collections, and drop points and lines."""
    parts = shapely.get_parts(shapely.get_parts(shapes))
    return [part for part in parts if isinstance(part, shapely.Polygon) and part.area > 0]


def _project_to_lon_lat(geometry: shapely.Geometry, crs: CRS) -> shapely.Geometry:
    if crs.equals(_WGS84, ignore_axis_order=True) and _WORLD.covers(geometry):
        return geometry
    to_lon_lat = Georeference(Affine.identity(), crs).to_lon_lat
    parts = []
    for polygon in _list_polygons(geometry):
        dense = shapely.segmentize(polygon, polygon.length / _OUTLINE_POINT_COUNT)
        rings = [to_lon_lat(shapely.get_coordinates(ring)) for ring in shapely.get_rings(dense)]
        if all(np.isfinite(ring).all() for ring in rings):
            shell, *holes = (shapely.make_valid(footprint_to_geometry(ring)) for ring in rings)
            parts.append(shell - shapely.union_all(holes))
    return shapely.union_all(parts)


def _compute_footprint(image: SceneGeometry) -> shapely.Geometry:
    assert image.georeference and image.georeference.crs
    outline = shapely.box(0, 0, image.width, image.height)
    on_map = shapely.transform(outline, image.georeference.to_map)
    return _project_to_lon_lat(on_map, image.georeference.crs)


def _format_bounds(geometries: object) -> str:
    return ",".join(f"{round(value, 6):.12g}" for value in shapely.total_bounds(geometries))
