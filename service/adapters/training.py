"""Train the pending classes once, and publish the result. This module does not import PyTorch."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Protocol

from hsgdet.graph_store.adapters.inputs import ClassInputs, find_pending_ids, read_class_inputs
from hsgdet.graph_store.adapters.publishing import publish_training, withdraw_erased_adapter
from hsgdet.graph_store.adapters.record import ClassTraining, TrainingRecord
from hsgdet.graph_store.adapters.weights import StoredAdapter, read_adapter
from hsgdet.graph_store.catalog.reader import open_catalog_reader
from hsgdet.graph_store.vocabulary.snapshot import Vocabulary
from hsgdet.graph_store.vocabulary.store import VocabularyStore
from hsgdet.model.adapter.samples import AdaptedClass, ClassReport, TrainingSample
from hsgdet.model.adapter.weights import Adapter
from hsgdet.service.adapters.samples import SampleLoader

MAX_ADAPTED_CLASSES = 50
MAX_NEW_CLASSES = 4
"""Of one run, whose amount of work is fixed."""
MAX_LISTED_UNDETECTED = 100
_MAX_DETAIL_LENGTH = 500
_BASELINE_NAMES = {
    "adapter": "the previous adapter",
    "prototypes": "its prototypes",
    "network": "the model",
}


class TrainerResult(Protocol):
    @property
    def adapter(self) -> Adapter | None: ...

    @property
    def reports(self) -> Sequence[ClassReport]: ...


Trainer = Callable[
    [Sequence[AdaptedClass], Sequence[TrainingSample], Adapter | None], TrainerResult
]
"""`train_adapter`, bound to a network. The last argument is the adapter to continue from."""


def train_pending_classes(
    store: VocabularyStore, fingerprint: str, train: Trainer, *, retry_failed: bool = False
) -> None:
    """Wait for any other process's training first. Raises ObsoleteTrainingError.

    A store whose embeddings are not of the weights `fingerprint` is left as it is.
    """
    with store.training_lock():
        while withdraw_erased_adapter(store, vocabulary := store.load_latest()):
            pass
        inputs = read_class_inputs(store, vocabulary)
        pending_ids = find_pending_ids(vocabulary, inputs)
        if retry_failed:
            entries = vocabulary.valid_training.classes
            failed_ids = {entry.class_id for entry in entries if entry.outcome == "failed"}
            pending_ids |= {id_ for id_ in failed_ids & inputs.keys() if inputs[id_].can_train}
        if pending_ids and vocabulary.fingerprint == fingerprint:
            _TrainingRun(store, vocabulary, inputs, pending_ids).run(train)


def record_failure(
    store: VocabularyStore,
    vocabulary: Vocabulary,
    inputs: Mapping[int, ClassInputs],
    error: Exception,
) -> None:
    """Mark the classes of `inputs` as failed. Raises ObsoleteTrainingError."""
    record = vocabulary.valid_training
    if not all(value.can_train for value in inputs.values()):  # it detects a withdrawn class
        record = TrainingRecord(vocabulary.fingerprint)
    detail = f"{type(error).__name__}: {error}".partition("\n")[0][:_MAX_DETAIL_LENGTH]
    detail = detail.encode(errors="replace").decode()
    failed = {id_: value.build_entry(id_, "failed", detail) for id_, value in inputs.items()}
    record = replace(record, classes=tuple((record.classes_by_id | failed).values()))
    publish_training(
        store, vocabulary, record, f"Failed to train {_list_names(vocabulary, inputs)}"
    )


class _TrainingRun:
    """The inputs' digests were read before their samples, so a later change stays pending."""

    def __init__(
        self,
        store: VocabularyStore,
        vocabulary: Vocabulary,
        inputs: Mapping[int, ClassInputs],
        pending_ids: Collection[int],
    ) -> None:
        self._store, self._vocabulary, self._pending_ids = store, vocabulary, set(pending_ids)
        self._inputs = {id_: value for id_, value in inputs.items() if value.can_train}
        withdrawn_ids = self._pending_ids - self._inputs.keys()
        adapted_ids = sorted(vocabulary.adapted_ids - withdrawn_ids)
        new_ids = sorted((self._inputs.keys() & self._pending_ids) - vocabulary.adapted_ids)
        for id_ in new_ids[MAX_NEW_CLASSES:]:  # with no entry, it is pending for the next run
            self._pending_ids.remove(id_)
            del self._inputs[id_]
        self._class_ids = [*adapted_ids, *new_ids[:MAX_NEW_CLASSES]][:MAX_ADAPTED_CLASSES]
        self._has_withdrawn_class = bool(withdrawn_ids)

    def run(self, train: Trainer) -> None:
        store, vocabulary = self._store, self._vocabulary
        with open_catalog_reader(store) as reader:
            loader = SampleLoader(store, reader, vocabulary)
            previous = self._choose_previous(set[str]().union(*loader.keys_by_class.values()))
            known_keys = set(previous.annotation_keys if previous else ())
            for id_, entry in vocabulary.valid_training.classes_by_id.items():
                # What was refused or rolled back must not return, or block, with another class.
                if previous and entry.outcome != "trained" and id_ not in self._pending_ids:
                    loader.drop_new_annotations(id_, known_keys)
            samples = loader.load_samples(set(self._class_ids), known_keys)
        adapter, reports = None, {}
        if self._class_ids and samples:
            words = {vocabulary.seed_ids[word]: word for word in vocabulary.trained_words}
            classes = [
                AdaptedClass(id_, words[id_] if id_ in vocabulary.trained_leaf_ids else None)
                for id_ in self._class_ids
            ]
            result = train(classes, samples, previous and Adapter(previous.weights))
            adapter, reports = result.adapter, {r.class_id: r for r in result.reports}
        stored, record = None, TrainingRecord(vocabulary.fingerprint)
        if adapter:
            keys = set[str]().union(*(loader.keys_by_class[id_] for id_ in adapter.class_ids))
            sources = frozenset(loader.sources).union(previous.sources if previous else ())
            stored = StoredAdapter(adapter.digest, adapter.data, keys, sources)
            trained_ids = tuple(i for i in adapter.class_ids if i in vocabulary.trained_leaf_ids)
            record = TrainingRecord(
                record.fingerprint, adapter.digest, adapter.class_ids, trained_ids
            )
        elif previous and not self._has_withdrawn_class:
            record = vocabulary.valid_training
        entries = self._build_entries(reports, record.adapter_class_ids, is_new=bool(adapter))
        record = replace(record, classes=tuple(entry for _, entry in sorted(entries.items())))
        publish_training(
            store, vocabulary, record, self._summarize(entries), stored, loader.sources
        )

    def _choose_previous(self, current_keys: set[str]) -> StoredAdapter | None:
        """Continuing keeps what an undone annotation taught, so start again if one run suffices."""
        previous = read_adapter(self._store, self._vocabulary.adapter_digest)
        has_imported_class = not self._inputs.keys() >= set(self._class_ids)
        if previous is None or has_imported_class or len(self._class_ids) > MAX_NEW_CLASSES:
            return previous
        is_intact = current_keys.issuperset(previous.annotation_keys)
        return previous if is_intact and not self._has_withdrawn_class else None

    def _build_entries(
        self, reports: Mapping[int, ClassReport], served_ids: Collection[int], *, is_new: bool
    ) -> dict[int, ClassTraining]:
        """A class that gets no entry for its present inputs is pending for the next run.

        Args:
            served_ids: those of a new adapter if `is_new`, and else of the previous one.
        """
        kept_ids = {*served_ids, *self._inputs}
        old_entries = self._vocabulary.valid_training.classes_by_id
        entries = {id_: entry for id_, entry in old_entries.items() if id_ in kept_ids}
        worse_ids = {id_ for id_, report in reports.items() if _scored_worse(report)}
        # If an adapted class got worse, the whole result is lost. The others train again.
        is_blocked = not is_new and any(
            reports[id_].baseline == "adapter" for id_ in worse_ids & self._inputs.keys()
        )
        for id_, inputs in self._inputs.items():
            report, old = reports.get(id_), entries.get(id_)
            is_pending = id_ in self._pending_ids
            is_dropped = id_ in self._vocabulary.adapted_ids and id_ not in served_ids
            if is_new and report and report.is_published:
                missed = sorted(map(str, set(report.missed_keys)))
                entries[id_] = replace(
                    old if old and not is_pending else inputs.build_entry(id_, "trained", None),
                    undetected_count=len(missed),
                    undetected_keys=tuple(missed[:MAX_LISTED_UNDETECTED]),
                )
            elif id_ in worse_ids or (is_pending and not is_blocked):
                entries[id_] = inputs.build_entry(
                    id_, "refused", self._describe_refusal(id_, report)
                )
                if old and id_ in served_ids:
                    entries[id_] = replace(
                        entries[id_],
                        undetected_count=old.undetected_count,
                        undetected_keys=old.undetected_keys,
                    )
            elif is_dropped:
                del entries[id_]
        return entries

    def _describe_refusal(self, class_id: int, report: ClassReport | None) -> str:
        if class_id not in self._class_ids:
            return f"the adapter has its limit of {MAX_ADAPTED_CLASSES} classes"
        if not (report and _scored_worse(report)):
            return "too few of its objects could be trained on; add examples"
        return (
            f"the new adapter scored {report.adapter_score:.2f} on {report.held_back_count} "
            f"held-back examples, and {_BASELINE_NAMES[report.baseline]} "
            f"{report.baseline_score:.2f}; add examples, or correct their boxes"
        )

    def _summarize(self, entries: Mapping[int, ClassTraining]) -> str:
        old_entries = self._vocabulary.valid_training.classes_by_id
        changed = [
            e for id_, e in entries.items() if id_ in self._pending_ids or e.outcome == "refused"
        ]
        changed = [entry for entry in changed if entry != old_entries.get(entry.class_id)]
        ids_by_verb = {
            "Trained": [entry.class_id for entry in changed if entry.outcome == "trained"],
            "Did not improve": [entry.class_id for entry in changed if entry.outcome == "refused"],
            "Stopped adapting": list(self._vocabulary.adapted_ids - entries.keys()),
        }
        return "; ".join(
            f"{verb} {_list_names(self._vocabulary, ids)}"
            for verb, ids in ids_by_verb.items()
            if ids
        )


def _scored_worse(report: ClassReport) -> bool:
    return not report.is_published and (report.adapter_score or 0) < (report.baseline_score or 0)


def _list_names(vocabulary: Vocabulary, class_ids: Collection[int]) -> str:
    return ", ".join(f"'{vocabulary.classes[id_].name}'" for id_ in sorted(class_ids))
