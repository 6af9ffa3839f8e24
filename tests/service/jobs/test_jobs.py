import hashlib
import threading
import time
from itertools import product

import pytest
import rasterio

from hsgdet.graph_store.sightings.sighting import BufferEntry
from tests.support.doubles import BlockRuntime, encode_image, make_image, open_block_service
from tests.support.jobs import BLOCKS, SCENE, PausingRuntime, list_boxes, submit_job, wait_for_job
from tests.support.processes import wait_until
from tests.support.rasters import UTM, encode_tiff


class SlowRuntime(BlockRuntime):
    """Sets `midway` after four batches, then slows down so that a test can interrupt the job."""

    def __init__(self, files):
        super().__init__(files)
        self.midway = threading.Event()

    def run(self, batch):
        if len(self.batch_sizes) == 4:
            self.midway.set()
        time.sleep(0.4 if self.midway.is_set() and batch.shape[1] > 256 else 0)
        return super().run(batch)


pytestmark = pytest.mark.usefixtures("fast_job_polling")


@pytest.fixture
def client(files, tmp_path):
    with open_block_service(files, data_dir=tmp_path) as (client, _):
        yield client


def test_job_pages_and_downloads_match_detect(client):
    url = submit_job(client)
    job = wait_for_job(client, url)
    assert (job["status"], job["progress"], job["counts"]) == ("done", 1, {"unknown": 30})
    detections, offset = [], 0
    while offset is not None:
        page = client.get(f"{url}/detections", params={"offset": offset, "limit": 7}).json()
        detections, offset = detections + page["detections"], page["next_offset"]
    direct = client.post("/detect", content=SCENE).json()["results"][0]["detections"]
    assert list_boxes(detections) == list_boxes(direct) == BLOCKS
    assert client.get(f"{url}/download").json()["results"][0]["detections"] == detections
    assert len(client.get(f"{url}/download?format=geojson").json()["features"]) == 30
    assert client.get(f"{url}/download?format=gpkg").content.startswith(b"SQLite")
    assert client.get(f"{url}/download?format=png").content.startswith(b"\x89PNG")


def test_job_resumes_after_restart_without_duplicate_sightings(files, tmp_path):
    runtime = SlowRuntime(files)
    with open_block_service(files, runtime, data_dir=tmp_path) as (client, _):
        url = submit_job(client)
        assert runtime.midway.wait(30)
    with open_block_service(files, data_dir=tmp_path) as (client, pipeline):
        assert 0 < client.get(url).json()["progress"] < 1
        job = wait_for_job(client, url)
        assert job["image"]["windows"]["searched"] == job["image"]["reading"]["slices"]
        assert list_boxes(client.get(f"{url}/detections").json()["detections"]) == BLOCKS
        sent = [
            BufferEntry.model_validate_json(p).sighting.id
            for p in pipeline.buffer.read(999).values()
        ]
        assert len(sent) == len(set(sent)) == 30


def test_running_job_allows_detect_requests_and_cancellation(files, tmp_path):
    runtime = SlowRuntime(files)
    with open_block_service(files, runtime, data_dir=tmp_path, max_jobs=1) as (client, _):
        url = submit_job(client, encode_tiff(make_image(300, 30_000, [])))
        assert runtime.midway.wait(30)
        assert client.post("/detect", content=encode_image(make_image())).is_success
        assert client.post("/jobs", content=SCENE).status_code == 503
        job = client.post(f"{url}/cancel").json()
        assert job["status"] == "cancelled" and job["progress"] < 0.5
        assert client.get(f"{url}/download").status_code == 409
        assert client.delete(url).status_code == 204
        assert client.get(url).status_code == 404
        assert not list((tmp_path / "jobs").iterdir())


def test_unreadable_slices_are_reported(client):
    job = wait_for_job(client, submit_job(client, SCENE[: len(SCENE) // 2]))
    assert job["image"]["windows"]["searched"] and job["image"]["windows"]["failed"]
    assert "not searched" in job["image"]["warnings"][0]
    assert job["image"]["warning_codes"] == ["slices_failed"]


def test_large_sparse_scene_requires_a_job_which_skips_empty_slices(client):
    with rasterio.MemoryFile() as file:
        layout = {"width": 9000, "height": 9000, "count": 3, "dtype": "uint8"}
        with file.open(driver="GTiff", **layout, **UTM, tiled=True, sparse_ok=True) as dataset:
            dataset.write(make_image().transpose(2, 0, 1), window=((5120, 5376), (5120, 5376)))
        content = file.read()
    rejection = client.post("/detect", content=content)
    assert rejection.status_code == 413 and "/jobs" in rejection.json()["detail"]
    job = wait_for_job(client, submit_job(client, content))
    assert job["counts"] == {"airplane": 1}
    assert job["image"]["windows"]["searched"] <= 5 < job["image"]["windows"]["skipped"]


def test_invalid_file_is_rejected_and_leaves_no_directory(client, tmp_path):
    assert client.post("/jobs", content=b"text").status_code == 415
    assert not list((tmp_path / "jobs").iterdir())
    assert client.get("/jobs/..%2Fhsgdet.sqlite").status_code == 404


def test_a_finished_job_expires(files, tmp_path):
    with open_block_service(files, data_dir=tmp_path, job_hours=1e-6) as (client, _):
        submit_job(client, encode_image(make_image()))
        wait_until(lambda: client.get("/jobs").json() == [], 30, "the expiry")
        assert not list((tmp_path / "jobs").iterdir())


def test_list_pages_from_the_newest_jobs(client):
    urls = [submit_job(client, encode_image(make_image())) for _ in range(5)]
    job_ids = [wait_for_job(client, url)["id"] for url in urls]
    assert [job["id"] for job in client.get("/jobs").json()] == job_ids
    pages, url = [], "/jobs?limit=2&status=done"
    while url:
        response = client.get(url)
        pages.append([job["id"] for job in response.json()])
        url = response.links.get("next", {}).get("url")
    assert pages == [job_ids[3:], job_ids[1:3], job_ids[:1]]
    assert client.get("/jobs?status=queued&status=running").json() == []


def test_scenes_of_finished_jobs_are_evicted_but_not_those_of_open_jobs(files, tmp_path):
    scene, runtime = encode_image(make_image()), PausingRuntime(files, 0)
    options = {"data_dir": tmp_path, "max_job_bytes": 2 * len(scene) + 1}
    with open_block_service(files, runtime, **options) as (client, _):
        urls = [submit_job(client, scene) for _ in range(2)]
        refusal = client.post("/jobs", content=scene)
        runtime.resumed.set()
        assert (refusal.status_code, "bytes" in refusal.json()["detail"]) == (503, True)
        assert client.post("/jobs", content=scene * 3).status_code == 413
        wait_for_job(client, urls[1])
        wait_for_job(client, submit_job(client, scene))
        assert len(list(tmp_path.glob("jobs/*/scene"))) == 2
        assert [client.get(f"{u}/download?format=png").status_code for u in urls] == [410, 200]
        assert client.get(f"{urls[0]}/download?format=csv").text.count("airplane") == 2


def test_purge_stops_running_and_queued_jobs_from_storing_sightings(files, store_env):
    runtime = PausingRuntime(files)
    with open_block_service(files, runtime) as (client, pipeline):
        urls = [submit_job(client), submit_job(client)]
        assert runtime.paused.wait(30)
        wait_until(pipeline.buffer.count_pending, 10, "the first row's sightings")
        client.delete(f"/sources/{hashlib.sha256(SCENE).hexdigest()}").raise_for_status()
        runtime.resumed.set()
        assert [wait_for_job(client, url)["counts"] for url in urls] == [{"unknown": 30}] * 2
        assert pipeline.buffer.count_pending() == 0
        wait_for_job(client, submit_job(client))
        assert pipeline.buffer.count_pending() == 30


def test_tiles_are_searched_as_one_mosaic_and_stored_in_a_collection(service):
    blocks, client = [(100, 40, 150, 60), (20, 110, 40, 150)], service.client
    pixels, parts = make_image(256, 256, blocks), []
    for x, y in product((0, 128), repeat=2):
        georeference = UTM | {
            "transform": rasterio.Affine(0.5, 0, 500_000 + x / 2, 0, -0.5, 4_000_000 - y / 2)
        }
        tile = encode_tiff(pixels[y : y + 128, x : x + 128], **georeference)
        parts.append(("file", (f"{x}-{y}.tif", tile)))
    response = client.post("/jobs?collection=port&datetime=2026-05-01", files=parts)
    job = wait_for_job(client, url := response.raise_for_status().headers["location"])
    detections = client.get(f"{url}/detections").json()["detections"]
    assert list_boxes(detections) == sorted(blocks)
    stored = client.get("/detections?collection=port&datetime=2026-05-01").json()["detections"]
    image_id = job["image"]["image_id"]
    assert {(d["id"], d["image_id"]) for d in stored} == {(d["id"], image_id) for d in detections}
    assert client.get(f"{url}/download?format=png").content.startswith(b"\x89PNG")
    parts.append(("file", ("photo.png", encode_image(pixels))))
    assert "photo.png has no map" in client.post("/jobs", files=parts).json()["detail"]


def test_full_collection_fails_the_job(files, tmp_path):
    with open_block_service(files, data_dir=tmp_path, max_collection_detections=5) as (client, _):
        job = wait_for_job(client, submit_job(client, collection="port"))
        assert (job["status"], "port" in job["error"]) == ("failed", True)
