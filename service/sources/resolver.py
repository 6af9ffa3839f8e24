"""Resolve the inputs of the command line and the Python API, which the user trusts."""

import json
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp
from typing import Any, Self
from urllib.parse import urljoin, urlsplit
from urllib.request import url2pathname

import pystac

from hsgdet.model.imagery.band_stack import stack_bands
from hsgdet.model.imagery.errors import ImageError
from hsgdet.model.imagery.file_content import FileContent, open_content, read_content_head
from hsgdet.model.imagery.local_files import make_local_source, parse_crs
from hsgdet.model.imagery.source import ImageSource
from hsgdet.service.sources.download import create_client, redact_url
from hsgdet.service.sources.http_file import HttpFetcher
from hsgdet.service.sources.location import Location
from hsgdet.service.sources.stac import parse_items, select_imagery

_SNIFFED_BYTES = 256


def is_url(location: object) -> bool:
    return isinstance(location, str) and location.lower().startswith(("http://", "https://"))


class SourceResolver:
    """Its sources can be read until it is closed, which deletes their downloads.

    Args:
        crs: for files that have coordinates but no CRS.
        max_bytes: the limit of one download.
        on_error: receives the error of an input or a STAC item, which is then left out. The
            default raises it.
    """

    def __init__(
        self,
        crs: str | None,
        max_bytes: int,
        on_error: Callable[[Exception], None] | None = None,
    ) -> None:
        self._crs = crs
        self._max_bytes = max_bytes
        self._on_error = on_error
        self._stack = ExitStack()

    def resolve(self, location: Location) -> list[ImageSource]:
        """Return the image at a path or URL, or that of each item of a STAC document."""
        sources = []
        with self._report_errors():
            if isinstance(location, pystac.Item | pystac.ItemCollection):
                items = [location] if isinstance(location, pystac.Item) else list(location)
                return self._resolve_items(items, allows_local_files=True)
            source = self._open_href(href := os.fspath(location))
            if not _is_json(source.content):
                return [source]
            try:
                for items in self._iter_stac_pages(source.content, href):
                    sources += self._resolve_items(items, allows_local_files=not is_url(href))
            except ImageError as error:
                raise ImageError(f"{source.name}: {error}") from error
        return sources

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    @cached_property
    def _directory(self) -> Path:
        return Path(self._stack.enter_context(TemporaryDirectory(prefix="hsgdet-")))

    @cached_property
    def _fetcher(self) -> HttpFetcher:
        client = self._stack.enter_context(create_client())
        return HttpFetcher(client, self._directory, self._max_bytes)

    @contextmanager
    def _report_errors(self) -> Iterator[None]:
        try:
            yield
        except (ImageError, OSError) as error:
            if not self._on_error:
                raise
            self._on_error(error)

    def _open_href(self, href: str, needs_whole_file: bool = False) -> ImageSource:
        """A remote file is not the user's own, so it is opened as an upload is."""
        if is_url(href):
            content = (self._fetcher.download if needs_whole_file else self._fetcher.open_url)(href)
            return ImageSource(redact_url(href), content, crs=parse_crs(self._crs))
        scheme, separator, _ = href.partition("://")
        if separator and scheme != "file":
            raise ImageError(f"{scheme}:// URLs are not supported; use the file's https:// URL")
        path = url2pathname(urlsplit(href).path) if separator else href
        return make_local_source(Path(path), self._crs)

    def _iter_stac_pages(self, content: FileContent, href: str) -> Iterator[list[pystac.Item]]:
        """Follow the `next` links of a STAC API's response."""
        visited_hrefs = {href}
        while True:
            document = _parse_json(content)
            yield parse_items(document, href if is_url(href) else str(Path(href).absolute()))
            links = document.get("links", []) if is_url(href) and "features" in document else []
            if not (link := next((link for link in links if link.get("rel") == "next"), None)):
                return
            href = urljoin(href, link.get("href", ""))
            if link.get("method", "GET") != "GET" or href in visited_hrefs:
                raise ImageError("its next page cannot be fetched; save the search to a file")
            visited_hrefs.add(href)
            content = self._fetcher.download(href)

    def _resolve_items(
        self, items: list[pystac.Item], allows_local_files: bool
    ) -> list[ImageSource]:
        sources = []
        for item in items:
            with self._report_errors():
                hrefs, band_names, acquired_at = select_imagery(item)
                if not (allows_local_files or all(map(is_url, hrefs))):
                    raise ImageError(f"remote STAC item {item.id} has an asset that is not HTTP(S)")
                source, *others = (self._open_href(href, len(hrefs) > 1) for href in hrefs)
                if others:
                    path = Path(mkdtemp(dir=self._directory), "bands.vrt")
                    source = stack_bands(item.id, [source, *others], path)
                sources.append(replace(source, acquired_at=acquired_at, band_names=band_names))
        return sources


def _is_json(content: FileContent) -> bool:
    return read_content_head(content, _SNIFFED_BYTES).lstrip(b"\xef\xbb\xbf \t\r\n")[:1] == b"{"


def _parse_json(content: FileContent) -> dict[str, Any]:
    try:
        with open_content(content) as file:
            return dict(json.load(file))
    except (ValueError, TypeError) as error:
        raise ImageError(f"the file is not valid JSON: {error}") from error
