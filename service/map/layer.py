"""A layer: the detections that the map draws. Its downloads are selected from the same arrays."""

import hashlib
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import compress
from typing import Any, get_args

import numpy as np
from pydantic import Field

from hsgdet.graph_store.catalog.counting import count_detections
from hsgdet.model.arrays import BoolArray, FloatArray, IntArray
from hsgdet.service.catalog.changes import ChangeFilters, ComparisonError, compare_dates
from hsgdet.service.catalog.downloads import build_report
from hsgdet.service.catalog.filters import ImageFilters, IntervalText, ObjectFilters
from hsgdet.service.catalog.ground import compute_footprints, get_polygons, group_by_image
from hsgdet.service.catalog.schemas import (
    CHANGE_COLUMNS,
    ChangedDetection,
    ChangeKind,
    StoredDetection,
)
from hsgdet.service.catalog.view import CatalogView
from hsgdet.service.detection.labelling import UNKNOWN
from hsgdet.service.map.world import WORLD_PIXELS, project_to_world
from hsgdet.service.output.report import Report

MAX_LAYER_SIZE = 200_000
UNITS_PER_WORLD = 2**32
"""Corners are integers, so that the page and a download compare them with a window alike."""
CHANGE_KINDS: tuple[ChangeKind, ...] = get_args(ChangeKind)
_ROWS_PER_BATCH = 4096


class LayerFilters(ImageFilters):
    """With `image_id`, the layer is in that image's pixels. Otherwise it is in Web Mercator."""

    undated: bool = Field(False, description="Select only the images that have no time")
    before: IntervalText | None = Field(None, description="Compare this date with `datetime`")
    centre_longitude: float = Field(0, ge=-540, le=540)


@dataclass(frozen=True)
class Layer:
    """Each array has an element for each detection. All are empty over `MAX_LAYER_SIZE`."""

    total: int
    ids: IntArray
    class_ids: IntArray
    """0 for an unknown object."""
    corners: IntArray
    """(n, 4, 2), in units of 1 / UNITS_PER_WORLD."""
    rows: np.ndarray | None = None
    changes: list[ChangedDetection] | None = None

    @property
    def change_indices(self) -> IntArray:
        return np.array([CHANGE_KINDS.index(d.change) for d in self.changes or ()], np.int64)

    def compute_digest(self) -> str:
        arrays = self.ids, self.class_ids, self.corners, self.change_indices
        return hashlib.sha256(b"".join(array.tobytes() for array in arrays)).hexdigest()[:32]

    def mark_visible(
        self,
        hidden_class_ids: Collection[int],
        hidden_changes: Collection[ChangeKind],
        window: list[int],
    ) -> BoolArray:
        """Mark those that are not hidden, and whose envelope meets `window`: x1, y1, x2, y2."""
        is_visible = ~np.isin(self.class_ids, list(hidden_class_ids))
        if self.changes is not None:
            is_visible &= np.array([d.change not in hidden_changes for d in self.changes], bool)
        if window:
            is_visible &= (self.corners.max(axis=1) >= window[:2]).all(axis=1)
            is_visible &= (self.corners.min(axis=1) <= window[2:]).all(axis=1)
        return is_visible


def read_layer(view: CatalogView, filters: LayerFilters) -> Layer:
    """Raises ComparisonError and UnknownLabelError."""
    if filters.before:
        return _read_change_layer(view, filters)
    selection, is_in_pixels = view.build_selection(filters), filters.image_id is not None
    image_ids = {
        image.id
        for image in view.reader.read_coverage(selection)
        if (is_in_pixels or image.west is not None) and not (filters.undated and image.acquired_on)
    }
    counts = count_detections(view.reader, selection, by_image=True)
    total = sum(count for key, count in counts.items() if key.image_id in image_ids)
    rows = view.reader.read_in_images(selection, image_ids if total <= MAX_LAYER_SIZE else ())
    if is_in_pixels:
        corners: FloatArray = get_polygons(rows) / WORLD_PIXELS
    else:
        footprints = compute_footprints(rows, view.reader.read_detection_images(rows))
        corners = project_to_world(footprints, filters.centre_longitude)
    resolved = view.resolve_classes(rows)
    class_ids = np.where(resolved["status"] == UNKNOWN, 0, resolved["class_id"])
    return Layer(total, rows["id"], class_ids, _to_units(corners), rows=rows)


def describe_layer(view: CatalogView, layer: Layer) -> dict[str, Any]:
    """Return the layer as JSON columns. `corners` are relative to `origin`, to be short."""
    origin = layer.corners[0, 0] if len(layer.ids) else np.zeros(2, int)
    class_ids = np.unique(layer.class_ids).tolist()
    return {
        "total": layer.total,
        "digest": layer.compute_digest(),
        "labels": {
            id_: view.vocabulary.classes[id_].name if id_ else "unknown" for id_ in class_ids
        },
        "ids": layer.ids.tolist(),
        "class_ids": layer.class_ids.tolist(),
        "changes": None if layer.changes is None else layer.change_indices.tolist(),
        "origin": origin.tolist(),
        "corners": (layer.corners - origin).ravel().tolist(),
        **view.reply_fields,
    }


def build_layer_report(view: CatalogView, layer: Layer, is_selected: BoolArray) -> Report:
    """The report reads its detections lazily, so `view` must stay open until it is written."""
    if layer.rows is None:
        changes_by_image = defaultdict(list)
        for detection in compress(layer.changes or (), is_selected):
            changes_by_image[detection.image_id].append(detection)
        return build_report(view, changes_by_image, CHANGE_COLUMNS)

    def iter_detections(image_rows: np.ndarray) -> Iterator[StoredDetection]:
        for start in range(0, len(image_rows), _ROWS_PER_BATCH):
            yield from view.build_detections(image_rows[start : start + _ROWS_PER_BATCH])

    rows = layer.rows[is_selected]
    groups = group_by_image(rows, view.reader.read_detection_images(rows))
    return build_report(view, {image.id: iter_detections(rows[i]) for image, i in groups})


def _read_change_layer(view: CatalogView, filters: LayerFilters) -> Layer:
    if not filters.datetime or filters.undated or filters.image_id:
        raise ComparisonError("`before` needs `datetime`, and excludes `undated` and `image_id`")
    shared = filters.model_dump(include={"before", *ObjectFilters.model_fields})
    reply = compare_dates(view, ChangeFilters(after=filters.datetime, **shared))
    changes = [*reply.unchanged, *reply.disappeared, *reply.appeared]
    footprints = np.array([detection.footprint for detection in changes], float).reshape(-1, 4, 2)
    return Layer(
        len(changes),
        np.array([detection.id for detection in changes], np.int64),
        np.array([detection.class_id or 0 for detection in changes], np.int64),
        _to_units(project_to_world(footprints, filters.centre_longitude)),
        changes=changes,
    )


def _to_units(world_points: FloatArray) -> IntArray:
    return np.rint(np.nan_to_num(world_points) * UNITS_PER_WORLD).astype(np.int64)
