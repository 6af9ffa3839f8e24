"""The CPU time and peak memory of reading large files, beside the estimate that admits them.

Run `python -m benchmarks.decoding [CASE...]`. Each case is read in a new process, as the scanner
reads it, with no network.
"""

import io
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from PIL import Image

from hsgdet.model.imagery.options import ReadOptions
from hsgdet.model.imagery.source import ImageSource
from hsgdet.service.detection.scene_slices import plan_scene_slices
from tests.support.rasters import encode_tiff

MAX_PIXELS = 10**10


def make_pixels(width: int, height: int) -> np.ndarray:
    cells = np.random.default_rng(0).integers(0, 256, (height // 8, width // 8, 3), np.uint8)
    return cells.repeat(8, axis=0).repeat(8, axis=1)


def encode_square(side: int, image_format: str, **options: object) -> bytes:
    Image.fromarray(make_pixels(side, side)).save(file := io.BytesIO(), image_format, **options)
    return file.getvalue()


CASES = {
    "wide-tiled": lambda: encode_tiff(make_pixels(75_000, 1280), compress="lzw", tiled=True),
    "wide-striped": lambda: encode_tiff(make_pixels(75_000, 1280), compress="lzw"),
    "jpeg": lambda: encode_square(5600, "JPEG"),
    "progressive": lambda: encode_square(10_000, "JPEG", progressive=True, subsampling=0),
    "float-strip": lambda: encode_tiff(
        make_pixels(6000, 6000).astype(np.float32), compress="zstd", blockysize=6000
    ),
    "png": lambda: encode_square(8192, "PNG", compress_level=1),
    "webp": lambda: encode_square(8192, "WEBP", method=0, quality=0, lossless=True),
    "jpeg-2000": lambda: encode_square(3072, "JPEG2000"),
}


def read_peak_bytes() -> int:
    """Read Linux's high-water mark, which unlike `ru_maxrss` does not include the parent's."""
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024


def measure_read(path: Path) -> str:
    source = ImageSource(None, path)
    estimate = source.estimate_decode_bytes(MAX_PIXELS)
    start_bytes, start_time = read_peak_bytes(), time.process_time()
    with source.open(ReadOptions(), MAX_PIXELS) as scene:
        for scene_slice in plan_scene_slices(scene):
            size = scene_slice.image_slice.width, scene_slice.image_slice.height
            scene.read(scene_slice.bounds, *size)
    seconds, peak = time.process_time() - start_time, read_peak_bytes() - start_bytes
    return f"{seconds:6.1f} CPU s, peak {peak >> 20:5} MiB, estimate {estimate >> 20:5} MiB"


def main() -> None:
    for name in sys.argv[1:] or CASES:
        with (
            TemporaryDirectory() as directory,
            ProcessPoolExecutor(1, get_context("spawn")) as pool,
        ):
            (path := Path(directory, "image")).write_bytes(CASES[name]())
            print(f"{name:14}{pool.submit(measure_read, path).result()}", flush=True)


if __name__ == "__main__":
    main()
