"""Throughput of every interface and of other detectors, on the same tiles and cores.

Usage: python -m benchmarks.throughput IMAGE_DIRECTORY [--accuracy SET]
"""

import argparse
import io
import json
import statistics
import subprocess
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import numpy as np
import psutil
from PIL import Image

from benchmarks import peers
from benchmarks.scenes import run_job
from benchmarks.tiles import (
    TILE_SIZE,
    cut_tiles,
    encode_image,
    post_all,
    summarise_latencies,
    time_call,
)
from benchmarks.vocabularies import add_classes
from hsgdet.model.artifact import ModelFiles
from tests.support.processes import HSGDET, Server, run_server

ROUND_COUNT = 3
TILES_PER_ROUND = 16
MAX_CLIENT_COUNT = 64
ADDED_CLASS_COUNT = 10_000
Report = dict[str, object]


def compare_with_peers(server: Server, tiles: list[bytes]) -> Report:
    """Interleave the measurements, so that drift in CPU speed affects all detectors equally."""
    names = ModelFiles.find("default").config.taxonomy.classes
    forwards = peers.build_owl_forwards(names) | {
        "yolo_world": peers.build_yolo_world_forward(len(names))
    }
    peer_rates, rounds = defaultdict(list), defaultdict(list)
    batches = (
        tiles[start : start + TILES_PER_ROUND] for start in range(0, len(tiles), TILES_PER_ROUND)
    )
    for _ in range(ROUND_COUNT):
        for name, forward in forwards.items():
            peer_rates[name].append(peers.measure_calls_per_second(forward))
        for client_count in (1, 8):
            rounds[client_count].append(post_all(server, next(batches), client_count))
    rounds[MAX_CLIENT_COUNT].append(post_all(server, tiles[:MAX_CLIENT_COUNT], MAX_CLIENT_COUNT))

    rates = {name: statistics.median(values) for name, values in peer_rates.items()}
    report: Report = {"peer_tiles_per_second": rates}
    for client_count, results in rounds.items():
        medians = {key: statistics.median(result[key] for result in results) for key in results[0]}
        ratios = {f"times_{name}": medians["images_per_second"] / r for name, r in rates.items()}
        report[f"768_px_{client_count}_clients"] = medians | ratios
    return report


def measure_stages(server: Server, tiles: list[bytes]) -> Report:
    """Fractions of one client's latency by stage. `rest` is HTTP, disk I/O and CPU scheduling."""
    before = server.get("/stats")["inference"]["seconds"]
    total = len(tiles) / post_all(server, tiles, 1)["images_per_second"]
    after = server.get("/stats")["inference"]["seconds"]
    fractions = {stage: (after[stage] - before.get(stage, 0)) / total for stage in after}
    return fractions | {"rest": 1 - sum(fractions.values())}


def measure_vocabulary_routes(server: Server) -> Report:
    def rename_class(index: int) -> None:
        server.client.patch("/vocabulary/2", json={"name": f"name {index}"}).raise_for_status()

    return {
        "list": summarise_latencies([time_call(server.get, "/vocabulary") for _ in range(20)]),
        "rename": summarise_latencies([time_call(rename_class, index) for index in range(20)]),
    }


def measure_scene_interfaces(server: Server, scene: bytes, work_directory: Path) -> Report:
    (path := work_directory / "scene.jpg").write_bytes(scene)
    command = [HSGDET, "detect", path, "-o", work_directory / "scene.json"]
    seconds = {
        "detect": post_all(server, [scene], 1)["p50_seconds"],
        "job": run_job(server, path)[0],
    }
    server.wait_until_drained()
    return seconds | {
        "command": time_call(
            subprocess.run, command, cwd=work_directory, check=True, capture_output=True
        )
    }


def measure_large_vocabulary(
    baseline_server: Server, tiles: list[bytes], work_directory: Path
) -> Report:
    add_classes(work_directory / "many", ADDED_CLASS_COUNT)
    with run_server(
        {"HSGDET_DATA_DIR": str(work_directory / "many")}, stderr=subprocess.DEVNULL
    ) as large_vocabulary_server:
        large_vocabulary_server.wait_for_worker()
        rates = [
            [
                post_all(server, tiles, 1, learn=False)["images_per_second"]
                for server in (baseline_server, large_vocabulary_server)
            ]
            for _ in range(ROUND_COUNT + 2)
        ]
        slowdown = statistics.median(baseline_rate / rate - 1 for baseline_rate, rate in rates)
        return {"slower_by": slowdown, "routes": measure_vocabulary_routes(large_vocabulary_server)}


def measure_throughput(directory: Path, work_directory: Path) -> Report:
    tiles = cut_tiles(directory, TILE_SIZE, TILES_PER_ROUND * (2 * ROUND_COUNT + 1))
    images = [np.asarray(Image.open(io.BytesIO(tile))) for tile in tiles[:25]]
    scene = np.vstack([np.hstack(images[row::5]) for row in range(5)])
    env = {"HSGDET_DATA_DIR": str(work_directory / "data")}
    with run_server(env, stderr=subprocess.DEVNULL):
        pass  # the first start exports the model
    start = time.perf_counter()
    with run_server(env, stderr=subprocess.DEVNULL) as server:
        report: Report = {"seconds_to_ready": time.perf_counter() - start}
        server.wait_for_worker()
        post_all(server, tiles[:4], 4, learn=False)
        report |= compare_with_peers(server, tiles[TILES_PER_ROUND:])
        report["stages"] = measure_stages(server, tiles[:TILES_PER_ROUND])
        small_tiles = [encode_image(image[-256:, -256:]) for image in images]
        report["256_px_8_clients"] = post_all(server, small_tiles, 8)
        report["3840_px_seconds"] = measure_scene_interfaces(
            server, encode_image(scene), work_directory
        )
        report["api_megabytes"] = psutil.Process(server.process.pid).memory_info().rss / 1e6
        report["routes"] = measure_vocabulary_routes(server)
        report[f"{ADDED_CLASS_COUNT}_classes"] = measure_large_vocabulary(
            server, tiles[:TILES_PER_ROUND], work_directory
        )
    return report


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--accuracy", type=Path, help="also score OWL-ViT on this set's val split")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as work_directory:
        report = measure_throughput(arguments.directory, Path(work_directory))
    if arguments.accuracy:
        report["owlvit_zero_shot_map50"] = peers.measure_owl_map50(arguments.accuracy)
    print(json.dumps(report, indent=1))


if __name__ == "__main__":
    main()
