"""How the host's rate grows with HTTP processes, behind a network that costs nothing.

Usage: python -m benchmarks.scaling DATA_DIRECTORY [--workers 1 2] [--seconds 8]

"""

import argparse
import json
from pathlib import Path

import psutil

from benchmarks.host import TILE_COUNT, read_cpu_seconds, run_replay_server
from benchmarks.load import generate_load
from benchmarks.tiles import TILE_SIZE, cut_tiles

CLIENTS_PER_WORKER = 6


def measure_host(tiles: list[bytes], worker_count: int, seconds: float) -> dict[str, float]:
    """`cores` is the CPU time of all the server's processes for each second of load."""
    with run_replay_server({"HSGDET_WORKERS": str(worker_count)}) as server:
        for tile in tiles:
            server.detect(tile, learn=False)
        port, client_count = server.client.base_url.port, CLIENTS_PER_WORKER * worker_count
        generate_load(port, tiles, client_count, seconds / 4)
        start = read_cpu_seconds(server)
        result = generate_load(port, tiles, client_count, seconds)
        cpu_seconds = (read_cpu_seconds(server) - start) / result.tile_count
        root = psutil.Process(server.process.pid)
        resident = sum(p.memory_info().rss for p in (root, *root.children(recursive=True)))
    return {
        "tiles_per_second": round(result.tiles_per_second, 1),
        "cpu_ms_per_tile": round(1000 * cpu_seconds, 2),
        "cores": round(cpu_seconds * result.tiles_per_second, 2),
        "megabytes": round(resident / 1e6),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_directory", type=Path)
    parser.add_argument("--workers", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--seconds", type=float, default=8)
    arguments = parser.parse_args()
    tiles = cut_tiles(arguments.data_directory / "fair1m/images", TILE_SIZE, TILE_COUNT)
    for worker_count in arguments.workers:
        report = measure_host(tiles, worker_count, arguments.seconds)
        print(f"{worker_count} workers: {json.dumps(report)}", flush=True)


if __name__ == "__main__":
    main()
