"""The Map page at scale, on the server and in Chromium; the cost to `/detect` of keeping imagery.

Usage: python -m benchmarks.map IMAGE_DIRECTORY [--detections N]

The collection is that of `benchmarks.catalog`, with about N detections on the map. A browser time
is the CPU time of the page's main thread, which other load on the machine does not inflate.
"""

import argparse
import io
import itertools
import json
import shutil
import tempfile
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
from fastapi.testclient import TestClient
from PIL import Image
from playwright.sync_api import Page, expect, sync_playwright

from benchmarks.catalog import (
    DATES,
    TEMPLATE_COUNT,
    TILE_DEGREES,
    TILES_PER_TRANSACTION,
    iter_steps,
    measure_latency,
    measure_write_overhead,
    predict_tile,
    record_time,
)
from benchmarks.tiles import TILE_SIZE, cut_tiles
from hsgdet.service.api.app import create_app
from hsgdet.service.detection.pipeline import open_pipeline
from hsgdet.service.map.world import project_to_world
from hsgdet.service.settings import Settings
from tests.support.browser import get_button, serve_app

_SETTLE_MS = 1500
_ZOOM_STEP_COUNT = 6
_TILE_ZOOMS = (8, 12, 14, 17)
_REQUEST_COUNT = 5


def measure_routes(client: TestClient, side: int) -> Iterator[tuple[str, object]]:
    """Time the requests of the Map page. Tiles are taken at the centre of the grid."""
    centre = project_to_world(np.full(2, side * TILE_DEGREES / 2))
    [detection] = client.get("/detections?limit=1").json()["detections"]
    paths = {
        "layer": "/map/grid/layer?min_score=0.05",
        "images": "/map/grid/images",
        "crop": f"/detections/{detection['id']}/crop",
    }
    for zoom in _TILE_ZOOMS:
        x, y = (centre * 2**zoom).astype(int)
        paths[f"tile at zoom {zoom}"] = f"/collections/grid/imagery/{zoom}/{x}/{y}"
    for name, path in paths.items():
        yield name, measure_latency(client, _REQUEST_COUNT, lambda path=path: (path, None))


def measure_page(page: Page) -> Iterator[tuple[str, object]]:
    session = page.context.new_cdp_session(page)
    session.send("Performance.enable", {"timeDomain": "threadTicks"})

    def read_task_ms() -> float:
        metrics = session.send("Performance.getMetrics")["metrics"]
        return 1000 * next(m["value"] for m in metrics if m["name"] == "TaskDuration")

    def measure_action(action: Callable[[], object]) -> int:
        start_ms = read_task_ms()
        action()
        page.wait_for_timeout(_SETTLE_MS)
        return round(read_task_ms() - start_ms)

    def load_layer() -> None:
        page.locator("#map-score").press("Home")
        expect(status).to_contain_text("in view")

    status, view = page.locator("#map-status"), page.locator("#map-view")
    expect(status).to_contain_text("in view")
    with record_time(loading := {}):
        loading["browser_ms"] = measure_action(load_layer)
    yield "load", loading | {"status": status.inner_text()}
    yield "hide_class_ms", measure_action(page.locator("#map-classes input").first.click)
    page.locator("#map-classes input").first.click()
    for _ in range(_ZOOM_STEP_COUNT):
        pan_ms = measure_action(lambda: view.press("ArrowRight"))
        zoom_ms = measure_action(get_button(page, "Zoom in").click)
        yield "step", {"pan_ms": pan_ms, "zoom_ms": zoom_ms, "status": status.inner_text()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--detections", type=int, default=100_000, metavar="N")
    arguments = parser.parse_args()
    files = cut_tiles(arguments.directory, TILE_SIZE, TEMPLATE_COUNT)
    tiles = [np.asarray(Image.open(io.BytesIO(file))) for file in files]
    with (
        tempfile.TemporaryDirectory() as data_directory,
        open_pipeline(Settings(data_dir=Path(data_directory))) as pipeline,
        TestClient(app := create_app(pipeline), base_url="http://localhost") as client,
    ):
        templates = [predict_tile(pipeline, tile) for tile in tiles]
        side = round((arguments.detections / np.mean(list(map(len, templates)))) ** 0.5)
        steps = iter_steps(pipeline, templates, side, DATES[:1], tiles)
        while batch := list(itertools.islice(steps, TILES_PER_TRANSACTION)):
            pipeline.catalog_writer.store_steps(batch, datetime.now(UTC))
        for name, result in measure_routes(client, side):
            print(json.dumps({name: result}), flush=True)
        with serve_app(app) as url, sync_playwright() as playwright:
            page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
            page.goto(f"{url}/#map")
            for name, result in measure_page(page):
                print(json.dumps({name: result}), flush=True)
        print(json.dumps({"detect with imagery": measure_write_overhead(client, tiles)}))


if __name__ == "__main__":
    main()
