"""Time and memory of the merge, by box count at constant density.

Usage: python -m benchmarks.merging
"""

import json
import time
import tracemalloc

import numpy as np

from hsgdet.model.boxes import boxes_to_polygons
from hsgdet.model.embeddings import EMBEDDING_WIDTH
from hsgdet.model.predictions import Predictions
from hsgdet.service.detection.merge import merge_predictions

BOX_COUNTS = (5_000, 20_000, 80_000)


def measure_merge(box_count: int) -> tuple[float, float]:
    """Return seconds and peak bytes. Each object has two boxes, as in a slice overlap."""
    rng = np.random.default_rng(0)
    corners = rng.uniform(0, 40 * box_count**0.5, (box_count // 2, 2)).repeat(2, axis=0)
    boxes = np.hstack([corners, corners + 20]) + rng.normal(0, 1, (box_count, 4))
    scores, is_known = rng.random(box_count), np.ones(box_count, bool)
    embeddings = np.zeros((box_count, EMBEDDING_WIDTH), np.float32)
    polygons = boxes_to_polygons(boxes) @ np.array([[0.8, 0.6], [-0.6, 0.8]])  # rotated by 37°
    nodes, cut_sides = np.ones(box_count, int), np.zeros((box_count, 4), bool)
    predictions = Predictions(
        polygons, scores, scores, nodes, is_known, embeddings, cut_sides, 0 * nodes
    )
    seconds = []
    for _ in range(5):
        start = time.perf_counter()
        merge_predictions(predictions)
        seconds.append(time.perf_counter() - start)
    tracemalloc.start()
    merge_predictions(predictions)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return min(seconds), peak


def main() -> None:
    runs = np.array([measure_merge(box_count) for box_count in BOX_COUNTS])
    report = {
        box_count: {"seconds": run[0], "ratio_to_first": (run / runs[0]).round(1).tolist()}
        for box_count, run in zip(BOX_COUNTS, runs, strict=True)
    }
    print(json.dumps(report, indent=1))


if __name__ == "__main__":
    main()
