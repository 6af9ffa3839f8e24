"""Request detections through HTTP and score them, for tests and benchmarks."""

import json
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from tqdm import tqdm

from hsgdet.model.data.images import LabelledImage
from hsgdet.model.metrics import (
    ScoredBoxes,
    rank_classes,
)
from hsgdet.service.evaluation.precision import score_known_classes
from hsgdet.service.options import DEFAULT_MIN_SCORE
from tests.support.processes import Server

DISCOVERY_IOU = 0.3
CONCURRENT_REQUESTS = 2


def request_detections(
    server: Server, image: LabelledImage, status: str, **options: object
) -> list[dict]:
    return server.detect(image.path.read_bytes(), learn=False, status=status, **options)


def parse_predictions(detections: list[dict]) -> ScoredBoxes:
    return ScoredBoxes.from_polygons(
        np.array([d["polygon"] for d in detections]),
        np.array([d["score"] for d in detections]),
        [d["label"] for d in detections],
    )


def request_predictions(
    server: Server, image: LabelledImage, status: str, **options: object
) -> ScoredBoxes:
    return parse_predictions(request_detections(server, image, status, **options))


def measure_known_classes(
    server: Server, images: Sequence[LabelledImage], detections_path: Path | None = None
) -> dict[str, object]:
    """AP50 over all scores and at the default `min_score`, from one request for each image.

    Args:
        detections_path: where to write a JSON line of known detections for each image.
    """
    predictions = []
    with (
        ThreadPoolExecutor(CONCURRENT_REQUESTS) as pool,
        Path(detections_path or os.devnull).open("w", encoding="utf-8") as file,
    ):
        responses = pool.map(lambda i: request_detections(server, i, "known", min_score=0), images)
        for image, detections in zip(tqdm(images, "scoring"), responses, strict=True):
            predictions.append(parse_predictions(detections))
            print(json.dumps({"image": str(image.path), "detections": detections}), file=file)
    above_min_score = [
        p.select_rows(np.flatnonzero(p.scores >= DEFAULT_MIN_SCORE)) for p in predictions
    ]
    return {
        "images": len(images),
        "all_scores": score_known_classes(images, predictions).model_dump(),
        "default_min_score": score_known_classes(images, above_min_score).model_dump()
        | {"classes": summarise_counts(images, above_min_score)},
    }


def summarise_counts(
    images: Sequence[LabelledImage], predictions: Sequence[ScoredBoxes]
) -> dict[str, dict[str, float | None]]:
    """Per-class counts, matching upright boxes and ignoring difficult objects."""
    return {
        name: {
            "objects": ranking.object_count,
            "precision": float(ranking.hits.mean()) if len(ranking.hits) else None,
            "recall": float(ranking.hits.sum() / ranking.object_count),
            "count_ratio": len(ranking.hits) / ranking.object_count,
        }
        for name, ranking in rank_classes(images, predictions).items()
    }
