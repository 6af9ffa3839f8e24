"""A collection's images and changes, and deletion. `features.py` has its OGC API resources."""

from collections import defaultdict
from typing import Annotated, Literal

from fastapi import Path, Query, Request, Response, status

from hsgdet.graph_store.catalog.deletion import delete_collection, delete_image
from hsgdet.graph_store.catalog.selection import Selection
from hsgdet.service.api.downloads import stream_report_response
from hsgdet.service.api.routes.catalog import (
    CollectionPath,
    CurrentCatalog,
    PageOptions,
    build_json_response,
    build_next_url,
)
from hsgdet.service.api.routing import create_guarded_router
from hsgdet.service.catalog.changes import ChangeFilters, compare_dates
from hsgdet.service.catalog.downloads import build_report, describe_image
from hsgdet.service.catalog.schemas import CHANGE_COLUMNS, ChangesReply, ImagePage
from hsgdet.service.options import MAX_SQL_INTEGER
from hsgdet.service.output.formats import FORMATS

router = create_guarded_router(prefix="/collections/{name}")


class ChangesQuery(ChangeFilters):
    format: Literal["json", "geojson", "csv", "gpkg", "parquet"] = "json"


@router.delete("", status_code=status.HTTP_204_NO_CONTENT, name="delete_collection")
def remove_collection(name: CollectionPath, catalog: CurrentCatalog) -> None:
    """Delete the collection, with its images and detections. This cannot be undone."""
    delete_collection(catalog.database, name)
    catalog.vocabulary_cache.refresh()  # stops serving an adapter that it trained


@router.get("/images")
def list_images(
    request: Request,
    name: CollectionPath,
    page: Annotated[PageOptions, Query()],
    catalog: CurrentCatalog,
) -> ImagePage:
    with catalog.open_view(name) as view:
        after_id = min(page.cursor or 0, MAX_SQL_INTEGER)
        found = view.reader.read_coverage(Selection(view.collection_id), after_id, page.limit + 1)
        ids = [image.id for image in found[: page.limit]]
        images = view.reader.read_images(ids)
    return ImagePage(
        images=[describe_image(images[id_]) for id_ in ids],
        next=build_next_url(request, ids[-1] if len(found) > page.limit else None),
    )


@router.delete("/images/{image_id}", status_code=status.HTTP_204_NO_CONTENT, name="delete_image")
def remove_image(
    name: CollectionPath,
    image_id: Annotated[int, Path(ge=0, le=MAX_SQL_INTEGER)],
    catalog: CurrentCatalog,
) -> None:
    """Delete one image and its detections."""
    delete_image(catalog.database, catalog.find_collection_id(name), image_id)
    catalog.vocabulary_cache.refresh()  # stops serving an adapter that it trained


@router.get("/changes", response_model=ChangesReply)
def list_collection_changes(
    name: CollectionPath, query: Annotated[ChangesQuery, Query()], catalog: CurrentCatalog
) -> Response:
    """List the objects that appeared, disappeared or stayed, where both dates were searched."""
    with catalog.open_view(name) as view:
        reply = compare_dates(view, query)
        if query.format == "json":
            return build_json_response(reply)
        by_image = defaultdict(list)
        for detection in (*reply.appeared, *reply.disappeared, *reply.unchanged):
            by_image[detection.image_id].append(detection)
        report = build_report(view, by_image, CHANGE_COLUMNS)
    return stream_report_response(report, FORMATS[query.format])
