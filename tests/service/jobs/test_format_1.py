"""Jobs that releases up to 0.4 stored as files."""

import json
import shutil
from pathlib import Path

import pytest

from tests.support.doubles import open_block_service
from tests.support.jobs import BLOCKS, SCENE, PausingRuntime, list_boxes, submit_job, wait_for_job

FIXTURE = Path(__file__).parents[2] / "fixtures" / "job-1"
pytestmark = pytest.mark.usefixtures("fast_job_polling")


def copy_fixture(data_dir, number, row_sizes=(1,), **fields):
    directory = shutil.copytree(FIXTURE, data_dir / "jobs" / f"{number:032x}")
    record = json.loads((FIXTURE / "job.json").read_bytes())
    record["job"] |= {"id": directory.name} | fields
    (directory / "job.json").write_text(json.dumps(record | {"row_sizes": list(row_sizes)}))
    return directory


def test_finished_job_is_imported_whole(files, store_env, tmp_path):
    expected = json.loads((FIXTURE / "job.json").read_bytes())["job"]
    expected["image"]["warnings"] = ["stored text"]
    directory = copy_fixture(tmp_path, 1, image=expected["image"])
    url = f"/jobs/{directory.name}"
    with open_block_service(files, data_dir=tmp_path) as (client, _):
        job = client.get(url).json()
        for name, value in (expected | {"id": directory.name}).items():
            assert job[name] == (job[name] | value if isinstance(value, dict) else value)
        assert job["image"]["warning_codes"] == ["unspecified"]
        [detection] = client.get(f"{url}/detections?label=craft").json()["detections"]
        assert json.loads((FIXTURE / "row-0.jsonl").read_bytes()).items() <= detection.items()
        assert detection["polygon"] == [[100, 40], [140, 40], [140, 60], [100, 60]]
        assert (detection["length_m"], detection["width_m"]) == (20.01, 10)
        for name in ("json", "geojson", "gpkg", "csv", "coco"):
            response = client.get(f"{url}/download?format={name}").raise_for_status()
            assert response.headers["X-Warnings"] == "stored text"
        assert not (directory / "job.json").exists()


def test_corrupt_files_fail_only_their_own_jobs(files, tmp_path):
    record = (FIXTURE / "job.json").read_bytes()
    corruptions = [("job.json", text) for text in (b"", record[:99], b"\0" * 99, b"[]", b"\xff")]
    corruptions += [("row-0.jsonl", text) for text in (b"", b"{", b"{}\n", b"1\n")]
    for number, (name, content) in enumerate(corruptions):
        (copy_fixture(tmp_path, number) / name).write_bytes(content)
    intact = copy_fixture(tmp_path, 99)
    with open_block_service(files, data_dir=tmp_path) as (client, _):
        jobs = {job["id"]: job for job in client.get("/jobs").json()}
        assert jobs.pop(intact.name)["status"] == "done"
        for (job_id, job), (name, _) in zip(sorted(jobs.items()), corruptions, strict=True):
            assert (job["status"], name in job["error"]) == ("failed", True)
            assert client.get(f"/jobs/{job_id}/detections").json()["total"] == 0
            assert client.delete(f"/jobs/{job_id}").status_code == 204


def test_queued_and_partly_done_jobs_continue(files, tmp_path):
    runtime = PausingRuntime(files)
    with open_block_service(files, runtime, data_dir=tmp_path / "first") as (client, _):
        url = submit_job(client)
        assert runtime.paused.wait(30)
        partial_job = client.post(f"{url}/cancel").json()
        detections = client.get(f"{url}/detections").json()["detections"]
        runtime.resumed.set()
    assert 0 < len(detections) < len(BLOCKS)
    names = ("model", "image", "counts")
    running = {name: partial_job[name] for name in names} | {
        "status": "running",
        "expires_at": None,
    }
    windows = dict.fromkeys(running["image"]["windows"], 0)
    queued = running | {
        "status": "queued",
        "counts": {},
        "image": running["image"] | {"windows": windows},
    }
    directories = [
        copy_fixture(tmp_path, 1, [len(detections)], **running),
        copy_fixture(tmp_path, 2, [], **queued),
        copy_fixture(tmp_path, 3, [], **queued),
        copy_fixture(tmp_path, 4, [], **queued | {"model": "default@000000000000"}),
    ]
    for directory in directories:
        (directory / "scene").write_bytes(SCENE)
    (directories[0] / "row-0.jsonl").write_text("".join(f"{json.dumps(d)}\n" for d in detections))
    (directories[2] / "cancel").touch()
    with open_block_service(files, data_dir=tmp_path) as (client, _):
        jobs = [wait_for_job(client, f"/jobs/{directory.name}") for directory in directories]
        assert [job["status"] for job in jobs] == ["done", "done", "cancelled", "failed"]
        assert "weights changed" in jobs[3]["error"]
        for job in jobs[:2]:
            assert job["counts"] == {"unknown": len(BLOCKS)}
            page = client.get(f"/jobs/{job['id']}/detections").json()
            assert list_boxes(page["detections"]) == BLOCKS
