"""Resource leaks of the API process under mixed requests, and load shedding at 10x capacity.

Usage: python -m benchmarks.soak IMAGE_DIRECTORY [--requests 5000]
"""

import argparse
import asyncio
import http.client
import json
import multiprocessing
import subprocess
import tempfile
import time
from collections import Counter
from contextlib import closing
from multiprocessing.synchronize import Event
from pathlib import Path

from benchmarks.tiles import TILE_SIZE, cut_tiles, post_all, summarise_latencies
from tests.support.processes import Server, build_post_header, run_server
from tests.support.soak import CLIENT_COUNT, run_soak

OVERLOAD_FACTOR, OVERLOAD_SECONDS = 10, 15


def run_probe(port: int, stop: Event, results: multiprocessing.Queue) -> None:
    """Time the health probes. Runs in its own process, so the load generator adds no latency."""
    seconds = []
    while not stop.wait(0.05):
        start = time.perf_counter()
        with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
            connection.request("GET", ("/healthz", "/readyz")[len(seconds) % 2])
            is_ok = connection.getresponse().status == http.client.OK
        seconds.append(time.perf_counter() - start if is_ok else float("inf"))
    results.put(seconds)


async def send_open_loop_load(port: int, tiles: list[bytes], rate: float) -> Counter[str]:
    """Send `rate` requests per second without waiting for responses; count the status codes."""

    async def post_tile(number: int) -> str:
        await asyncio.sleep(number / rate)
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        with closing(writer):
            writer.write(
                build_post_header("/detect", len(tile := tiles[number % len(tiles)])) + tile
            )
            return (await reader.readline()).split()[1].decode()

    return Counter(await asyncio.gather(*map(post_tile, range(round(rate * OVERLOAD_SECONDS)))))


def measure_overload(server: Server, tiles: list[bytes]) -> dict[str, object]:
    rate = OVERLOAD_FACTOR * post_all(server, tiles, CLIENT_COUNT, learn=False)["images_per_second"]
    port, stop, results = (
        server.client.base_url.port,
        multiprocessing.Event(),
        multiprocessing.Queue(),
    )
    multiprocessing.Process(target=run_probe, args=(port, stop, results), daemon=True).start()
    outcomes = asyncio.run(send_open_loop_load(port, tiles, rate))
    stop.set()
    seconds = results.get()
    probes = summarise_latencies(seconds) | {"max_seconds": max(seconds)}
    return {"requests_per_second": rate, "outcomes": outcomes, "probes": probes}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--requests", type=int, default=5000)
    arguments = parser.parse_args()
    small_tiles, large_tiles = (
        cut_tiles(arguments.directory, side, 16) for side in (256, TILE_SIZE)
    )
    with tempfile.TemporaryDirectory() as work_directory:
        (temporary_directory := Path(work_directory, "temporary")).mkdir()
        env = {"HSGDET_DATA_DIR": f"{work_directory}/data", "TMPDIR": str(temporary_directory)}
        with run_server(env, stderr=subprocess.DEVNULL) as server:
            report = {
                "soak": run_soak(server, small_tiles, arguments.requests, temporary_directory),
                "overload": measure_overload(server, large_tiles),
            }
    print(json.dumps(report, indent=1))


if __name__ == "__main__":
    main()
