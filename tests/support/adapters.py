"""A trainer that needs no PyTorch, and a client for the training state."""

from typing import NamedTuple

import numpy as np

from hsgdet.model.adapter.samples import ClassReport
from hsgdet.model.adapter.weights import Adapter
from hsgdet.service.adapters.training import train_pending_classes
from tests.support.doubles import ADAPTER_SCORE, encode_image, make_tile
from tests.support.review import ReviewHarness

TILE_BOX = "100,40,140,60"


class Result(NamedTuple):
    adapter: Adapter | None
    reports: list[ClassReport]


class FakeTrainer:
    """Each call gives other weights. `BlockRuntime` detects blue blocks as their first class."""

    def __init__(self, refused_ids=(), is_missing=False, during_training=lambda: None):
        self.calls = []
        self._refused_ids, self._is_missing = refused_ids, is_missing
        self._during_training = during_training

    def __call__(self, classes, samples, previous):
        self.calls.append((classes, samples, previous))
        self._during_training()
        annotations = [a for sample in samples for a in sample.annotations if self._is_missing]
        previous_ids = previous.class_ids if previous else ()
        is_blocked = not set(previous_ids).isdisjoint(self._refused_ids)
        reports = [
            ClassReport(
                id_,
                id_ not in self._refused_ids and not is_blocked,
                "adapter" if id_ in previous_ids else "prototypes",
                2,
                0.25 if id_ in self._refused_ids else 1.0,
                0.5,
                tuple(a.key for a in annotations if a.class_id == id_ and not a.is_rejected),
            )
            for id_ in (adapted.class_id for adapted in classes)
        ]
        class_ids = [report.class_id for report in reports if report.is_published]
        tensors = {"bias": np.random.default_rng().random(4, np.float32)}
        return Result(Adapter.from_tensors(tensors, class_ids) if class_ids else None, reports)


def train_pending(service, trainer=None, **options):
    """Run the worker's training once, and return the resulting version."""
    pipeline = service.pipeline
    trainer = trainer or FakeTrainer()
    train_pending_classes(pipeline.store, pipeline.files.fingerprint, trainer, **options)
    return pipeline.vocabulary_cache.refresh().version


class AdapterHarness(ReviewHarness):
    def teach(self, name, seed, kind="silo"):
        """Return the edit's version."""
        parameters, content = {"name": name, "box": TILE_BOX}, encode_image(make_tile(seed, kind))
        response = self.client.post("/vocabulary/teach", params=parameters, content=content)
        return response.raise_for_status().json()["version"]

    def count_pending(self):
        return self.query("/stats")["training"]["pending"]

    def get_training(self, name):
        return next(c["training"] for c in self.get("/vocabulary")["classes"] if c["name"] == name)

    def detect_adapted_labels(self, **options):
        """Return the labels that the adapter gives, with no refresh of the vocabulary cache."""
        content = encode_image(make_tile(99, "silo"))
        response = self.client.post("/detect", content=content, params={"learn": False} | options)
        [result] = response.raise_for_status().json()["results"]
        return [d["label"] for d in result["detections"] if d["score"] == ADAPTER_SCORE]
