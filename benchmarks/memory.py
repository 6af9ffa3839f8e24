"""Peak memory of the API process under concurrent 8192 px images: `python -m benchmarks.memory`.

The images are flat, so their slices are decoded and then skipped, with no inference.
"""

import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil

from tests.support.doubles import encode_image, make_image
from tests.support.processes import run_server
from tests.support.rasters import encode_tiff

SIDE, CLIENT_COUNT = 8192, 8
ENCODERS = {
    "progressive-jpeg": lambda p: encode_image(p, "JPEG", progressive=True),
    "progressive-jpeg-444": lambda p: encode_image(p, "JPEG", progressive=True, subsampling=0),
    "png": lambda p: encode_image(p, compress_level=1),
    "webp": lambda p: encode_image(p, "WEBP", method=0),
    "uncompressed-tiff": encode_tiff,
    "tiled-float-tiff": lambda p: encode_tiff(p.astype("f"), compress="zstd", tiled=True),
    "one-strip-float-tiff": lambda p: encode_tiff(p.astype("f"), compress="zstd", blockysize=SIDE),
    "one-strip-grey-float-tiff": lambda p: encode_tiff(
        p[..., :1].astype("f"), compress="zstd", blockysize=SIDE
    ),
}


def read_peak_rss(pid: int) -> int:
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith("VmHWM"))


def measure_route(route: str, content: bytes) -> str:
    with (
        tempfile.TemporaryDirectory() as directory,
        run_server({"HSGDET_DATA_DIR": directory}, stderr=subprocess.DEVNULL) as server,
        ThreadPoolExecutor(CLIENT_COUNT) as pool,
    ):
        server.detect(encode_image(make_image()), learn=False)
        pid = server.process.pid
        Path(f"/proc/{pid}/clear_refs").write_text("5")  # resets VmHWM
        idle_bytes, start = psutil.Process(pid).memory_info().rss, time.monotonic()
        responses = pool.map(
            lambda _: server.client.post(route, content=content), range(CLIENT_COUNT)
        )
        statuses = Counter(response.status_code for response in responses)
        growth = (read_peak_rss(pid) - idle_bytes) / 2**20
        return (
            f"idle {idle_bytes / 2**20:.0f} MiB, peak +{growth:.0f} MiB, "
            f"{time.monotonic() - start:.1f} s, statuses {dict(statuses)}"
        )


def main() -> None:
    pixels = np.full((SIDE, SIDE, 3), 90, np.uint8)
    for name in sys.argv[1:] or ENCODERS:
        content = ENCODERS[name](pixels)
        for route in ("/detect", "/preview"):
            print(f"{name} {route}: {measure_route(route, content)}", flush=True)


if __name__ == "__main__":
    main()
