"""`/map`: the data of the dashboard's map. These routes are not part of the public API."""

from typing import Annotated, Any, Literal

from fastapi import HTTPException, Query, Response, status
from pydantic import AfterValidator, Field
from pydantic_core import to_json

from hsgdet.graph_store.catalog.imagery import read_bytes_by_collection
from hsgdet.graph_store.catalog.outlines import read_image_outlines
from hsgdet.service.api.dependencies import CurrentSettings
from hsgdet.service.api.downloads import stream_report_response
from hsgdet.service.api.routes.catalog import CollectionPath, CurrentCatalog
from hsgdet.service.api.routing import create_guarded_router
from hsgdet.service.catalog.schemas import ChangeKind
from hsgdet.service.map.drawing import locate_drawn_box, split_drawn_area
from hsgdet.service.map.layer import (
    MAX_LAYER_SIZE,
    LayerFilters,
    build_layer_report,
    describe_layer,
    read_layer,
)
from hsgdet.service.output.formats import FORMATS

_Integer = Annotated[int, Field(ge=-(2**53), le=2**53)]

router = create_guarded_router(prefix="/map")


def _check_window(window: list[int]) -> list[int]:
    if len(window) not in (0, 4):
        raise ValueError("give four values: x1, y1, x2 and y2")
    return window


class DownloadQuery(LayerFilters):
    format: Literal["geojson", "csv", "coco", "gpkg", "parquet"]
    digest: str = Field(description="That of the layer on the screen")
    hidden_class_id: list[_Integer] = Field([])
    hidden_change: list[ChangeKind] = Field([])
    window: Annotated[list[_Integer], AfterValidator(_check_window)] = Field([])


@router.get("", include_in_schema=False)
def get_map_summary(catalog: CurrentCatalog, settings: CurrentSettings) -> dict[str, Any]:
    """The page polls this, so it reads no image and no detection."""
    with catalog.open_reader() as reader:
        collections = reader.read_collections()
        sizes = read_bytes_by_collection(reader.connection)
    return {
        "collections": [c._asdict() | {"imagery_bytes": sizes.get(c.id, 0)} for c in collections],
        "imagery_bytes": sum(sizes.values()),
        "max_imagery_bytes": settings.max_imagery_bytes,
        "base_map_url": settings.base_map_url,
        "base_map_attribution": settings.base_map_attribution,
    }


@router.get("/{name}/images", include_in_schema=False)
def list_image_outlines(name: CollectionPath, catalog: CurrentCatalog) -> Response:
    with catalog.open_reader() as reader:
        outlines = read_image_outlines(reader.connection, reader.find_collection(name).id)
    images = [
        {"id": id_, "date": date, "envelope": envelope}
        | ({key: summary[key] for key in ("filename", "width", "height")} if summary else {})
        for id_, date, envelope, summary in outlines
    ]
    return Response(to_json(images), media_type="application/json")


@router.get("/{name}/layer", include_in_schema=False)
def get_layer(
    name: CollectionPath, filters: Annotated[LayerFilters, Query()], catalog: CurrentCatalog
) -> Response:
    with catalog.open_view(name) as view:
        columns = describe_layer(view, read_layer(view, filters))
    return Response(to_json(columns), media_type="application/json")


@router.get("/{name}/pixels", include_in_schema=False)
def locate_box(
    name: CollectionPath, filters: Annotated[LayerFilters, Query()], catalog: CurrentCatalog
) -> dict[str, Any]:
    """Convert `bbox` to a polygon in the pixels of a selected image."""
    with catalog.open_view(name) as view:
        selection = view.build_selection(filters)
        located = selection.bbox and locate_drawn_box(view.reader, selection, filters.undated)
    if not located:
        raise HTTPException(422, "The box's centre is outside the area that was searched.")
    return {"image_id": located[0], "polygon": located[1].tolist()}


@router.get("/{name}/boxes", include_in_schema=False)
def split_area(
    name: CollectionPath, filters: Annotated[LayerFilters, Query()], catalog: CurrentCatalog
) -> list[dict[str, Any]]:
    """Convert `bbox` to a box in the pixels of each selected image under it."""
    with catalog.open_view(name) as view:
        selection = view.build_selection(filters)
        boxes = selection.bbox and split_drawn_area(view.reader, selection, filters.undated)
    if not boxes:
        raise HTTPException(422, "The area is outside the images.")
    return [{"image_id": image_id, "box": box} for image_id, box in boxes.items()]


@router.get("/{name}/download", include_in_schema=False)
def download_layer(
    name: CollectionPath, query: Annotated[DownloadQuery, Query()], catalog: CurrentCatalog
) -> Response:
    """Respond with 409 rather than with a file that differs from the screen."""
    with catalog.open_view(name) as view:
        layer = read_layer(view, query)
        if layer.total > MAX_LAYER_SIZE:
            detail = f"the layer has over {MAX_LAYER_SIZE:,} detections; use GET /detections"
            raise HTTPException(422, detail)
        if layer.compute_digest() != query.digest:
            detail = "The detections have changed since they were drawn. Download them again."
            raise HTTPException(status.HTTP_409_CONFLICT, detail)
        is_visible = layer.mark_visible(query.hidden_class_id, query.hidden_change, query.window)
        return stream_report_response(
            build_layer_report(view, layer, is_visible), FORMATS[query.format]
        )
