"""Generate load on `/detect` at thousands of requests a second, which one httpx client cannot."""

import http.client
import itertools
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from multiprocessing import get_context
from typing import NamedTuple

import numpy as np

_CLIENTS_PER_PROCESS = 48


class LoadResult(NamedTuple):
    tile_count: int
    tiles_per_second: float
    p99_seconds: float


def generate_load(port: int, tiles: list[bytes], client_count: int, seconds: float) -> LoadResult:
    """Each client posts `tiles` in turn with `learn=false`, on one connection, for `seconds`."""
    groups = np.array_split(range(client_count), -(-client_count // _CLIENTS_PER_PROCESS))
    run_clients = partial(_run_clients, port, tiles, seconds)
    if len(groups) == 1:
        clients = run_clients(groups[0])
    else:
        with ProcessPoolExecutor(len(groups), get_context("spawn")) as pool:
            clients = list(itertools.chain.from_iterable(pool.map(run_clients, groups)))
    latencies = np.concatenate(clients)
    rate = len(latencies) / max(map(sum, clients))
    return LoadResult(len(latencies), rate, float(np.percentile(latencies, 99)))


def _run_clients(
    port: int, tiles: list[bytes], seconds: float, client_indices: np.ndarray
) -> list[list[float]]:
    def run_client(index: int) -> list[float]:
        connection, latencies = http.client.HTTPConnection("127.0.0.1", port), []
        deadline = time.perf_counter() + seconds
        while (start := time.perf_counter()) < deadline:
            tile = tiles[(index + len(latencies) * len(client_indices)) % len(tiles)]
            connection.request("POST", "/detect?learn=false", tile)
            body = (response := connection.getresponse()).read()
            if response.status != 200:
                raise RuntimeError(f"/detect responded with {response.status}: {body!r}")
            latencies.append(time.perf_counter() - start)
        connection.close()
        return latencies

    with ThreadPoolExecutor(len(client_indices)) as pool:
        return list(pool.map(run_client, client_indices))
