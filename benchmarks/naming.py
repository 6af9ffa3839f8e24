"""Measure how clusters are named, on groups of labelled objects, without the detector.

Usage: python -m benchmarks.naming SET [--split dev] [--groups N] [--model NAME]

Each group is five objects of one label from five images. A name is correct if it is the label or
a hyponym of it in the lexicon. No class counts as trained, and no word is excluded by size.
"""

import argparse
import json
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from hsgdet.graph_store.sightings.sighting import Sighting
from hsgdet.model.artifact import ModelFiles
from hsgdet.model.boxes import compute_box_sizes
from hsgdet.model.class_naming import ClassNamer, NamingResult
from hsgdet.model.data.datasets import load_split
from hsgdet.model.data.images import LabelledImage
from hsgdet.service.settings import Settings
from hsgdet.service.worker.clip_embedder import ClipCropEmbedder, LargeClipEmbedder
from hsgdet.service.worker.name_verification import predict_verified_name
from tests.support.sightings import make_labelled_sighting

GROUP_SIZE = 5
MIN_SIDE = 22


def iter_groups(
    images: Sequence[LabelledImage], group_count: int
) -> Iterator[tuple[str, list[Sighting]]]:
    """Yield up to `group_count` groups for each label."""
    rng, objects = np.random.default_rng(0), defaultdict(list)
    for image in (images[index] for index in rng.permutation(len(images))):
        rows = rng.permutation(np.flatnonzero(compute_box_sizes(image.boxes).max(1) >= MIN_SIDE))
        for label, row in {image.labels[row]: row for row in rows}.items():
            objects[label].append((image, image.boxes[row]))
    for label, pairs in sorted(objects.items()):
        for start in range(0, len(pairs) - GROUP_SIZE + 1, GROUP_SIZE)[:group_count]:
            yield label, [make_labelled_sighting(*p) for p in pairs[start : start + GROUP_SIZE]]


def classify_result(result: NamingResult, label: str) -> str:
    if not result.name:
        return "unnamed" if result.makes_class else "discarded"
    return "correct" if label in result.path else "other name"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--split", default="dev")
    parser.add_argument("--groups", type=int, default=3, help="the most groups for each label")
    parser.add_argument("--model", default="default")
    arguments = parser.parse_args()
    files = ModelFiles.find(arguments.model)
    settings = Settings(model=arguments.model)
    embedder, large_embedder = ClipCropEmbedder(settings), LargeClipEmbedder(settings)
    namer = ClassNamer.from_model(files, excludes_trained=False)
    large_namer = ClassNamer.from_model(files, "large", excludes_trained=False)
    outcomes: dict[str, Counter[str]] = defaultdict(Counter)
    images = load_split(arguments.directory, arguments.split)
    for label, sightings in iter_groups(images, arguments.groups):
        base = namer.predict_name(embedder(sightings).mean(axis=0))
        verified = predict_verified_name(large_namer, large_embedder(sightings[:-1]), base)
        for stage, result in (("base", base), ("verified", verified)):
            outcomes[stage][classify_result(result, label)] += 1
        print(f"{label}: {base.name}; verified, {verified.name}", flush=True)
    print(json.dumps(outcomes))


if __name__ == "__main__":
    main()
