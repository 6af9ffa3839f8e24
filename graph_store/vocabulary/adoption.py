"""Adoption: an added class becomes a model's trained class, and keeps its id, name and origin.

Every taxonomy name has a seed class. Adoption merges that seed class into the added class, so
`Vocabulary.seed_ids` resolves the name to the added class. Restoring the seed class reverses it.
"""

import re
from collections.abc import Collection, Iterable
from dataclasses import replace

from hsgdet.graph_store.vocabulary.snapshot import Vocabulary, VocabularyClass
from hsgdet.graph_store.vocabulary.tree import (
    build_trained_class_error,
    choose_free_name,
    merge_classes,
)

_SEPARATORS = re.compile(r"[\s_-]+")


def normalize_name(name: str | None) -> str:
    """Remove case, whitespace, hyphens and underscores. None gives the empty string."""
    return _SEPARATORS.sub("", (name or "").casefold())


def is_same_name(first: str | None, second: str | None) -> bool:
    return normalize_name(first) == normalize_name(second)


def matches_word(node: VocabularyClass, word: str, lexicon_words: Collection[str]) -> bool:
    """Whether `node` denotes the taxonomy leaf `word`, by its name or by its lexicon word.

    A rename to another of `lexicon_words` corrects a wrong name, and so cancels the match by word.
    """
    return is_same_name(node.name, word) or (
        is_same_name(node.word, word) and not _has_other_word([node.name], word, lexicon_words)
    )


def find_matching_classes(
    vocabulary: Vocabulary, word: str, lexicon_words: Collection[str]
) -> list[VocabularyClass]:
    """Return the added classes, in any state, that match the taxonomy leaf `word`, best first."""
    added = (node for node in vocabulary.classes.values() if node.origin != "seed")
    return sorted(
        (node for node in added if matches_word(node, word, lexicon_words)),
        key=lambda node: (
            not node.is_listed,
            not is_same_name(node.name, word),
            not node.decisions,
            -node.support,
            node.id,
        ),
    )


def find_adoptable_classes(
    vocabulary: Vocabulary, word: str, is_leaf: bool, lexicon_words: Collection[str]
) -> list[VocabularyClass]:
    """Return the added classes that can become the taxonomy node `word`, best first.

    A merged class resolves to its successor, unless the successor is another lexicon word. A branch
    matches by name only. A seed class with a user decision keeps its own id.
    """
    seed_class = vocabulary.seed_classes.get(word)
    if seed_class and (seed_class.decisions or seed_class.merged_into or not seed_class.parent_id):
        return []
    adoptable = []
    for node in find_matching_classes(vocabulary, word, lexicon_words):
        successor = vocabulary.resolve_merges(node.id)
        if not is_leaf:
            is_match = node.is_listed and is_same_name(node.name, word)
        else:
            names = [successor.name, successor.word]
            is_match = node.is_listed or not _has_other_word(names, word, lexicon_words)
        if is_match and successor.is_listed and successor.id not in vocabulary.trained_ids:
            adoptable.append(node)
    return adoptable


def adopt_class(
    vocabulary: Vocabulary, seed_class: VocabularyClass, node: VocabularyClass, is_leaf: bool
) -> Vocabulary:
    """Merge `seed_class` into the added class `node`, or into its successor."""
    adopted = vocabulary.resolve_merges(node.id)
    vocabulary = merge_classes(vocabulary.with_changes([seed_class]), seed_class, adopted)
    adopted = vocabulary.classes[adopted.id]
    # Pointing at `node` lets the trained class follow it if its own merge is undone.
    alias = replace(seed_class, state="merged", merged_into=node.id)
    aliased_children = (
        replace(child, parent_id=adopted.id)
        for child in vocabulary.seed_classes.values()
        if child.parent_id == seed_class.id
    )
    if is_leaf:
        adopted = replace(adopted, state="confirmed")
    if node.is_listed:
        adopted = replace(adopted, word=seed_class.word)
    return vocabulary.with_changes([*aliased_children, alias, adopted])


def adopt_restored_classes(
    before: Vocabulary, after: Vocabulary, lexicon_words: Collection[str]
) -> Vocabulary:
    """Adopt the matching classes that an edit listed: those not listed in `before`."""
    previously_listed = {node.id for node in before.listed_classes}
    for word in before.trained_words:
        is_leaf = before.seed_ids[word] in before.trained_leaf_ids
        for node in find_adoptable_classes(after, word, is_leaf, lexicon_words):
            if after.resolve_merges(node.id).id not in previously_listed:
                after = adopt_class(after, after.seed_classes[word], node, is_leaf)
                break
    return after


def detach_seed_class(vocabulary: Vocabulary, seed_id: int, adopted_id: int) -> Vocabulary:
    """Make seed class `seed_id` the trained class again, in place of class `adopted_id`.

    The decision that this counts on the seed class prevents another adoption.
    """
    seed_class = vocabulary.classes[seed_id]
    children = [
        replace(child, parent_id=seed_id)
        for child in vocabulary.classes.values()
        if child.parent_id == adopted_id
        and (child.origin == "seed" or child.id in vocabulary.trained_ids)
    ]
    name = choose_seed_name(vocabulary, seed_class)
    detached = replace(
        seed_class, name=name, state="active", merged_into=None, decisions=seed_class.decisions + 1
    )
    return vocabulary.with_changes([*children, detached])


def choose_seed_name(vocabulary: Vocabulary, seed_class: VocabularyClass) -> str:
    """Return its name, with the suffix "(trained)" if another listed class has that name."""
    return choose_free_name(vocabulary, seed_class, "trained")


def preserve_trained_classes(vocabulary: Vocabulary) -> Vocabulary:
    """Keep every adopted leaf confirmed after an edit.

    Raises:
        ConflictError: the edit rejected or removed a trained class.
    """
    for node in (vocabulary.classes[class_id] for class_id in vocabulary.trained_ids):
        if not node.is_listed:
            raise build_trained_class_error(node, node.state)
    leaves = (vocabulary.classes[class_id] for class_id in vocabulary.trained_leaf_ids)
    return vocabulary.with_changes(
        replace(c, state="confirmed") for c in leaves if not c.is_confirmed
    )


def find_trained_leaf(vocabulary: Vocabulary, name: str) -> VocabularyClass | None:
    """Look up a trained leaf by its name or its taxonomy name, in any spelling.

    Returns None if `name` is the exact name of another listed class.
    """
    if node := vocabulary.find_by_name(name):
        return node if node.id in vocabulary.trained_leaf_ids else None
    for word in vocabulary.trained_words:
        node = vocabulary.classes[vocabulary.seed_ids[word]]
        is_match = is_same_name(name, word) or is_same_name(name, node.name)
        if is_match and node.id in vocabulary.trained_leaf_ids:
            return node
    return None


def _has_other_word(names: Iterable[str | None], word: str, lexicon_words: Collection[str]) -> bool:
    other_names = {normalize_name(name) for name in names} - {normalize_name(word)}
    return not other_names.isdisjoint(map(normalize_name, lexicon_words))
