"""Find the store's class that an imported class corresponds to, whatever was edited since."""

from collections import Counter, defaultdict
from collections.abc import Collection

import numpy as np

from hsgdet.graph_store.editing.export import ExportedCluster, VocabularyExport
from hsgdet.graph_store.editing.transaction import EditTransaction
from hsgdet.graph_store.sightings.sighting import Placement
from hsgdet.graph_store.vocabulary.adoption import matches_word
from hsgdet.graph_store.vocabulary.history import read_name_history
from hsgdet.graph_store.vocabulary.snapshot import VocabularyClass

_TEXT_VECTOR_TOLERANCE = 1e-3


def is_cluster_assigned(transaction: EditTransaction, cluster: ExportedCluster) -> bool:
    """Whether any exemplar of `cluster` belongs to one of the store's prototypes."""
    placements = (transaction.placements.get(s.id, Placement()) for s in cluster.exemplars)
    return any(placement.prototype_id for placement in placements)


class CounterpartFinder:
    def __init__(
        self, transaction: EditTransaction, export: VocabularyExport, lexicon_words: Collection[str]
    ) -> None:
        self._vocabulary = vocabulary = transaction.before
        self._lexicon_words = lexicon_words
        self._unlisted = {
            (c.name, c.state): c for c in vocabulary.classes.values() if not c.is_listed
        }
        self._name_history = read_name_history(transaction.database)
        # By exported class: the store's class of each exemplar and text vector, or None.
        self._owners: dict[int | None, Counter[int | None]] = defaultdict(Counter)
        self._ids_with_new_content: set[int | None] = set()
        for cluster in export.groups:
            owner_ids = (transaction.get_sighting_class_id(s.id) for s in cluster.exemplars)
            self._owners[cluster.class_id].update(owner_ids)
            if not is_cluster_assigned(transaction, cluster):
                self._ids_with_new_content.add(cluster.class_id)
        texts = [
            prototype
            for prototype in vocabulary.text_prototypes
            if vocabulary.classes[prototype.class_id or 0].state != "removed"
        ]
        text_vectors = np.array([prototype.text_vector for prototype in texts])
        for text in export.texts:
            distances = np.abs(text_vectors - text.vector).max(axis=1) if texts else np.empty(0)
            indices = np.flatnonzero(distances < _TEXT_VECTOR_TOLERANCE)
            self._owners[text.class_id].update(texts[index].class_id for index in indices)
            if not len(indices):
                self._ids_with_new_content.add(text.class_id)

    def has_had_name(self, class_id: int, name: str) -> bool:
        return class_id in self._name_history.get(name.casefold(), {})

    def find_counterpart(self, node: VocabularyClass) -> VocabularyClass | None:
        """Match by content and a present or former name, then by name, then by either alone."""
        classes, owner_counts = self._vocabulary.classes, self._owners[node.id]
        owners = [
            classes[id_]
            for id_, _ in owner_counts.most_common()
            # A rejected class's clusters must not become examples of a class nobody has reviewed.
            if id_ and (node.is_listed or classes[id_].decisions)
        ]
        if owner := next((c for c in owners if self.has_had_name(c.id, node.name)), None):
            return owner
        if same_name_class := self._find_by_present_name(node):
            return same_name_class
        has_new_content = node.id in self._ids_with_new_content
        if owners and (
            not has_new_content or 2 * owner_counts[owners[0].id] > owner_counts.total()
        ):
            return owners[0]
        # New content under a former name is another class, unless an import gave that name.
        candidates = (
            classes[id_]
            for id_, was_imported in self._name_history.get(node.name.casefold(), {}).items()
            if was_imported or not has_new_content
        )
        return next(
            (c for c in candidates if c.decisions and c.origin != "seed" and c.state != "removed"),
            None,
        )

    def _find_by_present_name(self, node: VocabularyClass) -> VocabularyClass | None:
        """A seed leaf with no decision is not returned: `node` is imported whole, then adopted."""
        if not node.is_listed:
            return self._unlisted.get((node.name, node.state))
        vocabulary = self._vocabulary
        leaves = (
            vocabulary.classes[vocabulary.seed_ids[word]]
            for word in vocabulary.trained_words
            if vocabulary.seed_ids[word] in vocabulary.trained_leaf_ids
            and matches_word(node, word, self._lexicon_words)
        )
        counterpart = vocabulary.find_by_name(node.name) or next(leaves, None)
        if counterpart and counterpart.origin == "seed" and not counterpart.decisions:
            return None if counterpart.id in vocabulary.trained_leaf_ids else counterpart
        return counterpart
