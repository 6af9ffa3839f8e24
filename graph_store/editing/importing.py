"""Add an export's classes, exemplars and adapter to a vocabulary."""

import hashlib
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

import numpy as np

from hsgdet.graph_store.adapters.inputs import ClassInputs
from hsgdet.graph_store.adapters.record import TrainingRecord
from hsgdet.graph_store.adapters.weights import AdapterSource, StoredAdapter
from hsgdet.graph_store.editing.counterparts import CounterpartFinder, is_cluster_assigned
from hsgdet.graph_store.editing.export import VocabularyExport
from hsgdet.graph_store.editing.transaction import EditTransaction
from hsgdet.graph_store.vocabulary.snapshot import Vocabulary, VocabularyClass
from hsgdet.graph_store.vocabulary.tree import clean_name, list_ancestors

AdapterRenumberer = Callable[[bytes, Sequence[int]], bytes]
"""Gives the channels of an adapter's weights other class ids."""


def import_vocabulary(
    transaction: EditTransaction,
    export: VocabularyExport,
    lexicon_words: Collection[str],
    renumber_adapter: AdapterRenumberer | None,
) -> None:
    """Add the content of `export` that the store lacks, keeping the store's user decisions."""
    ids = _import_classes(transaction, export, lexicon_words)
    for cluster in export.groups:
        if is_cluster_assigned(transaction, cluster):
            continue
        for index, sighting in enumerate(cluster.exemplars):
            parent_id = ids.get(sighting.parent_id, transaction.before.root_id)
            transaction.add_sighting(
                sighting.model_copy(update={"parent_id": parent_id}),
                cluster.training_crops.get(index),
            )
        node = (
            transaction.vocabulary.resolve_merges(ids[cluster.class_id])
            if cluster.class_id
            else None
        )
        class_id = node.id if node and node.origin != "seed" else None
        prototype_id = transaction.add_prototype(class_id, (s.id for s in cluster.exemplars))
        transaction.unstored_counts[prototype_id] = cluster.other_members
    for text in export.texts:
        node = transaction.vocabulary.resolve_merges(ids[text.class_id])
        if ids[text.class_id] not in transaction.before.classes and node.origin != "seed":
            transaction.add_text_prototype(node.id, np.array(text.vector, dtype=np.float32))
    if renumber_adapter:
        _import_adapter(transaction, export, ids, renumber_adapter)


def _import_adapter(
    transaction: EditTransaction,
    export: VocabularyExport,
    ids: dict[int, int],
    renumber_adapter: AdapterRenumberer,
) -> None:
    """One adapter serves all classes, so a store that has its own trains the imported examples."""
    vocabulary, adapter = transaction.vocabulary, export.adapter
    if not adapter or transaction.before.adapter_digest:
        return
    class_ids = tuple(ids[id_] for id_ in adapter.class_ids)
    trained_ids = tuple(id_ for id_ in class_ids if id_ in vocabulary.trained_leaf_ids)
    exported_leaf_ids = Vocabulary().with_changes(export.classes).trained_leaf_ids
    if len(set(class_ids)) < len(class_ids) or trained_ids != tuple(
        ids[id_] for id_ in adapter.class_ids if id_ in exported_leaf_ids
    ):
        return
    entries = []
    for id_ in adapter.class_ids:
        is_current = id_ in adapter.current_class_ids and id_ not in exported_leaf_ids
        clusters = (group for group in export.groups if group.class_id == id_ and is_current)
        example_ids = [s.id for group in clusters for s in group.exemplars if s.found_size]
        entries.append(ClassInputs(example_ids=example_ids).build_entry(ids[id_], "trained", None))
    weights = renumber_adapter(adapter.weights, class_ids)
    digest = hashlib.sha256(weights).hexdigest()
    record = TrainingRecord(export.fingerprint, digest, class_ids, trained_ids, tuple(entries))
    if (imported := replace(vocabulary, training=record)).adapter_digest:
        sources = frozenset(map(AdapterSource, adapter.sources))
        transaction.vocabulary = imported
        transaction.new_adapter = StoredAdapter(digest, weights, (), sources)


def _import_classes(
    transaction: EditTransaction, export: VocabularyExport, lexicon_words: Collection[str]
) -> dict[int, int]:
    """Return a map from exported id to store id. Ids above all issued ones are preserved."""
    local, ids, new_classes = transaction.before, {}, list[VocabularyClass]()
    next_free_id = max([local.next_class_id, *(c.id + 1 for c in export.classes)])
    finder = CounterpartFinder(transaction, export, lexicon_words)
    imported = Vocabulary().with_changes(export.classes)
    for node in export.classes:
        name = clean_name(node.name)
        if node.origin == "seed":
            lineage = [*reversed(list_ancestors(imported, node)), node]
            ids[node.id] = local.find_deepest_seed_id(c.word or "" for c in lineage)
            local_class = local.classes[ids[node.id]]
            if local_class.word == node.word and node.named_by == "person" != local_class.named_by:
                transaction.update_class(
                    local_class.id, name=name, named_by="person", decisions=node.decisions
                )
        elif counterpart := finder.find_counterpart(replace(node, name=name)):
            ids[node.id] = counterpart.id
            is_unedited = counterpart.is_listed and not counterpart.decisions
            is_new_name = not (
                finder.has_had_name(counterpart.id, name)
                or transaction.vocabulary.find_by_name(name)
            )
            if is_unedited and is_new_name and node.named_by == "person":
                transaction.update_class(
                    counterpart.id, name=name, named_by="person", decisions=node.decisions
                )
        else:
            ids[node.id] = (
                node.id if node.id >= local.next_class_id else next_free_id + len(new_classes)
            )
            new_classes.append(replace(node, name=name))
    transaction.vocabulary = transaction.vocabulary.with_changes(
        replace(
            node,
            id=ids[node.id],
            parent_id=ids.get(node.parent_id or 0),
            merged_into=ids.get(node.merged_into or 0),
            support=0,
        )
        for node in new_classes
    )
    return ids
