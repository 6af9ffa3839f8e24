"""Temporary Postgres and Redis servers on loopback."""

import os
import shutil
import signal
import subprocess
import tempfile
import uuid
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import psutil
import psycopg
import pytest
import yaml

from hsgdet.graph_store import tables
from hsgdet.graph_store.database import Database, build_sqlite_url
from tests.support.processes import find_free_port, wait_until

COMPOSE_FILE = Path(__file__).parents[2] / "docker-compose.yml"
COMPOSE = yaml.safe_load(COMPOSE_FILE.read_text())["services"]


def run_succeeds(command, **options):
    return subprocess.run(command, capture_output=True, **options).returncode == 0


class Daemon:
    """A server that can be killed and restarted on the same data directory."""

    def __init__(self, command, check, directory, user=None):
        self.user, self.process = user, None
        self.command, self._check, self._directory = command, check, directory

    def is_alive(self):
        return self.process is not None and self.process.poll() is None

    def ensure_running(self):
        def is_ready():
            if not self.is_alive():
                redirects = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
                self.process = psutil.Popen(
                    self.command, cwd=self._directory, user=self.user, **redirects
                )
            return self._check()

        wait_until(is_ready, 60, self.command[0])

    def list_processes(self):
        return [self.process, *self.process.children()] if self.is_alive() else []

    def kill(self):
        if self.is_alive():
            self.process.suspend()  # so that it cannot fork after its children are listed
            for process in self.list_processes()[::-1]:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            self.process.wait()

    def close(self):
        if self.is_alive():
            self.process.send_signal(signal.SIGINT)  # Postgres then does not wait for clients
            self.process.wait()


@contextmanager
def run_postgres():
    initdb = shutil.which("initdb") or max(
        Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None
    )
    if initdb is None:
        pytest.skip("needs the Postgres server binaries")
    bin_directory, port = Path(initdb).resolve().parent, str(find_free_port())
    user = "postgres" if os.geteuid() == 0 else None  # Postgres refuses to run as root
    with tempfile.TemporaryDirectory() as directory:
        if user:
            shutil.chown(directory, user)
        init_options = "-D data -U hsgdet -A trust -E UTF8 --no-sync"
        assert run_succeeds([initdb, *init_options.split()], user=user, cwd=directory)
        start_command = [bin_directory / "postgres", "-D", "data", "-p", port, "-h", "127.0.0.1"]
        start_command += ["-k", ""]
        check = [*COMPOSE["postgres"]["healthcheck"]["test"][1:], "--port", port]
        with closing(Daemon(start_command, lambda: run_succeeds(check), directory, user)) as daemon:
            daemon.ensure_running()
            yield daemon, f"postgresql://hsgdet@127.0.0.1:{port}"


@contextmanager
def run_redis(*options):
    if not shutil.which("redis-server"):
        pytest.skip("needs redis-server")
    port = str(find_free_port())
    start_command = [*COMPOSE["redis"]["command"], "--port", port, "--bind", "127.0.0.1", *options]
    program, *check = COMPOSE["redis"]["healthcheck"]["test"][1:]

    def responds_to_ping():
        return b"PONG" in subprocess.run([program, "-p", port, *check], capture_output=True).stdout

    with (
        tempfile.TemporaryDirectory() as directory,
        closing(Daemon(start_command, responds_to_ping, directory)) as daemon,
    ):
        daemon.ensure_running()
        yield daemon, f"redis://127.0.0.1:{port}"


@pytest.fixture(scope="session")
def server_urls():
    with run_postgres() as (_, postgres), run_redis() as (_, redis):
        yield postgres, redis


def create_postgres_database(postgres, template="template1"):
    name = f"test_{uuid.uuid4().hex}"
    with psycopg.connect(f"{postgres}/postgres", autocommit=True) as connection:
        connection.execute(f"CREATE DATABASE {name} TEMPLATE {template}")
    return name


def migrate_template(url):
    with closing(Database.open(url)) as database, database.begin() as connection:
        connection.execute(tables.store.delete())  # so that each copy gets its own id


@pytest.fixture(scope="session")
def postgres_template(server_urls):
    name = create_postgres_database(server_urls[0])
    migrate_template(f"{server_urls[0]}/{name}")
    return name


@pytest.fixture(scope="session")
def sqlite_template(tmp_path_factory):
    (path := tmp_path_factory.mktemp("template") / "hsgdet.sqlite").touch(0o600)
    migrate_template(build_sqlite_url(path))
    return path


@pytest.fixture
def server_env(server_urls, postgres_template, request):
    postgres, redis = server_urls
    is_migrated = "migrated_store" in request.fixturenames
    name = create_postgres_database(postgres, postgres_template if is_migrated else "template1")
    yield {"HSGDET_DATABASE_URL": f"{postgres}/{name}", "HSGDET_REDIS_URL": redis}
    with psycopg.connect(f"{postgres}/postgres", autocommit=True) as connection:
        connection.execute(f"DROP DATABASE {name} WITH (FORCE)")


@pytest.fixture
def embedded_env(tmp_path):
    return {"HSGDET_DATA_DIR": str(tmp_path / "data")}


@pytest.fixture(params=["embedded_env", "server_env"])
def store_env(request, monkeypatch):
    """An empty store of each backend, configured through environment variables."""
    env = request.getfixturevalue(request.param)
    for name, value in env.items():
        monkeypatch.setenv(name, value)
    return env


@pytest.fixture
def migrated_store(store_env, sqlite_template):
    """Start `store_env` from a copy of the schema, since migrating takes longer than most tests."""
    if directory := store_env.get("HSGDET_DATA_DIR"):
        Path(directory).mkdir(0o700)
        shutil.copy(sqlite_template, directory)
