"""Invariants of every version: one tree, unique names, and empty merged classes."""

import unicodedata
from collections import Counter
from dataclasses import replace
from itertools import chain, count

from hsgdet.graph_store.vocabulary.snapshot import Vocabulary, VocabularyClass

MAX_NAME_LENGTH = 100
MAX_DEPTH = 16
_RESERVED_NAME = "unknown"
_UNPRINTABLE = {"Cc", "Cs", "Zl", "Zp"}


class EditError(ValueError):
    """The edit is invalid in any version."""


class ConflictError(EditError):
    """The edit conflicts with the current vocabulary."""


class NotFoundError(EditError):
    pass


def build_trained_class_error(node: VocabularyClass, verb: str) -> ConflictError:
    return ConflictError(f"'{node.name}' is a trained class, which cannot be {verb}")


def clean_name(text: str) -> str:
    name = " ".join(unicodedata.normalize("NFC", text).split())
    if not 0 < len(name) <= MAX_NAME_LENGTH:
        raise EditError(f"a name has 1 to {MAX_NAME_LENGTH} characters")
    if any(unicodedata.category(character) in _UNPRINTABLE for character in name):
        raise EditError("a name cannot contain control characters")
    if name.casefold() == _RESERVED_NAME:
        raise EditError(f"'{_RESERVED_NAME}' is the label of objects with no class")
    return name


def choose_free_name(vocabulary: Vocabulary, node: VocabularyClass, suffix: str) -> str:
    """Return the name of `node`, followed by "(`suffix`)" if another listed class has it."""
    used_names = {c.name.casefold() for c in vocabulary.listed_classes if c.id != node.id}
    suffixes = chain(["", f" ({suffix})"], (f" ({suffix} {number})" for number in count(2)))
    candidates = (node.name[: MAX_NAME_LENGTH - len(text)].rstrip() + text for text in suffixes)
    return next(name for name in candidates if name.casefold() not in used_names)


def get_class(vocabulary: Vocabulary, class_id: int) -> VocabularyClass:
    if class_id not in vocabulary.classes:
        raise NotFoundError(f"there is no class {class_id}")
    return vocabulary.classes[class_id]


def list_ancestors(vocabulary: Vocabulary, node: VocabularyClass) -> list[VocabularyClass]:
    """Return the ancestors of `node`, nearest first. Raises ConflictError on a cycle."""
    ancestors: dict[int, VocabularyClass] = {}
    while node.parent_id is not None:
        node = vocabulary.classes[node.parent_id]
        if node.id in ancestors:
            raise ConflictError(f"that would put '{node.name}' under itself")
        ancestors[node.id] = node
    return list(ancestors.values())


def merge_classes(
    vocabulary: Vocabulary, source: VocabularyClass, target: VocabularyClass
) -> Vocabulary:
    ancestors = {ancestor.id for ancestor in list_ancestors(vocabulary, target)}
    # If `source` is an ancestor of `target`, `target` inherits its parent.
    parent_id = source.parent_id if source.id in ancestors else target.parent_id
    children = (c for c in vocabulary.listed_classes if c.parent_id == source.id)
    changed = [
        *(replace(child, parent_id=target.id) for child in children),
        replace(source, state="merged", merged_into=target.id, support=0),
        replace(target, parent_id=parent_id, support=target.support + source.support),
    ]
    return reparent_orphans(vocabulary.with_changes(changed))


def reparent_orphans(vocabulary: Vocabulary) -> Vocabulary:
    """Reparent the children of unlisted classes, and reassign merged classes' prototypes."""
    orphans = [
        replace(c, parent_id=next(a.id for a in list_ancestors(vocabulary, c) if a.is_listed))
        for c in vocabulary.listed_classes
        if c.parent_id is not None and not vocabulary.classes[c.parent_id].is_listed
    ]
    moved = [
        replace(p, class_id=vocabulary.resolve_merges(p.class_id).id)
        for p in vocabulary.prototypes.values()
        if p.class_id is not None and vocabulary.classes[p.class_id].state == "merged"
    ]
    return vocabulary.with_changes(orphans, moved)


def check_cycles(vocabulary: Vocabulary) -> None:
    """Raises ConflictError for a cycle of parents or of merges."""
    for node in vocabulary.classes.values():
        list_ancestors(vocabulary, node)
        visited_ids = {node.id}
        while node.merged_into:
            if (node := vocabulary.classes[node.merged_into]).id in visited_ids:
                raise ConflictError(f"that would merge '{node.name}' into itself")
            visited_ids.add(node.id)


def check_tree(before: Vocabulary, after: Vocabulary) -> None:
    """Raise ConflictError if `after` has a cycle, excess depth or a new duplicate name.

    A duplicate that exists in `before` is allowed, since new weights can introduce one.
    """
    check_cycles(after)
    for node in after.listed_classes:
        if len(list_ancestors(after, node)) >= MAX_DEPTH:
            raise ConflictError(f"the tree would be over the limit of {MAX_DEPTH} levels")
    old, new = (Counter(c.name.casefold() for c in v.listed_classes) for v in (before, after))
    for node in after.listed_classes:
        if new[node.name.casefold()] > max(1, old[node.name.casefold()]):
            # Only a class that is listed before the edit can be renamed.
            if holder := before.find_by_name(node.name):
                raise ConflictError(
                    f"class {holder.id} is called '{holder.name}' already; rename it first"
                )
            raise ConflictError(f"two classes would be called '{node.name}'")
