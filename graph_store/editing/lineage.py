"""Move the prototypes that the worker learned after an edit, when that edit is undone.

The worker adds a cluster to a class because it resembles one of the class's prototypes, or has its
name. If that prototype or name leaves the class, the cluster must leave with it.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
from sqlalchemy import select

from hsgdet.graph_store import tables
from hsgdet.graph_store.database import Database
from hsgdet.graph_store.editing.transaction import EditTransaction
from hsgdet.graph_store.vectors import Vector
from hsgdet.graph_store.vocabulary.snapshot import Actor, Prototype
from hsgdet.graph_store.vocabulary.versioned_rows import select_first_rows

WordPredictor = Callable[[Vector], str | None]
"""Maps a mean CLIP embedding to the lexicon word that the worker would give it."""
_MIN_DECISIVE_COSINE = 0.7
"""Over this, a prototype detects the cluster's objects, so it outranks the cluster's name."""


class _Creation(NamedTuple):
    version: int
    actor: Actor
    class_id: int | None


def reassign_later_prototypes(
    transaction: EditTransaction,
    undone_version: int,
    emptied: Mapping[int, int | None],
    predict_word: WordPredictor,
) -> None:
    """Reassign or release the prototypes created after `undone_version`.

    Args:
        transaction: it holds the reverted classes and prototype assignments.
        emptied: for each prototype that the undo empties, the class that its sightings return to,
            or None if they return to the waiting state.
    """
    old, new = transaction.before, transaction.vocabulary
    affected_ids = {old.prototypes[id_].class_id for id_ in emptied} | {
        old.resolve_merges(node.id).id
        for node in old.classes.values()
        if node.merged_into and not new.classes[node.id].merged_into and node.origin != "seed"
    }
    creations = _read_creations(transaction.database) if affected_ids else {}
    released_ids = set()
    for class_id in filter(None, affected_ids):
        prototypes = old.prototypes_by_class.get(class_id, [])
        vectors = np.array([prototype.vector for prototype in prototypes])
        # This class and those merged into it, each with the class that it resolves to from now on.
        successors = {
            id_: new.resolve_merges(id_).id
            for id_ in old.classes
            if old.resolve_merges(id_).id == class_id
        }
        destinations: list[int | None] = []
        for index, prototype in enumerate(prototypes):  # in the order of their creation
            creation, destination = creations[prototype.id], new.prototypes[prototype.id].class_id
            if prototype.id in emptied or creation.version <= undone_version:
                destinations.append(emptied.get(prototype.id, destination))
                continue
            if creation.class_id and creation.class_id in successors.keys() - {class_id}:
                destination = successors[creation.class_id]
            elif creation.actor == "worker":
                cosines = vectors[:index] @ vectors[index]
                destination = destinations[cosines.argmax()] if index else destination
                if cosines.max(initial=0) <= _MIN_DECISIVE_COSINE:
                    named_id = _find_named_class(transaction, successors, prototype, predict_word)
                    destination = named_id or destination
            destinations.append(destination)
            if destination is None:
                released_ids.add(prototype.id)
            else:
                transaction.assign_prototype(prototype.id, destination)
    transaction.release_sightings(released_ids)


def _find_named_class(
    transaction: EditTransaction,
    successors: Mapping[int, int],
    prototype: Prototype,
    predict_word: WordPredictor,
) -> int | None:
    """Return the successor of the classes that have the prototype's word, if it is unique."""
    if prototype.clip_vector is None or not (word := predict_word(prototype.clip_vector)):
        return None
    classes = transaction.vocabulary.classes
    matching_ids = {
        successor_id
        for id_, successor_id in successors.items()
        if word in (classes[id_].word, classes[id_].name.casefold())
        and classes[successor_id].state != "removed"
    }
    return matching_ids.pop() if len(matching_ids) == 1 else None


def _read_creations(database: Database) -> dict[int, _Creation]:
    first = select_first_rows(tables.prototypes)
    actor = select(tables.versions.c.actor).where(tables.versions.c.version == first.c.version)
    query = select(first.c.id, first.c.version, actor.scalar_subquery(), first.c.class_id)
    with database.connect() as connection:
        return {id_: _Creation(*values) for id_, *values in connection.execute(query)}
