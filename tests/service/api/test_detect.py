import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from hsgdet.graph_store.buffer import RedisBuffer, connect_redis
from tests.support.doubles import BLUE, BlockRuntime, encode_image, make_image, open_block_service
from tests.support.processes import wait_until

KNOWN, UNKNOWN = encode_image(make_image()), encode_image(make_image(colour=BLUE))


@pytest.fixture
def client(files, tmp_path):
    with open_block_service(files, data_dir=tmp_path, max_body_bytes=10**6, max_pixels=512**2) as (
        client,
        _,
    ):
        yield client


def get_pending_count(client):
    return client.get("/stats").json()["buffer"]["pending"]


def test_multipart_results_keep_order_and_public_fields(client):
    name = '=<b>"池".png'
    response = client.post(
        "/detect", files=[("file", ("a.png", KNOWN)), ("file", (name, UNKNOWN))]
    ).json()
    ids = {c["name"]: c["id"] for c in client.get("/vocabulary").json()["classes"]}
    common_fields = {"box": [100, 40, 140, 60], "score": 0.9, "subclass": None}
    common_fields |= dict.fromkeys(["size_m", "area_m2", "map_centre", "centre", "footprint"])
    common_fields |= {
        "polygon": [[100, 40], [140, 40], [140, 60], [100, 60]],
        "orientation_deg": 90,
    }
    common_fields |= dict.fromkeys(["length_m", "width_m", "id"])
    assert response["vocabulary_version"] == 1
    assert response["results"][0] == {
        "filename": "a.png",
        "width": 256,
        "height": 256,
        "warnings": [],
        "warning_codes": [],
        "reading": {
            "bands": [1, 2, 3],
            "stretch": None,
            "mask": "none",
            "crs": None,
            "gsd": None,
            "scale": [1, 1],
            "slices": 2,
        },
        "windows": {"searched": 2, "skipped": 0, "failed": 0},
        "image_id": None,
        "detections": [
            common_fields
            | {
                "status": "known",
                "class_id": ids["airplane"],
                "label": "airplane",
                "confirmed": True,
                "path": ["object", "conveyance", "craft", "heavier-than-air craft", "airplane"],
            }
        ],
    }
    assert response["results"][1]["filename"] == name.replace('"', "%22")
    assert response["results"][1]["detections"] == [
        common_fields
        | {"status": "unknown", "class_id": None, "label": "unknown", "path": ["object"]}
        # test_unknown_score.py checks the value, which depends on the model's thresholds.
        | {"confirmed": False, "score": pytest.approx(0.7, abs=0.3)}
    ]


@pytest.mark.parametrize(
    "content_type", ["image/png", "application/x-www-form-urlencoded", "application/json"]
)
def test_raw_body_is_decoded_regardless_of_content_type(client, content_type):
    response = client.post("/detect", content=KNOWN, headers={"content-type": content_type})
    assert len(response.json()["results"][0]["detections"]) == 1


def test_no_detections_gives_an_empty_list(client):
    assert (
        client.post("/detect?min_score=0.95", content=KNOWN).json()["results"][0]["detections"]
        == []
    )


def test_only_unknowns_are_buffered_and_only_when_learning(client):
    client.post("/detect", content=KNOWN)
    client.post("/detect?learn=false", content=UNKNOWN)
    assert get_pending_count(client) == 0
    client.post("/detect?min_score=1", content=UNKNOWN)
    assert get_pending_count(client) == 1


@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        (b"", 422, "empty"),
        (b"just text", 415, "not a JPEG"),
        (UNKNOWN[:-5000], 422, "cut short"),
        (encode_image(make_image(600, 600), "JPEG"), 413, "600 x 600"),
        (bytes(10**6 + 1), 413, "1,000,000 bytes"),
    ],
    ids=["empty", "text", "cut", "pixels", "bytes"],
)
def test_invalid_body_is_reported_and_buffers_nothing(client, body, status, cause):
    raw = client.post("/detect", content=body)
    chunked = client.post("/detect", content=iter([body]))
    mixed = client.post(
        "/detect", files=[("file", ("good.png", UNKNOWN)), ("file", ("bad.png", body))]
    )
    for response in (raw, chunked, mixed):
        assert response.status_code == status
        assert cause in response.json()["detail"]
    assert get_pending_count(client) == 0


def test_form_without_file_part_is_rejected(client):
    assert "'file'" in client.post("/detect", files={"image": KNOWN}).json()["detail"]
    broken = client.post(
        "/detect", content=b"junk", headers={"content-type": "multipart/form-data; boundary=x"}
    )
    assert broken.status_code == 400


def test_truncated_form_is_rejected(client):
    request = client.build_request(
        "POST", "/detect", files=[("file", ("a", UNKNOWN)), ("file", ("b", KNOWN))]
    )
    response = client.post(
        "/detect",
        content=request.read()[:-5000],
        headers={"content-type": request.headers["content-type"]},
    )
    assert response.status_code in (400, 422)
    assert get_pending_count(client) == 0


@pytest.mark.parametrize(
    "option", ["min_score=2", "min_score=nan", "lern=false", "bands=1,2", "format=xml"]
)
def test_invalid_option_is_named_in_the_error(client, option):
    response = client.post(f"/detect?{option}", content=UNKNOWN)
    assert response.status_code == 422
    assert response.json()["detail"].startswith(option.partition("=")[0])


def test_unchanged_vocabulary_returns_304(client):
    tag = client.get("/vocabulary").headers["etag"]
    assert client.get("/vocabulary", headers={"if-none-match": tag}).status_code == 304
    assert client.get("/vocabulary", headers={"if-none-match": '"other"'}).status_code == 200


def test_full_queue_sheds_load_while_probes_respond(files, tmp_path):
    release = threading.Event()

    class Stuck(BlockRuntime):
        def run(self, batch):
            release.wait(30)
            return super().run(batch)

    with (
        open_block_service(files, Stuck(files), data_dir=tmp_path, max_queue=2) as (client, _),
        ThreadPoolExecutor(2) as pool,
    ):
        admitted = [pool.submit(client.post, "/detect", content=KNOWN) for _ in range(2)]
        wait_until(
            lambda: client.get("/stats").json()["requests"]["in_progress"] == 2, 10, "requests"
        )
        refused = client.post("/detect", content=KNOWN)
        assert (refused.status_code, refused.headers["retry-after"]) == (503, "1")
        assert client.get("/healthz").is_success and client.get("/readyz").is_success
        release.set()
        assert [future.result().status_code for future in admitted] == [200, 200]


def test_invalid_request_does_not_fail_a_concurrent_batch(files, tmp_path):
    runtime = BlockRuntime(files)
    with (
        open_block_service(files, runtime, data_dir=tmp_path, max_batch=3, max_wait_ms=10_000) as (
            client,
            _,
        ),
        ThreadPoolExecutor(4) as pool,
    ):
        responses = list(
            pool.map(
                lambda body: client.post("/detect", content=body),
                [KNOWN, KNOWN[:999], KNOWN, KNOWN],
            )
        )
    assert [response.status_code for response in responses] == [200, 422, 200, 200]
    assert runtime.batch_sizes == [3, 3]  # the tiles, and their coarse copies


def test_detection_succeeds_with_full_or_unreachable_buffer(files, tmp_path, monkeypatch):
    with open_block_service(files, data_dir=tmp_path, max_pending=1) as (client, pipeline):
        client.post("/detect", content=UNKNOWN)
        response = client.post("/detect", content=UNKNOWN)
        assert "buffer is full" in response.json()["results"][0]["warnings"][0]
        assert response.headers["X-Warning-Codes"] == "buffer_full"
        unreachable = RedisBuffer(connect_redis(f"unix://{tmp_path}/no-redis"), "store")
        for method in ("push", "count_pending"):
            monkeypatch.setattr(pipeline.buffer, method, getattr(unreachable, method))
        [result] = client.post("/detect", content=UNKNOWN).json()["results"]
        assert "cannot be reached" in result["warnings"][0]
        assert result["warning_codes"] == ["buffer_unavailable"]
        assert len(result["detections"]) == 1
        assert client.get("/stats").status_code == 503
