"""Sample the objects that the vocabulary already represents well, before their crops are cut."""

import zlib

import numpy as np

from hsgdet.graph_store.vocabulary.snapshot import Vocabulary
from hsgdet.model.arrays import BoolArray, FloatArray
from hsgdet.model.embeddings import get_appearance_embedding
from hsgdet.model.thresholds import SelectionThresholds

_SAMPLES_PER_SUPPORT = 8
_DISCARDED_PROTOTYPE_SUPPORT = 25


def sample_by_novelty(
    embeddings: FloatArray,
    vocabulary: Vocabulary,
    thresholds: SelectionThresholds,
    settled_support: int,
) -> BoolArray:
    """Mark the rows of `embeddings` to keep as sightings.

    An object that matches a class with `settled_support` is kept with a probability of
    `_SAMPLES_PER_SUPPORT` / support, and any other always. Discarded clusters record no support,
    so it is estimated from the number of them that match.
    """
    if not (len(embeddings) and (prototypes := vocabulary.live_prototypes)):
        return np.ones(len(embeddings), bool)
    cosines = vocabulary.compute_cosines(get_appearance_embedding(embeddings))
    is_kept = []
    for embedding, row in zip(embeddings, cosines, strict=True):
        matches = np.flatnonzero(row > thresholds.settled_appearance)
        if len(matches) and (class_id := prototypes[row.argmax()].class_id):
            support = vocabulary.classes[class_id].support
        else:
            discarded_count = sum(prototypes[index].class_id is None for index in matches)
            support = _DISCARDED_PROTOTYPE_SUPPORT * discarded_count
        # A hash, so that every process and every retry keeps the same objects.
        fraction = zlib.crc32(embedding.tobytes()) / 2**32
        is_kept.append(support < settled_support or fraction * support < _SAMPLES_PER_SUPPORT)
    return np.array(is_kept)
