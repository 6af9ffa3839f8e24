"""The host's CPU time for a tile, behind the real HTTP server, with a network that costs nothing.

Usage: python -m benchmarks.host DATA_DIRECTORY [--clients N] [--rounds N]

DATA_DIRECTORY holds the `fair1m` and `background` sets. The server runs the network
the first time that it sees a slice, and replays the recorded outputs afterwards.
"""

import argparse
import json
import struct
import subprocess
import sys
import tempfile
import uuid
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from unittest.mock import patch

import numpy as np
import psutil

from benchmarks.tiles import TILE_SIZE, cut_tiles, encode_image
from hsgdet.model.image_ops import resize_image
from hsgdet.model.imagery.decoding import decode_image
from hsgdet.model.runtime.factory import open_runtime
from hsgdet.model.runtime.interface import RawOutputs, Runtime
from hsgdet.service.serving.inference_process import InferenceProcess
from tests.support.processes import Server, run_server
from tests.support.workers import REPOSITORY_ENV, serve_with_factory

TILE_COUNT = 16
_KEY_STRIDE = 37
_PARKING_LOT = "fair1m/images/1040.jpg", np.s_[:48, 485:533]
"""A training image, and a window of it that holds 10 vehicles."""
_DENSE_REPEATS = 20, 20, 1
_JPEG_COMMENT = b"\xff\xfe"
Report = dict[str, object]


class ReplayRuntime:
    """Runs `runtime` once for each distinct slice, and then returns the recorded outputs."""

    def __init__(self, runtime: Runtime) -> None:
        self.backend, self.device = runtime.backend, runtime.device
        self.concurrency = runtime.concurrency
        self._runtime = runtime
        self._outputs: dict[object, RawOutputs] = {}

    def run(self, batch: np.ndarray, *arguments: object) -> list[RawOutputs]:
        keys = [(pixels.shape, pixels[::_KEY_STRIDE, ::_KEY_STRIDE].tobytes()) for pixels in batch]
        for key, pixels in zip(keys, batch, strict=True):
            if key not in self._outputs:
                [self._outputs[key]] = self._runtime.run(pixels[None], *arguments)
        return [self._outputs[key] for key in keys]


def patch_runtime() -> AbstractContextManager[object]:
    return patch(
        "hsgdet.service.inference.loading.open_runtime",
        lambda *arguments: ReplayRuntime(open_runtime(*arguments)),
    )


def create_inference_process(*arguments: object) -> InferenceProcess:
    with patch_runtime():
        return InferenceProcess(*arguments)


def serve_with_replay() -> None:
    """Run `hsgdet serve` with a `ReplayRuntime`, and with no worker to compete for the cores."""
    with patch_runtime():
        serve_with_factory(f"{__name__}:create_inference_process")


@contextmanager
def run_replay_server(env: dict[str, str] | None = None) -> Iterator[Server]:
    """Start a server on a new store. Post each tile once before measuring."""
    script = "from benchmarks import host; host.serve_with_replay()"
    with tempfile.TemporaryDirectory() as directory:
        env = {"HSGDET_DATA_DIR": directory} | REPOSITORY_ENV | (env or {})
        command = (sys.executable, "-c", script, "serve")
        with run_server(env, command, stderr=subprocess.DEVNULL) as server:
            yield server


def build_dense_tile(data_directory: Path) -> bytes:
    """Repeat a parking lot over 960 px, in which the model detects over 3,000 vehicles."""
    name, window = _PARKING_LOT
    return encode_image(np.tile(decode_image(data_directory / name)[window], _DENSE_REPEATS))


def build_tile_sets(data_directory: Path) -> dict[str, list[bytes]]:
    deserts = sorted(data_directory.glob("background/train/desert*"))[:TILE_COUNT]
    return {
        "empty": [
            encode_image(resize_image(decode_image(path), TILE_SIZE, TILE_SIZE)) for path in deserts
        ],
        "ordinary": cut_tiles(data_directory / "fair1m/images", TILE_SIZE, TILE_COUNT),
        "dense": [build_dense_tile(data_directory)],
    }


def add_unique_comment(jpeg: bytes) -> bytes:
    """Give the same pixels a new digest, so that their sightings are not duplicates."""
    comment = uuid.uuid4().bytes
    return jpeg[:2] + _JPEG_COMMENT + struct.pack(">H", len(comment) + 2) + comment + jpeg[2:]


def read_cpu_seconds(server: Server) -> float:
    """The user and system time of the server and its child processes."""
    root = psutil.Process(server.process.pid)
    return sum(sum(process.cpu_times()[:4]) for process in (root, *root.children(recursive=True)))


def measure_tiles(server: Server, tiles: list[bytes], client_count: int, learn: bool) -> Report:
    """CPU milliseconds a tile. `rest` is HTTP, opening the file, batching and any network run."""

    def post_tile(tile: bytes) -> int:
        files = {"file": ("tile.jpg", add_unique_comment(tile))}
        response = server.client.post("/detect", files=files, params={"learn": learn})
        return response.raise_for_status().content.count(b'"polygon"')

    before = server.get("/stats")["inference"]["seconds"]
    start = read_cpu_seconds(server)
    with ThreadPoolExecutor(client_count) as pool:
        detection_count = sum(pool.map(post_tile, tiles))
    total = read_cpu_seconds(server) - start
    after = server.get("/stats")["inference"]["seconds"]
    seconds = {stage: after[stage] - before[stage] for stage in after if stage != "network"}
    seconds |= {"rest": total - sum(seconds.values()), "total": total}
    return {stage: round(1000 * value / len(tiles), 2) for stage, value in seconds.items()} | {
        "detections": round(detection_count / len(tiles))
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_directory", type=Path)
    parser.add_argument("--clients", type=int, default=4)
    parser.add_argument("--rounds", type=int, default=6, help="how often each tile is replayed")
    arguments = parser.parse_args()
    with run_replay_server() as server:
        for name, tiles in build_tile_sets(arguments.data_directory).items():
            reports = {"with the network": measure_tiles(server, tiles, 1, learn=False)}
            for label, learn in (("learning off", False), ("learning on", True)):
                replayed = tiles * arguments.rounds
                reports[label] = measure_tiles(server, replayed, arguments.clients, learn)
            for label, report in reports.items():
                print(f"{name}, {label}: {json.dumps(report)}", flush=True)


if __name__ == "__main__":
    main()
