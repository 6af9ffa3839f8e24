"""A TIFF on an HTTP server, read through range requests."""

import io
import logging
import re
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import TYPE_CHECKING, BinaryIO

import httpx
from cachetools import LRUCache

from hsgdet.model.imagery.datasets import identify_driver
from hsgdet.model.imagery.external_references import reject_external_files
from hsgdet.model.imagery.file_content import compute_content_digest
from hsgdet.service.sources.download import DownloadError, open_response, redact_url, write_body

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

_BLOCK_BYTES = 2**18
_CACHED_BLOCKS = 256
_ATTEMPT_COUNT = 3
_CONTENT_RANGE = re.compile(r"bytes 0-\d+/(\d+)")
log = logging.getLogger(__name__)


class HttpFetcher:
    """Opens URLs with one connection pool and one block cache. Downloads go to `directory`."""

    def __init__(self, client: httpx.Client, directory: Path, max_bytes: int) -> None:
        self._client = client
        self._directory = directory
        self._max_bytes = max_bytes
        self._blocks: LRUCache[tuple[str, int], bytes] = LRUCache(_CACHED_BLOCKS)

    def open_url(self, url: str) -> "Path | HttpFile":
        """Download the file, unless it is a TIFF whose server supports range requests."""
        with open_response(self._client, url, _build_range_header(0)) as response:
            if response.status_code != httpx.codes.PARTIAL_CONTENT:
                return self._save_body(response)
            head, headers = response.read(), response.headers
        content_range = _CONTENT_RANGE.fullmatch(headers.get("Content-Range", ""))
        if not content_range or len(head) < _BLOCK_BYTES or identify_driver(head) != "GTiff":
            return self.download(url)
        reject_external_files(head, "GTiff")
        self._blocks[url, 0] = head
        version = [redact_url(url), content_range[1], *map(headers.get, ("ETag", "Last-Modified"))]
        digest = compute_content_digest(str(version).encode() + head)
        return HttpFile(self, url, int(content_range[1]), digest)

    def download(self, url: str) -> Path:
        with open_response(self._client, url) as response:
            return self._save_body(response)

    def read_block(self, url: str, index: int) -> bytes:
        """Return no bytes on failure, which GDAL reports as a failed read."""
        for attempt in range(1, _ATTEMPT_COUNT + 1):
            if (url, index) in self._blocks:
                break
            try:
                with open_response(self._client, url, _build_range_header(index)) as response:
                    if response.status_code != httpx.codes.PARTIAL_CONTENT:
                        raise DownloadError(f"{redact_url(url)}: the range request was ignored")
                    self._blocks[url, index] = response.read()
            except DownloadError as error:
                log.warning("attempt %d of %d failed: %s", attempt, _ATTEMPT_COUNT, error)
        return self._blocks.get((url, index), b"")

    def _save_body(self, response: httpx.Response) -> Path:
        with NamedTemporaryFile(dir=self._directory, delete=False) as file:
            write_body(response, self._max_bytes, file.file)
        return Path(file.name)


@dataclass(frozen=True)
class HttpFile:
    """A `RemoteContent`."""

    fetcher: HttpFetcher
    url: str = field(repr=False)
    size: int
    digest: str
    """Covers the URL, the version and the header, since the file is never read whole."""

    def open(self) -> BinaryIO:
        return io.BufferedReader(_RangeReader(self))


class _RangeReader(io.RawIOBase):
    def __init__(self, file: HttpFile) -> None:
        self._file = file
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._file.size)[whence]
        return self._position

    def readinto(self, buffer: "WriteableBuffer") -> int:
        if self._position >= self._file.size:
            return 0
        view = memoryview(buffer)
        index, start = divmod(self._position, _BLOCK_BYTES)
        data = self._file.fetcher.read_block(self._file.url, index)[start : start + len(view)]
        view[: len(data)] = data
        self._position += len(data)
        return len(data)


def _build_range_header(block_index: int) -> dict[str, str]:
    return {"Range": f"bytes={block_index * _BLOCK_BYTES}-{(block_index + 1) * _BLOCK_BYTES - 1}"}
