"""`POST /detect` and `POST /preview`."""

import io
from contextlib import closing
from datetime import UTC, datetime
from functools import partial
from itertools import product
from typing import Annotated

from fastapi import Query, Request, Response

from hsgdet.model.imagery.errors import ImageError, TooLargeError
from hsgdet.model.imagery.options import ReadOptions
from hsgdet.model.imagery.source import ImageSource
from hsgdet.service.api.dependencies import CurrentAdmission, CurrentPipeline, CurrentSettings
from hsgdet.service.api.disconnects import iter_until_cancelled
from hsgdet.service.api.downloads import build_report_response
from hsgdet.service.api.routing import create_guarded_router
from hsgdet.service.api.uploads import UPLOAD_OR_URL_SCHEMA, UPLOAD_SCHEMA, UrlOptions
from hsgdet.service.detection.pipeline import Pipeline
from hsgdet.service.detection.scene_detector import DetectionTask
from hsgdet.service.options import DetectOptions
from hsgdet.service.output.annotated_image import render_image
from hsgdet.service.output.formats import FORMATS, FormatName
from hsgdet.service.output.report import ImageReport, Report
from hsgdet.service.schemas import DetectReply

router = create_guarded_router()


class DetectQuery(DetectOptions, UrlOptions):
    format: FormatName = "json"


@router.post(
    "/detect", response_model=DetectReply, openapi_extra=UPLOAD_OR_URL_SCHEMA, name="detect"
)
async def detect_objects(
    request: Request,
    query: Annotated[DetectQuery, Query()],
    pipeline: CurrentPipeline,
    admission: CurrentAdmission,
) -> Response:
    """Detect objects in one or more images."""
    settings = pipeline.settings
    handle_sources = partial(_build_detect_response, pipeline, query, datetime.now(UTC))
    try:
        return await admission.run(
            request,
            settings.max_body_bytes,
            settings.max_files,
            handle_sources,
            query.url,
            is_rendered=FORMATS[query.format].is_single_image,
        )
    except TooLargeError as error:
        raise TooLargeError(f"{error}; POST a large scene to /jobs") from error


@router.post("/preview", response_class=Response, openapi_extra=UPLOAD_SCHEMA, name="preview")
async def render_preview(
    request: Request,
    options: Annotated[ReadOptions, Query()],
    settings: CurrentSettings,
    admission: CurrentAdmission,
) -> Response:
    """Render the network's RGB input as a JPEG, for any supported file format."""

    def handle_sources(sources: list[ImageSource]) -> Response:
        image, _ = render_image(sources[0], options, settings.max_pixels)
        image.save(file := io.BytesIO(), "JPEG", quality=92)
        return Response(file.getvalue(), media_type="image/jpeg")

    return await admission.run(
        request, settings.max_body_bytes, 1, handle_sources, is_rendered=True
    )


def _build_detect_response(
    pipeline: Pipeline, query: DetectQuery, received_at: datetime, sources: list[ImageSource]
) -> Response:
    """Use one vocabulary version for all `sources`. If one is invalid, store nothing."""
    format_ = FORMATS[query.format]
    if format_.is_single_image and len(sources) > 1:
        raise ImageError(f"format={query.format} holds one image; send one file per request")
    task = DetectionTask(
        query,
        pipeline.resolve_vocabulary(query),
        pipeline.settings.max_pixels,
        format_.needs_georeference,
    )
    images, row_steps = [], []
    for source in sources:
        # GDAL's environment is per thread, so the scene must be closed on this one.
        with closing(pipeline.run(source, task)) as progress:
            steps = list(iter_until_cancelled(progress))
        detections = sorted((d for step in steps for d in step.detections), key=lambda d: -d.score)
        images.append(ImageReport(source, steps[-1].summary, detections))
        row_steps += [step for step in steps if step.ends_row]
    pipeline.catalog_writer.store_steps(row_steps, received_at)
    sightings = [sighting for step in row_steps for sighting in step.sightings]
    warnings = [pipeline.publisher.try_publish(sightings, received_at)]
    if query.learn:
        warnings.append(pipeline.publisher.check_worker())
    pipeline.process_metrics.increment_counters(images=len(images))
    for image, warning in product(images, warnings):
        image.summary.add_warning(warning)
    report = Report(pipeline.files.model_id, task.vocabulary.version, query, images)
    with pipeline.process_metrics.time_stage("answer"):
        return build_report_response(report, format_)
