"""Identify a labelling, so that only changes that affect matching cause relabelling."""

import hashlib
import threading
from collections.abc import Collection
from dataclasses import replace
from typing import NamedTuple

from cachetools import LRUCache, cached

from hsgdet.graph_store.vocabulary.snapshot import Vocabulary
from hsgdet.model.artifact import ModelFiles
from hsgdet.service.detection.labelling import Labeller
from hsgdet.service.settings import Settings


class KeyedLabeller(NamedTuple):
    base_labeller: Labeller
    label_key: int
    """Equal keys give equal labels. Names and support are not part of it."""

    def get_labeller(self, searched_class_ids: Collection[int]) -> Labeller:
        """Return the labeller of a row that an adapter of `searched_class_ids` searched.

        A class that the vocabulary's own adapter has since lost, as in a rollback, is left out.
        """
        vocabulary = self.base_labeller.vocabulary
        current_ids = set(vocabulary.adapter_class_ids)
        class_ids = [
            id_
            for id_ in searched_class_ids
            if id_ in vocabulary.classes and {id_, vocabulary.resolve_merges(id_).id} & current_ids
        ]
        if not class_ids:
            return self.base_labeller
        return replace(self.base_labeller, adapted_class_ids=class_ids)


def get_keyed_labeller(
    vocabulary: Vocabulary, files: ModelFiles, settings: Settings
) -> KeyedLabeller:
    return _build_keyed_labeller(vocabulary, files, settings.cluster_similarity)


# The value refers to `vocabulary` and `files`, so their ids stay unique while it is cached.
@cached(
    LRUCache(4),
    key=lambda vocabulary, files, similarity: (id(vocabulary), id(files), similarity),
    lock=threading.Lock(),
)
def _build_keyed_labeller(
    vocabulary: Vocabulary, files: ModelFiles, similarity: float
) -> KeyedLabeller:
    inputs = (
        similarity,
        vocabulary.fingerprint == files.fingerprint,
        files.config.thresholds.matching.model_dump_json(),
        sorted(vocabulary.seed_ids.items()),
        [(c.id, c.parent_id) for c in vocabulary.live_classes],
        *sorted(vocabulary.adapter_class_ids),
    )
    digest = hashlib.sha256(repr(inputs).encode())
    for _, prototype in sorted(vocabulary.prototypes.items()):
        digest.update(repr((prototype.class_id, *map(float, prototype.box_fit))).encode())
        for vector in (prototype.vector, prototype.text_vector):
            digest.update(b"-" if vector is None else vector.tobytes())
    label_key = int.from_bytes(digest.digest()[:8], signed=True)
    return KeyedLabeller(Labeller(vocabulary, files, similarity), label_key)
