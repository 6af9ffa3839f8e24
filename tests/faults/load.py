"""Clients that send requests continuously, and record those that the service acknowledged."""

import hashlib
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

import httpx
import numpy as np

from tests.support.doubles import KINDS, encode_image

RENAMED_CLASS_ID = 2
SCENE_BLOCKS = [(100, y, 140, y + 20) for y in (100, 1300, 2500)]


def make_encoded_image(seed, height=128, blocks=((40, 50, 80, 70),)):
    """Draw unknown blocks on a random background, so that no two images are deduplicated."""
    rng = np.random.default_rng(seed)
    grey = rng.integers(0, 190, (height // 8, 24, 1), dtype=np.uint8)
    pixels = grey.repeat(8, axis=0).repeat(8, axis=1).repeat(3, axis=2)
    for x1, y1, x2, y2 in blocks:
        pixels[y1:y2, x1:x2] = list(KINDS.values())[rng.integers(len(KINDS))]
    return encode_image(pixels, compress_level=1)


def compute_digest(content):
    return hashlib.sha256(content).hexdigest()


@dataclass
class AcknowledgedRequests:
    tiles: list = field(default_factory=list)
    names: dict = field(default_factory=dict)
    """The vocabulary version that each rename committed, by new name."""
    jobs: dict = field(default_factory=dict)
    """The digest of each job's scene."""
    statuses: set = field(default_factory=set)

    def send_tile(self, client, index):
        response = client.post("/detect", content=(tile := make_encoded_image([0, index])))
        warnings = response.headers.get("x-warnings", "")
        if self._record_status(response) and "were not learned" not in warnings:
            self.tiles.append(compute_digest(tile))

    def rename_class(self, client, index):
        response = client.patch(f"/vocabulary/{RENAMED_CLASS_ID}", json={"name": f"name {index}"})
        if self._record_status(response):
            self.names[f"name {index}"] = response.json()["version"]

    def send_scene(self, client, index):
        response = client.post(
            "/jobs", content=(scene := make_encoded_image([1, index], 2800, SCENE_BLOCKS))
        )
        if self._record_status(response):
            self.jobs[response.json()["id"]] = compute_digest(scene)

    def _record_status(self, response):
        self.statuses.add(response.status_code)
        return response.is_success


@contextmanager
def generate_load(clients):
    acknowledged, stop = AcknowledgedRequests(), threading.Event()

    def repeat_request(call, interval_seconds):
        for index in itertools.count():
            if stop.wait(interval_seconds):
                return
            with suppress(httpx.TransportError):
                call(clients[index % len(clients)], index)

    callers = [
        (acknowledged.send_tile, 0.03),
        (acknowledged.rename_class, 0.3),
        (acknowledged.send_scene, 0.7),
    ]
    with ThreadPoolExecutor(len(callers)) as pool:
        futures = [pool.submit(repeat_request, *caller) for caller in callers]
        try:
            yield acknowledged
        finally:
            stop.set()
        for caller in futures:
            caller.result()
