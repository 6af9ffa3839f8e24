"""Count detections by label, date, image and polygon, with the area that was searched."""

from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any, Literal

import shapely

from hsgdet.graph_store.catalog.counting import count_detections
from hsgdet.graph_store.catalog.geometry import measure_area
from hsgdet.graph_store.catalog.reader import ImageCoverage
from hsgdet.graph_store.catalog.selection import Selection
from hsgdet.service.catalog.coverage import build_region, compute_covered_area
from hsgdet.service.catalog.schemas import Count, CountsReply
from hsgdet.service.catalog.view import CatalogView
from hsgdet.service.detection.labelling import UNKNOWN

Grouping = Literal["label", "date", "image"]
NamedPolygon = tuple[str | int, shapely.Geometry]
_MAX_UNCACHED_IMAGE_COUNT = 5000


def count_selection(
    view: CatalogView, selection: Selection, group_by: Collection[Grouping]
) -> CountsReply:
    images = view.reader.read_coverage(selection)
    counts = _count_groups(view, selection, images, group_by)
    return _build_reply(view, selection, images, counts, sum(count.count for count in counts))


def count_in_polygons(
    view: CatalogView,
    selection: Selection,
    polygons: Sequence[NamedPolygon],
    group_by: Collection[Grouping],
) -> CountsReply:
    """Count in each polygon. The totals are those of their union, so they may overlap."""

    def narrow_selection(area: shapely.Geometry) -> Selection:
        area = area if selection.area is None else area & selection.area
        shapely.prepare(area)
        return replace(selection, area=area)

    counts = []
    for name, polygon in polygons:
        narrowed = narrow_selection(polygon)
        images = view.reader.read_coverage(narrowed)
        counts += _count_groups(view, narrowed, images, group_by, {"polygon": name})
    union = narrow_selection(shapely.union_all([polygon for _, polygon in polygons]))
    total = count_detections(view.reader, union).total()
    return _build_reply(view, union, view.reader.read_coverage(union), counts, total)


def _build_reply(
    view: CatalogView,
    selection: Selection,
    images: list[ImageCoverage],
    counts: list[Count],
    total: int,
) -> CountsReply:
    return CountsReply(
        counts=counts,
        total=total,
        image_count=len(images),
        searched_area_m2=_measure_searched_area(view, selection, images),
        **view.reply_fields,
    )


def _count_groups(
    view: CatalogView,
    selection: Selection,
    images: list[ImageCoverage],
    group_by: Collection[Grouping],
    polygon_field: dict[str, Any] | None = None,
) -> list[Count]:
    """A polygon, date or image with no detection gets a count of 0."""
    by_label, by_date, by_image = (name in group_by for name in ("label", "date", "image"))
    totals = count_detections(
        view.reader, selection, by_label=by_label, by_date=by_date, by_image=by_image
    )
    label_totals: dict[tuple[Any, Any], Counter[str | None]] = defaultdict(Counter)
    for (status, class_id, date, image_id), total in totals.items():
        label = None if status is None or class_id is None else _get_label(view, status, class_id)
        label_totals[date, image_id][label] += total
    if not (by_date or by_image or polygon_field):
        return _build_counts(label_totals[None, None], by_label, {})

    groups: dict[tuple[Any, Any], list[ImageCoverage]] = {key: [] for key in label_totals}
    for image in images:
        key = image.acquired_on if by_date else None, image.id if by_image else None
        groups.setdefault(key, []).append(image)
    filenames = view.reader.read_filenames([id_ for _, id_ in groups if id_])
    if polygon_field and not groups:
        groups[None, None] = []
    counts = []
    for date, image_id in sorted(groups, key=lambda key: (str(key[0]), key[1])):
        area = _measure_searched_area(view, selection, groups[date, image_id])
        fields = (polygon_field or {}) | {"searched_area_m2": area}
        if by_date:
            fields["date"] = date and date.isoformat()
        if by_image:
            fields |= {"image_id": image_id, "filename": filenames.get(image_id)}
        counts += _build_counts(label_totals[date, image_id], by_label, fields) or [
            Count(count=0, **fields | ({"label": None} if by_label else {}))
        ]
    return counts


def _build_counts(
    totals: Counter[str | None], by_label: bool, fields: dict[str, Any]
) -> list[Count]:
    return [
        Count(count=total, **fields | ({"label": label} if by_label else {}))
        for label, total in sorted(totals.items(), key=lambda item: (-item[1], item[0]))
        if total
    ]


def _get_label(view: CatalogView, status: int, class_id: int) -> str:
    status, class_id = view.resolve_class(status, class_id)
    return "unknown" if status == UNKNOWN else view.vocabulary.classes[class_id].name


def _measure_searched_area(
    view: CatalogView, selection: Selection, images: list[ImageCoverage]
) -> float | None:
    """Ground in several georeferenced images counts once. Other images add their own areas."""
    region = build_region(selection)
    located = [image for image in images if image.west is not None]
    separate = [image.searched_area_m2 for image in images if image.west is None]
    if region is None and len(located) == 1:
        separate.append(located.pop().searched_area_m2)
    if region is not None and len(located) > _MAX_UNCACHED_IMAGE_COUNT:
        # The union of these dates' images is cached, and `region` cuts the same area from it.
        dates = {image.acquired_on for image in located}
        unbounded = view.reader.read_coverage(replace(selection, bbox=None, area=None))
        located = [i for i in unbounded if i.west is not None and i.acquired_on in dates]
    if located:
        covered = compute_covered_area(view.reader, located)
        separate.append(measure_area(covered if region is None else covered & region))
    return None if None in separate else round(sum(filter(None, separate)), 1)
