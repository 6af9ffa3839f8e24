"""The worker's training thread, and training without a worker."""

import threading

import pytest
from typer.testing import CliRunner

from hsgdet.service.adapters import foreground, scheduling
from hsgdet.service.adapters.scheduling import TrainingThread
from hsgdet.service.cli.app import app
from tests.support.adapters import TILE_BOX, train_pending
from tests.support.doubles import encode_image, make_tile
from tests.support.processes import wait_until

pytestmark = pytest.mark.parametrize("store_env", ["embedded_env"], indirect=True)


class FakeProcess:
    def __init__(self, harness, before_training=lambda _: None):
        self._harness, self._before_training = harness, before_training
        self.closed = threading.Event()

    def call(self, _method, retry_failed):
        self._before_training(self)
        train_pending(self._harness, retry_failed=retry_failed)

    def close(self):
        self.closed.set()


@pytest.fixture(autouse=True)
def shorten_intervals(monkeypatch):
    for name in ("POLL_SECONDS", "DEBOUNCE_SECONDS", "RETRY_SECONDS"):
        monkeypatch.setattr(scheduling, name, 0.01)
    monkeypatch.setattr(scheduling, "MAX_DELAY_SECONDS", 600)


def run_thread(harness, before_training=lambda _: None):
    store, fingerprint = harness.pipeline.store, harness.pipeline.files.fingerprint
    return TrainingThread(store, fingerprint, lambda: FakeProcess(harness, before_training))


def wait_for_state(harness, state):
    wait_until(lambda: harness.get_training("silo")["state"] == state, 60, state)


def test_repeated_failure_is_reported_and_retried_by_the_next_worker(harness):
    attempts = []

    def crash(process):
        attempts.append(process)
        raise ChildProcessError("the training process exited with status -9")

    harness.teach("silo", 1)
    with run_thread(harness, crash):
        wait_for_state(harness, "failed")
    assert len(attempts) == scheduling.MAX_ATTEMPTS
    assert "status -9" in harness.get_training("silo")["detail"]
    assert harness.get("/stats")["training"] == {"pending": 0, "failed": 1, "adapted_classes": 0}
    with run_thread(harness):
        wait_for_state(harness, "trained")


def test_new_example_restarts_a_young_training_and_a_stop_leaves_it_pending(harness):
    started = []

    def block_until_killed(process):
        started.append(process)
        process.closed.wait()
        raise ChildProcessError

    harness.teach("silo", 1)
    with run_thread(harness, block_until_killed):
        for count in range(1, scheduling.MAX_ATTEMPTS + 2):
            wait_until(lambda count=count: len(started) == count, 60, "a training")
            if count <= scheduling.MAX_ATTEMPTS:
                harness.teach("silo", 10 + count)
    assert all(process.closed.is_set() for process in started)
    assert harness.count_pending() == 1
    with run_thread(harness):
        wait_for_state(harness, "trained")


def test_command_line_trains_without_a_worker(harness, monkeypatch, tmp_path):
    def crash(_process):
        raise MemoryError("no memory is left")

    processes = [FakeProcess(harness), FakeProcess(harness, crash)]
    monkeypatch.setenv("HSGDET_ADAPTER_TRAINING", "true")
    monkeypatch.setattr(foreground, "create_training_process", lambda *_: processes.pop())
    embed = harness.pipeline.embed_sighting
    monkeypatch.setattr("hsgdet.service.cli.context.build_lazy_embedder", lambda *_: embed)
    (path := tmp_path / "tile.png").write_bytes(encode_image(make_tile(1, "silo")))
    for arguments, exit_code, text in (
        (["teach", "silo", str(path), "--box", TILE_BOX], 1, "silo: failed; MemoryError"),
        (["train"], 0, "silo: trained"),
        (["train"], 0, "no class needs training"),
    ):
        result = CliRunner().invoke(app, ["vocabulary", *arguments])
        assert (result.exit_code, text in result.stdout) == (exit_code, True), result.output
    assert harness.detect_adapted_labels() == ["silo"]
