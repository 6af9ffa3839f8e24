"""What a review implies about a label, given the vocabulary's tree and merges."""

import numpy as np

from hsgdet.graph_store.catalog.reviews import Review
from hsgdet.graph_store.vocabulary.snapshot import Vocabulary

KNOWN, DISCOVERED, UNKNOWN = range(3)
"""The values of `catalog_detections.status`."""


class DecisionRules:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary, self._root_id = vocabulary, vocabulary.root_id
        self._lineages: dict[int, list[int]] = {}

    def get_lineage(self, class_id: int) -> list[int]:
        """Return the ids from the class up to the root, after merges."""
        if (class_id := int(class_id)) not in self._lineages:
            if class_id in self._vocabulary.classes:
                node = self._vocabulary.resolve_merges(class_id)
                lineage = [node.id, *(self.get_lineage(node.parent_id) if node.parent_id else ())]
            else:  # it is newer than this version
                lineage = [class_id, self._root_id]
            self._lineages[class_id] = lineage
        return self._lineages[class_id]

    def is_within(self, class_id: int, ancestor_id: int) -> bool:
        """Whether the class is `ancestor_id` or one of its descendants."""
        return self.get_lineage(ancestor_id)[0] in self.get_lineage(class_id)

    def get_claimed_class_id(self, detection: np.void) -> int:
        """An unknown detection claims only that there is an object: the root class."""
        return self._root_id if detection["status"] == UNKNOWN else int(detection["class_id"])

    def accepts_class(self, review: Review, class_id: int) -> bool:
        accepted_id = review.accepted_class_id
        return accepted_id is not None and self.is_within(accepted_id, class_id)

    def rejects_class(self, review: Review, class_id: int) -> bool:
        """Whether the class, or an ancestor, is rejected. False for the class id 0."""
        return bool(class_id) and any(
            self.is_within(class_id, id_) for id_ in review.rejected_class_ids
        )

    def rejects(self, review: Review, detection: np.void) -> bool:
        return self.rejects_class(review, self.get_claimed_class_id(detection))

    def get_class_decision(self, review: Review, class_id: int) -> bool | None:
        """Return whether the object is of that class, or None if the review does not say."""
        if self.accepts_class(review, class_id):
            return True
        accepted_id = review.accepted_class_id
        is_excluded = accepted_id is not None and not self.is_within(class_id, accepted_id)
        return False if is_excluded or self.rejects_class(review, class_id) else None

    def choose_label(self, review: Review, detection: np.void) -> tuple[int, int, int]:
        """Return the status, class id and subclass id of an accepted object.

        The model's label, in `detection`, is kept if it only refines the accepted class.
        """
        assert review.accepted_class_id
        vocabulary, lineage = self._vocabulary, self.get_lineage(review.accepted_class_id)
        claimed_id, subclass_id = self.get_claimed_class_id(detection), detection["subclass_id"]
        if self.is_within(claimed_id, lineage[0]) and not self.rejects(review, detection):
            subclass_id = 0 if self.rejects_class(review, subclass_id) else subclass_id
            return detection["status"], detection["class_id"], subclass_id
        if lineage[0] == self._root_id:
            return UNKNOWN, self._root_id, 0
        for ancestor_id in lineage[1:]:
            if ancestor_id in vocabulary.trained_leaf_ids:
                return KNOWN, ancestor_id, review.accepted_class_id
        node = vocabulary.classes.get(lineage[0])
        is_known = lineage[0] in vocabulary.trained_ids or (node and node.origin == "seed")
        return KNOWN if is_known else DISCOVERED, review.accepted_class_id, 0
