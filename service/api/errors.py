"""One table from exception to status. Every error is JSON with a `detail` sentence."""

import json
import logging

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import Response
from starlette.requests import ClientDisconnect

from hsgdet.graph_store.catalog.errors import (
    CatalogNotFoundError,
    CollectionFullError,
    IndexNotReadyError,
    NoEmbeddingError,
)
from hsgdet.graph_store.errors import TRANSIENT_STORE_ERRORS
from hsgdet.graph_store.jobs.records import JobNotFoundError
from hsgdet.graph_store.vocabulary.store import UnknownVersionError
from hsgdet.graph_store.vocabulary.tree import ConflictError, EditError, NotFoundError
from hsgdet.model.errors import ModelError
from hsgdet.model.imagery.errors import (
    ImageError,
    NotAnImageError,
    NotGeoreferencedError,
    TooLargeError,
)
from hsgdet.service.catalog.changes import ComparisonError
from hsgdet.service.detection.filtering import UnknownLabelError
from hsgdet.service.disk import is_disk_full
from hsgdet.service.jobs.manager import SceneUnavailableError, TooManyJobsError
from hsgdet.service.review.areas import UnreviewedDetectionsError
from hsgdet.service.review.dataset import DatasetError
from hsgdet.service.review.editing import ReviewError
from hsgdet.service.sources.download import DownloadError, UrlNotAllowedError
from hsgdet.service.vocabulary_cache import OutdatedVersionError

_STATUS_BY_ERROR: dict[type[Exception], int] = {
    ClientDisconnect: 400,
    UrlNotAllowedError: 403,
    UnknownVersionError: 404,
    JobNotFoundError: 404,
    NotFoundError: 404,
    CatalogNotFoundError: 404,
    ConflictError: 409,
    CollectionFullError: 409,
    UnreviewedDetectionsError: 409,
    DatasetError: 409,
    OutdatedVersionError: 410,
    SceneUnavailableError: 410,
    TooLargeError: 413,
    NotAnImageError: 415,
    NotGeoreferencedError: 422,
    ImageError: 422,
    EditError: 422,
    UnknownLabelError: 422,
    ComparisonError: 422,
    NoEmbeddingError: 422,
    ReviewError: 422,
    IndexNotReadyError: 503,
    DownloadError: 502,
    ModelError: 503,
    TooManyJobsError: 503,
}
log = logging.getLogger(__name__)


def add_error_handlers(app: FastAPI) -> None:
    for error_type in _STATUS_BY_ERROR:
        app.add_exception_handler(error_type, _handle_known_error)
    for error_type in TRANSIENT_STORE_ERRORS:
        app.add_exception_handler(error_type, _handle_store_outage)
    app.exception_handler(RequestValidationError)(_handle_validation_error)
    app.add_exception_handler(OSError, _handle_disk_full)
    app.add_exception_handler(Exception, _handle_unexpected_error)


async def _handle_known_error(_: Request, error: Exception) -> Response:
    status = next(_STATUS_BY_ERROR[t] for t in type(error).__mro__ if t in _STATUS_BY_ERROR)
    return _build_error_response(
        status, str(error), {"Retry-After": "60"} if status == 503 else None
    )


async def _handle_validation_error(_: Request, error: RequestValidationError) -> Response:
    problems = (
        f"{'.'.join(map(str, problem['loc'][1:] or problem['loc']))}: {problem['msg']}"
        for problem in error.errors()
    )
    return _build_error_response(422, "; ".join(problems))


async def _handle_store_outage(_: Request, error: Exception) -> Response:
    log.warning("the store cannot be reached: %s", error)
    return _build_error_response(
        503, "the store cannot be reached, or its disk is full; retry", {"Retry-After": "5"}
    )


async def _handle_unexpected_error(_: Request, error: Exception) -> Response:
    return _build_error_response(500, "internal error; the server's log has the cause")


async def _handle_disk_full(_: Request, error: Exception) -> Response:
    if not is_disk_full(error):
        raise error
    log.warning("a disk is full: %s", error)
    return _build_error_response(
        507, "the server's disk is full; free some space, or delete finished jobs"
    )


def _build_error_response(
    status: int, detail: str, headers: dict[str, str] | None = None
) -> Response:
    # Escaped to ASCII: `detail` may contain a lone surrogate, which UTF-8 cannot encode.
    return Response(json.dumps({"detail": detail}), status, headers, "application/json")
