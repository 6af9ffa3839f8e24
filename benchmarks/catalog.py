"""The catalog at scale: queries, counts, similar objects, relabelling, size and write overhead.

Usage: python -m benchmarks.catalog IMAGE_DIRECTORY [--postgres] [--detections N]

The model's predictions on a few tiles are stored on a grid of adjacent tiles, with noise added to
their embeddings, until the collection holds N. Requests go to the application in this process.
CPU time includes the similarity process and the Postgres server.
"""

import argparse
import io
import itertools
import json
import os
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import psutil
import shapely
from fastapi.testclient import TestClient
from PIL import Image
from rasterio import Affine

from benchmarks.tiles import TILE_SIZE, cut_tiles
from hsgdet.model.embeddings import CLIP_WIDTH, EMBEDDING_WIDTH, l2_normalize
from hsgdet.model.imagery.options import ReadOptions
from hsgdet.model.imagery.source import ImageSource
from hsgdet.model.predictions import Predictions
from hsgdet.service.api.app import create_app
from hsgdet.service.catalog.recording import RowRecorder
from hsgdet.service.catalog.relabelling import Relabeller
from hsgdet.service.detection.georeferencing import summarise_scene
from hsgdet.service.detection.pipeline import DetectionProgress, Pipeline, open_pipeline
from hsgdet.service.detection.scene_scanner import ScanStep, SceneScanner
from hsgdet.service.detection.scene_slices import plan_scene_slices
from hsgdet.service.detection.slice_detector import SliceDetector
from hsgdet.service.options import DetectOptions
from hsgdet.service.settings import Settings
from tests.support.rasters import encode_tiff
from tests.support.servers import run_postgres, run_redis

TEMPLATE_COUNT = 12
DEGREES_PER_PIXEL = 5e-6
TILE_DEGREES = TILE_SIZE * DEGREES_PER_PIXEL
DATES = ("2024-05-01", "2024-06-01")
EMBEDDING_NOISE = 0.4
TILES_PER_TRANSACTION = 16
CLIENT_COUNT = 4
ROUND_COUNT = 5


def read_cpu_seconds() -> float:
    total = time.process_time()
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            total += sum(child.cpu_times()[:4])
    return total


@contextmanager
def record_time(result: dict) -> Iterator[None]:
    start, cpu_start = time.perf_counter(), read_cpu_seconds()
    yield
    result["seconds"] = round(time.perf_counter() - start, 2)
    result["cpu_seconds"] = round(read_cpu_seconds() - cpu_start, 2)


def encode_tile(pixels: np.ndarray, column: int, row: int, **options: object) -> bytes:
    west, north = column * TILE_DEGREES, (row + 1) * TILE_DEGREES
    transform = Affine(DEGREES_PER_PIXEL, 0, west, 0, -DEGREES_PER_PIXEL, north)
    return encode_tiff(pixels, crs="EPSG:4326", transform=transform, **options)


def predict_tile(pipeline: Pipeline, pixels: np.ndarray) -> Predictions:
    with ImageSource(None, encode_tile(pixels, 0, 0)).open(ReadOptions(), TILE_SIZE**2) as scene:
        decoder = pipeline.scene_detector.output_decoder
        detector = SliceDetector(pipeline.batcher, pipeline.files.config, decoder)
        return SceneScanner(detector, scene).collect_predictions()


def iter_steps(
    pipeline: Pipeline,
    templates: list[Predictions],
    side: int,
    dates: Sequence[str] = DATES,
    tiles: Sequence[np.ndarray] = (),
) -> Iterator[DetectionProgress]:
    """Yield the result of each tile of a square grid, on each date.

    Args:
        tiles: the pixels of each of `templates`, to keep as imagery.
    """
    rng, valid = np.random.default_rng(0), np.ones((TILE_SIZE, TILE_SIZE), bool)
    noise = rng.standard_normal((50_000, EMBEDDING_WIDTH), np.float32)
    noise = EMBEDDING_NOISE * np.hstack(list(map(l2_normalize, np.hsplit(noise, [CLIP_WIDTH]))))
    blank, vocabulary = np.zeros((*valid.shape, 1), np.uint8), pipeline.vocabulary_cache.current
    for row, column in itertools.product(range(side), repeat=2):
        source = ImageSource(None, encode_tile(blank, column, row, sparse_ok=True))
        with source.open(ReadOptions(), valid.size) as scene:
            summary, [fine, *_] = summarise_scene(scene, None), plan_scene_slices(scene)
            summary.windows.searched = summary.reading.slices
            for date in dates:
                template = templates[index := rng.integers(len(templates))]
                embeddings = template.embeddings + rng.choice(noise, len(template))
                options = DetectOptions(collection="grid", datetime=date)
                recorder = RowRecorder(
                    source, scene, options, None, vocabulary, pipeline.files, pipeline.settings
                )
                step = ScanStep("searched", None, fine, valid, tiles[index] if tiles else None)
                recorder.add_slice(step)
                recorder.add_imagery(step, 0)
                catalog_row = recorder.build_row(replace(template, embeddings=embeddings), summary)
                yield DetectionProgress(summary, catalog_row=catalog_row)


def measure_size(pipeline: Pipeline) -> int:
    """Return the database's size in bytes. On Postgres, do autovacuum's work first."""
    with pipeline.store.connect() as connection:
        connection.execution_options(isolation_level="AUTOCOMMIT")
        if pipeline.store.is_sqlite:
            query = "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"
        else:
            connection.exec_driver_sql("VACUUM ANALYZE")
            query = "SELECT pg_database_size(current_database())"
        return connection.exec_driver_sql(query).scalar_one()


def measure_latency(
    client: TestClient, request_count: int, build_request: Callable[[], tuple[str, dict]]
) -> dict[str, float]:
    def time_request() -> float:
        (path, options), start = build_request(), time.perf_counter()
        while (response := client.get(path, params=options)).status_code == 503:
            pass  # the similarity index is being built
        response.raise_for_status()
        return 1000 * (time.perf_counter() - start)

    with record_time(first := {}):
        time_request()
    with record_time(others := {}):
        latencies = [time_request() for _ in range(request_count)]
    p50, p95 = np.percentile(latencies, [50, 95]).round().tolist()
    mean_cpu_ms = round(1000 * others["cpu_seconds"] / request_count)
    return {"p50_ms": p50, "p95_ms": p95, "mean_cpu_ms": mean_cpu_ms, "first": first}


def measure_queries(
    client: TestClient, side: int, request_count: int
) -> Iterator[tuple[str, dict]]:
    rng, extent = np.random.default_rng(1), side * TILE_DEGREES

    def draw_box(size: float) -> list[float]:
        corner = rng.uniform(0, extent - size, 2)
        return [*corner.tolist(), *(corner + size).tolist()]

    def draw_bbox(size: float) -> dict[str, str]:
        return {"collection": "grid", "bbox": ",".join(map(str, draw_box(size)))}

    def draw_polygon() -> dict[str, str]:
        circle = shapely.Point(draw_box(extent / 2)[2:]).buffer(extent / 8)
        return {"collection": "grid", "polygon": circle.wkt}

    page = client.get("/detections?limit=10000").raise_for_status().json()["detections"]
    counts, ids = "/detections/counts", [detection["id"] for detection in page]
    labels = [count["label"] for count in client.get(counts).json()["counts"]]
    requests = {
        "box of one tile": lambda: ("/detections", draw_bbox(TILE_DEGREES)),
        "counts by label": lambda: (counts, {"collection": "grid"}),
        "counts by date": lambda: (counts, {"collection": "grid", "group_by": "date"}),
        "counts in a quarter of the area": lambda: (counts, draw_bbox(extent / 2)),
        "counts in a polygon": lambda: (counts, draw_polygon()),
        "similar objects": lambda: (f"/detections/{rng.choice(ids)}/similar", {}),
        "page of 1,000": lambda: ("/detections", {"collection": "grid"}),
        "review queue of the commonest label": lambda: ("/review", {"label": labels[0]}),
        "review queue of the rarest label": lambda: ("/review", {"label": labels[-1]}),
        "review queue of all labels": lambda: ("/review", {"collection": "grid"}),
    }
    for name, build_request in requests.items():
        yield name, measure_latency(client, request_count, build_request)


def measure_relabelling(
    client: TestClient, pipeline: Pipeline, pixels: np.ndarray, predictions: Predictions
) -> dict[str, float]:
    """Teach the tile's best unknown object as a new class, and relabel."""
    box = predictions.boxes[np.argmax(predictions.scores * ~predictions.is_known)]
    options = {"name": "example", "box": ",".join(f"{value:.0f}" for value in box)}
    tile = encode_tile(pixels, 0, 0)
    client.post("/vocabulary/teach", params=options, content=tile).raise_for_status()
    vocabulary = pipeline.vocabulary_cache.refresh()
    with record_time(result := {}):
        Relabeller(pipeline.store, vocabulary, pipeline.files, pipeline.settings).relabel_all()
    counts = client.get("/detections/counts?label=example&min_score=0").raise_for_status()
    return result | {"matches": counts.json()["total"]}


def measure_write_overhead(client: TestClient, tiles: list[np.ndarray]) -> dict[str, float]:
    """The median ratio of the rates with a collection that keeps imagery, and with none."""
    ratios = []
    for round_index in range(ROUND_COUNT):
        images = [encode_tile(tile, i, -1 - round_index) for i, tile in enumerate(tiles)]
        times = []
        for options in ("", "&collection=grid&keep_imagery=true"):
            path = f"/detect?learn=false{options}"
            with ThreadPoolExecutor(CLIENT_COUNT) as pool, record_time(result := {}):
                for future in [pool.submit(client.post, path, content=image) for image in images]:
                    future.result().raise_for_status()
            times.append(list(result.values()))
        ratios.append(np.divide(*times))
    return dict(zip(("rate_ratio", "cpu_rate_ratio"), np.median(ratios, 0).round(3), strict=True))


def iter_measurements(
    pipeline: Pipeline, arguments: argparse.Namespace
) -> Iterator[tuple[str, dict]]:
    files = cut_tiles(arguments.directory, TILE_SIZE, TEMPLATE_COUNT)
    tiles = [np.asarray(Image.open(io.BytesIO(file))) for file in files]
    templates = [predict_tile(pipeline, tile) for tile in tiles]
    tile_count = arguments.detections / np.mean(list(map(len, templates))) / len(DATES)
    steps = iter_steps(pipeline, templates, side := round(tile_count**0.5))
    with record_time(loading := {}):
        while batch := list(itertools.islice(steps, TILES_PER_TRANSACTION)):
            pipeline.catalog_writer.store_steps(batch, datetime.now(UTC))
    with TestClient(create_app(pipeline), base_url="http://localhost") as client:
        stored_count = client.get("/collections/grid").json()["stored_detections"]
        loading["bytes_per_detection"] = round(measure_size(pipeline) / stored_count)
        loading["over_default_min_score"] = client.get("/detections/counts").json()["total"]
        yield "loading", loading | {"detections": stored_count, "images": side**2 * len(DATES)}
        yield from measure_queries(client, side, arguments.requests)
        yield "relabelling", measure_relabelling(client, pipeline, tiles[0], templates[0])
        yield "detect with a collection", measure_write_overhead(client, tiles)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--postgres", action="store_true", help="start a temporary Postgres server")
    parser.add_argument("--detections", type=int, default=1_000_000, metavar="N")
    parser.add_argument("--requests", type=int, default=40, help="of each kind of query")
    arguments = parser.parse_args()
    with ExitStack() as stack:
        options = {"data_dir": stack.enter_context(tempfile.TemporaryDirectory())}
        if arguments.postgres:
            options["database_url"] = f"{stack.enter_context(run_postgres())[1]}/postgres"
            options["redis_url"] = stack.enter_context(run_redis())[1]
        settings = Settings(**options, max_collection_detections=2 * arguments.detections + 10**6)
        pipeline = stack.enter_context(open_pipeline(settings))
        for name, result in iter_measurements(pipeline, arguments):
            print(
                json.dumps({name: result, "load_average": round(os.getloadavg()[0], 1)}), flush=True
            )


if __name__ == "__main__":
    main()
