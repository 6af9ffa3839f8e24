from contextlib import closing
from datetime import UTC, datetime

import numpy as np
import pytest

from hsgdet.graph_store.sightings.sighting import Sighting
from hsgdet.graph_store.vectors import pack_vector
from hsgdet.model.embeddings import get_appearance_embedding, l2_normalize
from hsgdet.service.curation.editing import create_editor
from hsgdet.service.settings import Settings
from hsgdet.service.stores import open_stores
from hsgdet.service.worker.learner import VocabularyLearner
from tests.support.doubles import (
    embed_as_network,
    encode_image,
    get_word_vector,
    make_image,
    make_object_embedding,
)


class StoreHarness:
    """A store, its editor and its learner, fed with synthetic sightings."""

    def __init__(self, files):
        self.files, self.rng = files, np.random.default_rng(0)
        self.store, self.buffer = open_stores(Settings(), files)
        self.editor = create_editor(self.store, files)

    def make_sightings(self, word, count=5, appearance_seed=None, similarity=0.75):
        """With `appearance_seed`, the appearance has a cosine of `similarity` to the usual one."""
        embedding = make_object_embedding(self.files, get_word_vector(self.files, word))
        appearance = get_appearance_embedding(embedding)
        if appearance_seed is not None:
            offset = np.random.default_rng(appearance_seed).normal(size=len(appearance))
            offset = l2_normalize(offset - (offset @ appearance) * appearance)
            embedding[-len(offset) :] = (
                similarity * appearance + (1 - similarity**2) ** 0.5 * offset
            )
        return [
            Sighting(
                source=self.rng.bytes(32).hex(),
                box=(0, 0, 20, 20),
                score=0.5,
                parent_id=1,
                embedding=pack_vector(embedding),
                window=encode_image(make_image(48, 48, [], seed=self.rng.integers(2**32)), "JPEG"),
                window_box=(14, 14, 34, 34),
                window_scale=1,
                seen_at=datetime.now(UTC),
            )
            for _ in range(count)
        ]

    def learn_cluster(self, word, **options):
        learner = VocabularyLearner(Settings(), self.files, self.store, embed_as_network)
        learner.process_sightings(self.make_sightings(word, **options))

    def teach_class(self, name, word, **options):
        examples = self.make_sightings(word, **options)
        return self.editor.teach_class(name, 1, examples, self.files.fingerprint)

    def get_class_id(self, name):
        return self.store.load_latest().find_by_name(name).id

    def merge_class(self, name, into):
        return self.editor.merge_class(self.get_class_id(name), self.get_class_id(into)).version

    def get_supports(self):
        classes = self.store.load_latest().listed_classes
        return {c.name: c.support for c in classes if c.origin != "seed"}


@pytest.fixture
def harness(migrated_store, files):
    harness = StoreHarness(files)
    with closing(harness.store):
        yield harness
