"""The CPU time of every way to detect objects, on small, large, empty and dense images.

Usage: python -m benchmarks.interfaces DATA_DIRECTORY

DATA_DIRECTORY is that of `benchmarks.host`. Except in `hsgdet detect`, the network's outputs are
replayed. The times include child processes, and the server's for `Client` and jobs.
"""

import argparse
import io
import json
import resource
import subprocess
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
from PIL import Image

import hsgdet
from benchmarks.host import ReplayRuntime, build_tile_sets, read_cpu_seconds, run_replay_server
from benchmarks.scenes import run_job
from benchmarks.tiles import encode_image
from hsgdet.model.imagery.options import ReadOptions
from hsgdet.model.imagery.source import ImageSource
from hsgdet.model.runtime.factory import open_runtime
from hsgdet.service.output.formats import FORMATS
from hsgdet.service.output.report import ImageReport, Report
from tests.support.processes import HSGDET
from tests.support.rasters import UTM, encode_tiff

REPEAT_COUNT = 3


def decode_jpeg(jpeg: bytes) -> np.ndarray:
    return np.asarray(Image.open(io.BytesIO(jpeg)))


def write_inputs(data_directory: Path, directory: Path) -> dict[str, Path]:
    tile_sets = build_tile_sets(data_directory)
    tiles = list(map(decode_jpeg, tile_sets["ordinary"][-9:]))
    contents = {f"{name}.jpg": tile_set[-1] for name, tile_set in tile_sets.items()} | {
        "256.jpg": encode_image(tiles[0][:256, :256]),
        "2304.jpg": encode_image(np.vstack([np.hstack(tiles[row::3]) for row in range(3)])),
        "ordinary.tif": encode_tiff(tiles[-1], **UTM),
        "dense.tif": encode_tiff(decode_jpeg(tile_sets["dense"][0]), **UTM),
    }
    for name, content in contents.items():
        (directory / name).write_bytes(content)
    return {name: directory / name for name in contents}


def measure_call(call: Callable[[], object], read_seconds: Callable[[], float]) -> int:
    """The least CPU milliseconds of `REPEAT_COUNT` calls, of which the first records outputs."""
    readings = [read_seconds()]
    for _ in range(REPEAT_COUNT):
        call()
        readings.append(read_seconds())
    return round(1000 * np.diff(readings).min())


def print_report(title: str, calls: dict[str, Callable], read_seconds: Callable[[], float]) -> None:
    report = {name: measure_call(call, read_seconds) for name, call in calls.items()}
    print(f"{title}: {json.dumps(report)}", flush=True)


def measure_detector_and_formats(paths: dict[str, Path]) -> None:
    with (
        patch(
            "hsgdet.service.inference.loading.open_runtime",
            lambda *arguments: ReplayRuntime(open_runtime(*arguments)),
        ),
        hsgdet.Detector() as detector,
    ):
        inputs = paths | {"ordinary array": decode_jpeg(paths["ordinary.jpg"].read_bytes())}
        calls = {name: partial(detector.detect, image) for name, image in inputs.items()}
        print_report("Detector", calls, time.process_time)
        for name in ("ordinary.tif", "dense.tif"):
            result = detector.detect(paths[name])
            summary = result.model_copy(update={"detections": []})
            image = ImageReport(ImageSource(name, paths[name]), summary, result.detections)
            report = Report(result.model, 1, ReadOptions(), [image])
            calls = {key: partial(f.write, report, io.BytesIO()) for key, f in FORMATS.items()}
            calls["GeoDataFrame"] = result.to_geodataframe
            print_report(f"{len(result.detections)} detections", calls, time.process_time)


def measure_client_and_jobs(paths: dict[str, Path]) -> None:
    with run_replay_server() as server, hsgdet.Client(str(server.client.base_url)) as client:
        calls = {name: partial(client.detect, path, learn=False) for name, path in paths.items()}
        print_report("Client", calls, lambda: time.process_time() + read_cpu_seconds(server))
        calls = {name: partial(run_job, server, path) for name, path in paths.items()}
        print_report("job", calls, partial(read_cpu_seconds, server))


def measure_commands(paths: dict[str, Path], directory: Path) -> None:
    def run_command(*arguments: object) -> None:
        subprocess.run([HSGDET, *arguments], cwd=directory, check=True, capture_output=True)

    calls = {
        "--help": partial(run_command, "--help"),
        "detect 256.jpg": partial(run_command, "detect", paths["256.jpg"], "-o", "out.json"),
    }
    print_report("hsgdet", calls, lambda: sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_directory", type=Path)
    with tempfile.TemporaryDirectory() as directory:
        paths = write_inputs(parser.parse_args().data_directory, Path(directory))
        measure_detector_and_formats(paths)
        measure_client_and_jobs(paths)
        measure_commands(paths, Path(directory))


if __name__ == "__main__":
    main()
