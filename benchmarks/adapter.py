"""The accuracy of an added or corrected class, through `SceneDetector`, on other images.

Usage: python -m benchmarks.adapter SET CLASS [--model DIRECTORY] [--split val]
                                    [--measure NAME ...] [--draw N ...] [--max-images N]

It teaches from `train`, and scores the other split. Each measurement prints a line of JSON.
"""

import argparse
import json
import math
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from benchmarks.adapter_annotations import Annotator
from hsgdet.model.adapter.config import AdapterConfig
from hsgdet.model.adapter.samples import AdaptedClass, TrainingSample
from hsgdet.model.adapter.training import train_adapter
from hsgdet.model.adapter.weights import Adapter
from hsgdet.model.boxes import polygons_to_boxes
from hsgdet.model.data.datasets import ClassNameMapper, load_split
from hsgdet.model.data.images import LabelledImage, read_display_size
from hsgdet.model.imagery.local_files import make_local_source
from hsgdet.model.metrics import (
    ScoredBoxes,
    compute_average_precision,
    mark_overlapping_boxes,
    match_truth,
    rank_class,
)
from hsgdet.model.network.hsgdet import HSGDet
from hsgdet.service.curation.editing import create_editor
from hsgdet.service.curation.teaching import TeachOptions, teach_from_boxes
from hsgdet.service.detection.pipeline import Pipeline, open_pipeline
from hsgdet.service.detection.scene_detector import DetectionTask
from hsgdet.service.options import DEFAULT_MIN_SCORE, DetectOptions
from hsgdet.service.settings import Settings

MEASURES = ("baseline", "examples", "reviews", "complete", "members", "corrections")
MAX_IMAGE_PIXELS = 2_500_000
MAX_MEMBER_COUNT = 20
MEMBER_IOU = 0.3
MIN_SCORE = 0.02
Row = dict[str, object]


class Experiment:
    """One class and one draw, in a new store."""

    def __init__(
        self,
        pipeline: Pipeline,
        name: str,
        teach_images: Sequence[LabelledImage],
        score_images: Sequence[LabelledImage],
        draw: int,
    ) -> None:
        self._pipeline, self._name, self._score_images = pipeline, name, score_images
        self._network, self._config = HSGDet.load(pipeline.files), AdapterConfig(seed=draw)
        self._annotator = Annotator(teach_images, draw)
        self._is_trained = name in pipeline.files.config.taxonomy.classes
        self._teach_prototypes()
        self._vocabulary = pipeline.vocabulary_cache.refresh()
        taught = self._vocabulary.find_by_name(name)
        assert taught is not None
        self._annotator.class_id = taught.id
        self._adapter: Adapter | None = None

    def measure_baseline(self) -> Row:
        """Prototypes of five examples, or the base network for a trained class."""
        return self._score(None)

    def measure_examples(self) -> Row:
        annotator = self._annotator
        self._adapter, row = self._train(annotator.crop_examples() + annotator.read_other_images())
        taught = [replace(image, boxes=box[None]) for image, box in annotator.examples]
        return row | self._count_found_again(taught, self._adapter)

    def measure_reviews(self) -> Row:
        """Continues from `measure_examples`, if that has run."""
        annotator, previous = self._annotator, self._adapter
        detections = [self._detect(image, previous) for image in annotator.other_images]
        examples = annotator.crop_examples(is_new=previous is None)
        return self._train(examples + annotator.review_detections(detections), previous)[1]

    def measure_complete(self) -> Row:
        adapter, row = self._train(self._annotator.label_complete_images())
        return row | self._count_found_again(self._annotator.select_complete_images(), adapter)

    def measure_members(self) -> Row:
        """Train on the network's own boxes on the class, as a pure discovered cluster has them."""
        samples, count = [], 0
        for image in self._annotator.other_images:
            found = self._detect(image, None, self._name, "unknown")
            is_member = match_truth(found.boxes, found.scores, image.boxes, MEMBER_IOU)
            is_member &= found.scores >= DEFAULT_MIN_SCORE
            polygons = found.polygons[is_member][: MAX_MEMBER_COUNT - count]
            annotations = self._annotator.annotate_polygons(image, polygons, is_drawn=False)
            samples.append(TrainingSample(image.read_pixels(), annotations))
            count += len(polygons)
        return self._train(samples)[1] | {"members": count}

    def measure_corrections(self) -> Row:
        """For a trained class. It also counts the errors that remain on the corrected images."""
        images = self._annotator.other_images
        samples = self._annotator.correct_errors([self._detect(image, None) for image in images])
        adapter, row = self._train(samples)
        for name, is_rejected in (("added", False), ("rejected", True)):
            corrected = [
                replace(image, boxes=polygons_to_boxes(np.array(polygons)))
                for image, sample in zip(images, samples, strict=True)
                if (
                    polygons := [
                        a.polygon for a in sample.annotations if a.is_rejected == is_rejected
                    ]
                )
            ]
            row[name] = self._count_found_again(corrected, adapter)
        return row

    def _teach_prototypes(self) -> None:
        pipeline, examples = self._pipeline, self._annotator.examples
        boxes = [
            f"{number}:" + ",".join(f"{x:.1f}" for x in box)
            for number, (_, box) in enumerate(examples, 1)
        ]
        teach_from_boxes(
            create_editor(pipeline.store, pipeline.files),
            pipeline.files,
            pipeline.embed_sighting,
            TeachOptions(name=self._name, box=boxes),
            [make_local_source(image.path, None) for image, _ in examples],
            MAX_IMAGE_PIXELS,
        )

    def _train(
        self, samples: list[TrainingSample], previous: Adapter | None = None
    ) -> tuple[Adapter | None, Row]:
        """Return the adapter that is served afterwards, and its scores."""
        classes = [AdaptedClass(self._annotator.class_id, self._name if self._is_trained else None)]
        start = time.process_time()
        adapter, [report] = train_adapter(
            self._network, classes, samples, previous, config=self._config
        )
        row = {"cpu_seconds": round(time.process_time() - start), "published": report.is_published}
        return adapter or previous, self._score(adapter or previous) | row

    def _detect(self, image: LabelledImage, adapter: Adapter | None, *labels: str) -> ScoredBoxes:
        options = DetectOptions(min_score=MIN_SCORE, learn=False)
        task = DetectionTask(options, self._vocabulary, MAX_IMAGE_PIXELS, adapter=adapter)
        steps = self._pipeline.scene_detector.run(make_local_source(image.path, None), task)
        found = [d for step in steps for d in step.detections if d.label in (self._name, *labels)]
        return ScoredBoxes.from_polygons(
            np.array([d.polygon for d in found]),
            np.array([d.score for d in found]),
            [d.label for d in found],
        )

    def _score(self, adapter: Adapter | None) -> Row:
        detections = [self._detect(image, adapter) for image in self._score_images]
        scores, hits, _, object_count = rank_class(self._score_images, detections, self._name)
        is_returned = scores >= DEFAULT_MIN_SCORE
        return {
            "ap50": round(100 * compute_average_precision(scores, hits, object_count), 1),
            "objects": object_count,
            "returned": int(is_returned.sum()),
            "correct": int(hits[is_returned].sum()),
        }

    def _count_found_again(self, images: Sequence[LabelledImage], adapter: Adapter | None) -> Row:
        is_found = []
        for image in images:
            found = self._detect(image, adapter)
            returned = found.boxes[found.scores >= DEFAULT_MIN_SCORE]
            is_found += mark_overlapping_boxes(image.boxes, returned).tolist()
        return {"boxes": len(is_found), "found_again": sum(is_found)}


def load_class_images(directory: Path, split: str, name: str) -> list[LabelledImage]:
    """Return the images of the class that fit `MAX_IMAGE_PIXELS`, without other labels."""
    return [
        image.select_labels([label == name for label in image.labels])
        for image in load_split(directory, split, names=ClassNameMapper([name]))
        if name in image.labels and math.prod(read_display_size(image.path)) <= MAX_IMAGE_PIXELS
    ]


@contextmanager
def open_temporary_pipeline(model: str) -> Iterator[Pipeline]:
    with (
        tempfile.TemporaryDirectory() as directory,
        open_pipeline(Settings(data_dir=directory, model=model, threads=1)) as pipeline,
    ):
        yield pipeline


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("name")
    parser.add_argument("--model", default="default")
    parser.add_argument("--split", default="val", help="the split to score")
    parser.add_argument("--measure", nargs="+", choices=MEASURES, default=["examples"])
    parser.add_argument("--draw", nargs="+", type=int, default=[0])
    parser.add_argument("--max-images", type=int, default=30, help="evenly spaced ones are scored")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    teach_images, score_images = (
        load_class_images(arguments.directory, split, arguments.name)
        for split in ("train", arguments.split)
    )
    score_images = score_images[:: math.ceil(len(score_images) / arguments.max_images)]
    for draw in arguments.draw:
        with open_temporary_pipeline(arguments.model) as pipeline:
            experiment = Experiment(pipeline, arguments.name, teach_images, score_images, draw)
            for measure in arguments.measure:
                row = {"class": arguments.name, "draw": draw, "measure": measure}
                row |= getattr(experiment, f"measure_{measure}")()
                print(json.dumps(row | {"images": len(score_images)}), flush=True)


if __name__ == "__main__":
    main()
