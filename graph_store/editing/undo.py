"""Undo one edit, or roll back to an earlier version."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from sqlalchemy import Row, select

from hsgdet.graph_store.editing.lineage import WordPredictor, reassign_later_prototypes
from hsgdet.graph_store.editing.training import roll_back_training, undo_training
from hsgdet.graph_store.editing.transaction import EditTransaction
from hsgdet.graph_store.sightings.sighting import Placement, SightingState
from hsgdet.graph_store.tables import moves
from hsgdet.graph_store.vocabulary.adoption import detach_seed_class
from hsgdet.graph_store.vocabulary.snapshot import Vocabulary, VocabularyClass
from hsgdet.graph_store.vocabulary.tree import ConflictError, check_cycles

_EDITED_FIELDS = ("name", "word", "named_by", "parent_id", "state", "merged_into")


def undo_edit(
    transaction: EditTransaction, before: Vocabulary, after: Vocabulary, predict_word: WordPredictor
) -> None:
    """Revert the change from `before` to `after`, keeping later changes.

    Raises:
        ConflictError: a value that the edit set has changed again.
    """
    _undo_classes(transaction, before, after)
    for id_, old in before.prototypes.items():
        if (class_id := after.prototypes[id_].class_id) != old.class_id:
            if transaction.vocabulary.prototypes[id_].class_id != class_id:
                raise _build_conflict_error("a merged class")
            transaction.assign_prototype(id_, old.class_id)
    undone_moves = _read_moves(transaction, before.version, after.version)
    for move in undone_moves:
        placement = transaction.placements.get(move.sighting_id)
        if placement and placement.prototype_id == move.to_prototype_id:
            _revert_move(transaction, move)
        elif placement and move.to_prototype_id:
            raise _build_conflict_error("one of its members")
    created_ids = after.prototypes.keys() - before.prototypes.keys()
    created_ids |= {p.id for p in after.live_prototypes} - {p.id for p in before.live_prototypes}
    emptied = _empty_prototypes(transaction, created_ids, undone_moves)
    check_cycles(transaction.vocabulary)
    reassign_later_prototypes(transaction, after.version, emptied, predict_word)
    _protect_unmerged_classes(transaction)
    undo_training(transaction, before, after)


def _empty_prototypes(
    transaction: EditTransaction, prototype_ids: set[int], undone_moves: Sequence[Row]
) -> dict[int, int | None]:
    """Remove the later members of `prototype_ids`, and return the class that receives each's.

    If a prototype was split from a single other one, its members go there. Otherwise they wait.
    """
    origins = defaultdict(set)
    for move in undone_moves:
        origins[move.to_prototype_id].add(move.from_prototype_id)
    targets = {id_: origins[id_].pop() if len(origins[id_]) == 1 else None for id_ in prototype_ids}
    for id_, placement in transaction.placements.items() if targets else ():
        if placement.prototype_id in targets:
            target = targets[placement.prototype_id]
            transaction.set_placement(
                id_, Placement(SightingState.MEMBER, target) if target else Placement()
            )
    prototypes = transaction.vocabulary.prototypes
    return {id_: target and prototypes[target].class_id for id_, target in targets.items()}


def undo_adoption(transaction: EditTransaction, before: Vocabulary, after: Vocabulary) -> None:
    """Give the trained class an id of its own, and make the adopted class an added one again.

    Raises:
        ConflictError: the adoption no longer holds.
    """
    [word] = set(after.trained_words) - set(before.trained_words)
    seed_class, adopted_id = transaction.vocabulary.seed_classes[word], after.seed_ids[word]
    if not seed_class.merged_into or transaction.vocabulary.seed_ids[word] != adopted_id:
        raise _build_conflict_error(f"the trained class '{word}'")
    previous = before.classes[adopted_id]
    transaction.update_class(adopted_id, state=previous.state, word=previous.word)
    transaction.vocabulary = detach_seed_class(transaction.vocabulary, seed_class.id, adopted_id)


def _protect_unmerged_classes(transaction: EditTransaction) -> None:
    """Count a decision on both sides of each reversed merge, so the worker does not repeat it."""
    for old in transaction.before.classes.values():
        if (
            old.merged_into
            and old.origin != "seed"
            and transaction.vocabulary.classes[old.id].is_listed
        ):
            for class_id in (old.id, old.merged_into):
                if not transaction.vocabulary.classes[class_id].decisions:
                    transaction.update_class(class_id, decisions=1)


def _undo_classes(transaction: EditTransaction, before: Vocabulary, after: Vocabulary) -> None:
    for id_, new in after.classes.items():
        old = before.classes.get(id_, replace(new, state="removed", merged_into=None, decisions=0))
        if not old.differs_from(new):
            continue
        current = transaction.vocabulary.classes[id_]
        changed = [name for name in _EDITED_FIELDS if getattr(old, name) != getattr(new, name)]
        if any(getattr(current, name) != getattr(new, name) for name in changed):
            raise _build_conflict_error(f"'{current.name}'")
        # Removing the class would discard later decisions on it.
        if old.state == "removed" != new.state and current.decisions > new.decisions:
            raise _build_conflict_error(f"'{current.name}'")
        decisions = max(0, current.decisions + old.decisions - new.decisions)
        transaction.update_class(
            id_, decisions=decisions, **{name: getattr(old, name) for name in changed}
        )


def roll_back_vocabulary(transaction: EditTransaction, target: Vocabulary) -> None:
    """Restore `target`, keeping trained classes and later members of remaining prototypes."""
    restored = []
    seed_classes = transaction.before.seed_classes.values()
    retained_ids = transaction.before.trained_ids | {c.merged_into for c in seed_classes}
    for id_, current in transaction.before.classes.items():
        old = target.classes.get(id_, replace(current, state="removed", merged_into=None))
        if current.origin == "seed" or id_ in retained_ids:
            old = _roll_back_trained_class(old, current)
        restored.append(replace(old, support=current.support))
    transaction.vocabulary = transaction.vocabulary.with_changes(restored)
    for id_, prototype in target.prototypes.items():
        transaction.assign_prototype(id_, prototype.class_id)
    for move in _read_moves(transaction, target.version, transaction.before.version):
        if move.sighting_id in transaction.placements:
            _revert_move(transaction, move)
    transaction.release_sightings(transaction.before.prototypes.keys() - target.prototypes.keys())
    _protect_unmerged_classes(transaction)
    check_cycles(transaction.vocabulary)
    roll_back_training(transaction, target)


def _roll_back_trained_class(old: VocabularyClass, current: VocabularyClass) -> VocabularyClass:
    """Restore only the name and decisions, and only if the class is listed in both versions."""
    if not (old.is_listed and current.is_listed):
        return current
    return replace(current, name=old.name, named_by=old.named_by, decisions=old.decisions)


def _read_moves(transaction: EditTransaction, after: int, until: int) -> Sequence[Row]:
    """Return the moves of versions in (`after`, `until`], newest first."""
    query = select(moves).where(moves.c.version.between(after + 1, until))
    with transaction.database.connect() as connection:
        return connection.execute(query.order_by(moves.c.version.desc())).all()


def _revert_move(transaction: EditTransaction, move: Row) -> None:
    transaction.set_placement(
        move.sighting_id, Placement(SightingState(move.from_state), move.from_prototype_id)
    )


def _build_conflict_error(subject: str) -> ConflictError:
    return ConflictError(f"{subject} has changed since; undo the later edit first, or roll back")
