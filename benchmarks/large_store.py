"""Latency of the vocabulary routes, and idle CPU, with a long history and one very large class.

Usage: python -m benchmarks.large_store [--postgres] [--versions N] [--sightings N]
"""

import argparse
import json
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack

from hsgdet.model.artifact import ModelFiles
from tests.support.doubles import open_block_service
from tests.support.large_store import add_growth_versions, add_members
from tests.support.servers import run_postgres, run_redis
from tests.support.service import ServiceHarness

REPEAT_COUNT = 7
IDLE_SECONDS = 9
WINDOW_BYTES = 6000


def measure_idle_cpu() -> float:
    """Return this process's CPU use, as a fraction of one core."""
    start = time.process_time()
    time.sleep(IDLE_SECONDS)
    return round((time.process_time() - start) / IDLE_SECONDS, 4)


def time_route(service: ServiceHarness, path: str, write: Callable[[], object]) -> dict[str, int]:
    """Call `write` before each request but the first, so that no response can be reused."""
    elapsed, cpu = [], []
    for _ in range(REPEAT_COUNT):
        start, cpu_start = time.perf_counter(), time.process_time()
        service.client.get(path).raise_for_status()
        elapsed.append(1000 * (time.perf_counter() - start))
        cpu.append(1000 * (time.process_time() - cpu_start))
        write()
    return {
        "first_ms": round(elapsed[0]),
        "median_ms": round(statistics.median(elapsed)),
        "median_cpu_ms": round(statistics.median(cpu)),
    }


def measure_store(version_count: int, sighting_count: int) -> dict[str, object]:
    files, report = ModelFiles.find("default"), dict[str, object]()
    with open_block_service(files) as opened:
        service = ServiceHarness(*opened)
        service.learn_classes(silo=range(5))
        report["idle_cpu_small_store"] = measure_idle_cpu()
        class_id, store = service.get_class_id("silo"), service.pipeline.store
        add_growth_versions(store, class_id, version_count)
        add_members(store, 1, sighting_count, window_bytes=WINDOW_BYTES)
        if not store.is_sqlite:  # as autovacuum would have done while the store grew
            with store.connect().execution_options(isolation_level="AUTOCOMMIT") as connection:
                connection.exec_driver_sql("VACUUM ANALYZE")
    with open_block_service(files) as opened:
        service, seeds = ServiceHarness(*opened), iter(range(1, 1000))
        time.sleep(IDLE_SECONDS)  # the rankings of large classes load in the background
        report["idle_cpu_large_store"] = measure_idle_cpu()
        for path in (
            "/stats",
            "/metrics",
            "/vocabulary",
            f"/vocabulary?version={version_count // 2}",
            f"/vocabulary/{class_id}",
            f"/vocabulary/{class_id}/members?offset={sighting_count // 2}",
            "/vocabulary/changes",
            "/vocabulary/changes?growth=false",
            f"/vocabulary/diff?old={version_count // 2}&new={version_count}",
            "/vocabulary/export",
            "/sources",
        ):
            report[path] = time_route(
                service, path, lambda: add_members(service.pipeline.store, 1, 10, next(seeds))
            )
    return report


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--postgres", action="store_true", help="use temporary servers")
    parser.add_argument("--versions", type=int, default=500_000)
    parser.add_argument("--sightings", type=int, default=50_000)
    arguments = parser.parse_args()
    for name in ("HSGDET_DATABASE_URL", "HSGDET_REDIS_URL"):
        os.environ.pop(name, None)
    with ExitStack() as stack:
        os.environ["HSGDET_DATA_DIR"] = stack.enter_context(tempfile.TemporaryDirectory())
        if arguments.postgres:
            os.environ["HSGDET_DATABASE_URL"] = f"{stack.enter_context(run_postgres())[1]}/postgres"
            os.environ["HSGDET_REDIS_URL"] = stack.enter_context(run_redis())[1]
        print(json.dumps(measure_store(arguments.versions, arguments.sightings), indent=1))


if __name__ == "__main__":
    main()
