"""Input past a limit, sent to a real server that has too little memory to decode it."""

import json
import os
import socket
import sys
import zlib

import psutil
import pytest
import rasterio

from tests.support.doubles import encode_image, make_image
from tests.support.processes import build_post_header, run_server, wait_until
from tests.support.rasters import UTM, encode_tiff

SPARE_BYTES = 400 * 2**20
SHORT_TIMEOUT_SCRIPT = (
    "from hsgdet.service.api import uploads; from hsgdet.service.cli.app import main;"
    "uploads._READ_TIMEOUT_SECONDS = 1; main()"
)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    env = {"HSGDET_DATA_DIR": str(tmp_path_factory.mktemp("data")), "HSGDET_MAX_JOBS": "1"}
    env["HSGDET_WORKERS"] = "1"  # the script and the memory limit apply to one process
    with run_server(env, [sys.executable, "-c", SHORT_TIMEOUT_SCRIPT, "serve"]) as server:
        server.detect(encode_image(make_image()))
        process = psutil.Process(server.process.pid)
        process.rlimit(psutil.RLIMIT_DATA, [process.memory_info().data + SPARE_BYTES] * 2)
        server.client.timeout = 10
        yield server
        was_ready = server.is_ready()
        process.kill()  # a failed test may have left a request that never ends
        assert was_ready


def make_empty_tiff(width, height, count=1, dtype="uint8", **layout):
    with rasterio.MemoryFile() as file:
        shape = {"width": width, "height": height, "count": count, "dtype": dtype}
        file.open(driver="GTiff", sparse_ok=True, compress="deflate", **shape, **layout).close()
        return file.read()


def make_png_with_header_size(width, height):
    png = encode_image(make_image())
    header = b"IHDR" + width.to_bytes(4) + height.to_bytes(4) + png[24:29]
    return png[:12] + header + zlib.crc32(header).to_bytes(4) + png[33:]


def make_class_chain(length):
    nodes = [
        {
            "id": i,
            "name": f"c{i}",
            "parent_id": i - 1 or None,
            "origin": "user" if i > 1 else "seed",
        }
        for i in range(1, length + 1)
    ]
    return json.dumps({"format": 2, "fingerprint": "", "classes": nodes, "groups": []}).encode()


HUGE_BLOCKS = {"tiled": True, "blockxsize": 8192, "blockysize": 8192}
OVER_LIMIT_CASES = {
    "pixels": (
        "/detect",
        lambda: make_png_with_header_size(60_000, 60_000),
        413,
        "67,108,864 pixels",
    ),
    "preview": (
        "/preview",
        lambda: make_png_with_header_size(60_000, 60_000),
        413,
        "67,108,864 pixels",
    ),
    "scene": (
        "/jobs",
        lambda: make_png_with_header_size(300_000, 300_000),
        413,
        "40,000,000,000 pixels",
    ),
    "side": ("/detect", lambda: make_empty_tiff(60_000_000, 1), 422, "1,048,576 pixels"),
    "bands": ("/detect", lambda: make_empty_tiff(4096, 4096, 5000), 422, "limit of 256"),
    "blocks": (
        "/detect",
        lambda: make_empty_tiff(64, 64, 8, "float64", **HUGE_BLOCKS),
        422,
        "blocks",
    ),
    "json": ("/vocabulary", lambda: iter([b" " * 2**20] * 3), 413, "1,048,576 bytes"),
    "name": ("/vocabulary", lambda: json.dumps({"name": "x" * 10**6}), 422, "100 characters"),
    "depth": ("/vocabulary/import", lambda: make_class_chain(50_000), 422, "16 levels"),
}


@pytest.mark.parametrize("case", OVER_LIMIT_CASES)
def test_over_limit_input_is_rejected_before_decoding(server, case):
    route, make_content, status, cause = OVER_LIMIT_CASES[case]
    response = server.client.post(
        route, content=make_content(), headers={"content-type": "application/json"}
    )
    assert response.status_code == status
    assert cause in response.json()["detail"]


def test_too_many_files_are_rejected(server):
    response = server.client.post("/detect", files=[("file", ("a", b"x"))] * 65)
    assert (response.status_code, "64" in response.json()["detail"]) == (400, True)


def begin_upload(server, route, length):
    connection = socket.create_connection(("127.0.0.1", server.client.base_url.port), 10)
    connection.sendall(build_post_header(route, length))
    return connection


@pytest.mark.parametrize("route", ["/detect", "/jobs", "/vocabulary/import", "/vocabulary"])
def test_excessive_content_length_is_rejected_before_the_body(server, route):
    with begin_upload(server, route, 2**40) as connection:
        assert connection.recv(99).startswith(b"HTTP/1.1 413")


def test_stalled_upload_releases_its_queue_slot(server):
    with begin_upload(server, "/detect", 999) as connection:
        assert connection.recv(99).startswith(b"HTTP/1.1 408")
    assert server.get("/stats")["requests"]["in_progress"] == 0


def test_upload_in_progress_counts_as_an_open_job(server):
    def get_status():
        return server.client.post("/jobs", content=b"text").status_code

    def is_refused_during_upload():
        # If this request arrives first, it takes the slot and the upload is the one refused.
        with begin_upload(server, "/jobs", 999):
            return get_status() == 503

    wait_until(is_refused_during_upload, 5, "the limit")
    wait_until(lambda: get_status() == 415, 5, "the slot to be released")
    assert server.get("/jobs") == []


def make_tiff_with_external_overviews(path):
    with rasterio.MemoryFile() as file:
        with file.open(driver="GTiff", width=256, height=256, count=3, dtype="uint8") as dataset:
            dataset.write(make_image().transpose(2, 0, 1))
            dataset.update_tags(ns="OVERVIEWS", OVERVIEW_FILE=str(path))
        return file.read()


def make_tiff_with_datum_grid(path):
    crs = rasterio.CRS.from_string("+proj=igh +ellps=bessel +nadgrids=" + "x" * len(str(path)))
    content = encode_tiff(make_image(), **UTM | {"crs": crs})
    return content.replace(b"x" * len(str(path)), os.fsencode(path))


def make_vrt(path):
    band = f"<VRTRasterBand><SimpleSource><SourceFilename>{path}</SourceFilename></SimpleSource>"
    return f'<VRTDataset rasterXSize="9" rasterYSize="9">{band}</VRTRasterBand></VRTDataset>'


@pytest.mark.parametrize("route", ["/detect", "/jobs"])
@pytest.mark.parametrize(
    "make_content", [make_tiff_with_external_overviews, make_tiff_with_datum_grid, make_vrt]
)
def test_upload_cannot_reference_external_files(server, tmp_path, route, make_content):
    os.mkfifo(other := tmp_path / "other")  # opening it would hang
    assert server.client.post(route, content=make_content(other)).status_code in (415, 422)


def test_inline_crs_is_not_an_external_reference(server):
    crs = rasterio.CRS.from_string("+proj=igh +datum=WGS84 +nadgrids=@null")
    assert b"ESRI PE String" in (image := encode_tiff(make_image(), **UTM | {"crs": crs}))
    assert server.client.post("/detect?format=geojson", content=image).is_success
