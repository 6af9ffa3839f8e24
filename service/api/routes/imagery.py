"""The imagery that collections keep: tiles, crops, a new search, and deletion."""

from typing import Annotated

from fastapi import HTTPException, Path, Query, Response, status
from pydantic import BaseModel, Field

from hsgdet.graph_store.catalog.imagery import delete_collection_imagery
from hsgdet.graph_store.catalog.selection import Selection
from hsgdet.graph_store.editing.purge import truncate_write_ahead_log
from hsgdet.service.api.dependencies import CurrentJobs
from hsgdet.service.api.routes.catalog import CollectionPath, CurrentCatalog, DetectionIdPath
from hsgdet.service.api.routing import create_guarded_router
from hsgdet.service.catalog.filters import IntervalText, parse_interval
from hsgdet.service.catalog.ground import get_polygons
from hsgdet.service.jobs.job import Job
from hsgdet.service.map.rendering import (
    EncodedImage,
    render_crop,
    render_image_tile,
    render_map_tile,
)
from hsgdet.service.options import MAX_SQL_INTEGER
from hsgdet.service.review.editing import refresh_training_state

_MAX_ZOOM = 24
_IMAGE_RESPONSES: dict[int | str, dict[str, object]] = {
    200: {"content": {"image/jpeg": {}, "image/png": {}}},
    204: {"description": "No imagery is kept there"},
}
_TileIndex = Annotated[int, Path(ge=0, lt=2**_MAX_ZOOM)]

router = create_guarded_router()


class TileQuery(BaseModel):
    datetime: IntervalText | None = Field(None, description="A date, a time, or start/end")
    undated: bool = Field(False, description="Draw only the images that have no time")
    image_id: int | None = Field(
        None, ge=1, le=MAX_SQL_INTEGER, description="Draw this image alone, in its own pixels"
    )


@router.get(
    "/collections/{name}/imagery/{z}/{x}/{y}", response_class=Response, responses=_IMAGE_RESPONSES
)
def get_imagery_tile(
    name: CollectionPath,
    z: Annotated[int, Path(ge=0, le=_MAX_ZOOM)],
    x: _TileIndex,
    y: _TileIndex,
    query: Annotated[TileQuery, Query()],
    catalog: CurrentCatalog,
) -> Response:
    """An XYZ tile of 512 px, in Web Mercator, with the latest imagery on top."""
    if max(x, y) >= 2**z:
        raise HTTPException(422, f"x and y must be under {2**z} at z={z}")
    with catalog.open_reader() as reader:
        start, end = parse_interval(query.datetime or "../..")
        selection = Selection(reader.find_collection(name).id, query.image_id, start, end)
        if query.image_id is None:
            tile = render_map_tile(reader, selection, query.undated, z, x, y)
        elif reader.read_coverage(selection):
            tile = render_image_tile(reader, query.image_id, z, x, y)
        else:
            tile = None
    return _build_image_response(tile)


@router.get("/detections/{detection_id}/crop", response_class=Response, responses=_IMAGE_RESPONSES)
def get_detection_crop(detection_id: DetectionIdPath, catalog: CurrentCatalog) -> Response:
    """The detection's surroundings, with its outline, as a JPEG of 256 px."""
    with catalog.open_reader() as reader:
        rows = reader.find_detection(detection_id)
        [image] = reader.read_detection_images(rows).values()
        return _build_image_response(render_crop(reader, image.id, get_polygons(rows)[0]))


@router.delete("/collections/{name}/imagery", status_code=status.HTTP_204_NO_CONTENT)
def delete_imagery(name: CollectionPath, catalog: CurrentCatalog) -> None:
    """Erase the collection's imagery, and keep its detections. This cannot be undone."""
    delete_collection_imagery(catalog.database, catalog.find_collection_id(name))
    truncate_write_ahead_log(catalog.database)
    refresh_training_state(catalog)


@router.post("/collections/{name}/search", status_code=status.HTTP_202_ACCEPTED)
async def search_collection(name: CollectionPath, response: Response, jobs: CurrentJobs) -> Job:
    """Search the kept imagery with the current adapter, as a job. An equal open job is returned."""
    job = await jobs.submit_search(name)
    response.headers["Location"] = f"/jobs/{job.id}"
    return job


def _build_image_response(image: EncodedImage | None) -> Response:
    headers = {"Cache-Control": "no-store"}  # a cached copy would outlive a purge
    if image is None:
        return Response(status_code=status.HTTP_204_NO_CONTENT, headers=headers)
    return Response(image.content, headers=headers, media_type=image.media_type)
