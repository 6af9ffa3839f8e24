from dataclasses import replace

import numpy as np
import pytest

from hsgdet.graph_store.sightings.sighting import BufferEntry
from hsgdet.graph_store.vocabulary.history import CommitInfo
from hsgdet.graph_store.vocabulary.snapshot import Prototype, Vocabulary, VocabularyClass
from hsgdet.model.embeddings import APPEARANCE_WIDTH, l2_normalize
from hsgdet.model.thresholds import SelectionThresholds
from hsgdet.service.sightings.sampling import sample_by_novelty
from tests.support.doubles import encode_image, make_tile

MATCHED, NOVEL = np.eye(APPEARANCE_WIDTH, dtype=np.float32)[:2]


@pytest.mark.parametrize(
    ("support", "class_ids", "expected_fraction"),
    [
        (63, [1], 1),
        (80, [1], 0.1),
        (800, [1], 0.01),
        (0, [None] * 2, 1),
        (0, [None] * 4, 0.08),
    ],
)
def test_only_objects_like_a_settled_class_are_sampled(support, class_ids, expected_fraction):
    vocabulary = Vocabulary().with_changes(
        [VocabularyClass(1, "house", None, "discovered", support=support)],
        [Prototype(index, class_id, MATCHED) for index, class_id in enumerate(class_ids)],
    )
    noise = 0.5 * l2_normalize(np.random.default_rng(0).normal(size=(2000, APPEARANCE_WIDTH)))
    is_matched_kept, is_novel_kept = (
        sample_by_novelty(centre + noise, vocabulary, SelectionThresholds(), settled_support=64)
        for centre in (MATCHED, NOVEL)
    )
    assert is_matched_kept.mean() == pytest.approx(expected_fraction, rel=0.5)
    assert is_matched_kept.all() == (expected_fraction == 1) and is_novel_kept.all()


@pytest.mark.parametrize("store_env", ["embedded_env"], indirect=True)
def test_settled_class_is_detected_but_not_buffered(service):
    service.learn_classes(silo=range(5))
    store, class_id = service.pipeline.store, service.get_class_id("silo")
    before = store.load_latest()
    after = before.with_changes([replace(before.classes[class_id], support=10**9)])
    store.commit(store.read_head(), before, after, CommitInfo("worker", "grow", "Added evidence"))
    pixels = make_tile(9, "silo")
    pixels[120:140, 100:140] = make_tile(9, "pond")[50, 120]
    [result] = service.post(encode_image(pixels))["results"]
    assert sorted(d["label"] for d in result["detections"]) == ["airplane", "silo", "unknown"]
    entries = map(BufferEntry.model_validate_json, service.pipeline.buffer.read(9).values())
    assert [round(entry.sighting.box[1]) for entry in entries] == [120]
