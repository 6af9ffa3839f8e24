"""Jobs with several servers, a failing decoder, and a restore."""

import os
import shutil
import signal
import time
from contextlib import contextmanager, suppress

import psutil
import pytest

from hsgdet.graph_store.backup import restore_backup, write_backup
from hsgdet.graph_store.jobs.queue import JobQueue
from hsgdet.graph_store.jobs.tables import jobs
from hsgdet.service.jobs.runner import MAX_ATTEMPTS, JobRunner
from hsgdet.service.jobs.scene_process import SceneProcess
from hsgdet.service.jobs.scenes import SceneStore
from tests.support.doubles import BlockRuntime, encode_image, make_image, open_block_service
from tests.support.jobs import BLOCKS, PausingRuntime, list_boxes, submit_job, wait_for_job
from tests.support.processes import wait_until

TILE = encode_image(make_image())
pytestmark = pytest.mark.usefixtures("fast_job_polling")


@contextmanager
def open_idle_service(files, runtime=None, **options):
    """Open a service that accepts jobs, and runs none."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(JobRunner, "_run_loop", lambda _: None)
        with open_block_service(files, runtime, **options) as opened:
            patch.undo()
            yield opened


def test_server_claims_only_jobs_of_its_device_whose_scene_it_has(files, server_env, tmp_path):
    stores = {name.removeprefix("HSGDET_").lower(): url for name, url in server_env.items()}
    gpu_runtime = BlockRuntime(files)
    gpu_runtime.device = "cuda"
    with open_idle_service(files, gpu_runtime, data_dir=tmp_path, **stores) as (client, _):
        gpu_url = submit_job(client, TILE)
    with open_idle_service(files, data_dir=tmp_path / "other host", **stores) as (client, _):
        remote_url = submit_job(client, TILE)
    with open_block_service(files, data_dir=tmp_path, **stores) as (client, _):
        # Jobs are claimed oldest first, so the server has skipped the other two.
        assert wait_for_job(client, submit_job(client, TILE))["status"] == "done"
        assert [client.get(url).json()["status"] for url in (gpu_url, remote_url)] == ["queued"] * 2
    with open_block_service(files, gpu_runtime, data_dir=tmp_path, **stores) as (client, _):
        assert wait_for_job(client, gpu_url)["counts"] == {"airplane": 1}


def test_job_whose_scene_is_gone_fails_and_orphaned_scenes_are_removed(files, tmp_path):
    with open_idle_service(files, data_dir=tmp_path) as (client, pipeline):
        missing_url, kept_url = submit_job(client, TILE), submit_job(client, TILE)
        shutil.rmtree(tmp_path / missing_url[1:])
        assert "not in the data directory" in wait_for_job(client, missing_url)["error"]
        kept = tmp_path / kept_url[1:]
        deleted, foreign = (shutil.copytree(kept, kept.with_name(c * 32)) for c in "ab")
        next(foreign.glob("store-*")).unlink()
        for directory in (kept, deleted, foreign):
            os.utime(directory, (time.time() - 600,) * 2)
        SceneStore(pipeline.settings, pipeline.store).remove_orphans()
        assert set(kept.parent.iterdir()) == {kept, foreign}


def is_running(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1


def test_job_resumes_after_its_decoder_crashes(files, tmp_path):
    runtime = PausingRuntime(files)
    with open_block_service(files, runtime, data_dir=tmp_path) as (client, _):
        url = submit_job(client)
        assert runtime.paused.wait(30)
        scene_path = str(tmp_path.resolve() / url[1:] / "scene")
        [decoder] = [
            child
            for child in psutil.Process().children()
            if is_running(child)
            and "SceneWorker" in child.cmdline()[-1]
            and any(file.path == scene_path for file in child.open_files())
        ]
        decoder.send_signal(signal.SIGKILL)
        wait_until(lambda: not is_running(decoder), 10, "the decoder to exit")
        runtime.resumed.set()
        assert wait_for_job(client, url)["status"] == "done"
        assert list_boxes(client.get(f"{url}/detections").json()["detections"]) == BLOCKS


@pytest.mark.parametrize(
    ("error", "cause"),
    [
        (ChildProcessError("the decoder process exited with status -9"), "memory runs out"),
        (ChildProcessError("the decoder process exited with status -11"), "status -11"),
    ],
)
def test_scene_that_always_kills_the_decoder_fails_its_job(
    files, tmp_path, monkeypatch, error, cause
):
    calls = []

    def raise_error(*arguments):
        calls.append(arguments)
        raise error

    monkeypatch.setattr(SceneProcess, "call", raise_error)
    monkeypatch.setattr(SceneProcess, "close", lambda _: None)
    with open_block_service(files, data_dir=tmp_path) as (client, _):
        job = wait_for_job(client, submit_job(client, TILE))
        assert (job["status"], cause in job["error"]) == ("failed", True)
        assert len(calls) == 1 + MAX_ATTEMPTS


def test_job_during_which_the_server_always_dies_fails(files, tmp_path, monkeypatch):
    with open_idle_service(files, data_dir=tmp_path) as (client, pipeline):
        url = submit_job(client, TILE)
        with monkeypatch.context() as patch:
            patch.setattr("hsgdet.graph_store.jobs.queue.LEASE_SECONDS", -1)
            for _ in range(MAX_ATTEMPTS):
                assert JobQueue(pipeline.store, None).claim_job([url.removeprefix("/jobs/")])
    with open_block_service(files, data_dir=tmp_path) as (client, _):
        assert "server stopped" in wait_for_job(client, url)["error"]


def test_restore_runs_only_jobs_whose_vocabulary_it_restores(files, store_env, tmp_path):
    def rename_airplane(name):
        return client.patch(f"/vocabulary/{class_id}", json={"name": name}).json()["version"]

    backup = tmp_path / "backup"
    with open_block_service(files, data_dir=tmp_path) as (client, _):
        finished_url = submit_job(client, TILE)
        wait_for_job(client, finished_url)
        class_id = client.get(f"{finished_url}/detections").json()["detections"][0]["class_id"]
    with open_idle_service(files, data_dir=tmp_path) as (client, pipeline):
        backed_up_url = submit_job(client, TILE)
        write_backup(pipeline.store, pipeline.buffer, backup)
        with pipeline.store.begin() as connection:
            connection.execute(jobs.delete())
        version = rename_airplane("glider")
        later_url = submit_job(client, TILE)
    with open_idle_service(files, data_dir=tmp_path) as (client, pipeline):
        restore_backup(backup, pipeline.store, pipeline.buffer, replace=True)
        pipeline.vocabulary_cache.refresh()
        assert rename_airplane("jet") == version
    with open_block_service(files, data_dir=tmp_path) as (client, _):
        assert wait_for_job(client, backed_up_url)["counts"] == {"airplane": 1}
        later_job = wait_for_job(client, later_url)
        assert (later_job["status"], later_job["counts"]) == ("failed", {})
        assert "restored" in later_job["error"]
        assert client.get(f"{later_url}/detections?label=jet").status_code == 410
        assert client.get(f"{finished_url}/detections?label=airplane").json()["total"] == 1
