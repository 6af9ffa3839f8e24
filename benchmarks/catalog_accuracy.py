"""The catalog's accuracy through HTTP, on labelled images.

Usage: python -m benchmarks.catalog_accuracy lookback SET
       python -m benchmarks.catalog_accuracy change SET [--every N] [--gsd METRES] [--draw DIR]

`lookback` stores `val`, discovers classes from `train`, and scores the relabelled catalog against
sending `val` again. `change` makes two dates of each image of `val`: some objects are painted out
of each date, and the later one is shifted by 3 m and lit differently.
"""

import argparse
import json
import sys
import tempfile
from collections import Counter
from pathlib import Path

import cv2
import numpy as np
from rasterio import Affine

from hsgdet.model.data.datasets import load_split
from hsgdet.model.data.images import LabelledImage
from hsgdet.model.imagery.decoding import decode_image
from hsgdet.model.metrics import compute_class_average_precisions, match_truth
from hsgdet.model.polygons import find_overlaps, scale_polygons
from tests.support.processes import Server, run_server, wait_until
from tests.support.rasters import encode_tiff
from tests.support.scoring import parse_predictions

DATES = {"before": "2024-05-01", "after": "2024-06-01"}
SHIFT_METRES = 3
PAINTED_FRACTION = 0.15
PAINT_SCALE = 1.1
MIN_PAINTED_COVERAGE = 0.2
OBJECT_IOU = 0.3
COLOURS = {"appeared": (0, 255, 0), "disappeared": (0, 0, 255), "unchanged": (255, 255, 0)}


def measure_lookback(server: Server, directory: Path) -> dict[str, object]:
    images = load_split(directory, "val")
    options = {"collection": "lookback", "learn": False}
    image_ids = [
        server.client.post("/detect", content=image.path.read_bytes(), params=options)
        .raise_for_status()
        .json()["results"][0]["image_id"]
        for image in images
    ]
    for image in load_split(directory, "train"):
        server.detect(image.path.read_bytes())
    server.wait_until_drained(3600)
    path = "/detections?status=discovered&min_score=0"
    wait_until(lambda: not server.get(f"{path}&limit=1")["relabelling_pending"], 600, "relabelling")
    stored = [server.get(f"{path}&image_id={id_}")["detections"] for id_ in image_ids]
    resent = [
        server.detect(image.path.read_bytes(), learn=False, status="discovered", min_score=0)
        for image in images
    ]
    # The class that finds the most objects is scored under the set's own name.
    hit_counts = Counter()
    for image, predicted in zip(images, map(parse_predictions, resent), strict=True):
        hits = match_truth(predicted.boxes, predicted.scores, image.boxes, 0.5)
        hit_counts.update(label for label, hit in zip(predicted.labels, hits, strict=True) if hit)
    [(label, _)], name = hit_counts.most_common(1), next(i.labels[0] for i in images if i.labels)

    def compute_ap50(results: list[list[dict]]) -> float:
        renamed = [[d | {"label": name} for d in found if d["label"] == label] for found in results]
        return compute_class_average_precisions(images, list(map(parse_predictions, renamed)))[name]

    def list_values(results: list[list[dict]]) -> set[tuple]:
        return {
            (index, d["label"], d["score"], *d["box"])
            for index, found in enumerate(results)
            for d in found
        }

    return {
        "class": label,
        "ap50_from_catalog": compute_ap50(stored),
        "ap50_sent_again": compute_ap50(resent),
        "detections": len(list_values(resent)),
        "identical_in_catalog": len(list_values(resent) & list_values(stored)),
    }


def paint_out(pixels: np.ndarray, polygons: np.ndarray) -> np.ndarray:
    mask = np.zeros(pixels.shape[:2], np.uint8)
    for polygon in scale_polygons(polygons, PAINT_SCALE):
        cv2.fillPoly(mask, [polygon.round().astype(np.int32)], 1)
    return cv2.inpaint(pixels, cv2.dilate(mask, np.ones((3, 3), np.uint8)), 5, cv2.INPAINT_TELEA)


def change_lighting(pixels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    lit = 255 * (pixels / 255) ** rng.choice([0.75, 1.3]) * rng.uniform(0.8, 1.05, 3)
    return (lit + rng.normal(0, 2, lit.shape)).clip(0, 255).astype(np.uint8)


def measure_image_changes(
    server: Server, image: LabelledImage, index: int, arguments: argparse.Namespace
) -> Counter[str]:
    rng, pixels = np.random.default_rng(index), decode_image(image.path)
    draws = rng.random(len(image.polygons))
    truth = {
        "appeared": image.polygons[draws < PAINTED_FRACTION],
        "disappeared": image.polygons[draws > 1 - PAINTED_FRACTION],
    }
    angle = rng.uniform(0, 2 * np.pi)
    shift = SHIFT_METRES / arguments.gsd * np.array([np.cos(angle), np.sin(angle)])
    later = cv2.warpAffine(
        change_lighting(paint_out(pixels, truth["disappeared"]), rng),
        np.column_stack([np.eye(2), shift]),
        pixels.shape[1::-1],
        flags=cv2.INTER_CUBIC,
        borderMode=cv2.BORDER_REPLICATE,
    )
    scenes = {"before": paint_out(pixels, truth["appeared"]), "after": later}
    truth["appeared"] = truth["appeared"] + shift
    transform = Affine(arguments.gsd, 0, 500_000, 0, -arguments.gsd, 4_000_000)
    collection = f"{arguments.directory.name}-{index}"
    detected = {
        name: server.detect(
            encode_tiff(scene, crs="EPSG:32633", transform=transform),
            collection=collection,
            datetime=DATES[name],
            learn=False,
            status="known",
        )
        for name, scene in scenes.items()
    }
    path = f"/collections/{collection}/changes"
    changes = server.client.get(path, params=DATES).raise_for_status().json()
    counts = Counter[str]()
    for kind, name in (("appeared", "after"), ("disappeared", "before")):
        is_detected = mark_matches(truth[kind], get_polygons(detected[name]))
        is_found = mark_matches(truth[kind], get_polygons(changes[kind]))
        counts.update(
            painted=len(is_found),
            painted_and_found=int(is_found.sum()),
            detected=int(is_detected.sum()),
            detected_and_found=int((is_found & is_detected).sum()),
        )
    painted = np.concatenate(list(truth.values()))
    for kind in COLOURS:
        is_painted = mark_painted(get_polygons(changes[kind]), painted)
        for detection in np.array(changes[kind], object)[~is_painted]:
            counts[f"rest_{detection['status']}"] += 1
            counts[f"rest_{detection['status']}_reported"] += kind != "unchanged"
    if arguments.draw:
        draw_changes(scenes, changes, arguments.draw / f"{collection}.jpg")
    return counts


def get_polygons(detections: list[dict]) -> np.ndarray:
    return np.reshape([detection["polygon"] for detection in detections], (-1, 4, 2))


def mark_matches(polygons: np.ndarray, others: np.ndarray) -> np.ndarray:
    pairs = find_overlaps(polygons, others)
    return np.isin(np.arange(len(polygons)), pairs.first[pairs.iou > OBJECT_IOU])


def mark_painted(polygons: np.ndarray, painted: np.ndarray) -> np.ndarray:
    """Painting also changes the neighbours that it partly covers, so they are not scored."""
    pairs = find_overlaps(polygons, scale_polygons(painted, PAINT_SCALE))
    is_covered = pairs.first_coverage > MIN_PAINTED_COVERAGE
    return np.isin(np.arange(len(polygons)), pairs.first[is_covered])


def draw_changes(scenes: dict[str, np.ndarray], changes: dict, path: Path) -> None:
    before, after = (cv2.cvtColor(scene, cv2.COLOR_RGB2BGR) for scene in scenes.values())
    for kind, colour in COLOURS.items():
        corners = get_polygons(changes[kind]).round().astype(np.int32)
        for canvas in (after,) if kind == "unchanged" else (before, after):
            cv2.polylines(canvas, list(corners), True, colour)
    cv2.imwrite(str(path), np.hstack([before, after]))


def measure_changes(server: Server, arguments: argparse.Namespace) -> dict[str, object]:
    images = load_split(arguments.directory, arguments.split)[:: arguments.every]
    counts = Counter[str]()
    for index, image in enumerate(images):
        counts.update(measure_image_changes(server, image, index, arguments))
    return {"images": len(images), **dict(sorted(counts.items()))}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=["lookback", "change"])
    parser.add_argument("directory", type=Path)
    parser.add_argument("--split", default="val")
    parser.add_argument("--every", type=int, default=1, metavar="N", help="use every Nth image")
    parser.add_argument("--gsd", type=float, default=0.6, help="the resolution to state")
    parser.add_argument("--draw", type=Path, help="a directory for pictures of the changes")
    parser.add_argument("--data-dir", help="keep the store here")
    arguments = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as directory,
        run_server(
            {"HSGDET_DATA_DIR": arguments.data_dir or directory}, stdout=sys.stderr
        ) as server,
    ):
        if arguments.measure == "lookback":
            report = measure_lookback(server, arguments.directory)
        else:
            report = measure_changes(server, arguments)
    print(json.dumps(report, indent=1))


if __name__ == "__main__":
    main()
