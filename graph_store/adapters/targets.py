"""The classes that an adapter can detect, and those that an example or a review trains."""

from collections.abc import Iterable, Mapping

from hsgdet.graph_store.catalog.decisions import DecisionRules
from hsgdet.graph_store.vocabulary.snapshot import Vocabulary


class TrainingTargets:
    """A target is a trained leaf, or a live added class that is not a subclass of one."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary, self._rules = vocabulary, DecisionRules(vocabulary)

    def find_target(self, class_id: int) -> int | None:
        """Return the target that the class is after merges, or None."""
        resolved_id = self._rules.get_lineage(class_id)[0]
        return resolved_id if self.find_object_target(class_id) == resolved_id else None

    def find_object_target(self, class_id: int | None) -> int | None:
        """As `find_target`, but an object of a subclass is also one of its trained leaf."""
        if class_id is None or class_id not in self._vocabulary.classes:
            return None
        lineage = self._rules.get_lineage(class_id)
        node = self._vocabulary.classes[lineage[0]]
        own_id = node.id if node.is_live and node.origin != "seed" else None
        return next((id_ for id_ in lineage if id_ in self._vocabulary.trained_leaf_ids), own_id)

    def classify_review(
        self, accepted_id: int | None, rejected_ids: Iterable[int], predicted_id: int | None
    ) -> dict[int, bool]:
        """Return, for each target that a review names, whether the object is of that class.

        Args:
            predicted_id: the model's label, or None for an unknown object.
        """
        denied_ids = {
            predicted_id if predicted_id and self._rules.is_within(predicted_id, id_) else id_
            for id_ in rejected_ids
        }
        decisions = dict.fromkeys(filter(None, map(self.find_target, denied_ids)), False)
        if target_id := self.find_object_target(accepted_id):
            decisions[target_id] = True
        return decisions

    def classify_examples(self, prototype_ids: Mapping[int, int | None]) -> dict[int, int]:
        """Return the target of each example that has one, given its prototype's id.

        An example does not train an adopted class, nor one that only the worker put it in.
        """
        vocabulary, targets = self._vocabulary, {}
        for example_id, prototype_id in prototype_ids.items():
            prototype = vocabulary.prototypes.get(prototype_id or 0)
            target_id = prototype and prototype.class_id and self.find_target(prototype.class_id)
            is_added = target_id not in vocabulary.trained_leaf_ids
            if target_id and is_added and vocabulary.classes[target_id].decisions:
                targets[example_id] = target_id
        return targets
