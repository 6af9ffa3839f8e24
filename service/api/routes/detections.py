"""`/detections`: query, count, download and search the catalog."""

import json
from typing import Annotated, Any, Literal, Self

import shapely
from fastapi import HTTPException, Query, Request, Response
from pydantic import BaseModel, Field, PrivateAttr, model_validator

from hsgdet.service.api.downloads import stream_report_response
from hsgdet.service.api.routes.catalog import (
    CurrentCatalog,
    CurrentSimilaritySearch,
    DetectionIdPath,
    DownloadFormat,
    PageOptions,
    build_json_response,
    build_next_url,
)
from hsgdet.service.api.routing import create_guarded_router
from hsgdet.service.catalog.counts import Grouping, NamedPolygon, count_in_polygons, count_selection
from hsgdet.service.catalog.downloads import build_selection_report
from hsgdet.service.catalog.filters import CatalogFilters, parse_polygon
from hsgdet.service.catalog.schemas import (
    CountsReply,
    SimilarReply,
    StoredDetection,
    StoredDetectionPage,
)
from hsgdet.service.output.formats import FORMATS

_MAX_POLYGONS = 1000

router = create_guarded_router(prefix="/detections")


class DetectionsQuery(PageOptions, CatalogFilters):
    format: DownloadFormat = Field("json", description="Any other holds all pages, in one file")


class CountsQuery(CatalogFilters):
    group_by: list[Grouping] = ["label"]  # noqa: RUF012 (pydantic copies it)


class SimilarQuery(CatalogFilters):
    limit: int = Field(20, ge=1, le=1000)


class PolygonFeature(BaseModel):
    id: str | int | None = None
    geometry: dict[str, Any]
    properties: dict[str, Any] | None = None
    _area: shapely.Geometry = PrivateAttr()

    @model_validator(mode="after")
    def _parse_geometry(self) -> Self:
        self._area = parse_polygon(json.dumps(self.geometry))
        return self

    def to_named_polygon(self, index: int) -> NamedPolygon:
        names = (self.properties or {}).get("name"), self.id, index
        name = next(name for name in names if isinstance(name, str | int))
        return name.encode(errors="replace").decode() if isinstance(name, str) else name, self._area


class PolygonCollection(BaseModel):
    """A GeoJSON FeatureCollection of polygons in WGS 84."""

    type: Literal["FeatureCollection"]
    features: list[PolygonFeature] = Field(min_length=1, max_length=_MAX_POLYGONS)


@router.get("", response_model=StoredDetectionPage)
def list_detections(
    request: Request, query: Annotated[DetectionsQuery, Query()], catalog: CurrentCatalog
) -> Response:
    """List stored detections by id, labelled by the current vocabulary."""
    with catalog.open_view(query.collection) as view:
        selection = view.build_selection(query)
        if query.format != "json":
            if paging := {"limit", "cursor"} & request.query_params.keys():
                detail = f"format={query.format} holds every selected detection; omit {min(paging)}"
                raise HTTPException(422, detail)
            format_ = FORMATS[query.format]
            response = stream_report_response(
                build_selection_report(view, selection, format_), format_
            )
            response.headers["X-Relabelling-Pending"] = str(view.relabelling_pending)
            return response
        detections, cursor = view.read_page(selection, query.cursor, query.limit)
    next_url = build_next_url(request, cursor)
    return build_json_response(
        StoredDetectionPage(detections=detections, next=next_url, **view.reply_fields)
    )


@router.get("/counts", response_model=CountsReply)
def count_detections(query: Annotated[CountsQuery, Query()], catalog: CurrentCatalog) -> Response:
    """Count stored detections, and measure the area that was searched."""
    with catalog.open_view(query.collection) as view:
        reply = count_selection(view, view.build_selection(query), query.group_by)
    return build_json_response(reply, exclude_unset=True)


@router.post("/counts", response_model=CountsReply)
def count_detections_in_polygons(
    polygons: PolygonCollection, query: Annotated[CountsQuery, Query()], catalog: CurrentCatalog
) -> Response:
    """Count the stored detections whose centres lie in each of the polygons."""
    named = [feature.to_named_polygon(index) for index, feature in enumerate(polygons.features)]
    with catalog.open_view(query.collection) as view:
        reply = count_in_polygons(view, view.build_selection(query), named, query.group_by)
    return build_json_response(reply, exclude_unset=True)


@router.get("/{detection_id}")
def get_detection(detection_id: DetectionIdPath, catalog: CurrentCatalog) -> StoredDetection:
    with catalog.open_view() as view:
        return view.build_detections(view.reader.find_detection(detection_id))[0]


@router.get("/{detection_id}/similar", response_model=SimilarReply)
def list_similar_detections(
    detection_id: DetectionIdPath,
    query: Annotated[SimilarQuery, Query()],
    search: CurrentSimilaritySearch,
) -> Response:
    """List the detections that look most like this one, most similar first."""
    return build_json_response(search.find_similar(detection_id, query, query.limit))
