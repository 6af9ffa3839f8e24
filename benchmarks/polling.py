"""Dashboard overhead: detection throughput with and without 20 clients that poll at 1 Hz.

Usage: python -m benchmarks.polling IMAGE_DIRECTORY
"""

import argparse
import http.client
import json
import statistics
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np

from benchmarks.tiles import TILE_SIZE, cut_tiles, post_all
from tests.support.processes import run_server

CLIENT_COUNT = 20
ROUND_COUNT = 11


@contextmanager
def poll_in_background(port: int, seconds: list[float]) -> Iterator[None]:
    """Append latencies to `seconds`. Uses `http.client`, which takes least CPU from the server."""
    stop = threading.Event()

    def poll_routes(client: int) -> None:
        next_poll_time = time.perf_counter() + client / CLIENT_COUNT
        with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
            while not stop.wait(next_poll_time - time.perf_counter()):
                next_poll_time += 1
                for path in ("/vocabulary", "/stats"):
                    start = time.perf_counter()
                    connection.request("GET", path)
                    response = connection.getresponse()
                    if not response.read() or response.status != http.client.OK:
                        raise RuntimeError(f"{path} returned status {response.status}")
                    seconds.append(time.perf_counter() - start)

    with ThreadPoolExecutor(CLIENT_COUNT) as pool:
        results = pool.map(poll_routes, range(CLIENT_COUNT))
        try:
            yield
        finally:
            stop.set()
        list(results)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    tiles = cut_tiles(parser.parse_args().directory, TILE_SIZE, 24)
    fractions, seconds = [], []
    with (
        tempfile.TemporaryDirectory() as data_directory,
        run_server({"HSGDET_DATA_DIR": data_directory}) as server,
    ):
        post_all(server, tiles, 4)  # populates the vocabulary
        for _ in range(ROUND_COUNT):
            baseline_rate = post_all(server, tiles, 4)["images_per_second"]
            with poll_in_background(server.client.base_url.port, seconds):
                fractions.append(post_all(server, tiles, 4)["images_per_second"] / baseline_rate)
    report = {
        "slowdown": 1 - statistics.median(fractions),
        "rounds": fractions,
        "poll_seconds": dict(
            zip(["p50", "p99", "max"], np.percentile(seconds, [50, 99, 100]), strict=True)
        ),
    }
    print(json.dumps(report, indent=1))


if __name__ == "__main__":
    main()
