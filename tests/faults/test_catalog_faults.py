"""`kill -9` while images are stored in a collection, and while it is relabelled."""

import itertools
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import httpx
import pytest

from tests.support.catalog import encode_scene, make_scene
from tests.support.doubles import KINDS
from tests.support.processes import wait_until

BLOCKS = [(10, 10), (10, 40, KINDS["silo"]), (60, 70, KINDS["pond"])]


@pytest.mark.parametrize("backend", ["embedded", "servers"])
def test_acknowledged_detections_are_neither_lost_nor_doubled(open_deployment, backend):
    deployment, rng, stop = open_deployment(backend), random.Random(0), threading.Event()
    acknowledged_ids, statuses = [], set()

    def send_tiles(row):
        """Repeat each request until it is acknowledged, as a client would."""
        for column in itertools.takewhile(lambda _: not stop.is_set(), itertools.count()):
            tile, response = encode_scene(make_scene(BLOCKS, 96, 96), 96 * column, 96 * row), None
            while not (response and response.is_success):
                time.sleep(0.02)
                with suppress(httpx.TransportError):
                    client = rng.choice(deployment.clients)
                    response = client.post("/detect?collection=site&learn=false", content=tile)
                    statuses.add(response.status_code)
            acknowledged_ids.extend(d["id"] for d in response.json()["results"][0]["detections"])

    def wait_for_progress():
        expected_count = len(acknowledged_ids) + 3 * len(BLOCKS)
        wait_until(lambda: len(acknowledged_ids) >= expected_count, 120, "acknowledgements")

    targets = [deployment.apis[0], deployment.worker]
    targets.append(deployment.stores.get("postgres", deployment.apis[-1]))
    with ThreadPoolExecutor(3) as pool:
        senders = [pool.submit(send_tiles, row) for row in range(3)]
        try:
            for target, name in zip(targets, KINDS, strict=True):
                wait_for_progress()
                deployment.clients[0].post("/vocabulary", json={"name": name}).raise_for_status()
                time.sleep(rng.uniform(0, 0.5))
                target.kill()
                deployment.restart_processes()
        finally:
            stop.set()
    for sender in senders:
        sender.result()

    assert statuses <= {200, 503}
    stored = deployment.get("/detections?limit=10000")["detections"]
    assert [detection["id"] for detection in stored] == sorted(acknowledged_ids)
    counts = {c["label"]: c["count"] for c in deployment.get("/detections/counts")["counts"]}
    assert counts == dict.fromkeys(("airplane", "silo", "pond"), len(stored) // len(BLOCKS))
