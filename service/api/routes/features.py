"""OGC API - Features, Part 1: the Core and GeoJSON conformance classes."""

from typing import Annotated, Any, Literal
from urllib.parse import quote

from fastapi import APIRouter, Query, Request, Response
from pydantic import BaseModel
from pydantic_core import to_json
from starlette.routing import Match
from starlette.types import Scope

from hsgdet.graph_store.catalog.collections import StoredCollection
from hsgdet.graph_store.catalog.counting import count_detections
from hsgdet.graph_store.catalog.records import SCORE_SCALE
from hsgdet.service.api.routes.catalog import (
    CollectionPath,
    CurrentCatalog,
    DetectionIdPath,
    PageOptions,
    build_next_url,
    build_request_url,
)
from hsgdet.service.api.routing import GuardedRoute, create_guarded_router
from hsgdet.service.catalog.filters import ImageFilters
from hsgdet.service.catalog.schemas import StoredDetection
from hsgdet.service.catalog.view import CatalogView, format_time
from hsgdet.service.options import DEFAULT_MIN_SCORE
from hsgdet.service.output.json_formats import detections_to_geojson

_JSON, _GEOJSON = "application/json", "application/geo+json"
_OPENAPI = "application/vnd.oai.openapi+json;version=3.1"
_CRS84 = "http://www.opengis.net/def/crs/OGC/1.3/CRS84"
_CONFORMANCE = "http://www.opengis.net/spec/ogcapi-features-1/1.0/conf"


class _LandingPageRoute(GuardedRoute):
    """Shares `/` with the dashboard, and matches only a request for JSON."""

    def matches(self, scope: Scope) -> tuple[Match, Scope]:
        match, child_scope = super().matches(scope)
        if match == Match.NONE:
            return match, child_scope
        request = Request(scope)
        accepted = request.headers.get("accept", "")
        wants_json = "json" in accepted and "text/html" not in accepted
        if wants_json or request.query_params.get("f") == "json":
            return match, child_scope
        return Match.NONE, {}


class _GeoJsonResponse(Response):
    media_type = _GEOJSON

    def render(self, content: object) -> bytes:
        return to_json(content)


class ResourceQuery(BaseModel):
    f: Literal["json", "geojson"] = "json"


class ItemsQuery(PageOptions, ResourceQuery, ImageFilters):
    pass


landing_router = APIRouter(route_class=_LandingPageRoute)
router = create_guarded_router()
_Resource = Annotated[ResourceQuery, Query()]


@landing_router.get("/", include_in_schema=False)
def get_landing_page(request: Request, response: Response, _: _Resource) -> dict[str, Any]:
    response.headers["Vary"] = "Accept"
    return {
        "title": "hsgdet",
        "description": "Objects detected in aerial imagery",
        "links": [
            _build_link(request, "self", "?f=json"),
            _build_link(request, "service-desc", "openapi.json", _OPENAPI),
            _build_link(request, "conformance", "conformance"),
            _build_link(request, "data", "collections"),
        ],
    }


@router.get("/conformance")
def list_conformance_classes(_: _Resource) -> dict[str, list[str]]:
    return {"conformsTo": [f"{_CONFORMANCE}/core", f"{_CONFORMANCE}/geojson"]}


@router.get("/collections")
def list_collections(request: Request, _: _Resource, catalog: CurrentCatalog) -> dict[str, Any]:
    with catalog.open_view() as view:
        collections = [
            _describe_collection(request, view, c) for c in view.reader.read_collections()
        ]
    return {"collections": collections, "links": [_build_link(request, "self", "collections")]}


@router.get("/collections/{name}")
def get_collection(
    request: Request, name: CollectionPath, _: _Resource, catalog: CurrentCatalog
) -> dict[str, Any]:
    with catalog.open_view(name) as view:
        return _describe_collection(request, view, view.reader.find_collection(name))


@router.get("/collections/{name}/items", response_class=_GeoJsonResponse)
def list_items(
    request: Request,
    name: CollectionPath,
    query: Annotated[ItemsQuery, Query()],
    catalog: CurrentCatalog,
) -> Response:
    """List the collection's detections as GeoJSON. Only the first page has `numberMatched`."""
    with catalog.open_view(name) as view:
        selection = view.build_selection(query)
        detections, cursor = view.read_page(selection, query.cursor, query.limit)
        page = {"type": "FeatureCollection", **view.reply_fields, "numberReturned": len(detections)}
        if query.cursor is None:
            total = count_detections(view.reader, selection).total() if cursor else len(detections)
            page["numberMatched"] = total
    urls = {"self": str(build_request_url(request)), "next": build_next_url(request, cursor)}
    links = [{"rel": rel, "href": url, "type": _GEOJSON} for rel, url in urls.items() if url]
    return _GeoJsonResponse(page | {"links": links, "features": _to_features(detections)})


@router.get("/collections/{name}/items/{detection_id}", response_class=_GeoJsonResponse)
def get_item(
    request: Request,
    name: CollectionPath,
    detection_id: DetectionIdPath,
    _: _Resource,
    catalog: CurrentCatalog,
) -> Response:
    with catalog.open_view(name) as view:
        row = view.reader.find_detection(detection_id, view.collection_id, with_hidden=False)
        [detection] = view.build_detections(row)
    path = _get_collection_path(name)
    links = [
        _build_link(request, "self", f"{path}/items/{detection_id}", _GEOJSON),
        _build_link(request, "collection", path),
    ]
    return _GeoJsonResponse(_to_features([detection])[0] | {"links": links})


def _describe_collection(
    request: Request, view: CatalogView, collection: StoredCollection
) -> dict[str, Any]:
    stored = view.reader.read_extent(collection.id, round(DEFAULT_MIN_SCORE * SCORE_SCALE))
    extent: dict[str, Any] = {}
    if stored.envelope:
        extent["spatial"] = {"bbox": [stored.envelope.to_bbox()], "crs": _CRS84}
    if stored.first_time:
        interval = [format_time(stored.first_time), format_time(stored.last_time)]
        extent["temporal"] = {"interval": [interval]}
    path = _get_collection_path(collection.name)
    return {
        "id": collection.name,
        "title": collection.name,
        "itemType": "feature",
        **({"extent": extent} if extent else {}),
        "image_count": stored.image_count,
        "stored_detections": collection.prediction_count,
        "links": [
            _build_link(request, "self", path),
            _build_link(request, "items", f"{path}/items", _GEOJSON),
        ],
    }


def _to_features(detections: list[StoredDetection]) -> list[dict[str, Any]]:
    return [
        {
            "type": "Feature",
            "id": detection.id,
            "geometry": geometry,
            "properties": detection.model_dump(exclude={"footprint"}),
        }
        for detection, geometry in zip(detections, detections_to_geojson(detections), strict=True)
    ]


def _get_collection_path(name: str) -> str:
    return f"collections/{quote(name, safe='')}"


def _build_link(request: Request, rel: str, path: str, media_type: str = _JSON) -> dict[str, str]:
    return {"rel": rel, "href": f"{request.base_url}{path}", "type": media_type}
