"""A real `hsgdet serve` process on loopback, for benchmarks and for tests."""

import os
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import httpx

HSGDET = str(Path(sys.executable).with_name("hsgdet"))


def find_free_port() -> int:
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def build_post_header(route: str, length: int) -> bytes:
    """Build a raw request header, so that a caller can send fewer than `length` body bytes."""
    return f"POST {route} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {length}\r\n\r\n".encode()


def wait_until(condition: Callable[[], object], timeout: float, description: str) -> None:
    deadline = time.monotonic() + timeout
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {timeout} s for {description}")
        time.sleep(0.1)


@contextmanager
def run_process(
    command: Sequence[str], env: dict[str, str] | None = None, **options: object
) -> Iterator[subprocess.Popen]:
    with subprocess.Popen(command, env=os.environ | (env or {}), **options) as process:
        try:
            yield process
        finally:
            process.terminate()


@dataclass(frozen=True)
class Server:
    process: subprocess.Popen
    client: httpx.Client

    def detect(self, image: bytes, **options: object) -> list[dict]:
        response = self.client.post("/detect", content=image, params=options).raise_for_status()
        return response.json()["results"][0]["detections"]

    def get(self, path: str) -> dict:
        return self.client.get(path).raise_for_status().json()

    def wait_until_drained(self, seconds: float = 600) -> None:
        wait_until(lambda: self.get("/stats")["buffer"]["pending"] == 0, seconds, "the worker")

    def wait_for_worker(self) -> None:
        wait_until(lambda: self.get("/stats")["worker"]["healthy"], 60, "the worker to start")

    def is_ready(self) -> bool:
        if self.process.poll() is not None:
            raise RuntimeError(f"the server exited with status {self.process.returncode}")
        try:
            return self.client.get("/readyz").is_success
        except httpx.TransportError:
            return False


@contextmanager
def run_server(
    env: dict[str, str], command: Sequence[str] = (HSGDET, "serve"), **options: object
) -> Iterator[Server]:
    port = env.get("HSGDET_PORT") or str(find_free_port())
    with (
        run_process(command, env | {"HSGDET_PORT": port}, **options) as process,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=300, trust_env=False) as client,
    ):
        server = Server(process, client)
        wait_until(server.is_ready, 180, "the server to be ready")
        yield server
