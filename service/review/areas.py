"""Mark an area of an image as wholly labelled for a class."""

import math

import numpy as np

from hsgdet.graph_store.catalog.geometry import compute_envelopes, merge_envelopes
from hsgdet.graph_store.catalog.labelled_areas import (
    LabelledArea,
    insert_labelled_area,
    read_labelled_areas,
)
from hsgdet.graph_store.catalog.records import StoredImage, get_prediction_ids, rows_to_detections
from hsgdet.model.boxes import boxes_to_polygons
from hsgdet.service.catalog.filters import ImageFilters
from hsgdet.service.catalog.ground import decode_geometry, get_polygons, select_best_labels
from hsgdet.service.catalog.view import CatalogView, format_time
from hsgdet.service.review.editing import ReviewEditor, ReviewError
from hsgdet.service.review.schemas import LabelledAreaReply, NewLabelledArea


class UnreviewedDetectionsError(ValueError):
    """The area has detections of the class that are neither accepted nor rejected."""


def mark_labelled_area(editor: ReviewEditor, new: NewLabelledArea) -> LabelledAreaReply:
    """Raises ReviewError, UnknownLabelError and UnreviewedDetectionsError."""
    view, geometry = editor.view, decode_geometry(editor.image.geometry)
    if (class_id := editor.find_class_id(new.label)) == view.vocabulary.root_id:
        raise ReviewError(f"label {new.label!r} names no single class; give a class's name")
    width, height = geometry.width, geometry.height
    x1, y1, x2, y2 = np.clip(new.box or (0, 0, width, height), 0, (width, height) * 2)
    box = math.ceil(x1), math.ceil(y1), math.floor(x2), math.floor(y2)
    if not (box[0] < box[2] and box[1] < box[3]):
        raise ReviewError(f"box covers no pixel of the image, which is {width} x {height} px")
    if len(rows := _find_unreviewed(editor, new.label, class_id, box)):
        if not new.unreviewed:
            raise UnreviewedDetectionsError(
                f"the area has {len(rows):,} unreviewed detections of {new.label!r}, such as "
                f'{rows["id"][0]}; review them, or set unreviewed to "accept" or "reject"'
            )
        editor.write_decisions(rows, class_id, new.unreviewed == "accept")
    corners = geometry.to_lon_lat(boxes_to_polygons(np.array([box], float)))
    envelope = None if corners is None else merge_envelopes(compute_envelopes(corners))
    area = insert_labelled_area(view.reader.connection, editor.image.id, class_id, box, envelope)
    return _describe_area(view, area, editor.image)


def list_areas(view: CatalogView) -> list[LabelledAreaReply]:
    assert view.collection_id
    areas = read_labelled_areas(view.reader.connection, view.collection_id)
    images = view.reader.read_images(list({area.image_id for area in areas}))
    return [_describe_area(view, area, images[area.image_id]) for area in areas]


def _describe_area(view: CatalogView, area: LabelledArea, image: StoredImage) -> LabelledAreaReply:
    [corners] = boxes_to_polygons(np.array([area.box], float))
    footprint = decode_geometry(image.geometry).to_lon_lat(corners)
    return LabelledAreaReply(
        id=area.id,
        image_id=area.image_id,
        label=view.get_reviewed_label(area.class_id),
        box=area.box,
        footprint=None if footprint is None else footprint.tolist(),
        created_at=format_time(area.created_at),
    )


def _find_unreviewed(
    editor: ReviewEditor, label: str, class_id: int, box: tuple[int, int, int, int]
) -> np.ndarray:
    """Return the class's detections that overlap `box`, and that no review decides."""
    view = editor.view
    selection = view.build_selection(ImageFilters(label=[label], image_id=editor.image.id))
    rows = np.concatenate([rows_to_detections([]), *view.reader.iter_detections(selection)])
    polygons = get_polygons(rows := select_best_labels(rows))
    is_overlapping = (polygons.max(axis=1) > box[:2]) & (polygons.min(axis=1) < box[2:])
    reviews = view.read_reviews(rows := rows[is_overlapping.all(axis=1)])
    is_undecided = [
        id_ not in reviews or editor.rules.get_class_decision(reviews[id_], class_id) is None
        for id_ in get_prediction_ids(rows["id"]).tolist()
    ]
    return rows[np.array(is_undecided, bool)]
