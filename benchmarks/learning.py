"""The rate through HTTP that a new store sustains with learning on, against learning off.

Usage: python -m benchmarks.learning DIRECTORY [--tiles 100]

Each round posts some tiles with learning off, then new tiles with learning on, and waits until the
worker has drained the buffer. It prints the totals so far after each round.
"""

import argparse
import json
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import psutil

from benchmarks.tiles import TILE_SIZE, cut_tiles, post_all
from hsgdet.service.settings import Settings
from hsgdet.service.worker.clip_session import load_clip_session
from tests.support.processes import Server, run_server

TILES_PER_ROUND = 100
BASELINE_STRIDE = 3
CLIENT_COUNT = 8


def list_processes(server: Server) -> list[psutil.Process]:
    process = psutil.Process(server.process.pid)
    return [process, *process.children(recursive=True)]


def measure_tiles(server: Server, tiles: list[bytes], learn: bool) -> np.ndarray:
    """Return the wall-clock and CPU seconds of all the server's processes, until it is idle."""

    def read_clocks() -> np.ndarray:
        cpu_seconds = sum(sum(process.cpu_times()[:4]) for process in list_processes(server))
        return np.array([time.perf_counter(), cpu_seconds])

    start = read_clocks()
    post_all(server, tiles, CLIENT_COUNT, learn)
    return read_clocks() - start


def measure_learning(server: Server, tiles: list[bytes]) -> Iterator[dict[str, object]]:
    server.wait_for_worker()
    post_all(server, tiles[:CLIENT_COUNT], CLIENT_COUNT, learn=False)
    off_seconds, on_seconds, off_count, on_count = np.zeros(2), np.zeros(2), 0, 0
    for start in range(0, len(tiles), TILES_PER_ROUND):
        batch = tiles[start : start + TILES_PER_ROUND]
        off_seconds += measure_tiles(server, baseline := batch[::BASELINE_STRIDE], learn=False)
        on_seconds += measure_tiles(server, batch, learn=True)
        off_count, on_count = off_count + len(baseline), on_count + len(batch)
        (off_wall, off_cpu), (on_wall, on_cpu) = off_seconds / off_count, on_seconds / on_count
        [worker] = (process for process in list_processes(server) if "worker" in process.cmdline())
        classes = server.get("/vocabulary?origin=discovered")["classes"]
        yield {
            "tiles": on_count,
            "sustained_ratio": round(off_wall / on_wall, 3),
            "cpu_ratio": round(off_cpu / on_cpu, 3),
            "tiles_per_second": {"off": round(1 / off_wall, 2), "on": round(1 / on_wall, 2)},
            "cpu_seconds_per_tile": {"off": round(off_cpu, 3), "on": round(on_cpu, 3)},
            "sightings": server.get("/stats")["worker"]["learned"],
            "worker_megabytes": round(worker.memory_info().rss / 1e6),
            "classes": {node["name"]: node["support"] for node in classes},
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--tiles", type=int, default=TILES_PER_ROUND)
    arguments = parser.parse_args()
    tiles = cut_tiles(arguments.directory, TILE_SIZE, arguments.tiles)
    # CLIP is exported once for each installation, so that is not timed. Loading it is.
    for size in ("base", "large"):
        load_clip_session(Settings(), size)
    with (
        tempfile.TemporaryDirectory() as directory,
        run_server({"HSGDET_DATA_DIR": directory}, stderr=subprocess.DEVNULL) as server,
    ):
        for report in measure_learning(server, tiles):
            print(json.dumps(report), flush=True)


if __name__ == "__main__":
    main()
