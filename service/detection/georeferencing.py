"""Scene summaries, and the ground sizes and coordinates of detections."""

from collections.abc import Sequence

import numpy as np

from hsgdet.model.arrays import FloatArray
from hsgdet.model.boxes import polygons_to_boxes
from hsgdet.model.imagery.scene import Scene
from hsgdet.model.imagery.scene_geometry import SceneGeometry
from hsgdet.model.polygons import compute_spanned_areas
from hsgdet.service.detection.scene_slices import plan_scene_slices
from hsgdet.service.schemas import Detection, ImageSummary, Reading

_DEGREE_DIGITS = 8  # about a millimetre
_MIN_ORIENTED_ASPECT = 1.2
"""Under this ratio of length to width, an object counts as round or square."""


def summarise_scene(scene: Scene, filename: str | None) -> ImageSummary:
    crs = scene.georeference and scene.georeference.crs
    authority = crs.to_authority() if crs else None
    reading = Reading(
        bands=list(scene.raster.bands.colours),
        stretch=scene.raster.stretch,
        mask=scene.raster.mask,
        crs=":".join(authority) if authority else crs.name if crs else None,
        gsd=np.round(scene.gsd, 4).tolist() if scene.gsd else None,
        scale=np.round(scene.scale, 4).tolist(),
        slices=len(plan_scene_slices(scene)),
    )
    return ImageSummary(
        filename=filename,
        width=scene.width,
        height=scene.height,
        warnings=scene.warnings,
        warning_codes=scene.warning_codes,
        reading=reading,
    )


def georeference_detections(detections: list[Detection], scene: SceneGeometry) -> list[Detection]:
    """Set, in place, the size, orientation and coordinate fields that `scene` allows."""
    corners = np.array([detection.polygon for detection in detections]).reshape(-1, 4, 2)
    centres, sides = corners.mean(axis=1), scene.measure_side_vectors(corners)
    lengths = np.linalg.norm(sides, axis=2)
    columns = {
        "size_m": (scene.measure_box_sizes(polygons_to_boxes(corners)), 2),
        "length_m": (lengths.max(axis=1) if scene.gsd else None, 2),
        "width_m": (lengths.min(axis=1) if scene.gsd else None, 2),
        "area_m2": (compute_spanned_areas(sides) if scene.gsd else None, 2),
        "map_centre": (
            scene.georeference.to_map(centres) if scene.georeference else None,
            _DEGREE_DIGITS,
        ),
        "centre": (scene.to_lon_lat(centres), _DEGREE_DIGITS),
        "footprint": (scene.to_lon_lat(corners), _DEGREE_DIGITS),
    }
    values_by_field = {
        name: _to_field_values(values.round(digits))
        for name, (values, digits) in columns.items()
        if values is not None
    }
    values_by_field["orientation_deg"] = _compute_orientations(sides, lengths)
    for detection, *field_values in zip(detections, *values_by_field.values(), strict=True):
        vars(detection).update(zip(values_by_field, field_values, strict=True))
    return detections


def _to_field_values(values: FloatArray) -> Sequence[object]:
    """Convert each row to the type that validation gives: a float, a point or a list of points."""
    if values.ndim == 3:
        return [list(map(tuple, points)) for points in values.tolist()]
    return list(map(tuple, values.tolist())) if values.ndim == 2 else values.tolist()


def _compute_orientations(sides: FloatArray, lengths: FloatArray) -> list[float | None]:
    """The azimuth of the longer of each (2, 2) pair of east and north vectors, in [0, 180)."""
    east, north = sides[np.arange(len(sides)), lengths.argmax(axis=1)].T
    degrees = (np.degrees(np.arctan2(east, north)) % 180).round(1) % 180
    is_elongated = lengths.max(axis=1) > _MIN_ORIENTED_ASPECT * lengths.min(axis=1)
    return np.where(is_elongated, degrees, np.array(None)).tolist()
