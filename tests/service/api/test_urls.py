"""Images given by URL, from a server that the test starts on loopback."""

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.support.doubles import encode_image, make_image, open_block_service
from tests.support.jobs import wait_for_job

IMAGE = encode_image(make_image())


class ImageHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.paths.append(self.path)
        self.send_response({"/open/moved": 302, "/open/missing": 404}.get(self.path, 200))
        self.send_header("Location", "/private/a.png")
        self.end_headers()
        self.wfile.write(IMAGE)

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def origin():
    with ThreadingHTTPServer(("127.0.0.1", 0), ImageHandler) as server:
        server.paths, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def client(files, origin, tmp_path_factory):
    options = {"url_prefixes": [f"{origin.url}/open/"], "max_body_bytes": 2 * len(IMAGE) + 1}
    with open_block_service(files, data_dir=tmp_path_factory.mktemp("data"), **options) as opened:
        yield opened[0]


def test_detect_and_jobs_download_a_url_and_keep_its_query_private(client, origin):
    url = f"{origin.url}/open/a.png?signature=secret"
    response = client.post("/detect", params={"url": [url, url]})
    assert [len(result["detections"]) for result in response.json()["results"]] == [1, 1]
    job = wait_for_job(client, client.post("/jobs", params={"url": url}).headers["location"])
    assert job["counts"] == {"airplane": 1}
    assert job["image"]["filename"] == f"{origin.url}/open/a.png"
    assert "secret" not in response.text + str(job)
    assert client.post("/detect", params={"url": [url] * 3}).status_code == 413
    assert client.post("/detect", params={"url": url}, content=IMAGE).status_code == 422


@pytest.mark.parametrize("route", ["/detect", "/jobs"])
@pytest.mark.parametrize(
    ("path", "status"), [("/private/a.png", 403), ("/open/moved", 403), ("/open/missing", 502)]
)
def test_url_outside_the_prefixes_is_not_requested(client, origin, route, path, status):
    assert client.post(route, params={"url": origin.url + path}).status_code == status
    assert all(path.startswith("/open/") for path in origin.paths)


def test_no_url_is_allowed_by_default(files, origin, tmp_path):
    with open_block_service(files, data_dir=tmp_path) as (client, _):
        response = client.post("/detect", params={"url": f"{origin.url}/open/default.png"})
    assert response.status_code == 403 and "/open/default.png" not in origin.paths
