from contextlib import ExitStack, closing, suppress

import psycopg
import pytest
from typer.testing import CliRunner

from hsgdet.graph_store import weights_lock
from hsgdet.graph_store.weights_lock import OtherWeightsError, WeightsLock
from hsgdet.service.child_process import ChildProcess
from hsgdet.service.cli.app import app
from hsgdet.service.settings import Settings
from hsgdet.service.stores import get_database_url, open_store
from tests.support.processes import wait_until

OLD, NEW = "a" * 64, "0b" * 32
HOLDER_MODULE = """
from hsgdet.graph_store.database import Database
from hsgdet.graph_store.weights_lock import WeightsLock

def hold(url, fingerprint):
    return WeightsLock(Database.open(url, migrate=False), fingerprint).acquire()
"""


@pytest.fixture
def store(store_env, monkeypatch):
    monkeypatch.setattr(weights_lock, "RELEASE_TIMEOUT_SECONDS", 0)
    with closing(open_store(Settings())) as store:
        yield store


def can_acquire(store, fingerprint):
    with suppress(OtherWeightsError), WeightsLock(store, fingerprint).acquire():
        return True
    return False


def test_other_weights_are_refused_until_last_holder_exits(store):
    with WeightsLock(store, OLD).acquire():
        assert can_acquire(store, OLD)
        assert not can_acquire(store, NEW)
    wait_until(lambda: can_acquire(store, NEW), 10, "the lock's release")


def test_lock_is_released_when_holder_is_killed(store, tmp_path, monkeypatch):
    (tmp_path / "holder.py").write_text(HOLDER_MODULE)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with closing(
        ChildProcess("holder", "holder:hold", str(get_database_url(Settings())), OLD)
    ) as child:
        child.call("__enter__")
        assert not can_acquire(store, NEW)
    wait_until(lambda: can_acquire(store, NEW), 10, "the lock's release")


def test_worker_with_other_weights_is_refused_before_it_seeds(store, monkeypatch):
    monkeypatch.setattr("os.nice", lambda _: None)
    monkeypatch.setenv("OMP_WAIT_POLICY", "PASSIVE")
    monkeypatch.setattr("hsgdet.service.cli.commands.worker.configure_json_logging", bool)
    with WeightsLock(store, OLD).acquire(), pytest.raises(OtherWeightsError, match="HSGDET_MODEL"):
        CliRunner().invoke(app, ["worker"], catch_exceptions=False)
    assert store.read_head().version == 0


@pytest.mark.parametrize("store_env", ["server_env"], indirect=True)
def test_lock_is_taken_again_after_lost_connection(store, store_env, monkeypatch):
    def drop_connections():
        with psycopg.connect(store_env["HSGDET_DATABASE_URL"]) as connection:
            connection.execute(
                "SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity "
                "WHERE datname = current_database() AND pid <> pg_backend_pid()"
            )

    def is_verified():
        with suppress(OtherWeightsError):
            lock.verify()
            return True

    monkeypatch.setattr(weights_lock, "KEEPALIVE_SECONDS", 0.3)
    with (lock := WeightsLock(store, OLD)).acquire():
        with ExitStack() as stack:

            def take_over():
                drop_connections()
                with suppress(OtherWeightsError):
                    stack.enter_context(WeightsLock(store, NEW).acquire())
                    return True

            wait_until(take_over, 20, "other weights to take the lock")
            wait_until(lambda: not is_verified(), 10, "the conflict")
        wait_until(is_verified, 10, "the lock")
        assert not can_acquire(store, NEW)
