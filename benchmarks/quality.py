"""Accuracy and discovery through HTTP, on whole images in any label format.

Usage: python -m benchmarks.quality known SET [--split val] [--rename a=b] [--sparse-class NAME]
                                              [--every N] [--save detections.jsonl]
       python -m benchmarks.quality discovery SET
       python -m benchmarks.quality taught SET
"""

import argparse
import json
import sys
import tempfile
from collections import Counter
from pathlib import Path

from hsgdet.model.data.datasets import ClassNameMapper, load_split
from hsgdet.model.data.images import LabelledImage
from hsgdet.model.metrics import (
    compute_class_average_precisions,
    match_truth,
)
from hsgdet.service.cli.options import parse_renames
from hsgdet.service.settings import Settings
from tests.support.processes import Server, run_server
from tests.support.scoring import DISCOVERY_IOU, measure_known_classes, request_predictions

EXAMPLE_COUNT = 5
REQUEST_TIMEOUT_SECONDS = 3600


def load_scored_images(server: Server, arguments: argparse.Namespace) -> list[LabelledImage]:
    """Load the split, with class names spelled as in the server's vocabulary."""
    spellings = [node["name"] for node in server.get("/vocabulary")["classes"]]
    names = ClassNameMapper(spellings, parse_renames(arguments.rename))
    images = load_split(arguments.directory, arguments.split, arguments.sparse_class, names)
    return images[:: arguments.every]


def measure_discovery(server: Server, directory: Path) -> dict[str, object]:
    """Stream `train`, then count the objects of `val` with status `discovered`."""
    for image in load_split(directory, "train"):
        server.detect(image.path.read_bytes())
    server.wait_until_drained()
    return score_added_classes(server, directory)


def measure_teaching(server: Server, directory: Path) -> dict[str, object]:
    """Teach the first object of five evenly spaced images of `train`, then score `val`."""
    labelled = [image for image in load_split(directory, "train") if image.labels]
    for image in labelled[:: len(labelled) // EXAMPLE_COUNT][:EXAMPLE_COUNT]:
        teach_options = {
            "name": image.labels[0],
            "box": ",".join(f"{x:.1f}" for x in image.boxes[0]),
        }
        content = image.path.read_bytes()
        server.client.post(
            "/vocabulary/teach", params=teach_options, content=content
        ).raise_for_status()
    return score_added_classes(server, directory)


def score_added_classes(server: Server, directory: Path) -> dict[str, object]:
    images = load_split(directory, "val")
    ranked = [request_predictions(server, image, "discovered", min_score=0) for image in images]
    matched_counts, unmatched_counts = Counter(), Counter()
    for image in images:
        predictions = request_predictions(server, image, "discovered")
        hits = match_truth(predictions.boxes, predictions.scores, image.boxes, DISCOVERY_IOU)
        for label, hit in zip(predictions.labels, hits, strict=True):
            (matched_counts if hit else unmatched_counts)[label] += 1
    classes = server.get("/vocabulary")["classes"]
    return {
        "support": {c["name"]: c["support"] for c in classes if c["origin"] != "seed"},
        "ap50": compute_class_average_precisions(images, ranked),
        "objects": sum(len(image.boxes) for image in images),
        "discovered_on_objects": matched_counts,
        "discovered_elsewhere": unmatched_counts,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    measures = parser.add_subparsers(dest="measure", required=True)
    known = measures.add_parser("known")
    known.add_argument("--split", default="val")
    known.add_argument("--rename", action="append", metavar="OLD=NEW")
    known.add_argument("--sparse-class", action="append", default=[], metavar="NAME")
    known.add_argument("--every", type=int, default=1, metavar="N", help="score every Nth image")
    known.add_argument("--save", type=Path, help="write the known detections as JSON lines")
    added_measures = {"discovery": measure_discovery, "taught": measure_teaching}
    for subparser in (known, *map(measures.add_parser, added_measures)):
        subparser.add_argument("directory", type=Path)
    arguments = parser.parse_args()
    limits = {
        "HSGDET_MAX_PIXELS": str(Settings().max_scene_pixels),
        "HSGDET_MAX_BODY_BYTES": str(Settings().max_scene_bytes),
    }
    with (
        tempfile.TemporaryDirectory() as data_directory,
        run_server(limits | {"HSGDET_DATA_DIR": data_directory}, stdout=sys.stderr) as server,
    ):
        server.client.timeout = REQUEST_TIMEOUT_SECONDS
        if arguments.measure == "known":
            images = load_scored_images(server, arguments)
            report = measure_known_classes(server, images, arguments.save)
        else:
            report = added_measures[arguments.measure](server, arguments.directory)
    print(json.dumps(report, indent=1))


if __name__ == "__main__":
    main()
