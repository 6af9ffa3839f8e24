"""Find discovered classes that are duplicates of each other.

A cluster is assigned from only a few crops. This later pass compares whole classes.
"""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from hsgdet.graph_store.vocabulary.snapshot import Vocabulary, VocabularyClass
from hsgdet.model.arrays import FloatArray
from hsgdet.model.class_naming import ClassNamer
from hsgdet.model.embeddings import l2_normalize
from hsgdet.model.thresholds import DiscoveryThresholds


class Duplicate(NamedTuple):
    similarity_sum: float
    source: VocabularyClass
    target: VocabularyClass


def find_duplicate(
    vocabulary: Vocabulary,
    class_ids: Collection[int | None],
    namer: ClassNamer,
    thresholds: DiscoveryThresholds,
) -> Duplicate | None:
    """Return the most similar pair to merge that includes one of `class_ids`, if there is one."""
    clip_means = {
        node.id: mean
        for node in _list_mergeable_classes(vocabulary)
        if (mean := vocabulary.compute_clip_mean(node.id)) is not None
    }
    duplicates = []
    for class_id in (class_id for class_id in clip_means if class_id in class_ids):
        clip_similarities = l2_normalize(np.array([*clip_means.values()])) @ l2_normalize(
            clip_means[class_id]
        )
        for other_id, clip_similarity in zip(clip_means, clip_similarities.tolist(), strict=True):
            pair = vocabulary.classes[class_id], vocabulary.classes[other_id]
            source, target = sorted(pair, key=lambda c: (bool(c.word), c.support, -c.id))
            min_sum = thresholds.merge_named_sum if source.word else thresholds.merge_unnamed_sum
            # The coverage is at most 1, so most pairs are ruled out without computing it.
            if source is target or source.state != target.state or clip_similarity + 1 <= min_sum:
                continue
            similarity_sum = clip_similarity + _compute_coverage(vocabulary, source, target)
            if similarity_sum > min_sum and _is_word_plausible(
                source, target, clip_means[source.id], namer, thresholds
            ):
                duplicates.append(Duplicate(similarity_sum, source, target))
    return max(duplicates, key=lambda duplicate: duplicate.similarity_sum, default=None)


def _list_mergeable_classes(vocabulary: Vocabulary) -> list[VocabularyClass]:
    """Discovered, untrained classes with no decision on them or on a child."""
    decided = [node for node in vocabulary.listed_classes if node.decisions]
    excluded_ids = {*vocabulary.trained_ids, *(c.id for c in decided)}
    excluded_ids.update(node.parent_id for node in decided if node.parent_id)
    return [
        node
        for node in vocabulary.listed_classes
        if node.origin == "discovered" and node.id not in excluded_ids
    ]


def _compute_coverage(
    vocabulary: Vocabulary, source: VocabularyClass, target: VocabularyClass
) -> float:
    """Return the mean cosine from each prototype of `source` to the nearest one of `target`."""
    source_vectors, target_vectors = (
        np.array([prototype.vector for prototype in vocabulary.prototypes_by_class[node.id]])
        for node in (source, target)
    )
    return float((source_vectors @ target_vectors.T).max(axis=1).mean())


def _is_word_plausible(
    source: VocabularyClass,
    target: VocabularyClass,
    source_clip_mean: FloatArray,
    namer: ClassNamer,
    thresholds: DiscoveryThresholds,
) -> bool:
    """Whether the word of `target` fits `source`. A minor class's own word is weak evidence."""
    if not target.word:
        return True
    is_minor = source.support <= thresholds.minor_support_ratio * target.support
    is_lenient = is_minor or not source.word
    limit = thresholds.plausible_shortfall if is_lenient else thresholds.synonym_shortfall
    return namer.compute_shortfall(source_clip_mean, target.word) < limit
