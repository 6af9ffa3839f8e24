from datetime import timedelta

import pytest

from hsgdet.service.worker.loop import Worker
from tests.support.doubles import embed_as_network, encode_image, make_tile, open_block_service


class ServiceHarness:
    """The real routes, store and worker, around a detector of coloured blocks."""

    def __init__(self, client, pipeline):
        self.client = client
        self.pipeline = pipeline

    def create_worker(self, clip_embedder=embed_as_network, files=None):
        pipeline = self.pipeline
        files = files or pipeline.files
        return Worker(pipeline.settings, files, pipeline.store, pipeline.buffer, clip_embedder)

    def get(self, path):
        self.pipeline.vocabulary_cache.refresh()  # do not wait for the polling interval
        return self.client.get(path).raise_for_status().json()

    def post(self, *images, **options):
        parts = [("file", ("tile", image)) for image in images]
        self.pipeline.vocabulary_cache.refresh()
        return self.client.post("/detect", files=parts, params=options).raise_for_status().json()

    def post_json(self, path, **body):
        return self.client.post(path, json=body).raise_for_status().json()

    def post_tiles(self, seeds, kind="lighthouse", **options):
        return self.post(*(encode_image(make_tile(seed, kind)) for seed in seeds), **options)

    def learn_classes(self, **seeds_by_kind):
        """Each call has a new worker, as after a restart."""
        for kind, seeds in seeds_by_kind.items():
            self.post_tiles(seeds, kind)
        self.create_worker().process_batch()

    def detect_novel_object(self, seed, kind, **options):
        [result] = self.post_tiles([seed], kind, learn=False, **options)["results"]
        return next(d for d in result["detections"] if d["status"] != "known")

    def detect_label(self, seed, kind):
        return self.detect_novel_object(seed, kind)["label"]

    def get_added_classes(self):
        classes = self.get("/vocabulary")["classes"]
        return {c["name"]: c["support"] for c in classes if c["origin"] != "seed"}

    def get_class_id(self, name):
        return next(c["id"] for c in self.get("/vocabulary")["classes"] if c["name"] == name)


@pytest.fixture
def service(migrated_store, files):
    with open_block_service(files) as opened:
        yield ServiceHarness(*opened)


@pytest.fixture
def fast_job_polling(monkeypatch):
    monkeypatch.setattr("hsgdet.service.jobs.maintenance.POLL_SECONDS", 0.05)
    monkeypatch.setattr("hsgdet.service.jobs.eligibility.SERVER_TIMEOUT", timedelta(seconds=0.2))
    monkeypatch.setattr("hsgdet.service.jobs.runner.RENEWAL_SECONDS", 0.1)
