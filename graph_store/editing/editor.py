"""User edits of the vocabulary, for the API and the CLI. Each commits one version."""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

from sqlalchemy import Connection

from hsgdet.graph_store.adapters.examples import TrainingCrop
from hsgdet.graph_store.buffer import Buffer
from hsgdet.graph_store.editing.export import VocabularyExport
from hsgdet.graph_store.editing.importing import AdapterRenumberer, import_vocabulary
from hsgdet.graph_store.editing.lineage import WordPredictor
from hsgdet.graph_store.editing.purge import SourcePurge, truncate_write_ahead_log
from hsgdet.graph_store.editing.transaction import EditTransaction
from hsgdet.graph_store.editing.undo import roll_back_vocabulary, undo_adoption, undo_edit
from hsgdet.graph_store.sightings.sighting import (
    Placement,
    Projection,
    Sighting,
    SightingState,
    compute_prototype,
)
from hsgdet.graph_store.vectors import Vector
from hsgdet.graph_store.vocabulary.adoption import (
    adopt_restored_classes,
    find_trained_leaf,
    preserve_trained_classes,
)
from hsgdet.graph_store.vocabulary.history import Action, CommitInfo, read_change
from hsgdet.graph_store.vocabulary.snapshot import Prototype, Vocabulary, VocabularyClass
from hsgdet.graph_store.vocabulary.store import StaleWriteError, VocabularyStore
from hsgdet.graph_store.vocabulary.tree import (
    ConflictError,
    EditError,
    build_trained_class_error,
    check_cycles,
    choose_free_name,
    clean_name,
    get_class,
    merge_classes,
)

_TAUGHT_PROTOTYPE_MIN_SIMILARITY = 0.35
_RESTORING_ACTIONS = ("confirm", "undo", "rollback", "import")


@dataclass(frozen=True)
class EditResult:
    version: int
    summary: str
    subject: VocabularyClass | None
    """The class that was created or changed."""
    changed: bool = True


@dataclass(frozen=True)
class _EditPlan:
    action: Action
    summary: str
    subjects: Sequence[int] = ()
    """Ids of the classes whose `decisions` count the edit increments."""
    undoes: int | None = None
    write: Callable[[Connection], None] | None = None


@dataclass(frozen=True)
class VocabularyEditor:
    """On failure, every method raises EditError or a subclass, and leaves the store unchanged."""

    store: VocabularyStore
    projection: Projection
    predict_word: WordPredictor
    base_version: int | None = None
    """The version that the user read. Editing a class changed since then raises ConflictError."""
    cached_vocabulary: Vocabulary | None = None
    """A loaded version, so that only later changes are read from the store."""
    lexicon_words: Collection[str] = ()
    """For matching a restored or imported class to a trained one."""
    renumber_adapter: AdapterRenumberer | None = None
    """With None, an import leaves out the file's adapter."""

    def edit_class(
        self, class_id: int, name: str | None = None, parent_id: int | None = None
    ) -> EditResult:
        """Rename the class to `name`, move it under `parent_id`, or both."""

        def build_plan(transaction: EditTransaction) -> _EditPlan:
            node, summaries = transaction.get_listed_class(class_id), []
            if name is not None:
                transaction.update_class(class_id, name=clean_name(name), named_by="person")
                summaries.append(f"renamed '{node.name}' to '{clean_name(name)}'")
            if parent_id is not None:
                transaction.update_class(
                    _get_untrained_class(transaction, class_id, "moved").id, parent_id=parent_id
                )
                summaries.append(
                    f"moved '{node.name}' under '{transaction.get_listed_class(parent_id).name}'"
                )
            if not summaries:
                raise EditError("give a name, a parent_id, or both")
            summary = " and ".join(summaries)
            return _EditPlan("edit", summary[0].upper() + summary[1:], [class_id])

        return self._apply_plan(build_plan)

    def confirm_class(self, class_id: int) -> EditResult:
        """Confirm a class. A rejected class is restored, and renamed if its name is taken."""

        def build_plan(transaction: EditTransaction) -> _EditPlan:
            if get_class(transaction.vocabulary, class_id).state == "rejected":
                return self._restore_class(transaction, class_id)
            node = _get_added_class(transaction, class_id, "confirmed again")
            transaction.update_class(class_id, state="confirmed")
            return _EditPlan("confirm", f"Confirmed '{node.name}'", [class_id])

        return self._apply_plan(build_plan)

    def reject_class(self, class_id: int) -> EditResult:
        """Reject a class. Its prototypes are kept, so similar objects form no new class."""

        def build_plan(transaction: EditTransaction) -> _EditPlan:
            node = _get_untrained_class(transaction, class_id, "deleted")
            transaction.update_class(class_id, state="rejected")
            return _EditPlan("reject", f"Rejected '{node.name}'", [class_id])

        return self._apply_plan(build_plan)

    def merge_class(self, class_id: int, into: int) -> EditResult:
        def build_plan(transaction: EditTransaction) -> _EditPlan:
            source = _get_untrained_class(transaction, class_id, "merged")
            target = _get_added_class(transaction, into, "merged")
            if source is target:
                raise EditError("a class cannot be merged into itself")
            transaction.vocabulary = merge_classes(transaction.vocabulary, source, target)
            return _EditPlan(
                "merge", f"Merged '{source.name}' into '{target.name}'", [into, class_id]
            )

        return self._apply_plan(build_plan)

    def split_class(self, class_id: int, members: Collection[int], name: str) -> EditResult:
        def build_plan(transaction: EditTransaction) -> _EditPlan:
            node = _get_added_class(transaction, class_id, "split")
            member_ids_by_prototype = _group_by_prototype(transaction, node, members)
            new_id = transaction.add_class(
                clean_name(name), node.parent_id or transaction.before.root_id
            )
            for ids in member_ids_by_prototype:
                transaction.add_prototype(new_id, ids)
            summary = f"Split '{clean_name(name)}' from '{node.name}'"
            return _EditPlan("split", summary, [new_id, class_id])

        return self._apply_plan(build_plan)

    def eject_members(self, class_id: int, members: Collection[int]) -> EditResult:
        """Move each of `members` to a classless prototype, so it no longer matches the class."""

        def build_plan(transaction: EditTransaction) -> _EditPlan:
            node = _get_added_class(transaction, class_id, "changed")
            ids = [
                id_
                for member_ids in _group_by_prototype(transaction, node, members)
                for id_ in member_ids
            ]
            for id_ in ids:
                transaction.add_prototype(None, [id_])
            return _EditPlan("eject", f"Ejected {len(ids)} from '{node.name}'", [class_id])

        return self._apply_plan(build_plan)

    def find_trained_class_result(self, name: str) -> EditResult | None:
        """Return the result of adding or teaching `name` if it is a trained leaf: no change."""
        vocabulary = self.store.load_latest(self.cached_vocabulary)
        if node := find_trained_leaf(vocabulary, clean_name(name)):
            summary = f"'{node.name}' is a trained class, and is detected already; nothing changed"
            return EditResult(vocabulary.version, summary, node, changed=False)
        return None

    def add_text_class(self, name: str, parent_id: int, text_vector: Vector) -> EditResult:
        """Create a class whose only prototype is the text embedding `text_vector`."""

        def build_plan(transaction: EditTransaction) -> _EditPlan:
            if existing := transaction.vocabulary.find_by_name(clean_name(name)):
                raise ConflictError(f"class {existing.id} is called '{existing.name}' already")
            class_id = transaction.add_class(
                clean_name(name), transaction.get_listed_class(parent_id).id
            )
            transaction.add_text_prototype(class_id, text_vector)
            return _EditPlan("add", f"Added '{clean_name(name)}' by name", [class_id])

        return self._apply_plan(build_plan)

    def teach_class(
        self,
        name: str,
        parent_id: int,
        examples: Sequence[Sighting],
        fingerprint: str,
        crops: Mapping[int, TrainingCrop] | None = None,
    ) -> EditResult:
        """Add `examples` to the class named `name`, creating it if necessary.

        Args:
            crops: by example id. An example with none trains from its context crop.
        """

        def build_plan(transaction: EditTransaction) -> _EditPlan:
            _check_fingerprint(transaction, fingerprint)
            if existing := transaction.vocabulary.find_by_name(clean_name(name)):
                class_id = _get_added_class(transaction, existing.id, "taught").id
                transaction.update_class(class_id, state="confirmed")
            else:
                class_id = transaction.add_class(
                    clean_name(name), transaction.get_listed_class(parent_id).id
                )
            for example in examples:
                transaction.add_sighting(example, (crops or {}).get(example.id))
            if new_examples := [
                s for s in examples if transaction.get_sighting_class_id(s.id) != class_id
            ]:
                self._add_examples(transaction, class_id, new_examples)
            return _EditPlan(
                "teach", f"Taught '{clean_name(name)}' from {len(examples)}", [class_id]
            )

        return self._apply_plan(build_plan)

    def undo_version(self, version: int) -> EditResult:
        after = self.store.load_version(version)
        change = read_change(self.store, version)
        if not change.is_undoable:
            raise EditError(
                f"version {version} has action '{change.action}'; only a merge, an adoption, "
                "or a person's edit other than a purge can be undone"
            )
        before = self.store.load_version(version - 1)

        def build_plan(transaction: EditTransaction) -> _EditPlan:
            if change.action == "adopt":
                undo_adoption(transaction, before, after)
            else:
                undo_edit(transaction, before, after, self.predict_word)
            return _EditPlan("undo", f"Undid version {version}", undoes=version)

        return self._apply_plan(build_plan)

    def roll_back(self, version: int) -> EditResult:
        target_vocabulary = self.store.load_version(version)

        def build_plan(transaction: EditTransaction) -> _EditPlan:
            roll_back_vocabulary(transaction, target_vocabulary)
            return _EditPlan("rollback", f"Rolled back to version {version}")

        return self._apply_plan(build_plan)

    def import_classes(self, export: VocabularyExport) -> EditResult:
        def build_plan(transaction: EditTransaction) -> _EditPlan:
            _check_fingerprint(transaction, export.fingerprint)
            import_vocabulary(transaction, export, self.lexicon_words, self.renumber_adapter)
            added = len(transaction.vocabulary.listed_classes) - len(
                transaction.before.listed_classes
            )
            return _EditPlan("import", f"Imported a vocabulary; new classes: {added}")

        return self._apply_plan(build_plan)

    def purge_source(self, source: str, buffer: Buffer) -> EditResult:
        """If `buffer` is unreachable, its error is raised after the store has been purged."""

        def build_plan(transaction: EditTransaction) -> _EditPlan:
            purge = SourcePurge(transaction, source)
            transaction.finalize(self.projection)
            purge.remove_emptied_classes()
            summary = f"Purged source {source[:12]}; sightings erased: {len(purge.sighting_ids)}"
            return _EditPlan("purge", summary, write=purge.write_changes)

        result = self._apply_plan(build_plan)
        try:
            buffer.remove_source(source, read_change(self.store, result.version).created_at)
        finally:
            truncate_write_ahead_log(self.store)
        return result

    def _restore_class(self, transaction: EditTransaction, class_id: int) -> _EditPlan:
        transaction.update_class(class_id, state="confirmed")
        # A trained class of the same name is adopted, which frees the name.
        adopted = adopt_restored_classes(
            transaction.before, transaction.vocabulary, self.lexicon_words
        )
        node = adopted.classes[class_id]
        if (name := choose_free_name(adopted, node, "restored")) == node.name:
            return _EditPlan("confirm", f"Confirmed '{name}'", [class_id])
        transaction.update_class(class_id, name=name)
        summary = f"Restored '{node.name}' as '{name}', since its name is taken"
        return _EditPlan("confirm", summary, [class_id])

    def _add_examples(
        self, transaction: EditTransaction, class_id: int, examples: list[Sighting]
    ) -> None:
        """Add `examples` to a similar prototype if there is one: a mean matches more reliably."""
        vector = compute_prototype(Prototype(0, None), examples, self.projection).vector
        prototypes = transaction.vocabulary.prototypes_by_class.get(class_id, [])
        similarities = [(float(p.vector @ vector), p.id) for p in prototypes]  # type: ignore[operator]
        cosine, prototype_id = max(similarities, default=(0, None))
        if (
            cosine > _TAUGHT_PROTOTYPE_MIN_SIMILARITY
            and transaction.vocabulary.classes[class_id].origin == "user"
        ):
            for example in examples:
                transaction.set_placement(
                    example.id, Placement(SightingState.EXEMPLAR, prototype_id)
                )
        else:
            transaction.add_prototype(class_id, (example.id for example in examples))

    def _apply_plan(self, build_plan: Callable[[EditTransaction], _EditPlan]) -> EditResult:
        with self.store.write_lock():
            while True:
                with suppress(StaleWriteError):  # a concurrent mode change or restore
                    return self._try_commit(build_plan)

    def _try_commit(self, build_plan: Callable[[EditTransaction], _EditPlan]) -> EditResult:
        head = self.store.read_head()
        before = self.store.load_vocabulary(head, self.cached_vocabulary)
        transaction = EditTransaction(self.store, before)
        plan = build_plan(transaction)
        if plan.action in _RESTORING_ACTIONS:
            check_cycles(transaction.vocabulary)
            adopted = adopt_restored_classes(before, transaction.vocabulary, self.lexicon_words)
            transaction.vocabulary = preserve_trained_classes(adopted)
        self._check_base_version(transaction, plan.subjects)
        subject = plan.subjects[0] if plan.subjects else 0
        if transaction.is_empty and not plan.write:
            return EditResult(head.version, "Nothing changed", before.classes.get(subject), False)
        for id_ in plan.subjects:
            transaction.update_class(
                id_, decisions=transaction.vocabulary.classes[id_].decisions + 1
            )
        transaction.finalize(self.projection)
        commit_info, after = (
            CommitInfo("person", plan.action, plan.summary, plan.undoes),
            transaction.vocabulary,
        )
        head = self.store.commit(
            head, before, after, commit_info, plan.write or transaction.write_changes
        )
        return EditResult(head.version, plan.summary, after.classes.get(subject))

    def _check_base_version(self, transaction: EditTransaction, class_ids: Sequence[int]) -> None:
        if self.base_version in (None, transaction.before.version):
            return
        base = self.store.load_version(self.base_version or 0)
        for current in (
            transaction.before.classes[id_]
            for id_ in class_ids
            if id_ in transaction.before.classes
        ):
            if current.id not in base.classes or current.differs_from(base.classes[current.id]):
                raise ConflictError(
                    f"'{current.name}' changed after version {base.version}; reload"
                )


def _get_added_class(transaction: EditTransaction, class_id: int, verb: str) -> VocabularyClass:
    node = transaction.get_listed_class(class_id)
    if node.origin == "seed":
        raise build_trained_class_error(node, verb)
    return node


def _get_untrained_class(transaction: EditTransaction, class_id: int, verb: str) -> VocabularyClass:
    """Unlike `_get_added_class`, it also refuses an adopted class."""
    node = transaction.get_listed_class(class_id)
    if node.id in transaction.vocabulary.trained_ids:
        raise build_trained_class_error(node, verb)
    return node


def _group_by_prototype(
    transaction: EditTransaction, node: VocabularyClass, ids: Collection[int]
) -> list[list[int]]:
    member_ids_by_prototype = defaultdict(list)
    for id_ in dict.fromkeys(ids):
        if transaction.get_sighting_class_id(id_) != node.id:
            raise ConflictError(f"{id_} is not a member of '{node.name}'")
        member_ids_by_prototype[transaction.placements[id_].prototype_id].append(id_)
    return list(member_ids_by_prototype.values())


def _check_fingerprint(transaction: EditTransaction, fingerprint: str) -> None:
    if transaction.before.fingerprint != fingerprint:
        raise ConflictError(
            "the store's embeddings are from other weights; wait for the worker to re-embed them"
        )
