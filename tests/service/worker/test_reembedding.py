import numpy as np
import pytest

from hsgdet.graph_store.sightings.checkpoint import read_checkpoint
from hsgdet.graph_store.sightings.queries import read_embeddings
from hsgdet.graph_store.vectors import pack_vector, unpack_vector
from hsgdet.graph_store.vocabulary.tree import EditError
from hsgdet.service.worker import heartbeat, reembedding
from hsgdet.service.worker.reembedding import reembed_store
from tests.support.doubles import FixedClipEmbedder
from tests.support.processes import wait_until

NEW_FINGERPRINT = "f" * 64
SIGHTING_COUNT = 14


class NegatingEmbedder:
    """Embedding a sighting twice restores it, so repeated work shows in the result."""

    def __init__(self, max_count=None):
        self.ids, self._max_count = [], max_count

    def __call__(self, sighting):
        if len(self.ids) == self._max_count:
            raise KeyboardInterrupt
        self.ids.append(sighting.id)
        embedding = pack_vector(-unpack_vector(sighting.embedding))
        return sighting.model_copy(update={"embedding": embedding})


@pytest.fixture
def store(service, files, monkeypatch):
    """Five exemplars of a background prototype, five of a class, and four other sightings."""
    monkeypatch.setattr(reembedding, "CHUNK_SIZE", 2)
    service.post_tiles(range(5), "pond")
    service.create_worker(FixedClipEmbedder(files, "farmland")).process_batch()
    service.learn_classes(silo=range(5, 10))
    service.learn_classes(silo=[10, 11], lighthouse=[12, 13])
    return service.pipeline.store


def read_vectors(store):
    return {id_: unpack_vector(embedding) for id_, embedding, _ in read_embeddings(store)}


def interrupt_reembedding(store, max_count):
    with pytest.raises(KeyboardInterrupt):
        reembed_store(store, NEW_FINGERPRINT, NegatingEmbedder(max_count), bool)


def test_classes_return_first_and_interrupted_run_resumes(store):
    before, old_vectors = store.load_latest(), read_vectors(store)
    interrupt_reembedding(store, 6)
    partial = store.load_latest()
    assert (partial.fingerprint, partial.classes) == (NEW_FINGERPRINT, before.classes)
    assert partial.prototypes[2].vector @ before.prototypes[2].vector < -0.99

    embedder, steps = NegatingEmbedder(), []
    reembed_store(store, NEW_FINGERPRINT, embedder, steps.append)
    assert (len(embedder.ids), steps[0]) == (SIGHTING_COUNT - 5, (5, SIGHTING_COUNT))
    assert store.load_latest().prototypes[1].vector @ before.prototypes[1].vector < -0.99
    for id_, vector in read_vectors(store).items():
        np.testing.assert_array_equal(vector, -old_vectors[id_])
    assert read_checkpoint(store) == {}


@pytest.mark.parametrize("store_env", ["embedded_env"], indirect=True)
def test_return_to_earlier_weights_redoes_partial_work_despite_concurrent_edit(store, service):
    fingerprint, embedder = store.load_latest().fingerprint, NegatingEmbedder()
    interrupt_reembedding(store, 3)
    assert store.load_latest().fingerprint == fingerprint

    def edit_once(progress):
        if progress.done == 2 and len(embedder.ids) == 2:
            service.post_json(f"/vocabulary/{service.get_class_id('silo')}/confirm")

    reembed_store(store, fingerprint, embedder, edit_once)
    assert len(embedder.ids) == len(set(embedder.ids)) == SIGHTING_COUNT


@pytest.mark.parametrize("store_env", ["embedded_env"], indirect=True)
def test_progress_is_shown_in_stats_of_healthy_worker(store, service, monkeypatch):
    def wait_for_stats(progress):
        reporter.record_progress(progress)
        if progress.done == 4:
            expected = {"done": 4, "total": SIGHTING_COUNT}
            wait_until(lambda: service.get("/stats")["worker"]["reembedding"] == expected, 30, "")
            health.append(service.get("/stats")["worker"]["healthy"])

    monkeypatch.setattr(heartbeat, "HEARTBEAT_SECONDS", 0.1)
    health = []
    with heartbeat.Heartbeat(store) as reporter:
        reembed_store(store, NEW_FINGERPRINT, NegatingEmbedder(), wait_for_stats)
    assert health == [True]


@pytest.mark.parametrize("store_env", ["embedded_env"], indirect=True)
def test_crop_that_cannot_be_embedded_does_not_block_the_rest(store):
    embedder, [bad_id, *_] = NegatingEmbedder(), read_vectors(store)

    def embed_or_fail(sighting):
        if sighting.id == bad_id:
            raise EditError("the image is blank around the box")
        return embedder(sighting)

    reembed_store(store, NEW_FINGERPRINT, embed_or_fail, bool)
    assert (len(embedder.ids), read_checkpoint(store)) == (SIGHTING_COUNT - 1, {})
