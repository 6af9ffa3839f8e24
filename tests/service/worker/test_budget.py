"""Which clusters the worker spends CLIP on."""

import hashlib
from datetime import UTC, datetime, timedelta
from itertools import count

import numpy as np
import pytest

from hsgdet.graph_store.sightings.sighting import BufferEntry
from hsgdet.graph_store.vectors import pack_vector
from hsgdet.graph_store.vocabulary.store import StaleWriteError
from hsgdet.model.embeddings import APPEARANCE_WIDTH, l2_normalize
from hsgdet.service.worker.budget import CAPACITY, ClipBudget, Priority
from tests.support.doubles import embed_as_network, encode_image, get_word_vector, make_image
from tests.support.sightings import make_sighting

embedded_store_only = pytest.mark.parametrize("store_env", ["embedded_env"], indirect=True)
START = datetime(2020, 1, 1, tzinfo=UTC)
TIGHT, LOOSE = 0.8, 0.6
LOW_SCORE = 0.3


class SightingStream:
    """Sends synthetic sightings to one worker, and counts the crops that it embeds."""

    def __init__(self, service, clip_embedder=embed_as_network):
        self._clip_embedder = clip_embedder
        self._service = service
        self._worker = service.create_worker(self._embed_crops)
        self._rng = np.random.default_rng(0)
        self._indices = count()
        self._crop_count = 0

    def send(self, word, axis, size=5, *, cosine=TIGHT, score=0.9, is_dense=False, delay=0):
        """Send sightings whose appearances have pairwise `cosine`, and return the crop count.

        Each `axis` is a category. A dense one has all its sightings in one tile.
        """
        files, indices = self._service.pipeline.files, [next(self._indices) for _ in range(size)]
        payloads, self._crop_count = [], 0
        for index in indices:
            noise = l2_normalize(self._rng.normal(size=APPEARANCE_WIDTH))
            appearance = cosine**0.5 * np.eye(APPEARANCE_WIDTH)[axis] + (1 - cosine) ** 0.5 * noise
            sighting = make_sighting(
                source=hashlib.sha256(b"%d" % (indices[0] if is_dense else index)).hexdigest(),
                box=(index, 0, index + 9, 9),
                score=score,
                embedding=pack_vector(np.concatenate([get_word_vector(files, word), appearance])),
                window=encode_image(make_image(32, 32, [], seed=index), "JPEG"),
                seen_at=START + timedelta(seconds=delay),
            )
            entry = BufferEntry(fingerprint=files.fingerprint, sighting=sighting)
            payloads.append(entry.model_dump_json().encode())
        self._service.pipeline.buffer.push(payloads)
        while self._worker.process_batch():
            pass
        return self._crop_count

    def exhaust_budget(self):
        for axis in range(100, 101 + CAPACITY // 5):
            assert self.send("farmland", axis, is_dense=True) == 5

    def _embed_crops(self, sightings):
        self._crop_count += len(sightings)
        return self._clip_embedder(sightings)


@pytest.fixture
def stream(service):
    return SightingStream(service)


@embedded_store_only
def test_frequent_class_grows_without_clip(service, stream):
    crop_counts = [stream.send("house", 0, is_dense=True) for _ in range(16)]
    assert service.get_added_classes() == {"house": 80}
    assert crop_counts[0] == 5 and sum(crop_counts) <= 15


@embedded_store_only
def test_cluster_like_a_discarded_one_is_discarded_without_clip(service, stream):
    stream.exhaust_budget()
    assert stream.send("farmland", 100, is_dense=True) == 0
    assert service.get("/stats")["buffer"] == {"pending": 0, "waiting": 0}
    assert service.get_added_classes() == {}


@embedded_store_only
@pytest.mark.parametrize("cosine", [TIGHT, LOOSE])
def test_rare_class_is_discovered_and_extended_with_no_budget(service, stream, cosine):
    stream.exhaust_budget()
    assert [stream.send("silo", 0, cosine=cosine) for _ in range(2)] == [5, 5]
    assert service.get_added_classes() == {"silo": 10}


@embedded_store_only
def test_low_score_cluster_waits_for_budget_or_more_members(service, stream):
    assert stream.send("silo", 0, score=LOW_SCORE) == 5
    stream.exhaust_budget()
    assert stream.send("pond", 1, score=LOW_SCORE) == 0
    assert stream.send("pond", 1, 4, score=LOW_SCORE) == 5
    assert stream.send("fountain", 2, score=LOW_SCORE) == 0
    assert stream.send("fountain", 2, 1, score=LOW_SCORE, delay=61) == 5
    assert service.get_added_classes().keys() == {"silo", "pond", "fountain"}


@embedded_store_only
def test_loose_cluster_that_matches_no_word_is_abandoned(service, stream):
    assert sum(stream.send("farmland", 0, 1, cosine=LOOSE) for _ in range(5)) == 1


@embedded_store_only
def test_low_score_background_is_discarded_after_two_crops(service, stream):
    assert stream.send("farmland", 0, score=LOW_SCORE) == 2
    assert service.get("/stats")["buffer"] == {"pending": 0, "waiting": 0}
    assert service.get_added_classes() == {}


@embedded_store_only
def test_retried_batch_is_charged_once(service, stream, monkeypatch):
    store, failures = service.pipeline.store, iter(range(CAPACITY // 5))
    commit, read = store.commit, service.pipeline.buffer.read

    def commit_or_fail(*arguments):
        if next(failures, None) is not None:
            raise StaleWriteError
        return commit(*arguments)

    monkeypatch.setattr(store, "commit", commit_or_fail)
    monkeypatch.setattr(service.pipeline.buffer, "read", lambda _: read(5))  # keep the batch whole
    stream.send("silo", 0, score=LOW_SCORE)
    assert service.get_added_classes() == {"silo": 5}


@embedded_store_only
@pytest.mark.parametrize(("vote_count", "expected"), [(5, {"silo": 5}), (4, {})])
def test_loose_cluster_with_a_weak_name_needs_five_votes(service, files, vote_count, expected):
    """The word's cosine is between `min_name_cosine` and `confident_name_cosine`."""
    *_, axes = np.linalg.svd(files.lexicon.centred_embeddings)
    unrelated, silo = axes[-1], get_word_vector(files, "silo")
    clips = [0.28 * silo + 0.96 * unrelated] * vote_count
    clips.append(0.12 * silo + 0.17 * get_word_vector(files, "water tower") + 0.96 * unrelated)
    remaining = iter(clips)
    stream = SightingStream(service, lambda batch: np.array([next(remaining) for _ in batch]))
    stream.send("silo", 0, cosine=LOOSE)
    assert service.get_added_classes() == expected


def test_each_tile_is_credited_once():
    budget = ClipBudget(crops_per_tile=0.25)
    budget.charge_crops(CAPACITY + 1)
    for tile_index in range(5):
        assert not budget.allows(Priority.NORMAL) and budget.allows(Priority.HIGH)
        for offset in range(10):
            left = 768 * tile_index + offset
            budget.record_sighting(make_sighting(box=(left, 0, left + 9, 9), seen_at=START))
    assert budget.allows(Priority.NORMAL) and not budget.allows(Priority.LOW)


@embedded_store_only
def test_unnamed_class_is_named_by_later_clusters_despite_the_budget(service, files):
    *_, axes = np.linalg.svd(files.lexicon.centred_embeddings)
    unrelated, silo, word_weight = axes[-1], get_word_vector(files, "silo"), 0.15
    stream = SightingStream(
        service, lambda batch: np.array([l2_normalize(word_weight * silo + unrelated)] * len(batch))
    )
    for _ in range(3):
        assert stream.send("silo", 0) == 5
    assert [name.split()[0] for name in service.get_added_classes()] == ["unnamed"]
    word_weight = 1
    assert stream.send("silo", 0) == 5
    assert service.get_added_classes() == {"silo": 20}
