"""The worker's pass that merges duplicate discovered classes."""

from dataclasses import replace

import numpy as np
import pytest

from hsgdet.graph_store.vocabulary.snapshot import Prototype, Vocabulary, VocabularyClass
from hsgdet.model.class_naming import ClassNamer
from hsgdet.model.embeddings import l2_normalize
from hsgdet.model.thresholds import DiscoveryThresholds
from hsgdet.service.worker.duplicate_classes import find_duplicate
from tests.support.doubles import get_word_vector

TARGET = VocabularyClass(2, "wind turbine", 1, "discovered", "wind turbine", support=60)
SOURCE = VocabularyClass(3, "glider", 1, "discovered", "glider", support=5)
UNNAMED = {"name": "unnamed object 1", "word": None}
# Any two named classes are duplicates at these.
PERMISSIVE_THRESHOLDS = DiscoveryThresholds(
    merge_named_sum=-2, minor_support_ratio=1, plausible_shortfall=2
)


def find_pair(files, source, appearance=0.9, shortfall=0.06, others=()):
    """Return the (source, target) names. The two classes' CLIP means have a cosine of about 0.9.

    Args:
        appearance: the cosine between the two prototypes.
        shortfall: by how much "glider" beats "wind turbine" on the source's CLIP mean.
    """
    turbine, glider = (get_word_vector(files, word) for word in ("wind turbine", "glider"))
    background = (
        3 * np.linalg.svd(files.lexicon.centred_embeddings)[2][-1]
    )  # orthogonal to every word
    mixtures = [
        l2_normalize(turbine + w * (glider - turbine) + background) for w in np.linspace(0, 1, 99)
    ]
    source_clip = min(mixtures, key=lambda mean: abs(mean @ (glider - turbine) - shortfall))
    source_vector = np.array([appearance, np.sqrt(1 - appearance**2)])
    vocabulary = Vocabulary().with_changes(
        [VocabularyClass(1, "object", None, "seed", "object"), TARGET, source, *others],
        [Prototype(1, 2, np.eye(2)[0], mixtures[0]), Prototype(2, 3, source_vector, source_clip)],
    )
    duplicate = find_duplicate(
        vocabulary, {2}, ClassNamer(files.lexicon, []), DiscoveryThresholds()
    )
    return duplicate and (duplicate.source.name, duplicate.target.name)


def test_minor_class_merges_into_larger_class_whose_word_is_plausible(files):
    assert find_pair(files, SOURCE) == ("glider", "wind turbine")
    assert find_pair(files, SOURCE, appearance=0.65) is None
    assert find_pair(files, SOURCE, shortfall=0.12) is None


def test_classes_of_similar_size_merge_only_if_words_are_synonyms(files):
    source = replace(SOURCE, support=40)
    assert find_pair(files, source) is None
    assert find_pair(files, source, shortfall=0.02) == ("glider", "wind turbine")


def test_unnamed_class_merges_into_named_class_of_any_size(files):
    source = replace(SOURCE, support=200, **UNNAMED)
    assert find_pair(files, source, appearance=0.65) == ("unnamed object 1", "wind turbine")
    assert find_pair(files, source, appearance=0.4) is None


@pytest.mark.parametrize("fields", [{"decisions": 1}, {"origin": "user"}, {"state": "suggested"}])
def test_decided_user_or_suggested_class_is_not_merged(files, fields):
    assert find_pair(files, replace(SOURCE, **fields)) is None


def test_trained_class_or_parent_of_decided_class_is_not_merged(files):
    child = VocabularyClass(4, "sailplane", SOURCE.id, "user", decisions=1)
    seed_class = VocabularyClass(4, "glider", 1, "seed", "glider", "merged", SOURCE.id)
    assert find_pair(files, SOURCE, others=[child]) is None
    assert find_pair(files, SOURCE, others=[seed_class]) is None


def learn_with_merging(service, **seeds_by_kind):
    for kind, seeds in seeds_by_kind.items():
        service.post_tiles(seeds, kind)
    files = service.pipeline.files
    thresholds = files.config.thresholds.model_copy(update={"discovery": PERMISSIVE_THRESHOLDS})
    files = replace(files, config=files.config.model_copy(update={"thresholds": thresholds}))
    service.create_worker(files=files).process_batch()


@pytest.mark.parametrize("reversal", ["undo", "rollback"])
def test_merge_is_recorded_and_not_repeated_once_reversed(service, reversal):
    learn_with_merging(service, silo=range(6), pond=range(10, 15))
    assert service.get_added_classes() == {"silo": 11}
    change = service.get("/vocabulary/changes")[0]
    assert (change["actor"], change["summary"]) == ("worker", "Merged 'pond' into 'silo'")
    assert change["is_undoable"]
    version = change["version"] - (reversal == "rollback")
    service.post_json(f"/vocabulary/{reversal}", version=version)
    assert service.get_added_classes() == {"silo": 6, "pond": 5}
    learn_with_merging(service, lighthouse=range(20, 25))
    vocabulary = service.pipeline.store.load_latest()
    class_ids, namer = set(vocabulary.classes), ClassNamer(service.pipeline.files.lexicon, [])
    assert find_duplicate(vocabulary, class_ids, namer, PERMISSIVE_THRESHOLDS) is None
    assert service.get_added_classes() == {"silo": 6, "pond": 5, "lighthouse": 5}
