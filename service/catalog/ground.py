"""Convert between labels, stored detections and positions on the ground."""

from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import Any

import numpy as np
import shapely
from pyproj import CRS
from rasterio import Affine

from hsgdet.graph_store.catalog.geometry import (
    compute_envelopes,
    split_at_antimeridian,
    wrap_longitudes,
)
from hsgdet.graph_store.catalog.records import (
    DETECTION_DTYPE,
    POLYGON_SCALE,
    SCORE_SCALE,
    StoredImage,
    get_block_ids,
    get_prediction_ids,
)
from hsgdet.graph_store.catalog.tables import ENVELOPE_COLUMNS
from hsgdet.model.arrays import FloatArray, IntArray
from hsgdet.model.imagery.georeference import Georeference
from hsgdet.model.imagery.scene_geometry import SceneGeometry
from hsgdet.service.detection.labelling import LABEL_DTYPE, UNKNOWN

_METRES_PER_DEGREE = 111_195
_MAX_SEGMENT_PIXELS = 512
_SHARED_FIELDS = ("status", "class_id", "subclass_id")
_parse_crs = lru_cache(256)(CRS.from_wkt)


def encode_geometry(geometry: SceneGeometry) -> dict[str, Any]:
    """Return the JSON of `catalog_images.geometry`."""
    georeference = geometry.georeference
    return {
        "width": geometry.width,
        "height": geometry.height,
        "transform": list(georeference.transform)[:6] if georeference else None,
        "crs": georeference.crs.to_wkt() if georeference and georeference.crs else None,
        "stated_gsd": geometry.gsd[0] if geometry.gsd and not geometry.is_georeferenced else None,
    }


def decode_geometry(fields: Mapping[str, Any]) -> SceneGeometry:
    georeference = decode_georeference(fields) if fields["transform"] else None
    return SceneGeometry(fields["width"], fields["height"], georeference, fields["stated_gsd"])


def decode_georeference(fields: Mapping[str, Any]) -> Georeference:
    """For an image that has one. Unlike `decode_geometry`, it does not measure the resolution."""
    crs = _parse_crs(fields["crs"]) if fields["crs"] else None
    return Georeference(Affine(*fields["transform"]), crs)


def encode_labels(labels: np.ndarray, ids: IntArray) -> np.ndarray:
    """Convert a `LABEL_DTYPE` array to `DETECTION_DTYPE`, without the ground columns."""
    detections = np.zeros(len(labels), DETECTION_DTYPE)
    detections["id"], detections["score"] = ids, np.rint(labels["score"] * SCORE_SCALE)
    detections["polygon"] = np.rint(labels["polygon"] * POLYGON_SCALE)
    for name in _SHARED_FIELDS:
        detections[name] = labels[name]
    for name in (*ENVELOPE_COLUMNS, "length_m"):
        detections[name] = np.nan
    return detections


def build_unknown_detection(root_id: int) -> np.void:
    """Return a `DETECTION_DTYPE` element of an unknown object with no score and no position."""
    labels = np.zeros(1, LABEL_DTYPE)
    labels["status"], labels["class_id"] = UNKNOWN, root_id
    return encode_labels(labels, np.zeros(1, int))[0]


def decode_labels(detections: np.ndarray) -> np.ndarray:
    labels = np.zeros(len(detections), LABEL_DTYPE)
    labels["score"], labels["polygon"] = detections["score"] / SCORE_SCALE, get_polygons(detections)
    for name in _SHARED_FIELDS:
        labels[name] = detections[name]
    return labels


def set_ground_columns(detections: np.ndarray, geometry: SceneGeometry) -> None:
    """Set `length_m` and the envelope of each detection, as far as `geometry` allows."""
    polygons = get_polygons(detections)
    if geometry.gsd:
        lengths = np.linalg.norm(geometry.measure_side_vectors(polygons), axis=2)
        detections["length_m"] = lengths.max(axis=1).round(2)
    if (footprints := geometry.to_lon_lat(polygons)) is not None:
        for name, values in zip(ENVELOPE_COLUMNS, compute_envelopes(footprints).T, strict=True):
            detections[name] = values


def get_polygons(detections: np.ndarray) -> FloatArray:
    """(n, 4, 2) corners, in pixels."""
    return detections["polygon"] / POLYGON_SCALE


def select_best_labels(detections: np.ndarray) -> np.ndarray:
    """Return the highest-scoring detection of each prediction."""
    detections = detections[np.argsort(-detections["score"], kind="stable")]
    return detections[np.unique(get_prediction_ids(detections["id"]), return_index=True)[1]]


def group_by_image(
    detections: np.ndarray, images_by_block: Mapping[int, StoredImage]
) -> Iterator[tuple[StoredImage, IntArray]]:
    """Yield each image of `detections`, and the indices of its detections."""
    block_ids, block_indices = np.unique(get_block_ids(detections["id"]), return_inverse=True)
    images = [images_by_block[id_] for id_ in block_ids.tolist()]
    image_ids = np.array([image.id for image in images], int)[block_indices]
    order = np.argsort(image_ids, kind="stable")
    for indices in np.split(order, np.flatnonzero(np.diff(image_ids[order])) + 1):
        if len(indices):
            yield images[block_indices[indices[0]]], indices


def compute_footprints(
    detections: np.ndarray, images_by_block: Mapping[int, StoredImage]
) -> FloatArray:
    """(n, 4, 2) longitudes and latitudes of the corners of georeferenced `detections`."""
    footprints = np.empty((len(detections), 4, 2))
    for image, indices in group_by_image(detections, images_by_block):
        polygons = get_polygons(detections[indices])
        footprints[indices] = decode_georeference(image.geometry).to_lon_lat(polygons)
    return footprints


def project_to_metres(points: FloatArray, origin: FloatArray) -> FloatArray:
    """Project (..., 2) longitudes and latitudes sinusoidally, to metres east and north."""
    east = wrap_longitudes(points[..., 0] - origin[0]) * np.cos(np.radians(points[..., 1]))
    return np.stack([east, points[..., 1] - origin[1]], axis=-1) * _METRES_PER_DEGREE


def unproject_from_metres(points: FloatArray, origin: FloatArray) -> FloatArray:
    """The inverse of `project_to_metres`."""
    latitudes = points[..., 1] / _METRES_PER_DEGREE + origin[1]
    degrees_east = points[..., 0] / _METRES_PER_DEGREE / np.cos(np.radians(latitudes))
    return np.stack([wrap_longitudes(degrees_east + origin[0]), latitudes], axis=-1)


def georeference_area(area: shapely.Geometry, geometry: SceneGeometry) -> shapely.Geometry:
    """Convert a polygonal `area` from the pixels of a georeferenced scene to WGS 84."""
    assert geometry.georeference
    to_lon_lat = geometry.georeference.to_lon_lat
    centre = to_lon_lat(np.array([geometry.width, geometry.height]) / 2)

    def transform_points(points: FloatArray) -> FloatArray:
        converted = to_lon_lat(points)
        converted = np.where(np.isnan(converted), centre, converted)
        return np.column_stack([wrap_longitudes(converted[:, 0], centre[0]), converted[:, 1]])

    converted = shapely.transform(shapely.segmentize(area, _MAX_SEGMENT_PIXELS), transform_points)
    valid = shapely.make_valid(converted, method="structure", keep_collapsed=False)
    return split_at_antimeridian(valid)
