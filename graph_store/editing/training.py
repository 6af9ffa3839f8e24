"""Return to an earlier adapter in an undo or a rollback."""

from dataclasses import replace

from hsgdet.graph_store.adapters.inputs import (
    ClassInputs,
    find_pending_ids,
    read_class_inputs,
)
from hsgdet.graph_store.adapters.record import ClassTraining, TrainingRecord
from hsgdet.graph_store.adapters.targets import TrainingTargets
from hsgdet.graph_store.adapters.weights import has_adapter
from hsgdet.graph_store.editing.transaction import EditTransaction
from hsgdet.graph_store.vocabulary.snapshot import Vocabulary


def undo_training(transaction: EditTransaction, before: Vocabulary, after: Vocabulary) -> None:
    """Restore the adapter of `before` if it fits what remains. Otherwise, training follows.

    Args:
        transaction: it holds the reverted classes and placements.
    """
    current = transaction.vocabulary
    if before.training == current.training:
        return
    restored = replace(current, training=_get_servable_record(transaction, before))
    if after.training != current.training:
        old_targets = TrainingTargets(transaction.before).classify_examples(
            transaction.stored_example_prototype_ids
        )
        examples = transaction.get_example_prototype_ids()
        if old_targets == TrainingTargets(current).classify_examples(examples):
            return
        inputs = _read_inputs(transaction)
        pending_ids = find_pending_ids(restored, inputs)
        if pending_ids and not pending_ids < find_pending_ids(current, inputs):
            return
    transaction.vocabulary = restored


def roll_back_training(transaction: EditTransaction, target: Vocabulary) -> None:
    """Restore the adapter of `target`.

    Reviews are not rolled back. They are recorded as taken in, or they would train it again.
    """
    record = _get_servable_record(transaction, target)
    transaction.vocabulary = restored = replace(transaction.vocabulary, training=record)
    if record != target.training or target.fingerprint != restored.fingerprint:
        return
    entries = restored.valid_training.classes_by_id
    if marked := {
        id_: _mark_reviews(id_, entries.get(id_), inputs)
        for id_, inputs in _read_inputs(transaction).items()
        if inputs.can_train and inputs.reviews_digest
    }:
        record = replace(restored.valid_training, classes=tuple((entries | marked).values()))
        transaction.vocabulary = replace(restored, training=record)


def _mark_reviews(class_id: int, entry: ClassTraining | None, inputs: ClassInputs) -> ClassTraining:
    entry = entry or ClassTraining(class_id, "", "", "rolled_back")
    if entry.reviews_digest == inputs.reviews_digest:
        return entry
    return replace(
        entry,
        reviews_digest=inputs.reviews_digest,
        outcome="rolled_back",
        detail="a rollback withdrew what its reviews trained; another review trains it again",
    )


def _read_inputs(transaction: EditTransaction) -> dict[int, ClassInputs]:
    examples = transaction.get_example_prototype_ids()
    return read_class_inputs(transaction.database, transaction.vocabulary, None, examples)


def _get_servable_record(transaction: EditTransaction, earlier: Vocabulary) -> TrainingRecord:
    """With its adapter expired or erased, the record is empty, and every class is pending."""
    digest = earlier.training.adapter_digest
    is_missing = digest is not None and not has_adapter(transaction.database, digest)
    return TrainingRecord() if is_missing else earlier.training
