"""Download an image for the server, from the URL prefixes that its operator lists."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import IO, BinaryIO
from urllib.parse import unquote

import httpx

from hsgdet.model.imagery.errors import ImageError, TooLargeError

TIMEOUT_SECONDS = 60
_MAX_REDIRECTS = 5
# What a server might resolve to a parent directory, or cut the path at.
_UNSAFE_PATH = re.compile(r"(^|/)\.\.[. ]*(/|;|$)|[\\\x00-\x1f]|%(2e|2f|5c|25|u)|\ufffd", re.I)


class UrlNotAllowedError(ImageError):
    """The URL, or a redirect from it, is under none of the allowed prefixes."""


class DownloadError(ImageError):
    """The URL's server cannot be reached, or does not return the file."""


def redact_url(url: str | httpx.URL) -> str:
    """Drop the credentials and the query, which may hold a signature."""
    return str(httpx.URL(url).copy_with(username=None, password=None, query=None, fragment=None))


def check_url(url: str, prefixes: Sequence[str]) -> None:
    """Raise UrlNotAllowedError unless `url` is under one of `prefixes`. Makes no connection.

    A prefix ends at a path segment, so `/data` allows `/data/a.tif` but not `/data-private`.
    """
    if not prefixes:
        raise UrlNotAllowedError("this server opens no URL; its operator sets HSGDET_URL_PREFIXES")
    try:
        parsed = httpx.URL(url)
        is_allowed = (
            parsed.scheme in ("http", "https")
            and not parsed.userinfo
            and not _UNSAFE_PATH.search(unquote(_get_raw_path(parsed)))
            and any(_is_under_prefix(parsed, httpx.URL(prefix)) for prefix in prefixes)
        )
    except (httpx.InvalidURL, UnicodeError):
        is_allowed = False
    if not is_allowed:
        raise UrlNotAllowedError("the URL, or a redirect from it, is outside HSGDET_URL_PREFIXES")


def download_url(url: str, prefixes: Sequence[str], max_bytes: int, file: BinaryIO) -> str:
    """Write the body of `url` to `file`, and return the image's name. Every redirect is checked.

    Raises:
        UrlNotAllowedError, DownloadError, TooLargeError
    """
    check_url(url, prefixes)
    with create_client() as client:
        client.event_hooks["request"].append(lambda request: check_url(str(request.url), prefixes))
        with open_response(client, url) as response:
            write_body(response, max_bytes, file)
    return redact_url(url)


def create_client() -> httpx.Client:
    return httpx.Client(
        headers={"Accept-Encoding": "identity"},
        timeout=TIMEOUT_SECONDS,
        follow_redirects=True,
        max_redirects=_MAX_REDIRECTS,
    )


@contextmanager
def open_response(
    client: httpx.Client, url: str, headers: dict[str, str] | None = None
) -> Iterator[httpx.Response]:
    """Stream a successful GET. Any failure, also while the body is read, is a DownloadError."""
    try:
        with client.stream("GET", url, headers=headers) as response:
            if not response.is_success:
                raise DownloadError(f"{redact_url(url)}: HTTP status {response.status_code}")
            yield response
    except httpx.InvalidURL as error:
        raise DownloadError(f"the URL is invalid: {error}") from error
    except httpx.HTTPError as error:
        raise DownloadError(f"{redact_url(url)}: {type(error).__name__}: {error}") from error


def write_body(response: httpx.Response, max_bytes: int, file: IO[bytes]) -> None:
    too_large = TooLargeError(
        f"{redact_url(response.url)} is over the limit of {max_bytes:,} bytes"
    )
    if int(response.headers.get("Content-Length", 0)) > max_bytes:
        raise too_large
    byte_count = 0
    for chunk in response.iter_bytes():
        if (byte_count := byte_count + len(chunk)) > max_bytes:
            raise too_large
        file.write(chunk)
    file.flush()


def _get_raw_path(url: httpx.URL) -> str:
    return url.raw_path.partition(b"?")[0].decode("ascii")


def _is_under_prefix(url: httpx.URL, prefix: httpx.URL) -> bool:
    directory = _get_raw_path(prefix).rstrip("/") + "/"
    return (url.scheme, url.raw_host, url.port) == (
        prefix.scheme,
        prefix.raw_host,
        prefix.port,
    ) and (_get_raw_path(url) + "/").startswith(directory)
