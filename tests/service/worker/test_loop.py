"""Whatever stops learning is reported, loses nothing, and ends by itself."""

import threading
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta

import pytest
from typer.testing import CliRunner

from hsgdet.graph_store.worker_status import (
    STALL_SECONDS,
    WorkerStatus,
    read_worker_status,
    write_worker_status,
)
from hsgdet.model.errors import ModelError
from hsgdet.service.cli import diagnostics
from hsgdet.service.cli.app import app
from hsgdet.service.sightings import publishing
from hsgdet.service.stores import lock_weights
from hsgdet.service.worker import heartbeat, loop
from tests.support.doubles import embed_as_network
from tests.support.processes import wait_until

pytestmark = pytest.mark.parametrize("store_env", ["embedded_env"], indirect=True)


@pytest.fixture(autouse=True)
def shorten_intervals(monkeypatch):
    monkeypatch.setattr(loop, "RETRY_SECONDS", 0.1)
    monkeypatch.setattr(heartbeat, "HEARTBEAT_SECONDS", 0.1)
    monkeypatch.setattr(publishing, "STATUS_CACHE_SECONDS", 0)
    monkeypatch.setattr(diagnostics, "_check_device", lambda _: ("ok", ""))


@contextmanager
def run_loop(service, monkeypatch, clip_embedder=embed_as_network):
    monkeypatch.setattr(loop, "ClipCropEmbedder", lambda _: clip_embedder)
    with lock_weights(service.pipeline.settings) as lock:
        worker_loop = loop.WorkerLoop(service.pipeline.settings, lock)
        (thread := threading.Thread(target=worker_loop.run)).start()
        try:
            yield
        finally:
            worker_loop.stopping.set()
            thread.join()


def wait_for_cause(service, text):
    wait_until(lambda: text in (service.get("/stats")["worker"]["error"] or ""), 30, text)


def get_warning_codes(service, seed, **options):
    return service.post_tiles([seed], **options)["results"][0]["warning_codes"]


@pytest.mark.parametrize("error", [ModelError("cannot download CLIP"), TypeError("a defect")])
def test_failure_is_reported_everywhere_until_worker_recovers(service, monkeypatch, error):
    is_fixed = threading.Event()

    def embed_or_fail(sightings):
        if not is_fixed.is_set():
            raise error
        return embed_as_network(sightings)

    service.post_tiles(range(5))
    with run_loop(service, monkeypatch, embed_or_fail):
        wait_for_cause(service, str(error))
        assert not service.get("/stats")["worker"]["healthy"]
        assert "hsgdet_worker_up 0.0" in service.client.get("/metrics").text
        assert get_warning_codes(service, 5) == ["worker_unhealthy"]
        assert get_warning_codes(service, 5, learn=False) == []
        for command in (["doctor"], ["worker", "--check"]):
            result = CliRunner().invoke(app, command)
            assert (result.exit_code, str(error) in result.output) == (1, True)
        is_fixed.set()
        wait_until(lambda: service.get_added_classes() == {"lighthouse": 6}, 30, "the class")
        wait_until(lambda: service.get("/stats")["worker"]["healthy"], 30, "a healthy worker")
        assert get_warning_codes(service, 6) == []


@pytest.mark.parametrize(("content", "cause"), [(None, "must hold"), ("{}", "truncated")])
def test_unusable_clip_files_are_reported_before_first_cluster(
    service, monkeypatch, tmp_path, content, cause
):
    monkeypatch.setenv("HSGDET_CLIP_DIR", str(tmp_path))
    for name in ("open_clip_config.json", "open_clip_model.safetensors") if content else ():
        (tmp_path / name).write_text(content)
    with run_loop(service, monkeypatch):
        wait_for_cause(service, cause)
    assert cause in CliRunner().invoke(app, ["doctor"]).stdout.partition("database")[0]


def test_worker_that_keeps_crashing_on_one_batch_is_unhealthy(service):
    store = service.pipeline.store
    first_attempt = datetime.now(UTC) - timedelta(seconds=STALL_SECONDS + 1)
    write_worker_status(store, WorkerStatus(busy_since=first_attempt))
    restarted = heartbeat.Heartbeat(store)
    restarted.record_attempt()
    with restarted:
        assert "keeps crashing" in read_worker_status(store).cause
        restarted.record_success()
        wait_until(lambda: read_worker_status(store).is_healthy, 30, "a healthy worker")


def test_missing_worker_is_a_warning_once_it_has_had_time_to_start(service, monkeypatch):
    assert get_warning_codes(service, 0) == []
    monkeypatch.setattr(publishing, "WORKER_START_SECONDS", 0)
    assert get_warning_codes(service, 0) == ["worker_unhealthy"]
