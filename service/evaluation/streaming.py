"""Stream unlabelled images through a new store, and score the classes that it discovers."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from tqdm import tqdm

from hsgdet.graph_store.sightings.queries import read_sightings
from hsgdet.graph_store.vocabulary.snapshot import Vocabulary
from hsgdet.model.artifact import ModelFiles
from hsgdet.model.data.images import LabelledImage
from hsgdet.model.imagery.local_files import make_local_source
from hsgdet.model.metrics import ScoredBoxes
from hsgdet.model.predictions import Predictions
from hsgdet.service.curation.evidence import Member, encode_crop_jpeg, rank_members
from hsgdet.service.detection.labelling import label_predictions
from hsgdet.service.detection.pipeline import Pipeline
from hsgdet.service.detection.scene_detector import DetectionTask
from hsgdet.service.evaluation.contact_sheet import render_contact_sheet
from hsgdet.service.evaluation.discovery import ClassScore, score_classes
from hsgdet.service.options import DetectOptions
from hsgdet.service.standalone import create_worker


@dataclass(frozen=True)
class DiscoveryResult:
    """The state after a stream. It needs no open store."""

    streamed_count: int
    classes: list[ClassScore]
    vocabulary: Vocabulary
    cluster_similarity: float

    def extract_discovered_boxes(
        self, predictions: Predictions, files: ModelFiles, image_size: tuple[int, int]
    ) -> ScoredBoxes:
        detections = label_predictions(
            predictions, self.vocabulary, files, self.cluster_similarity, 0, image_size
        )
        added = [d for d in detections if d.subclass or d.status == "discovered"]
        polygons, scores = np.array([d.polygon for d in added]), np.array([d.score for d in added])
        return ScoredBoxes.from_polygons(polygons, scores, [d.subclass or d.label for d in added])


def run_discovery(
    pipeline: Pipeline, stream: Sequence[LabelledImage], contact_sheet_path: Path
) -> DiscoveryResult:
    """Learn from `stream` into the store of `pipeline`, and write a contact sheet."""
    settings, store, ground_truth = pipeline.settings, pipeline.store, {}
    worker = create_worker(pipeline)
    for image in tqdm(stream, "streaming"):
        source = make_local_source(image.path, None)
        ground_truth[source.digest] = image
        vocabulary = pipeline.vocabulary_cache.refresh()  # it decides which objects are sampled
        task = DetectionTask(DetectOptions(), vocabulary, settings.max_scene_pixels)
        for step in pipeline.run(source, task):
            pipeline.publisher.try_publish(step.sightings)
        while worker.process_batch():
            pass
    vocabulary = pipeline.vocabulary_cache.refresh()
    added = (c.id for c in vocabulary.live_classes if c.origin != "seed")
    members = {id_: rank_members(store, vocabulary, id_) for id_ in added}
    classes = score_classes(vocabulary, members, ground_truth, pipeline.files.lexicon)

    def encode_member_crop(member: Member) -> bytes:
        return encode_crop_jpeg(read_sightings(store, [int(member.id)])[int(member.id)])

    contact_sheet_path.touch(0o600)  # it holds crops of the imagery
    contact_sheet_path.write_text(
        render_contact_sheet(classes, members, encode_member_crop), "utf-8"
    )
    return DiscoveryResult(len(stream), classes, vocabulary, settings.cluster_similarity)
