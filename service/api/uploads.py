"""Receive a request's images, as multipart `file` parts, as the raw body or by URL."""

from collections.abc import AsyncIterator, Sequence
from contextlib import ExitStack, asynccontextmanager
from tempfile import SpooledTemporaryFile
from typing import BinaryIO, cast

from anyio import CapacityLimiter, from_thread, move_on_after, to_thread
from fastapi import HTTPException, status
from pydantic import BaseModel, Field, HttpUrl
from python_multipart.multipart import parse_options_header
from starlette.datastructures import UploadFile
from starlette.requests import Request
from starlette.types import Message

from hsgdet.model.imagery.errors import ImageError, TooLargeError
from hsgdet.service.api.disconnects import cancel_on_disconnect
from hsgdet.service.sources.download import check_url, download_url

_IN_MEMORY_BYTES = 2**20
_TAIL_BYTES = 1024
_READ_TIMEOUT_SECONDS = 30
_MAX_FIELDS = 8  # none is valid, but up to this many get a specific error message
_IMAGE_SCHEMA = {"type": "string", "format": "binary"}
_MULTIPART_SCHEMA = {
    "type": "object",
    "properties": {"file": {"type": "array", "items": _IMAGE_SCHEMA}},
}
_CONTENT_TYPES = {
    "multipart/form-data": {"schema": _MULTIPART_SCHEMA},
    "application/octet-stream": {"schema": _IMAGE_SCHEMA},
}
UPLOAD_SCHEMA = {"requestBody": {"required": True, "content": _CONTENT_TYPES}}
UPLOAD_OR_URL_SCHEMA = {"requestBody": {"content": _CONTENT_TYPES}}


class UrlOptions(BaseModel):
    # A URL can hold a signature, so it is never serialized.
    url: list[str] = Field([], exclude=True, description="Images to download, in place of a body")


class LimitedRequest(Request):
    """Adds a size limit and a read timeout, and keeps the body's tail to detect truncation."""

    def __init__(self, request: Request, limit: int) -> None:
        super().__init__(request.scope, self._receive_limited)
        self.tail = b""
        self._request = request
        self._limit = limit
        self._received = 0
        self._check_size(int(request.headers.get("content-length", 0)))

    async def _receive_limited(self) -> Message:
        with move_on_after(_READ_TIMEOUT_SECONDS):
            message = await self._request.receive()
            chunk = message.get("body", b"")
            self._received += len(chunk)
            self._check_size(self._received)
            self.tail = (self.tail + chunk[-_TAIL_BYTES:])[-_TAIL_BYTES:]
            return message
        # Without the timeout, a stalled client would hold its queue slot indefinitely.
        detail = f"no body data was received for {_READ_TIMEOUT_SECONDS} s; retry the request"
        raise HTTPException(status.HTTP_408_REQUEST_TIMEOUT, detail, {"Connection": "close"})

    def _check_size(self, size: int) -> None:
        if size > self._limit:
            raise TooLargeError(f"the body is over the limit of {self._limit:,} bytes")


class _DownloadFile(SpooledTemporaryFile[bytes]):
    """Written from a request's thread. A write raises once that request is cancelled."""

    def write(self, chunk: bytes) -> int:  # type: ignore[override]
        from_thread.check_cancelled()
        return super().write(chunk)


@asynccontextmanager
async def receive_images(
    request: Request,
    max_bytes: int,
    max_files: int,
    urls: Sequence[str],
    url_prefixes: Sequence[HttpUrl],
) -> AsyncIterator[list[UploadFile]]:
    """Yield the files at `urls` or, if there are none, the uploaded files."""
    if not urls:
        async with _receive_uploads(request, max_bytes, max_files) as uploads:
            yield uploads
        return
    prefixes = list(map(str, url_prefixes))
    for url in urls:
        check_url(url, prefixes)
    if len(urls) > max_files:
        raise ImageError(f"`url` is given {len(urls)} times, over the limit of {max_files} files")
    async for chunk in LimitedRequest(request, max_bytes).stream():
        if chunk:
            raise ImageError("send either `url` or a body, not both")
    with ExitStack() as stack:
        # With its own limiter, a slow download holds no thread of the shared pool.
        work = to_thread.run_sync(
            _download_files, stack, urls, prefixes, max_bytes, limiter=CapacityLimiter(1)
        )
        yield await cancel_on_disconnect(request, work)


def _download_files(
    stack: ExitStack, urls: Sequence[str], prefixes: Sequence[str], max_bytes: int
) -> list[UploadFile]:
    uploads = []
    for url in urls:
        file = cast(BinaryIO, stack.enter_context(_DownloadFile(_IN_MEMORY_BYTES)))
        name = download_url(url, prefixes, max_bytes, file)
        uploads.append(UploadFile(file, size=file.tell(), filename=name))
        max_bytes -= file.tell()
        file.seek(0)
    return uploads


@asynccontextmanager
async def _receive_uploads(
    request: Request, max_bytes: int, max_files: int
) -> AsyncIterator[list[UploadFile]]:
    """Yield the uploaded files. Those over `_IN_MEMORY_BYTES` are spooled to disk."""
    request = LimitedRequest(request, max_bytes)
    content_type, parameters = parse_options_header(request.headers.get("content-type"))
    if content_type == b"multipart/form-data":
        async with request.form(max_files=max_files, max_fields=_MAX_FIELDS) as form:
            if b"--" + parameters[b"boundary"] + b"--" not in request.tail:
                raise ImageError("the form is truncated: it has no closing boundary")
            files = [part for part in form.getlist("file") if isinstance(part, UploadFile)]
            if not files or len(files) < len(form.multi_items()):
                raise ImageError(
                    "send each image as a file part named 'file' (curl -F file=@tile.jpg), "
                    "and options in the query string"
                )
            yield files
    else:
        with SpooledTemporaryFile(_IN_MEMORY_BYTES) as spool:
            body = UploadFile(cast(BinaryIO, spool), size=0)
            async for chunk in request.stream():
                await body.write(chunk)
            await body.seek(0)
            yield [body]
