"""The time from teaching to the adapter's effect, and the rate of a saturated /detect meanwhile.

Usage: python -m benchmarks.teaching SET CLASS [--examples N] [--clients N]
"""

import argparse
import itertools
import json
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from benchmarks.tiles import TILE_SIZE, encode_image
from hsgdet.model.boxes import compute_iou
from hsgdet.model.data.datasets import load_split
from hsgdet.model.data.images import LabelledImage
from tests.support.processes import Server, run_server

TILE_COUNT = 16
WARM_UP_SECONDS, BASELINE_SECONDS = 5, 15
TAUGHT_NAME = "taught class"


@contextmanager
def saturate_detect(server: Server, tiles: list[bytes], client_count: int) -> Iterator[list[float]]:
    """Yield a list that receives the time of each response."""
    response_times, stopping = list[float](), threading.Event()

    def post_tiles() -> None:
        for tile in itertools.takewhile(lambda _: not stopping.is_set(), itertools.cycle(tiles)):
            server.detect(tile, learn=False)
            response_times.append(time.monotonic())

    with ThreadPoolExecutor(max(client_count, 1)) as pool:
        futures = [pool.submit(post_tiles) for _ in range(client_count)]
        try:
            yield response_times
        finally:
            stopping.set()
    for future in futures:
        future.result()


def teach_examples(server: Server, examples: list[tuple[LabelledImage, np.ndarray]]) -> None:
    files = [("file", (image.path.name, image.path.read_bytes())) for image, _ in examples]
    boxes = [
        f"{number}:{','.join(f'{value:.1f}' for value in box)}"
        for number, (_, box) in enumerate(examples, 1)
    ]
    parameters = {"name": TAUGHT_NAME, "box": boxes}
    server.client.post("/vocabulary/teach", params=parameters, files=files).raise_for_status()


def is_detected(server: Server, image: LabelledImage, box: np.ndarray) -> bool:
    detections = server.detect(image.path.read_bytes(), learn=False, label=TAUGHT_NAME)
    return any(compute_iou(np.array([d["box"]]), box).max() > 0.5 for d in detections)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("set", type=Path, help="a labelled set; its train split is read")
    parser.add_argument("class_name")
    parser.add_argument("--examples", type=int, default=5, help="one from each image")
    parser.add_argument("--clients", type=int, default=4)
    arguments = parser.parse_args()
    images = load_split(arguments.set, "train")
    examples = [
        (image, image.boxes[image.labels.index(arguments.class_name)])
        for image in images
        if arguments.class_name in image.labels
    ][: arguments.examples]
    tiles = [encode_image(i.read_pixels()[:TILE_SIZE, :TILE_SIZE]) for i in images[:TILE_COUNT]]
    with (
        tempfile.TemporaryDirectory() as directory,
        run_server({"HSGDET_DATA_DIR": directory}, stderr=subprocess.DEVNULL) as server,
    ):
        server.wait_for_worker()
        with saturate_detect(server, tiles, arguments.clients) as response_times:
            time.sleep(WARM_UP_SECONDS)
            response_times.clear()
            time.sleep(BASELINE_SECONDS)
            taught_at = time.monotonic()
            teach_examples(server, examples)
            while server.get("/stats")["training"]["pending"]:
                time.sleep(1)
            seconds = time.monotonic() - taught_at
            earlier_count, later_count = np.bincount(
                np.greater(response_times, taught_at), minlength=2
            )
        [taught] = server.get("/vocabulary?origin=user")["classes"]
        report = {
            "seconds_to_effect": seconds,
            "tiles_per_second_before": earlier_count / BASELINE_SECONDS,
            "tiles_per_second_during": later_count / seconds,
            "taught_count": len(examples),
            "detected_count": sum(is_detected(server, *example) for example in examples),
            "training": taught["training"],
        }
    print(json.dumps(report, indent=1))


if __name__ == "__main__":
    main()
