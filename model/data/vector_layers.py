"""Reader for polygon layers (GeoJSON, GeoPackage, Shapefile) over georeferenced images."""

import logging
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pyogrio
import rasterio
import shapely
from numpy.typing import NDArray
from pyogrio.errors import DataLayerError, DataSourceError
from pyproj import CRS, Transformer
from pyproj.exceptions import ProjError
from rasterio.errors import RasterioIOError

from hsgdet.model.data.file_index import FileIndex
from hsgdet.model.data.images import DataError, Label, LabelledImage
from hsgdet.model.data.parsing import build_label, read_json
from hsgdet.model.data.splits import Selection, assign_splits, choose_split, find_split_in_words
from hsgdet.model.imagery.decoding import open_scene
from hsgdet.model.imagery.errors import ImageError

_CLASS_FIELDS = ("label", "class", "class_name", "classname", "category", "type", "name")
_MIN_RECTANGLE_FILL = 0.85  # a disc fills 0.79 of its rectangle
_MIN_UPRIGHT_FILL = 0.95
log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class _Layer:
    file: Path
    name: str
    crs: CRS
    polygons: NDArray[Any]
    labels: list[str]
    _trees: dict[CRS, shapely.STRtree] = field(default_factory=dict)

    def project(self, crs: CRS) -> shapely.STRtree:
        """Return an index of `polygons` in `crs`. Those outside its domain are None."""
        if crs not in self._trees:
            try:
                transformer = Transformer.from_crs(self.crs, crs, always_xy=True)
            except ProjError as error:
                raise DataError(
                    f"{self.file}: its CRS, {self.crs.name}, cannot be converted to {crs.name}"
                ) from error
            polygons = shapely.transform(self.polygons, transformer.transform, interleaved=False)
            polygons[~np.isfinite(shapely.bounds(polygons)).all(axis=1)] = None
            self._trees[crs] = shapely.STRtree(polygons)
        return self._trees[crs]


@dataclass(frozen=True)
class _Footprint:
    crs: CRS
    polygon: shapely.Polygon
    to_pixels: tuple[float, ...]
    """Shapely's affine coefficients."""


def read_vector_set(index: FileIndex, files: list[Path], requested: str) -> Selection:
    """An image's split is that of its directory, or else that of the layers that overlap it."""
    rasters = list(filter(_is_raster_geopackage, index.select_files(".gpkg")))
    files = [file for file in files if file not in rasters or _has_layers(file)]
    layers = [layer for file in files for layer in _read_layers(file)]
    paths = sorted([*index.images, *rasters])
    if not (layers and paths):
        raise DataError(f"{index.directory} needs both images and a layer of polygons")
    names = {
        layer: (*index.directory_names[layer.file], layer.file.stem, layer.name) for layer in layers
    }
    # With one file for each image, a stem is not a split, and a file labels no other image.
    stems = {layer.file.stem.lower() for layer in layers}
    is_paired = len(stems) > 1 and stems <= {path.stem.lower() for path in paths}
    layer_splits = assign_splits(
        {layer: parts[:-2] if is_paired else parts for layer, parts in names.items()}, requested
    )
    classes = {name for layer in layers for name in layer.labels}
    images, splits, uncovered = [], {}, []
    for path in paths:
        footprint, split = _read_footprint(path), index.splits[path]
        labels = {
            layer: list(_project_labels(layer, footprint))
            for layer in layers
            if (not split or layer_splits[layer] in (None, split))
            and (not is_paired or layer.file.stem.lower() == path.stem.lower())
        }
        found = {split, *(layer_splits[layer] for layer, rows in labels.items() if rows)} - {None}
        if len(found) > 1:
            raise DataError(
                f"{path} has labels of the splits {' and '.join(sorted(map(str, found)))}; "
                "give each split its own images"
            )
        if not any(is_paired or _covers_image(layer, footprint) for layer in labels):
            uncovered.append(path)
            continue
        splits[path] = next(iter(found), None)
        rows = [label for layer_labels in labels.values() for label in layer_labels]
        images.append(LabelledImage.from_labels(path, rows, classes))
    if not any(image.labels for image in images):
        raise DataError(_describe_extents(layers[0], paths[0]))
    if uncovered:
        log.warning(
            "skipped %d images outside the labelled extent, such as %s",
            len(uncovered),
            uncovered[0],
        )
    split = choose_split(splits.values(), requested, index.directory)
    return Selection([image for image in images if splits[image.path] == split], bool(split))


def _is_raster_geopackage(file: Path) -> bool:
    try:
        with rasterio.open(file, driver="GPKG"):
            return True
    except RasterioIOError:
        return False


def _has_layers(geopackage: Path) -> bool:
    try:
        return len(pyogrio.list_layers(geopackage)) > 0
    except DataSourceError:
        return False


def _check_geojson(file: Path) -> None:
    """GDAL's syntax errors have no line number, and it skips a feature of another `type`."""
    document = read_json(file)
    features = document.get("features") if isinstance(document, dict) else None
    for number, feature in enumerate(features if isinstance(features, list) else [], 1):
        if not (isinstance(feature, dict) and feature.get("type") == "Feature"):
            raise DataError(f"{file}, feature {number}: its 'type' must be \"Feature\"")


def _read_layers(file: Path) -> Iterator[_Layer]:
    if file.suffix.lower().endswith("json"):
        _check_geojson(file)
    try:
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
            tables = {
                name: pyogrio.raw.read(file, layer=name, force_2d=True)
                for name, geometry_type in pyogrio.list_layers(file)
                if geometry_type
            }
    except (DataSourceError, DataLayerError, UnicodeDecodeError) as error:
        raise DataError(
            f"{file} is not a GeoJSON FeatureCollection, a GeoPackage or a complete Shapefile"
        ) from error
    for name, (metadata, _, geometries, columns) in tables.items():
        location = f"{file}, layer {name!r}" if len(tables) > 1 else str(file)
        if not metadata["crs"]:
            raise DataError(f"{location}: it has no CRS; assign one and save it again")
        with np.errstate(invalid="ignore"):
            polygons = shapely.from_wkb(geometries, on_invalid="fix")
        polygons[~np.isfinite(shapely.bounds(polygons)).all(axis=1)] = None
        for number, polygon in enumerate(polygons, 1):
            if polygon is None or "Polygon" not in polygon.geom_type:
                found = f"a {polygon.geom_type}" if polygon else "a missing or invalid geometry"
                raise DataError(f"{location}, feature {number}: expected a polygon, not {found}")
        fields = dict(zip((f.strip().lower() for f in metadata["fields"]), columns, strict=True))
        labels = _read_class_names(fields, name, len(polygons), location)
        yield _Layer(file, name, CRS(metadata["crs"]), polygons, labels)


def _read_class_names(
    fields: dict[str, NDArray[Any]], layer_name: str, count: int, location: str
) -> list[str]:
    """Read the class field, or else the only text field. With none, the layer is the class."""
    text_fields = [k for k, column in fields.items() if column.dtype == object and k != "id"]
    named = sorted((k for k in _CLASS_FIELDS if k in fields), key=lambda k: k not in text_fields)
    if not named and (
        len(text_fields) > 1 or (not text_fields and count and find_split_in_words(layer_name))
    ):
        found = ", ".join(fields) or "none"
        raise DataError(f"{location}: name the class field 'label'; its fields are: {found}")
    if not (keys := named or text_fields):
        log.info("%s has no class field, so its features are read as %r", location, layer_name)
        return [layer_name] * count
    names = [
        "" if value is None or value != value else str(value).strip()
        for value in fields[keys[0]].tolist()
    ]
    if "" in names:
        raise DataError(f"{location}, feature {names.index('') + 1}: it has no '{keys[0]}'")
    return names


def _read_footprint(path: Path) -> _Footprint:
    try:
        with open_scene(path) as scene:
            georeference, extent = scene.georeference, shapely.box(0, 0, scene.width, scene.height)
    except ImageError as error:
        raise DataError(f"cannot read image: {error}") from error
    if not (georeference and georeference.crs):
        raise DataError(f"{path} has no georeference with a CRS, which labels on a map need")
    polygon = shapely.affinity.affine_transform(extent, georeference.transform.to_shapely())
    return _Footprint(georeference.crs, polygon, (~georeference.transform).to_shapely())


def _covers_image(layer: _Layer, footprint: _Footprint) -> bool:
    """Whether the layer's extent meets the image, which then counts as labelled."""
    tree = layer.project(footprint.crs)
    has_polygons = len(tree) > 0
    return has_polygons and footprint.polygon.intersects(
        shapely.box(*shapely.total_bounds(tree.geometries))
    )


def _project_labels(layer: _Layer, footprint: _Footprint) -> Iterator[Label]:
    tree = layer.project(footprint.crs)
    for row in sorted(tree.query(footprint.polygon, "intersects")):
        polygon = shapely.affinity.affine_transform(tree.geometries[row], footprint.to_pixels)
        parts = shapely.get_parts(polygon)
        if len(parts) > 1:  # Touching parts are one object that was cut at the antimeridian.
            grown = shapely.union_all(shapely.buffer(parts, 0.01, join_style="mitre"))
            parts = shapely.get_parts(grown)
        for part in parts:
            yield _fit_label(layer.labels[row], part, f"{layer.file}, feature {row + 1}")


def _fit_label(name: str, polygon: shapely.Polygon, location: str) -> Label:
    """Return an oriented box for a rotated, near-rectangular outline, and else the envelope."""
    hull = polygon.convex_hull
    is_quadrilateral = shapely.get_num_coordinates(hull) == 5
    outline = hull if is_quadrilateral else shapely.oriented_envelope(hull)
    is_rectangular = hull.area > _MIN_RECTANGLE_FILL * outline.area
    if is_rectangular and outline.area < _MIN_UPRIGHT_FILL * hull.envelope.area:
        return build_label(name, shapely.get_coordinates(outline).ravel().tolist(), location)
    return build_label(name, hull.bounds, location)


def _describe_extents(layer: _Layer, image: Path) -> str:
    def format_bounds(geometry: object, crs: CRS) -> str:
        return ", ".join(f"{v:.8g}" for v in shapely.total_bounds(geometry)) + f" in {crs.name}"

    if not layer.labels:
        return f"{layer.file} holds no features"
    footprint = _read_footprint(image)
    return (
        f"no label lies on an image: {layer.file} spans {format_bounds(layer.polygons, layer.crs)}"
        f", and {image} spans {format_bounds(footprint.polygon, footprint.crs)}; check the "
        "layer's CRS, and that longitude comes before latitude"
    )
