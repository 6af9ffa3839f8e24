"""Find the predictions that overlapping images of one date have of the same object."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import shapely

from hsgdet.graph_store.catalog.records import (
    SCORE_SCALE,
    ImageDescription,
    StoredImage,
    compute_total_envelope,
    get_prediction_ids,
    reveal_scores,
)
from hsgdet.graph_store.catalog.writing import CollectionTransaction
from hsgdet.model.arrays import BoolArray, FloatArray, IntArray
from hsgdet.model.boxes import boxes_to_polygons, polygons_to_boxes
from hsgdet.model.imagery.scene_geometry import SceneGeometry
from hsgdet.model.polygons import find_overlaps
from hsgdet.service.catalog.ground import (
    decode_geometry,
    get_polygons,
    group_by_image,
    project_to_metres,
    select_best_labels,
)
from hsgdet.service.catalog.registration import (
    DEFAULT_TOLERANCE_METRES,
    find_mode,
    find_nearby_pairs,
)
from hsgdet.service.detection.labelling import UNKNOWN
from hsgdet.service.options import DEFAULT_MIN_SCORE

_SAME_CLASS_IOU = 0.2
_ANY_CLASS_IOU = 0.45
_FRAGMENT_COVERAGE = 0.5
_MIN_REGISTRATION_GAIN = 3
_BORDER_PIXELS = 3


class _Objects(NamedTuple):
    """One element for each prediction of one image."""

    ids: IntArray
    polygons: FloatArray
    """In metres from a common origin."""
    outline: shapely.Geometry
    """Of the whole image, in the same coordinates."""
    class_ids: IntArray
    """0 for an unknown object."""
    is_cut: BoolArray
    is_returned: BoolArray
    ranks: list[tuple[float, ...]]
    """Of two predictions of one object, that of the higher rank is counted."""


def link_overlapping_detections(
    transaction: CollectionTransaction,
    image_id: int,
    image: ImageDescription | StoredImage,
    new_detections: np.ndarray,
) -> dict[int, int]:
    """Link new detections to their objects in the other images of their date. Returns the links."""
    if not (envelope := compute_total_envelope(new_detections)):
        return {}
    neighbours, images = transaction.read_neighbours(image.acquired_on, image_id, envelope)
    if not len(neighbours):
        return {}
    # A rejected detection pairs by the model's score, so that the rejection reaches its duplicate.
    new_detections, neighbours = reveal_scores(new_detections), reveal_scores(neighbours)
    links = find_duplicates(new_detections, decode_geometry(image.geometry), neighbours, images)
    transaction.link_duplicates(links)
    return links


def find_duplicates(
    new_detections: np.ndarray,
    geometry: SceneGeometry,
    neighbours: np.ndarray,
    images_by_block: Mapping[int, StoredImage],
) -> dict[int, int]:
    """Return the id of each duplicate prediction's original.

    The stored prediction stays the original unless the new one is better in kind: returned by
    default, labelled, or whole. Each prediction pairs with at most one of every other image.
    """
    origin = np.nanmin([new_detections["west"], new_detections["south"]], axis=1)
    new = _build_objects(new_detections, geometry, origin)
    candidates: dict[int, list[tuple[tuple[float, ...], int]]] = {}
    for image, indices in group_by_image(neighbours, images_by_block):
        stored = _build_objects(neighbours[indices], decode_geometry(image.geometry), origin)
        for first, second in _register_and_pair(new, stored):
            candidates.setdefault(first, []).append((stored.ranks[second], int(stored.ids[second])))
    originals_by_duplicate: dict[int, int] = {}
    for index, matches in candidates.items():
        # max returns the first of equal ranks, which is a stored one.
        members = [*matches, (new.ranks[index], int(new.ids[index]))]
        _, original_id = max(members, key=lambda member: member[0])
        originals_by_duplicate |= {id_: original_id for _, id_ in members if id_ != original_id}
    return originals_by_duplicate


def _build_objects(detections: np.ndarray, geometry: SceneGeometry, origin: FloatArray) -> _Objects:
    detections = select_best_labels(detections[~np.isnan(detections["west"])])
    boxes = polygons_to_boxes(polygons := get_polygons(detections))
    margins = np.hstack([boxes[:, :2], (geometry.width, geometry.height) - boxes[:, 2:]])
    is_cut = margins.min(axis=1) < _BORDER_PIXELS
    scores, is_labelled = detections["score"] / SCORE_SCALE, detections["status"] != UNKNOWN
    is_returned = scores >= DEFAULT_MIN_SCORE
    ranks = np.column_stack(
        [np.minimum(scores, DEFAULT_MIN_SCORE), is_returned & is_labelled, is_returned & ~is_cut]
    )
    corners = boxes_to_polygons(np.array([[0, 0, geometry.width, geometry.height]]))[0]
    assert geometry.georeference
    return _Objects(
        get_prediction_ids(detections["id"]),
        project_to_metres(geometry.georeference.to_lon_lat(polygons), origin),
        shapely.Polygon(project_to_metres(geometry.georeference.to_lon_lat(corners), origin)),
        np.where(is_labelled, detections["class_id"], 0),
        is_cut,
        is_returned,
        list(map(tuple, ranks.tolist())),
    )


def _register_and_pair(new: _Objects, stored: _Objects) -> list[tuple[int, int]]:
    """Correct an offset between the images, if that pairs more of the objects in their overlap."""
    pairs = _pair_objects(new, stored)
    new_centres, stored_centres = new.polygons.mean(axis=1), stored.polygons.mean(axis=1)
    is_new_shared = new.is_returned & shapely.contains_xy(stored.outline, new_centres)
    is_stored_shared = stored.is_returned & shapely.contains_xy(new.outline, stored_centres)
    firsts, seconds = np.flatnonzero(is_new_shared), np.flatnonzero(is_stored_shared)

    def count_shared(pairs: list[tuple[int, int]]) -> int:
        return sum(is_new_shared[first] and is_stored_shared[second] for first, second in pairs)

    required_count = count_shared(pairs) + _MIN_REGISTRATION_GAIN
    if min(len(firsts), len(seconds)) < required_count:
        return pairs
    near = find_nearby_pairs(new_centres[firsts], stored_centres[seconds], DEFAULT_TOLERANCE_METRES)
    first, second = firsts[near[0]], seconds[near[1]]
    displacements = stored_centres[second] - new_centres[first]
    displacements = displacements[new.class_ids[first] == stored.class_ids[second]]
    offset, _ = find_mode(displacements, np.ones(len(displacements)))
    registered = _pair_objects(new._replace(polygons=new.polygons + offset), stored)
    return registered if count_shared(registered) >= required_count else pairs


def _pair_objects(new: _Objects, stored: _Objects) -> list[tuple[int, int]]:
    """Pair greedily by IoU, starting with objects that both images return by default."""
    pairs = find_overlaps(new.polygons, stored.polygons, _SAME_CLASS_IOU)
    first, second = pairs.first, pairs.second
    is_same_class = new.class_ids[first] == stored.class_ids[second]
    is_match = pairs.iou > np.where(is_same_class, _SAME_CLASS_IOU, _ANY_CLASS_IOU)
    for fragments, rows, coverage in (
        (new, first, pairs.first_coverage),
        (stored, second, pairs.second_coverage),
    ):
        # A fragment is often too small to be classified.
        is_compatible = is_same_class | (fragments.class_ids[rows] == 0)
        is_match |= fragments.is_cut[rows] & is_compatible & (coverage > _FRAGMENT_COVERAGE)
    priorities = pairs.iou + (new.is_returned[first] & stored.is_returned[second])
    # An adapter's row and the base network's can both be on one object, with different labels.
    priorities += is_same_class & (new.class_ids[first] > 0)
    return pair_greedily(first[is_match], second[is_match], priorities[is_match])


def pair_greedily(
    first: IntArray, second: IntArray, priorities: FloatArray
) -> list[tuple[int, int]]:
    """Select (first, second) pairs by descending priority, using each index at most once."""
    order = np.argsort(-priorities, kind="stable")
    pairs: dict[int, int] = {}
    used = set()
    for first_index, second_index in zip(
        first[order].tolist(), second[order].tolist(), strict=True
    ):
        if first_index not in pairs and second_index not in used:
            pairs[first_index] = second_index
            used.add(second_index)
    return list(pairs.items())
