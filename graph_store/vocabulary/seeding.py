"""Synchronize the vocabulary's trained classes with a model's taxonomy."""

import logging
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import replace

from hsgdet.graph_store.database import Database
from hsgdet.graph_store.vocabulary.adoption import (
    adopt_class,
    choose_seed_name,
    find_adoptable_classes,
    find_matching_classes,
    is_same_name,
)
from hsgdet.graph_store.vocabulary.history import CommitInfo, read_state_before_adoption
from hsgdet.graph_store.vocabulary.snapshot import Vocabulary, VocabularyClass
from hsgdet.graph_store.vocabulary.store import StaleWriteError, VocabularyStore
from hsgdet.graph_store.vocabulary.tree import list_ancestors, merge_classes, reparent_orphans

log = logging.getLogger(__name__)
ParentMap = Mapping[str, str | None]
"""Each taxonomy name's parent, parents first."""


def seed_vocabulary(
    store: VocabularyStore,
    parent_of: ParentMap,
    fingerprint: str,
    lexicon_words: Collection[str] = (),
) -> None:
    """Set the trained classes to the taxonomy `parent_of`. A name keeps its id across models.

    Each adoption is a separate version, so that it can be undone alone. Each step depends only on
    the stored version, so processes can run this concurrently or resume an interrupted run.

    `fingerprint` is recorded only in a new store. Otherwise the worker updates it, together with
    the stored embeddings.
    """
    while True:
        head = store.read_head()
        before = store.load_vocabulary(head)
        after, commit_info = _plan_adoption(before, parent_of, lexicon_words) or _plan_taxonomy(
            store, before, parent_of, lexicon_words
        )
        if after.classes == before.classes:
            return
        after = replace(after, fingerprint=before.fingerprint or fingerprint)
        with suppress(StaleWriteError):
            version = store.commit(head, before, after, commit_info).version
            if before.version:
                log.warning("vocabulary version %d: %s", version, commit_info.summary)


def _plan_adoption(
    vocabulary: Vocabulary, parent_of: ParentMap, lexicon_words: Collection[str]
) -> tuple[Vocabulary, CommitInfo] | None:
    """Return the next merge of two matching classes or the next adoption, if one is due."""
    for word in _list_new_words(vocabulary, parent_of):
        is_leaf = word not in parent_of.values()
        if not (matches := find_adoptable_classes(vocabulary, word, is_leaf, lexicon_words)):
            continue
        adopted = vocabulary.resolve_merges(matches[0].id)
        for other in matches[1:]:
            is_duplicate = is_same_name(other.name, word) or not other.decisions
            if other.is_listed and is_duplicate:
                summary = f"Merged '{other.name}' into '{adopted.name}': both are '{word}'"
                return merge_classes(vocabulary, other, adopted), CommitInfo(
                    "model", "merge", summary
                )
        seed_class = _build_seed_class(vocabulary, word, vocabulary.root_id)
        summary = f"'{adopted.name}' is now the trained class '{word}'"
        after = adopt_class(vocabulary, seed_class, matches[0], is_leaf)
        return after, CommitInfo("model", "adopt", summary)
    return None


def _plan_taxonomy(
    database: Database, before: Vocabulary, parent_of: ParentMap, lexicon_words: Collection[str]
) -> tuple[Vocabulary, CommitInfo]:
    after = before
    for word in before.trained_words:
        if word not in parent_of:
            after = _remove_seed_class(database, after, word)
    for word, parent in parent_of.items():
        parent_id = None if parent is None else after.seed_ids[parent]
        after = _add_seed_class(after, word, parent_id, is_leaf=word not in parent_of.values())
    remarks = [
        f"'{word}' is detected as class {after.seed_ids[word]}, "
        f"although class {node.id}, '{node.name}', stays {node.state}"
        for word in _list_new_words(before, parent_of)
        for node in find_matching_classes(after, word, lexicon_words)
        if node.decisions and node.state in ("rejected", "merged")
        if after.resolve_merges(node.id).id != after.seed_ids[word]
    ]
    return reparent_orphans(after), CommitInfo(
        "model", "seed", "; ".join(["Loaded the trained classes", *remarks])
    )


def _list_new_words(vocabulary: Vocabulary, parent_of: ParentMap) -> list[str]:
    return [word for word in parent_of if word not in vocabulary.trained_words]


def _build_seed_class(vocabulary: Vocabulary, word: str, parent_id: int | None) -> VocabularyClass:
    """Return the stored seed class of `word`, or a new one, under `parent_id`."""
    new = VocabularyClass(vocabulary.next_class_id, word, None, "seed", word, named_by="model")
    return replace(vocabulary.seed_classes.get(word, new), parent_id=parent_id)


def _add_seed_class(
    vocabulary: Vocabulary, word: str, parent_id: int | None, is_leaf: bool
) -> Vocabulary:
    seed_class = _build_seed_class(vocabulary, word, parent_id)
    if word not in vocabulary.trained_words:
        name = choose_seed_name(vocabulary, seed_class)
        seed_class = replace(seed_class, name=name, state="active")
    vocabulary = vocabulary.with_changes([seed_class])
    adopted = vocabulary.resolve_merges(seed_class.id)
    # An adopted leaf that a user moved off its taxonomy path keeps that parent.
    path_ids = {ancestor.id for ancestor in list_ancestors(vocabulary, seed_class)}
    is_moved = bool(adopted.decisions) and adopted.parent_id not in path_ids
    if is_leaf and is_moved and vocabulary.classes[adopted.parent_id or adopted.id].is_listed:
        return vocabulary
    return vocabulary.with_changes([replace(adopted, parent_id=parent_id)])


def _remove_seed_class(database: Database, vocabulary: Vocabulary, word: str) -> Vocabulary:
    """Remove the seed class of `word`. An adopted class returns to its previous state."""
    seed_class = vocabulary.seed_classes[word]
    changed = [replace(seed_class, state="removed", merged_into=None)]
    if seed_class.merged_into:
        adopted = vocabulary.resolve_merges(seed_class.id)
        state = read_state_before_adoption(database, adopted.id) or adopted.state
        changed.append(replace(adopted, state=state))
    return vocabulary.with_changes(changed)
