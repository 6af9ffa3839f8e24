"""Check a machine's device against the CPU, and print the speed targets' table.

Usage: python -m benchmarks.gpu DATA_DIRECTORY [--device cpu] [--only STEP...]

DATA_DIRECTORY holds the `fair1m` set. Servers run with their defaults. It exits with 1 if a check
of the `agreement` step fails. The `peer` step needs `pip install --no-deps ultralytics`, and the
`learning` step needs CLIP.
"""

import argparse
import io
import json
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnxruntime
from PIL import Image

from benchmarks.host import build_dense_tile, read_cpu_seconds
from benchmarks.load import LoadResult, generate_load
from benchmarks.scaling import measure_host
from benchmarks.tiles import TILE_SIZE, cut_tiles, post_all, time_call
from hsgdet.model.artifact import ModelFiles
from hsgdet.model.boxes import compute_pairwise_iou
from hsgdet.model.predictions import Predictions
from hsgdet.model.runtime.export_cache import open_onnx_export
from hsgdet.model.runtime.onnx_runtime import select_providers
from hsgdet.service.detection.merge import merge_predictions
from hsgdet.service.detection.slice_detector import SliceDetector
from hsgdet.service.detection.tiling import plan_slices
from hsgdet.service.inference.batcher import DEFAULT_MAX_BATCH
from hsgdet.service.inference.loading import open_batcher
from hsgdet.service.serving.sizing import count_processes
from hsgdet.service.settings import Settings
from tests.support.processes import Server, run_server

CONFIDENT_SCORE, MIN_IOU, MAX_SCORE_DELTA, MIN_AGREEING_FRACTION = 0.5, 0.8, 0.05, 0.97
EXPENSIVE_OPERATORS = {
    "Conv", "FusedConv", "MatMul", "FusedMatMul", "Gemm", "GridSample", "Resize", "TopK",
}  # fmt: skip
TILE_COUNT = 48
AGREEMENT_TILE_COUNTS = {"cpu": 12, "cuda": TILE_COUNT}
CLIENT_COUNTS = {"cpu": 6, "cuda": 96}
GRAPH_WARM_UP_ROUNDS = {"cpu": 0, "cuda": 8}
STEPS = ("agreement", "serving", "peer", "host", "learning")
Row = tuple[str, str, str]


class ServingResult(NamedTuple):
    runtime: str
    load: LoadResult
    cpu_seconds_per_tile: float
    dense_tile_seconds: float


def compute_agreement(expected: list[Predictions], actual: list[Predictions]) -> float:
    """Fraction of confident `expected` detections that `actual` matches in box, class, score."""
    matches = []
    for reference, candidate in zip(expected, actual, strict=True):
        confident = reference[reference.scores >= CONFIDENT_SCORE]
        is_match = compute_pairwise_iou(confident.boxes, candidate.boxes) > MIN_IOU
        is_match &= np.abs(confident.scores[:, None] - candidate.scores) < MAX_SCORE_DELTA
        matches += (is_match & (confident.nodes[:, None] == candidate.nodes)).any(axis=1).tolist()
    return float(np.mean(matches))


def detect_tiles(settings: Settings, tiles: list[np.ndarray]) -> list[Predictions]:
    """On a GPU, earlier rounds capture the CUDA graphs that the last one replays."""
    files, [full_slice] = ModelFiles.find(settings.model), plan_slices(TILE_SIZE, TILE_SIZE)
    with open_batcher(settings, files) as batcher:
        detector = SliceDetector(batcher, files.config)
        for _ in range(1 + GRAPH_WARM_UP_ROUNDS[settings.device]):
            collectors = [detector.submit_slice(tile, full_slice) for tile in tiles]
            predictions = [collect() for collect in collectors]
    return list(map(merge_predictions, predictions))


def count_expensive_nodes_on_cpu(settings: Settings, tile: np.ndarray) -> Counter[str]:
    with tempfile.TemporaryDirectory() as directory:
        options = onnxruntime.SessionOptions()
        options.enable_profiling, options.profile_file_prefix = True, f"{directory}/profile"
        with open_onnx_export(ModelFiles.find(settings.model), settings.cache_dir) as export:
            providers = select_providers(settings.device)
            session = onnxruntime.InferenceSession(export, options, providers)
        session.run(None, {"pixels": tile[None]})
        events = json.loads(Path(session.end_profiling()).read_bytes())
    nodes = (event.get("args", {}) for event in events)
    on_cpu = (node["op_name"] for node in nodes if node.get("provider") == "CPUExecutionProvider")
    return Counter(name for name in on_cpu if name in EXPENSIVE_OPERATORS)


class Benchmark:
    """Each `measure_<step>` method yields rows of a measure, its result and its target."""

    def __init__(self, data_directory: Path, device: str, seconds: float) -> None:
        self.has_failed = False
        self._data_directory = data_directory
        self._device = device
        self._seconds = seconds
        self._settings = Settings(device=device)
        self._tiles = cut_tiles(data_directory / "fair1m/images", TILE_SIZE, TILE_COUNT)

    def measure_agreement(self) -> Iterator[Row]:
        jpegs = self._tiles[: AGREEMENT_TILE_COUNTS[self._device]]
        tiles = [np.asarray(Image.open(io.BytesIO(jpeg))) for jpeg in jpegs]
        expected = detect_tiles(Settings(device="cpu", precision="float32"), tiles)
        for runtime in ("onnx", "torch"):
            settings = Settings(device=self._device, runtime=runtime)
            fraction = compute_agreement(expected, detect_tiles(settings, tiles))
            measure = f"Agreement of `{runtime}` with the CPU's single precision"
            self.has_failed |= fraction < MIN_AGREEING_FRACTION
            yield measure, f"{fraction:.1%}", f"{MIN_AGREEING_FRACTION:.0%}"
        node_count = count_expensive_nodes_on_cpu(self._settings, tiles[0]).total()
        self.has_failed |= self._device == "cuda" and node_count > 0
        yield "Expensive ONNX operators on the CPU", str(node_count), "0 on a GPU"

    def measure_serving(self) -> Iterator[Row]:
        runtime, load, cpu_seconds, dense_seconds = self._serving
        yield (
            f"`{runtime}` on {self._device}, {CLIENT_COUNTS[self._device]} clients, learning off",
            f"{load.tiles_per_second:.2f} tiles a second, p99 {load.p99_seconds:.3f} s",
            "2,000 and 0.1 s, on an H100",
        )
        yield "CPU time of a tile", f"{1000 * cpu_seconds:.1f} ms", ""
        yield "The tile of 3,000 vehicles", f"{dense_seconds:.2f} s", "3 s"

    def measure_peer(self) -> Iterator[Row]:
        from benchmarks import peers  # lazy: it loads PyTorch

        rates = peers.measure_yolo26_rates(self._device, DEFAULT_MAX_BATCH[self._device])
        for name, rate in rates.items():
            yield f"YOLO26s-obb's forward pass, {name}", f"{rate:.2f} tiles a second", ""
        ratio = self._serving.load.tiles_per_second / max(rates.values())
        yield "Against YOLO26s-obb at its fastest", f"{ratio:.2f}x", "1.5x on two cores"

    def measure_learning(self) -> Iterator[Row]:
        """The tiles are distinct, and the rate counts the time until the worker has drained."""
        client_count = min(CLIENT_COUNTS[self._device], TILE_COUNT)
        with self._run_warm_server() as server:
            off, on = (
                post_all(server, self._tiles, client_count, learn) for learn in (False, True)
            )
        fraction = on["images_per_second_until_drained"] / off["images_per_second"]
        yield f"Learning on against off, {TILE_COUNT} tiles, new store", f"{fraction:.0%}", "80%"

    def measure_host(self) -> Iterator[Row]:
        default_count, _ = count_processes(self._settings, is_remote=False)
        for worker_count in (1, max(default_count, 2)):
            report = measure_host(self._tiles[::6], worker_count, self._seconds / 2)
            result = "{cpu_ms_per_tile} ms; {tiles_per_second} tiles a second".format_map(report)
            yield f"Host cost of a tile, free network, --workers {worker_count}", result, "6 ms"
            if self._device == "cpu" and worker_count == 1:
                fraction = report["cpu_ms_per_tile"] / (1000 * self._serving.cpu_seconds_per_tile)
                yield "CPU time outside the network", f"{fraction:.1%}", "8%"

    @cached_property
    def _serving(self) -> ServingResult:
        with self._run_warm_server() as server:
            start = read_cpu_seconds(server)
            load = self._generate_load(server, self._seconds)
            cpu_seconds = (read_cpu_seconds(server) - start) / load.tile_count
            dense = time_call(server.detect, build_dense_tile(self._data_directory), learn=False)
            runtime = server.get("/stats")["inference"]["runtime"]
        return ServingResult(runtime, load, cpu_seconds, dense)

    def _generate_load(self, server: Server, seconds: float) -> LoadResult:
        port = server.client.base_url.port
        return generate_load(port, self._tiles, CLIENT_COUNTS[self._device], seconds)

    @contextmanager
    def _run_warm_server(self) -> Iterator[Server]:
        with tempfile.TemporaryDirectory() as directory:
            env = {"HSGDET_DEVICE": self._device, "HSGDET_DATA_DIR": directory}
            with run_server(env, stderr=subprocess.DEVNULL) as server:
                server.wait_for_worker()
                self._generate_load(server, 1 + GRAPH_WARM_UP_ROUNDS[self._device])
                yield server


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_directory", type=Path)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--seconds", type=float, default=8, help="duration of each load")
    parser.add_argument("--only", choices=STEPS, nargs="+", default=STEPS)
    arguments = parser.parse_args()
    benchmark = Benchmark(arguments.data_directory, arguments.device, arguments.seconds)
    print("| Measure | Result | Target |\n|---|---|---|")
    for step in arguments.only:
        for row in getattr(benchmark, f"measure_{step}")():
            print(f"| {' | '.join(row)} |", flush=True)
    sys.exit(int(benchmark.has_failed))


if __name__ == "__main__":
    main()
