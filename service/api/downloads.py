"""Build HTTP responses from reports."""

import io
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from tempfile import TemporaryFile
from typing import BinaryIO

from fastapi.responses import Response, StreamingResponse

from hsgdet.service.output.formats import OutputFormat
from hsgdet.service.output.report import Report

_CHUNK_BYTES = 2**20


def build_report_response(report: Report, format_: OutputFormat) -> Response:
    """Serialize `report` in memory, so that a full disk does not fail detection."""
    format_.write(report, file := io.BytesIO())
    return Response(file.getvalue(), 200, build_report_headers(report, format_), format_.media_type)


def stream_report_response(report: Report, format_: OutputFormat) -> Response:
    write = partial(format_.write, report)
    return stream_file_response(write, build_report_headers(report, format_), format_.media_type)


def stream_file_response(
    write: Callable[[BinaryIO], None], headers: dict[str, str], media_type: str
) -> Response:
    """Call `write` on a temporary file, and stream that file."""
    with ExitStack() as on_error:
        write(file := on_error.enter_context(TemporaryFile()))
        on_error.pop_all()  # the response outlives this call
    headers = headers | {"Content-Length": str(file.tell())}
    file.seek(0)

    def iter_chunks() -> Iterator[bytes]:
        # An abandoned download finalizes this generator, which closes the file.
        with file:
            while chunk := file.read(_CHUNK_BYTES):
                yield chunk

    return StreamingResponse(iter_chunks(), 200, headers, media_type)


def build_report_headers(report: Report, format_: OutputFormat) -> dict[str, str]:
    """Repeat the vocabulary version and warnings, for formats that have no such fields."""
    headers = {
        "Content-Disposition": f'inline; filename="detections{format_.extension}"',
        "X-Vocabulary-Version": str(report.vocabulary_version),
    }
    codes_by_text = {
        text: code
        for image in report.images
        for text, code in zip(image.summary.warnings, image.summary.warning_codes, strict=True)
    }
    if texts := sorted(codes_by_text):
        headers["X-Warnings"] = " | ".join(texts)
        headers["X-Warning-Codes"] = " | ".join(codes_by_text[text] for text in texts)
    return headers
