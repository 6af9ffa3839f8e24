"""Compare two dates of a collection, where both were searched."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple, get_args

import numpy as np
import shapely
from pydantic import Field

from hsgdet.graph_store.catalog.geometry import (
    Envelope,
    measure_area,
    wrap_longitudes,
)
from hsgdet.graph_store.catalog.records import (
    DETECTION_DTYPE,
    SCORE_SCALE,
    get_block_ids,
    get_prediction_ids,
)
from hsgdet.graph_store.catalog.selection import Selection
from hsgdet.model.arrays import BoolArray, FloatArray, IntArray
from hsgdet.model.embeddings import l2_normalize
from hsgdet.model.polygons import find_overlaps, sample_polygon_grids
from hsgdet.service.catalog.coverage import build_region, compute_covered_area
from hsgdet.service.catalog.filters import IntervalText, ObjectFilters, parse_interval
from hsgdet.service.catalog.ground import (
    compute_footprints,
    project_to_metres,
    select_best_labels,
    unproject_from_metres,
)
from hsgdet.service.catalog.overlaps import pair_greedily
from hsgdet.service.catalog.registration import (
    DEFAULT_TOLERANCE_METRES,
    estimate_offsets,
    find_nearby_pairs,
)
from hsgdet.service.catalog.schemas import ChangedDetection, ChangeKind, ChangesReply
from hsgdet.service.catalog.view import CatalogView
from hsgdet.service.detection.labelling import UNKNOWN
from hsgdet.service.options import DEFAULT_MIN_SCORE

MAX_COMPARED_COUNT = 1_000_000
"""The most detections of one date, weak ones included, that a comparison loads."""
MAX_REPORTED_COUNT = 200_000
_SITE_MARGIN_DEGREES = 0.01
# Boxes that differ more in position or score must look more alike to be one object.
_MIN_CLOSE_IOU, _MIN_CLOSE_SCORE_RATIO, _MIN_CLOSE_COSINE = 0.3, 0.4, 0.65
_MIN_LOOSE_IOU, _MIN_LOOSE_COSINE = 0.1, 0.8
_MIN_UNKNOWN_COSINE = 0.55
"""Replaces `_MIN_CLOSE_COSINE` between two unknown objects, whose boxes are less repeatable."""
_NESTED_COVERAGE = 0.5
_MIN_SEARCHED_FRACTION = 0.75
_PAIRS_PER_PRODUCT = 20_000


class ComparisonError(ValueError):
    """The dates cannot be compared."""


class ChangeFilters(ObjectFilters):
    before: IntervalText = Field(description="A date, a time, or start/end")
    after: IntervalText = Field(description="A date, a time, or start/end")
    tolerance_m: float = Field(
        DEFAULT_TOLERANCE_METRES, ge=0, le=50, description="The largest misregistration"
    )


@dataclass(frozen=True)
class _Observations:
    """One date's predictions at one site. Each array has an element for each."""

    rows: np.ndarray
    is_selected: BoolArray
    """Whether the request's filters select it. The others are evidence only."""
    is_accepted: BoolArray
    """Whether a review accepts its class. Its score is then not the model's."""
    image_ids: IntArray
    polygons: FloatArray
    """In metres from the site's origin."""


class _Change(NamedTuple):
    kind: ChangeKind
    row: np.void
    before_id: int | None
    after_id: int | None


def compare_dates(view: CatalogView, filters: ChangeFilters) -> ChangesReply:
    """Raises ComparisonError and UnknownLabelError."""
    selection = view.build_selection(filters)
    (before, before_area), (after, after_area) = (
        _select_date(view, selection, name, getattr(filters, name)) for name in ("before", "after")
    )
    common = before_area & after_area
    if (region := build_region(selection)) is not None:
        common &= region
    changes = [
        change
        for site in _list_sites(common)
        for change in _SiteComparison(view, site, filters.tolerance_m).compare(
            before, before_area, after, after_area
        )
    ]
    if len(changes) > MAX_REPORTED_COUNT:
        raise ComparisonError(
            f"the comparison has {len(changes):,} objects, over the limit of "
            f"{MAX_REPORTED_COUNT:,}; narrow it by bbox or label"
        )
    detections = view.build_detections(np.array([c.row for c in changes], DETECTION_DTYPE))
    by_kind: dict[str, list[ChangedDetection]] = {kind: [] for kind in get_args(ChangeKind)}
    for (kind, _, before_id, after_id), found in zip(changes, detections, strict=True):
        by_kind[kind].append(
            ChangedDetection(**vars(found), change=kind, before_id=before_id, after_id=after_id)
        )
    area = round(measure_area(common), 1)
    return ChangesReply(**by_kind, compared_area_m2=area, **view.reply_fields)


def _select_date(
    view: CatalogView, selection: Selection, name: str, text: str
) -> tuple[Selection, shapely.Geometry]:
    start, end = parse_interval(text)
    images = view.reader.read_coverage(Selection(selection.collection_id, start=start, end=end))
    dates = {image.acquired_on for image in images if image.west is not None}
    if not images:
        raise ComparisonError(
            f"{name}={text}: the collection has no image of that time; "
            "GET /detections/counts?group_by=date lists its dates"
        )
    if not dates:
        raise ComparisonError(f"{name}={text}: the images have no georeference to compare them by")
    selection = replace(selection, start=start, end=end)
    return selection, compute_covered_area(view.reader, images)


def _list_sites(area: shapely.Geometry) -> Iterator[Envelope]:
    """Yield disjoint regions of `area`, each of which is projected and registered separately."""
    parts = shapely.get_parts(area)
    bounds = shapely.bounds(parts[shapely.area(parts) > 0])
    margins = _SITE_MARGIN_DEGREES * np.array([-1, -1, 1, 1])
    bounds[:, [0, 2]] += 360 * (bounds[:, :1] < -179) * (bounds[:, 2].max(initial=0) > 179)
    sites, count = shapely.box(*(bounds + margins).T), None
    while len(sites) != count:
        count, sites = len(sites), shapely.envelope(shapely.get_parts(shapely.union_all(sites)))
    for bounds in shapely.bounds(sites[~shapely.is_empty(sites)]).tolist():
        envelope = Envelope(*bounds)
        yield envelope.shift(float(wrap_longitudes(np.array(envelope.west))) - envelope.west)


class _SiteComparison:
    def __init__(self, view: CatalogView, site: Envelope, tolerance_m: float) -> None:
        self._view, self._site, self._tolerance_m = view, site, tolerance_m
        self._origin = np.array([site.west + site.east, site.south + site.north]) / 2

    def compare(
        self,
        before_selection: Selection,
        before_area: shapely.Geometry,
        after_selection: Selection,
        after_area: shapely.Geometry,
    ) -> Iterator[_Change]:
        before, after = map(self._read_observations, (before_selection, after_selection))
        before_offsets, after_offsets = self._register(before, after)
        aligned = replace(before, polygons=before.polygons + before_offsets[:, None])
        pairs, nested_firsts, nested_seconds = self._pair(aligned, after)
        before_ids, after_ids = before.rows["id"].tolist(), after.rows["id"].tolist()
        for first, second in pairs:
            row = after.rows[second] if after.is_selected[second] else before.rows[first]
            yield _Change("unchanged", row, before_ids[first], after_ids[second])
        firsts, seconds = np.array(pairs, int).reshape(-1, 2).T
        firsts, seconds = np.append(firsts, nested_firsts), np.append(seconds, nested_seconds)
        for index in self._find_absent(before, firsts, before_offsets, after_area):
            yield _Change("disappeared", before.rows[index], before_ids[index], None)
        for index in self._find_absent(after, seconds, -after_offsets, before_area):
            yield _Change("appeared", after.rows[index], None, after_ids[index])

    def _read_observations(self, selection: Selection) -> _Observations:
        view = self._view
        everything = Selection(selection.collection_id, None, selection.start, selection.end)
        rows = self._read_rows(replace(everything, bbox=self._site))
        selected = self._read_rows(replace(selection, bbox=selection.bbox or self._site))
        selected = select_best_labels(selected[np.isin(selected["id"], rows["id"])])
        is_other = ~np.isin(get_prediction_ids(rows["id"]), get_prediction_ids(selected["id"]))
        rows = np.concatenate([selected, select_best_labels(rows[is_other])])
        images = view.reader.read_detection_images(rows)
        accepted_ids = [
            r.detection_id for r in view.read_reviews(rows).values() if r.accepted_class_id
        ]
        return _Observations(
            rows,
            np.arange(len(rows)) < len(selected),
            np.isin(rows["id"], accepted_ids),
            np.array([images[id_].id for id_ in get_block_ids(rows["id"]).tolist()], int),
            project_to_metres(compute_footprints(rows, images), self._origin),
        )

    def _read_rows(self, selection: Selection) -> np.ndarray:
        parts, count = [], 0
        for rows in self._view.reader.iter_detections(selection):
            parts.append(rows)
            if (count := count + len(rows)) > MAX_COMPARED_COUNT:
                raise ComparisonError(
                    f"a date has over {MAX_COMPARED_COUNT:,} detections here, weak ones included; "
                    "compare a smaller bbox"
                )
        return np.concatenate(parts)

    def _register(
        self, before: _Observations, after: _Observations
    ) -> tuple[FloatArray, FloatArray]:
        """For each observation of each date, the displacement from `before` to `after` there."""
        firsts, seconds = (
            np.flatnonzero(side.rows["score"] >= DEFAULT_MIN_SCORE * SCORE_SCALE)
            for side in (before, after)
        )
        before_centres, after_centres = before.polygons.mean(axis=1), after.polygons.mean(axis=1)
        near = find_nearby_pairs(before_centres[firsts], after_centres[seconds], self._tolerance_m)
        first, second = firsts[near[0]], seconds[near[1]]
        cosines = self._compute_cosines(before, first, after, second)
        is_vote = cosines > _MIN_UNKNOWN_COSINE
        first, second, weights = first[is_vote], second[is_vote], cosines[is_vote] ** 4
        displacements = after_centres[second] - before_centres[first]
        return (
            estimate_offsets(displacements, weights, before.image_ids[first], before.image_ids),
            estimate_offsets(displacements, weights, after.image_ids[second], after.image_ids),
        )

    def _pair(
        self, before: _Observations, after: _Observations
    ) -> tuple[list[tuple[int, int]], IntArray, IntArray]:
        """Pair selected observations with ones of any score and class that are the same object.

        Also returns each date's observations that are nested with a similar one of the other
        date. They have not changed even if unpaired: one date may have two boxes on one object.
        """
        overlaps = find_overlaps(before.polygons, after.polygons, _MIN_LOOSE_IOU)
        is_nested = np.maximum(overlaps.first_coverage, overlaps.second_coverage) > _NESTED_COVERAGE
        is_candidate = before.is_selected[overlaps.first] | after.is_selected[overlaps.second]
        is_candidate &= (overlaps.iou > _MIN_LOOSE_IOU) | is_nested
        overlaps = overlaps.select_pairs(is_candidate)
        first, second, iou = overlaps.first, overlaps.second, overlaps.iou
        cosines = self._compute_cosines(before, first, after, second)
        scores = np.stack([before.rows["score"][first], after.rows["score"][second]])
        is_accepted = np.stack([before.is_accepted[first], after.is_accepted[second]])
        is_close = (scores.min(0) > _MIN_CLOSE_SCORE_RATIO * scores.max(0)) | is_accepted.any(0)
        is_close &= iou > _MIN_CLOSE_IOU
        statuses = np.stack([before.rows["status"][first], after.rows["status"][second]])
        min_cosines = np.where((statuses == UNKNOWN).all(0), _MIN_UNKNOWN_COSINE, _MIN_CLOSE_COSINE)
        is_match = cosines > np.where(is_close, min_cosines, _MIN_LOOSE_COSINE)
        if is_accepted.any():
            a, b = map(self._view.resolve_classes, (before.rows[first], after.rows[second]))
            is_same_class = a["class_id"] == b["class_id"]
            # An object that the model missed has a zero embedding, and pairs by class instead.
            is_match |= (cosines == 0) & is_accepted.any(0) & is_same_class & is_close
            is_match &= is_same_class | ~is_accepted.all(0) | (statuses == UNKNOWN).any(0)
        priorities = iou + cosines + (before.is_selected[first] & after.is_selected[second])
        pairs = pair_greedily(first[is_match], second[is_match], priorities[is_match])
        is_part = is_match & is_nested[is_candidate]
        return pairs, first[is_part], second[is_part]

    def _compute_cosines(
        self, before: _Observations, first: IntArray, after: _Observations, second: IntArray
    ) -> FloatArray:
        cosines = np.zeros(len(first))
        for start in range(0, len(first), _PAIRS_PER_PRODUCT):
            batch = slice(start, start + _PAIRS_PER_PRODUCT)
            a, b = (
                l2_normalize(self._view.reader.read_embeddings(ids).astype(np.float32))
                for ids in (before.rows["id"][first[batch]], after.rows["id"][second[batch]])
            )
            cosines[batch] = (a * b).sum(axis=1)
        return cosines

    def _find_absent(
        self, side: _Observations, paired: IntArray, offsets: FloatArray, searched: shapely.Geometry
    ) -> list[int]:
        """Return the selected, unpaired observations whose ground the other date searched."""
        indices = np.setdiff1d(np.flatnonzero(side.is_selected), paired)
        points = sample_polygon_grids(side.polygons[indices] + offsets[indices, None], 4)
        x, y = np.moveaxis(unproject_from_metres(points, self._origin), -1, 0)
        # This prepares the geometry, which threads must then not share.
        is_searched = shapely.intersects_xy(copy.copy(searched), x, y)
        return indices[is_searched.mean(axis=1) >= _MIN_SEARCHED_FRACTION].tolist()
