"""Review stored detections, mark wholly labelled areas, and export a dataset."""

from functools import partial
from typing import Annotated, Literal

from fastapi import Path, Query, Request, Response, status

from hsgdet.graph_store.catalog.labelled_areas import delete_labelled_area
from hsgdet.service.api.downloads import stream_file_response
from hsgdet.service.api.routes.catalog import (
    CollectionPath,
    CurrentCatalog,
    DetectionIdPath,
    PageOptions,
    build_json_response,
    build_next_url,
)
from hsgdet.service.api.routing import create_guarded_router
from hsgdet.service.catalog.schemas import StoredDetection, StoredDetectionPage
from hsgdet.service.options import MAX_SQL_INTEGER
from hsgdet.service.review.areas import list_areas, mark_labelled_area
from hsgdet.service.review.dataset import ReviewedCollection
from hsgdet.service.review.dataset_formats import DatasetFormat, write_dataset
from hsgdet.service.review.editing import (
    find_detection_image_id,
    open_review_editor,
    refresh_training_state,
)
from hsgdet.service.review.queue import QueueQuery, build_review_queue
from hsgdet.service.review.schemas import (
    LabelledAreaList,
    LabelledAreaReply,
    NewLabelledArea,
    NewObject,
    ReviewQueue,
    ReviewRequest,
)

router = create_guarded_router()


@router.put("/detections/{detection_id}/review")
def review_detection(
    detection_id: DetectionIdPath, review: ReviewRequest, catalog: CurrentCatalog
) -> StoredDetection:
    """State that the object is, or is not, of a class, and optionally correct its box."""
    with open_review_editor(catalog, find_detection_image_id(catalog, detection_id)) as editor:
        return editor.review_detection(detection_id, review)


@router.delete("/detections/{detection_id}/review", status_code=status.HTTP_204_NO_CONTENT)
def undo_review(detection_id: DetectionIdPath, catalog: CurrentCatalog) -> None:
    """Restore the model's label and box. An object that the model did not detect is deleted."""
    with open_review_editor(catalog, find_detection_image_id(catalog, detection_id)) as editor:
        editor.undo_review(detection_id)


@router.post("/detections", status_code=status.HTTP_201_CREATED)
def add_object(new: NewObject, catalog: CurrentCatalog) -> StoredDetection:
    """Add an object that the model missed."""
    with open_review_editor(catalog, new.image_id) as editor:
        return editor.add_object(new)


@router.get("/collections/{name}/reviews", response_model=StoredDetectionPage)
def list_reviews(
    request: Request,
    name: CollectionPath,
    page: Annotated[PageOptions, Query()],
    catalog: CurrentCatalog,
) -> Response:
    """List the reviewed detections by id, including the rejected ones."""
    with catalog.open_view(name) as view:
        assert view.collection_id
        rows = view.reader.read_reviewed(view.collection_id, page.cursor or 0, page.limit + 1)
        detections = view.build_detections(rows[: page.limit])
    next_url = build_next_url(request, detections[-1].id if len(rows) > page.limit else None)
    return build_json_response(
        StoredDetectionPage(detections=detections, next=next_url, **view.reply_fields)
    )


@router.get("/review")
def get_review_queue(query: Annotated[QueueQuery, Query()], catalog: CurrentCatalog) -> ReviewQueue:
    """List the detections to review next, and estimate the model's precision."""
    with catalog.open_view(query.collection) as view:
        return build_review_queue(view, query)


@router.post("/collections/{name}/labelled-areas", status_code=status.HTTP_201_CREATED)
def add_labelled_area(
    name: CollectionPath, new: NewLabelledArea, catalog: CurrentCatalog
) -> LabelledAreaReply:
    """State that every object of a class in an image, or in a box of it, is accepted."""
    with open_review_editor(catalog, new.image_id, name) as editor:
        return mark_labelled_area(editor, new)


@router.get("/collections/{name}/labelled-areas")
def list_labelled_areas(name: CollectionPath, catalog: CurrentCatalog) -> LabelledAreaList:
    with catalog.open_view(name) as view:
        return LabelledAreaList(areas=list_areas(view))


@router.delete(
    "/collections/{name}/labelled-areas/{area_id}",
    status_code=status.HTTP_204_NO_CONTENT,
    name="delete_labelled_area",
)
def remove_labelled_area(
    name: CollectionPath,
    area_id: Annotated[int, Path(ge=0, le=MAX_SQL_INTEGER)],
    catalog: CurrentCatalog,
) -> None:
    """Delete the area, and keep the reviews in it."""
    delete_labelled_area(catalog.database, catalog.find_collection_id(name), area_id)
    refresh_training_state(catalog)


@router.get(
    "/collections/{name}/dataset",
    response_class=Response,
    responses={200: {"content": {"application/zip": {}}}},
)
def export_dataset(
    name: CollectionPath,
    catalog: CurrentCatalog,
    format_: Annotated[DatasetFormat, Query(alias="format")] = "coco",
    images: Annotated[
        Literal["kept", "own"],
        Query(description="Chips of the kept imagery, or labels alone for the original files"),
    ] = "kept",
) -> Response:
    """Download the accepted objects as a ZIP archive of a set that `hsgdet train` reads."""
    with catalog.open_view(name) as view:
        collection = ReviewedCollection(view)
        samples = collection.iter_chips() if images == "kept" else collection.iter_whole_images()
        write = partial(write_dataset, samples, collection.names_by_class, format_)
        headers = {"Content-Disposition": 'attachment; filename="dataset.zip"'}
        return stream_file_response(write, headers, "application/zip")
