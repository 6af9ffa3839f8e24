import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import anyio
import pytest
import rasterio

from hsgdet.model.imagery.source import ImageSource
from hsgdet.service.api.admission import AdmissionQueue
from tests.support.doubles import encode_image, make_image, open_block_service
from tests.support.jobs import SCENE, PausingRuntime, submit_job, wait_for_job
from tests.support.processes import wait_until

IMAGE = encode_image(make_image(512, 512), "JPEG", progressive=True)
ROUTES = ["/detect", "/preview", "/vocabulary/teach?name=silo&box=100,40,140,60"]


def test_requests_decode_only_as_many_images_as_fit_the_budget(files, tmp_path, monkeypatch):
    request_bytes = ImageSource(None, IMAGE).estimate_decode_bytes(sys.maxsize) + len(IMAGE)
    open_scene, estimate = ImageSource.open, AdmissionQueue._estimate_decode_bytes
    opened, estimated, runtime = [], [], PausingRuntime(files, 0)
    monkeypatch.setattr(ImageSource, "open", lambda *a: (opened.append(1), open_scene(*a))[1])
    monkeypatch.setattr(
        AdmissionQueue, "_estimate_decode_bytes", lambda *a: (estimate(*a), estimated.append(1))[0]
    )
    options = {"data_dir": tmp_path, "memory_budget_bytes": int(2.5 * request_bytes)}
    with (
        open_block_service(files, runtime, **options) as (client, _),
        ThreadPoolExecutor(6) as pool,
    ):
        futures = [pool.submit(client.post, "/detect", content=IMAGE) for _ in range(6)]
        try:
            wait_until(lambda: len(estimated) == 6 and len(opened) >= 2, 30, "the requests")
            # A small request overtakes those that wait, so they had time to start.
            assert client.post("/preview", content=encode_image(make_image(8, 8))).is_success
            assert len(opened) == 2 + 1
        finally:
            runtime.resumed.set()
        assert [future.result().status_code for future in futures] == [200] * 6


def test_image_over_the_budget_is_refused_by_every_route_but_jobs(files, tmp_path):
    with open_block_service(files, data_dir=tmp_path, memory_budget_bytes=2**20) as (client, _):
        for route in ROUTES:
            response = client.post(route, files={"file": ("a.jpg", IMAGE)})
            assert response.status_code == 413
            assert response.json()["detail"].startswith("a.jpg: decoding the image needs")
        assert wait_for_job(client, submit_job(client, IMAGE))["counts"] == {"airplane": 1}


def test_default_budget_refuses_a_one_strip_float_tiff(files, tmp_path):
    layout = {"width": 8192, "height": 8192, "count": 3, "dtype": "float32", "blockysize": 8192}
    with rasterio.MemoryFile() as file:
        file.open(driver="GTiff", compress="zstd", sparse_ok=True, **layout).close()
        content = file.read()
    with open_block_service(files, data_dir=tmp_path) as (client, _):
        response = client.post("/detect", content=content)
    assert (response.status_code, "MEMORY_BUDGET" in response.text) == (413, True)


@pytest.mark.parametrize("query", [b"", b"collection=port"])
def test_disconnect_stops_the_work_and_stores_nothing(files, tmp_path, query):
    runtime, messages = PausingRuntime(files, 1), [{"type": "http.request", "body": SCENE}]

    async def receive():
        if messages:
            return messages.pop()
        await anyio.to_thread.run_sync(runtime.paused.wait)
        threading.Timer(0.1, runtime.resumed.set).start()
        return {"type": "http.disconnect"}

    async def send(_):
        pass

    scope = {"type": "http", "scheme": "http", "method": "POST", "path": "/detect"}
    scope |= {"query_string": query, "headers": [(b"host", b"localhost")]}
    with open_block_service(files, runtime, data_dir=tmp_path) as (client, pipeline):
        client.portal.call(client.app, scope, receive, send)
        assert pipeline.buffer.count_pending() == 0
        assert client.get("/collections").json()["collections"] == []
        assert client.get("/stats").json()["requests"]["in_progress"] == 0
    assert sum(runtime.batch_sizes) <= 4  # of 10 or more
