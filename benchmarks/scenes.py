"""Large scenes through the command line and as jobs, against the single-tile rate.

Usage: python -m benchmarks.scenes size IMAGE_DIRECTORY [--side 20000]
       python -m benchmarks.scenes grid LARGE_IMAGE_DIRECTORY
"""

import argparse
import itertools
import json
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
import rasterio
from rasterio.transform import from_origin
from rasterio.windows import Window

from benchmarks.tiles import TILE_SIZE, cut_tiles, encode_image, post_all
from hsgdet.model.data.images import load_image_directory
from tests.support.processes import HSGDET, Server, run_server

GRID_SHIFTS = (0, 97, 213, 426, 640)


def write_mosaic(directory: Path, side: int, path: Path) -> None:
    """A tiled GeoTIFF of the same tiles that the single-tile rate is measured on."""
    images = (image.read_pixels() for image in load_image_directory(directory))
    tiles = itertools.cycle(
        p[:TILE_SIZE, :TILE_SIZE].transpose(2, 0, 1)
        for p in images
        if min(p.shape[:2]) >= TILE_SIZE
    )
    georeference = {"crs": "EPSG:32633", "transform": from_origin(500_000, 4_000_000, 0.5, 0.5)}
    layout = {"width": side, "height": side, "count": 3, "dtype": "uint8", "tiled": True}
    with rasterio.open(
        path, "w", **georeference, **layout, compress="jpeg", photometric="ycbcr", jpeg_quality=90
    ) as scene:
        for top, left in itertools.product(range(0, side, TILE_SIZE), repeat=2):
            tile = next(tiles)[:, : side - top, : side - left]
            scene.write(tile, window=Window(left, top, tile.shape[2], tile.shape[1]))


def run_command(scene: Path) -> tuple[float, list[int]]:
    """Return seconds and RSS samples, including start-up and writing the GeoPackage."""
    start, memory = time.perf_counter(), []
    command = [HSGDET, "detect", scene, "-o", scene.with_suffix(".gpkg")]
    with psutil.Popen(command, cwd=scene.parent, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            memory.append(process.memory_info().rss)
            time.sleep(0.1)
    if process.returncode:
        raise RuntimeError(f"hsgdet detect exited with status {process.returncode}")
    return time.perf_counter() - start, memory


def run_job(server: Server, scene: Path) -> tuple[float, list[int]]:
    """Return seconds and the API's RSS samples, from upload to job completion, with learning on."""
    start, memory, process = time.perf_counter(), [], psutil.Process(server.process.pid)
    with scene.open("rb") as file:
        url = server.client.post("/jobs", content=file).raise_for_status().headers["location"]
    while (status := server.get(url)["status"]) in ("queued", "running"):
        for _ in range(5):
            memory.append(process.memory_info().rss)
            time.sleep(0.1)
    if status != "done":
        raise RuntimeError(f"the job ended with status={status}")
    return time.perf_counter() - start, memory


def measure_scene_size(directory: Path, side: int, work_directory: Path) -> dict[str, object]:
    small_side, tiles = round(side / 10**0.5), cut_tiles(directory, TILE_SIZE, 64)
    for length in (small_side, side):
        write_mosaic(directory, length, work_directory / f"{length}.tif")
    runs = {
        ("command", length): run_command(work_directory / f"{length}.tif")
        for length in (small_side, side)
    }
    with run_server({"HSGDET_DATA_DIR": str(work_directory / "data")}) as server:
        post_all(server, tiles[:16], 1, learn=False)  # the worker is still starting
        # Each baseline uses the same `learn` value as its interface: only the job learns.
        rates = {
            interface: post_all(server, tiles, 1, learn=interface == "job")["images_per_second"]
            * TILE_SIZE**2
            for interface in ("command", "job")
        }
        runs["job", side] = run_job(server, work_directory / f"{side}.tif")
    return {
        f"{interface}_{length}_px": {
            "seconds": seconds,
            "fraction_of_single_tile_rate": length**2 / seconds / rates[interface],
            "single_tile_megapixels_per_second": rates[interface] / 1e6,
            "megabytes": max(memory) / 1e6,
            "megabytes_in_first_half": max(memory[: len(memory) // 2]) / 1e6,
        }
        for (interface, length), (seconds, memory) in runs.items()
    }


def measure_grid_shifts(directory: Path, work_directory: Path) -> dict[str, object]:
    """Count known objects while black padding shifts each image relative to the slice grid."""
    counts = {}
    with run_server({"HSGDET_DATA_DIR": str(work_directory)}) as server:
        for image in load_image_directory(directory):
            shifted = (
                np.pad(image.read_pixels(), ((shift, 0), (shift, 0), (0, 0)))
                for shift in GRID_SHIFTS
            )
            responses = (
                server.detect(encode_image(pixels, "TIFF"), learn=False) for pixels in shifted
            )
            counts[image.path.name] = [
                sum(d["status"] == "known" for d in detections) for detections in responses
            ]
    totals = np.sum(list(counts.values()), axis=0)
    return {
        "counts": counts,
        "totals": totals.tolist(),
        "largest_change": np.abs(totals / totals[0] - 1).max(),
        "largest_change_in_a_scene": max(abs(n / c[0] - 1) for c in counts.values() for n in c),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=["size", "grid"])
    parser.add_argument("directory", type=Path)
    parser.add_argument("--side", type=int, default=20_000)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as work_directory:
        if arguments.measure == "size":
            report = measure_scene_size(arguments.directory, arguments.side, Path(work_directory))
        else:
            report = measure_grid_shifts(arguments.directory, Path(work_directory))
    print(json.dumps(report, indent=1))


if __name__ == "__main__":
    main()
