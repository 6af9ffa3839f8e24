"""Assign a new prototype to a class, and name that class."""

from dataclasses import replace
from itertools import chain, count
from typing import Literal, NamedTuple

import numpy as np

from hsgdet.graph_store.vocabulary.snapshot import (
    ClassState,
    Prototype,
    Vocabulary,
    VocabularyClass,
)
from hsgdet.graph_store.vocabulary.tree import merge_classes
from hsgdet.model.arrays import FloatArray
from hsgdet.model.class_naming import ClassNamer, NamingResult
from hsgdet.model.embeddings import l2_normalize
from hsgdet.model.thresholds import DiscoveryThresholds
from hsgdet.service.worker.name_verification import NameVerifier

_DEFAULT_THRESHOLDS = DiscoveryThresholds()
_UNNAMED = "unnamed"
# "action:reason" is a key of the `counters` table, which allows 32 characters.
AssignmentAction = Literal["create", "join", "merge", "discard", "defer"]
AssignmentReason = Literal[
    "no_matching_class", "user_decision", "same_name", "similar_embeddings", "cloud",
    "background_or_trained", "ambiguous", "daily_class_limit", "similar_prototype",
]  # fmt: skip


class ClassAssignment(NamedTuple):
    vocabulary: Vocabulary
    """With the decision applied."""
    action: AssignmentAction
    reason: AssignmentReason


def assign_prototype(
    vocabulary: Vocabulary,
    prototype: Prototype,
    namer: ClassNamer,
    voted_parent: str,
    new_state: ClassState = "active",
    thresholds: DiscoveryThresholds = _DEFAULT_THRESHOLDS,
    is_cloud: bool = False,
    verifier: NameVerifier | None = None,
) -> ClassAssignment:
    """Add `prototype` to a matching class, to a new class in `new_state`, or with no class."""
    vector, clip_embedding = np.asarray(prototype.vector), np.asarray(prototype.clip_vector)
    naming_result = (
        NamingResult(makes_class=False)
        if is_cloud
        else namer.predict_name(clip_embedding, voted_parent)
    )

    def discard_prototype(reason: AssignmentReason) -> ClassAssignment:
        return ClassAssignment(vocabulary.with_changes(prototypes=[prototype]), "discard", reason)

    action: AssignmentAction = "join"
    match: tuple[VocabularyClass, AssignmentReason] | None = None
    if node := _find_decided_class(vocabulary, vector, thresholds):
        match = node, "user_decision"
    elif naming_result.makes_class:
        match = _find_matching_class(
            vocabulary, vector, clip_embedding, naming_result, namer, thresholds
        )
        if not (match or namer.has_confident_name(clip_embedding)) and _is_ambiguous(
            vocabulary, vector, clip_embedding, naming_result, thresholds
        ):
            # Such a cluster is usually a noisy duplicate of a class, or a mixture of classes.
            return discard_prototype("ambiguous")
        if verifier and not match:
            naming_result = verifier.verify_cluster_name(naming_result)
            match = _find_verified_class(vocabulary, vector, naming_result, verifier, thresholds)
    if match:
        node, reason = match
    elif not naming_result.makes_class:
        return discard_prototype("cloud" if is_cloud else "background_or_trained")
    else:
        node = VocabularyClass(vocabulary.next_class_id, "", None, "discovered", state=new_state)
        node = _apply_name(vocabulary, node, naming_result)
        action, reason = "create", "no_matching_class"
    updated = vocabulary.with_changes([node], [replace(prototype, class_id=node.id)])
    assignment = ClassAssignment(updated, action, reason)
    is_fixed = node.decisions or node.id in updated.trained_ids or not node.is_listed
    if is_fixed or action == "create" or (node.word and not naming_result.name):
        return assignment
    # One cluster can be misnamed, so the name is predicted again from all of the class's clusters.
    vote = namer.predict_name(np.asarray(updated.compute_clip_mean(node.id)), voted_parent)
    if node.word in vote.path:  # a more specific word would not apply to all members
        return assignment
    verified_vote = verifier.verify_class_name(updated, node, vote) if verifier else vote
    if not verified_vote or node.word in verified_vote.path:
        return assignment
    return _rename_class(assignment, node, verified_vote)


def _rename_class(
    assignment: ClassAssignment, node: VocabularyClass, vote: NamingResult
) -> ClassAssignment:
    """Give `node` the name of `vote`, or merge it into the class that has that name."""
    updated, action, reason = assignment
    same_name_class = _find_class_by_word(updated, vote.name)
    if not same_name_class or same_name_class.id == node.id:
        updated = updated.with_changes([_apply_name(updated, node, vote)])
    elif same_name_class.is_listed:
        return ClassAssignment(merge_classes(updated, node, same_name_class), "merge", "same_name")
    return ClassAssignment(updated, action, reason)


def assign_by_reference(
    vocabulary: Vocabulary, prototype: Prototype, reference: Prototype
) -> ClassAssignment:
    """Add `prototype` with the `class_id` of `reference`, which may be None."""
    prototype = replace(prototype, class_id=reference.class_id)
    action: AssignmentAction = "join" if reference.class_id else "discard"
    updated = vocabulary.with_changes(prototypes=[prototype])
    return ClassAssignment(updated, action, "similar_prototype")


def _find_matching_class(
    vocabulary: Vocabulary,
    vector: FloatArray,
    clip_embedding: FloatArray,
    naming_result: NamingResult,
    namer: ClassNamer,
    thresholds: DiscoveryThresholds,
) -> tuple[VocabularyClass, AssignmentReason] | None:
    """Match by name first, except that similarity outranks a broad name such as "building"."""
    same_name_class = _find_class_by_word(vocabulary, naming_result.name)
    if same_name_class and (same_name_class.decisions or not naming_result.is_broad):
        return same_name_class, "same_name"
    if similar_class := _find_duplicate_class(
        vocabulary, vector, clip_embedding, naming_result, namer, thresholds
    ):
        return similar_class, "similar_embeddings"
    return (same_name_class, "same_name") if same_name_class else None


def _find_verified_class(
    vocabulary: Vocabulary,
    vector: FloatArray,
    verified_result: NamingResult,
    verifier: NameVerifier,
    thresholds: DiscoveryThresholds,
) -> tuple[VocabularyClass, AssignmentReason] | None:
    """Return the class with the verified name, or else the nearest class if it has a synonym."""
    if node := _find_class_by_word(vocabulary, verified_result.name):
        return node, "same_name"
    if not verified_result.makes_class:
        return None
    similarities = _compute_class_similarities(vocabulary, vector, thresholds)
    node = (
        vocabulary.classes[max(similarities, key=similarities.__getitem__)]
        if similarities
        else None
    )
    if node and node.word and verifier.is_synonym(node.word):
        return node, "similar_embeddings"
    return None


def _compute_class_similarities(
    vocabulary: Vocabulary, vector: FloatArray, thresholds: DiscoveryThresholds
) -> dict[int, float]:
    """Return each class's highest cosine to `vector`, where it is over `candidate_appearance`."""
    similarities: dict[int, float] = {}
    cosines = vocabulary.compute_cosines(vector).tolist() if vocabulary.live_prototypes else []
    for other, cosine in zip(vocabulary.live_prototypes, cosines, strict=True):
        if other.class_id and cosine > similarities.get(
            other.class_id, thresholds.candidate_appearance
        ):
            similarities[other.class_id] = cosine
    return similarities


def _is_ambiguous(
    vocabulary: Vocabulary,
    vector: FloatArray,
    clip_embedding: FloatArray,
    naming_result: NamingResult,
    thresholds: DiscoveryThresholds,
) -> bool:
    if naming_result.is_broad or not vocabulary.live_prototypes:
        return False
    for other, appearance_similarity in zip(
        vocabulary.live_prototypes, vocabulary.compute_cosines(vector), strict=True
    ):
        if not naming_result.name and appearance_similarity > thresholds.unnamed_appearance:
            return True
        is_competitor = other.class_id and other.clip_vector is not None
        if (
            is_competitor
            and appearance_similarity
            + l2_normalize(np.asarray(other.clip_vector)) @ l2_normalize(clip_embedding)
            > thresholds.ambiguous_sum
        ):
            return True
    return False


def _find_decided_class(
    vocabulary: Vocabulary, vector: FloatArray, thresholds: DiscoveryThresholds
) -> VocabularyClass | None:
    """Return the nearest class if it has a user decision and a similar appearance."""
    if not vocabulary.live_prototypes:
        return None
    [(nearest, appearance_similarity)] = vocabulary.find_nearest_prototypes(vector[None])
    node = vocabulary.classes[nearest.class_id] if nearest.class_id else None
    if node and node.decisions:
        limit = (
            thresholds.rejected_appearance
            if node.state == "rejected"
            else thresholds.decided_appearance
        )
        return node if appearance_similarity > limit else None
    return None


def _find_class_by_word(vocabulary: Vocabulary, word: str | None) -> VocabularyClass | None:
    """Return the class for `word`, following user renames, merges and rejections."""
    if word is None:
        return None
    word_classes = (
        vocabulary.resolve_merges(c.id)
        for c in vocabulary.classes.values()
        if c.word == word and (c.is_listed or c.decisions)
    )
    candidates = chain(
        [vocabulary.find_by_name(word)], sorted(word_classes, key=lambda c: not c.is_listed)
    )
    return next((c for c in candidates if c and c.origin != "seed" and c.state != "removed"), None)


def _find_duplicate_class(
    vocabulary: Vocabulary,
    vector: FloatArray,
    clip_embedding: FloatArray,
    naming_result: NamingResult,
    namer: ClassNamer,
    thresholds: DiscoveryThresholds,
) -> VocabularyClass | None:
    """Return the most similar matching class. The threshold is lower if the names agree."""
    similarity_by_class = _compute_class_similarities(vocabulary, vector, thresholds)
    duplicates = []
    for class_id, appearance_similarity in similarity_by_class.items():
        if (mean := vocabulary.compute_clip_mean(class_id)) is None:
            continue
        clip_similarity = float(l2_normalize(mean) @ l2_normalize(clip_embedding))
        class_naming_result = namer.predict_name(mean)
        is_more_specific = naming_result.name and (
            not class_naming_result.name or len(naming_result.path) > len(class_naming_result.path)
        )
        min_sum = thresholds.narrower_sum if is_more_specific else thresholds.agreeing_sum
        if not (naming_result.name or class_naming_result.name):
            min_sum = thresholds.merge_unnamed_sum
        is_consistent = (
            naming_result.agrees_with(class_naming_result)
            and appearance_similarity + clip_similarity > min_sum
        )
        # The classes match only if CLIP scores their words nearly equally.
        word = vocabulary.classes[class_id].word
        is_word_plausible = not word or namer.compute_shortfall(clip_embedding, word) < (
            thresholds.synonym_shortfall if naming_result.name else thresholds.plausible_shortfall
        )
        if is_word_plausible and (is_consistent or clip_similarity > thresholds.same_class_clip):
            duplicates.append((appearance_similarity + clip_similarity, class_id))
    return vocabulary.classes[max(duplicates)[1]] if duplicates else None


def _apply_name(
    vocabulary: Vocabulary, node: VocabularyClass, naming_result: NamingResult
) -> VocabularyClass:
    """Name `node`, and move it under the deepest seed class on `naming_result.path`.

    An existing name is kept if the predicted name is None or is in use.
    """
    used_names = {other.name.casefold() for other in vocabulary.classes.values() if other.is_listed}
    if node.name and (naming_result.name is None or naming_result.name in used_names):
        return node
    numbered = (f"{_UNNAMED} {naming_result.category} {number}" for number in count(1))
    name = next(
        name for name in chain([naming_result.name], numbered) if name and name not in used_names
    )
    parent_id = vocabulary.find_deepest_seed_id(naming_result.path)
    return replace(node, name=name, word=naming_result.name, parent_id=parent_id)
