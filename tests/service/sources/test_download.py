import io

import pytest

from hsgdet.model.imagery.errors import TooLargeError
from hsgdet.service.sources.download import (
    DownloadError,
    UrlNotAllowedError,
    check_url,
    download_url,
)
from tests.support.http_server import run_http_server


@pytest.fixture
def server():
    with run_http_server() as server:
        server.routes |= {"/public/a.tif": b"image", "/private/a.tif": b"private"}
        yield server


def download(server, path, max_bytes=100):
    file = io.BytesIO()
    name = download_url(server.url + path, [f"{server.url}/public"], max_bytes, file)
    return name, file.getvalue()


def test_download_follows_an_allowed_redirect_and_redacts_the_query(server):
    server.routes["/public/latest"] = "a.tif"
    assert download(server, "/public/latest?sig=1") == (f"{server.url}/public/latest", b"image")


def test_no_url_is_allowed_by_default(server):
    with pytest.raises(UrlNotAllowedError, match="HSGDET_URL_PREFIXES"):
        download_url(f"{server.url}/public/a.tif", [], 100, io.BytesIO())
    assert not server.requested_paths


@pytest.mark.parametrize(
    "path",
    [
        "/private/a.tif",
        "/public-old/a.tif",
        "/public/../private/a.tif",
        "/public/%2e%2E/private/a.tif",
        "/public/..%2fprivate/a.tif",
        "/public/%252e%252e/private/a.tif",
        "/public/..;/private/a.tif",
        "/public/..\\private\\a.tif",
        "/public/%c0%ae%c0%ae/private/a.tif",
        "/private/a.tif?/public/",
    ],
)
def test_path_outside_the_prefix_is_never_requested(server, path):
    server.routes["/public/redirect"] = server.url + path
    for start in (path, "/public/redirect"):
        with pytest.raises(UrlNotAllowedError):
            download(server, start)
    assert server.requested_paths == ["/public/redirect"]


def test_other_origin_is_never_requested(server):
    with run_http_server() as other:
        server.routes["/public/redirect"] = f"{other.url}/public/a.tif"
        with pytest.raises(UrlNotAllowedError):
            download(server, "/public/redirect")
        for url in (
            f"{server.url}@{other.url.removeprefix('http://')}/public/a.tif",
            server.url.replace("http", "https") + "/public/a.tif",
            f"/vsicurl/{server.url}/public/a.tif",
        ):
            with pytest.raises(UrlNotAllowedError):
                check_url(url, [server.url])
        assert not other.requested_paths


@pytest.mark.parametrize("sends_length", [True, False])
def test_body_over_the_limit_is_rejected(server, sends_length):
    server.sends_length = sends_length
    with pytest.raises(TooLargeError, match="4 bytes"):
        download(server, "/public/a.tif", 4)


@pytest.mark.parametrize(("path", "cause"), [("missing", "404"), ("loop", "TooManyRedirects")])
def test_failed_download_names_the_cause(server, path, cause):
    server.routes["/public/loop"] = "loop"
    with pytest.raises(DownloadError, match=cause):
        download(server, f"/public/{path}")
