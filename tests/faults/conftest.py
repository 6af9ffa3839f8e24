import shutil
from contextlib import ExitStack, suppress
from functools import partial

import httpx
import pytest

from hsgdet.service.settings import Settings
from tests.faults.processes import ServiceProcess
from tests.support.processes import find_free_port, wait_until
from tests.support.servers import run_postgres, run_redis


class Deployment:
    """One or two API processes and a worker over one store, all on loopback."""

    def __init__(self, stack, directory, backend, slice_seconds=0, api_count=1, **env):
        self.stores, env = {}, env | {"HSGDET_DATA_DIR": str(directory / "data")}
        env["HSGDET_SETTLED_SUPPORT"] = str(10**9)  # the tests expect every object to be stored
        if backend == "servers":
            self.stores["postgres"], url = stack.enter_context(run_postgres())
            env["HSGDET_DATABASE_URL"] = f"{url}/postgres"
            self.stores["redis"], env["HSGDET_REDIS_URL"] = stack.enter_context(run_redis())
        self.settings = Settings(**{k.removeprefix("HSGDET_").lower(): v for k, v in env.items()})
        self.worker = ServiceProcess("worker", env, directory, "worker")
        self.apis, self.clients = [], []
        for name in ("first", "second")[:api_count]:
            port = find_free_port()
            api_env = env | {"HSGDET_PORT": str(port)}
            self.apis.append(ServiceProcess("serve", api_env, directory, name, slice_seconds))
            client = httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=60, trust_env=False)
            self.clients.append(stack.enter_context(client))
        self.processes = [*self.apis, self.worker]
        for process in self.processes:
            stack.callback(process.kill)
        self.restart_processes()

    def restart_processes(self):
        """Restart every process that has exited, as a supervisor would."""
        for store in self.stores.values():
            store.ensure_running()
        wait_until(self._is_up, 60, "the service")

    def _is_up(self):
        for process in self.processes:
            process.ensure_running()
        with suppress(httpx.TransportError):
            return all(client.get("/stats").is_success for client in self.clients)

    def get(self, path, api_index=0):
        return self.clients[api_index].get(path).raise_for_status().json()

    def wait_until_drained(self):
        def is_drained():
            self.restart_processes()
            return not self.get("/stats")["buffer"]["pending"]

        wait_until(is_drained, 120, "the worker")


@pytest.fixture
def open_deployment(tmp_path):
    if not shutil.which("prlimit"):
        pytest.skip("needs Linux, with prlimit")
    with ExitStack() as stack:
        yield partial(Deployment, stack, tmp_path)
