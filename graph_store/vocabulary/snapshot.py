"""An immutable snapshot of one vocabulary version."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal

import numpy as np

from hsgdet.graph_store.adapters.record import TrainingRecord
from hsgdet.graph_store.vectors import Vector
from hsgdet.graph_store.vocabulary.box_fit import BoxFit

Origin = Literal["seed", "discovered", "user"]
Actor = Literal["model", "worker", "person"]
ClassState = Literal["suggested", "active", "confirmed", "rejected", "merged", "removed"]


@dataclass(frozen=True)
class VocabularyClass:
    id: int
    name: str
    parent_id: int | None
    origin: Origin
    word: str | None = None
    """The taxonomy or lexicon name. A rename does not change it."""
    state: ClassState = "active"
    merged_into: int | None = None
    named_by: Actor = "worker"
    decisions: int = 0
    """The number of user edits in effect. If nonzero, the worker keeps its name and parent."""
    support: int = 0

    @property
    def is_live(self) -> bool:
        """Whether it is detected."""
        return self.state in ("active", "confirmed")

    @property
    def is_listed(self) -> bool:
        """Whether it is in the tree, and its name is reserved."""
        return self.is_live or self.state == "suggested"

    @property
    def is_confirmed(self) -> bool:
        return self.origin == "seed" or self.state == "confirmed"

    def differs_from(self, other: "VocabularyClass") -> bool:
        """Whether any field other than `support` differs from `other`."""
        return replace(self, support=other.support) != other


@dataclass(frozen=True, eq=False)
class Prototype:
    """The mean of one cluster of sightings (Eq. 10). A class may have several."""

    id: int
    class_id: int | None
    """None for a discarded cluster, which then keeps similar objects out of other classes."""
    vector: Vector | None = None
    """The mean appearance embedding, or None if no sightings remain.

    Its norm is 1, or up to 1.2 for diverse taught examples, which widens the match radius.
    """
    clip_vector: Vector | None = None
    """The mean CLIP embedding of the exemplars that have one."""
    box_fit: BoxFit = field(default_factory=BoxFit)
    text_vector: Vector | None = None
    """The uncentred CLIP text embedding of a class added by name."""


@dataclass(frozen=True)
class Vocabulary:
    version: int = 0
    fingerprint: str = ""
    """The fingerprint of the model that computed the embeddings."""
    classes: Mapping[int, VocabularyClass] = field(default_factory=dict)
    """Includes unlisted classes, whose ids stay reserved."""
    prototypes: Mapping[int, Prototype] = field(default_factory=dict)
    generation: int = 0
    max_reserved_class_id: int = 0
    """The highest class id that a restore discarded. New classes get higher ids."""
    training: TrainingRecord = field(default_factory=TrainingRecord)

    def with_changes(
        self, classes: Iterable[VocabularyClass] = (), prototypes: Iterable[Prototype] = ()
    ) -> "Vocabulary":
        return replace(
            self,
            classes={**self.classes, **{c.id: c for c in classes}},
            prototypes={**self.prototypes, **{p.id: p for p in prototypes}},
        )

    @cached_property
    def listed_classes(self) -> list[VocabularyClass]:
        return [c for _, c in sorted(self.classes.items()) if c.is_listed]

    @cached_property
    def live_classes(self) -> list[VocabularyClass]:
        return [c for c in self.listed_classes if c.is_live]

    @cached_property
    def live_prototypes(self) -> list[Prototype]:
        return [p for _, p in sorted(self.prototypes.items()) if p.vector is not None]

    @cached_property
    def text_prototypes(self) -> list[Prototype]:
        return [p for _, p in sorted(self.prototypes.items()) if p.text_vector is not None]

    @cached_property
    def live_text_prototypes(self) -> tuple[list[Prototype], Vector]:
        """The text prototypes of classes that are detected by prototype, and their vectors."""
        named = [p for p in self.text_prototypes if self._is_detected_by_prototype(p.class_id)]
        return named, np.array([prototype.text_vector for prototype in named])

    @cached_property
    def prototypes_by_trained_ancestor(self) -> Mapping[int, list[Prototype]]:
        """The prototypes of classes detected by prototype, keyed by nearest trained ancestor."""
        by_ancestor = defaultdict(list)
        for prototype in (*self.live_prototypes, *self.text_prototypes):
            if prototype.class_id and self._is_detected_by_prototype(prototype.class_id):
                node = self.classes[prototype.class_id]
                while node.id not in self.trained_ids and node.parent_id:
                    node = self.classes[node.parent_id]
                by_ancestor[node.id].append(prototype)
        return dict(by_ancestor)

    def _is_detected_by_prototype(self, class_id: int | None) -> bool:
        if class_id is None or class_id in self.trained_leaf_ids:
            return False
        return self.classes[class_id].is_live

    @cached_property
    def prototypes_by_class(self) -> Mapping[int | None, list[Prototype]]:
        prototypes = defaultdict(list)
        for prototype in self.live_prototypes:
            prototypes[prototype.class_id].append(prototype)
        return dict(prototypes)

    @cached_property
    def seed_classes(self) -> dict[str, VocabularyClass]:
        """The seed classes in any state, keyed by taxonomy name."""
        return {c.word: c for c in self.classes.values() if c.origin == "seed" and c.word}

    @cached_property
    def seed_ids(self) -> dict[str, int]:
        """The class id for each taxonomy name: the seed class's, or the adopted class's."""
        return {word: self.resolve_merges(c.id).id for word, c in self.seed_classes.items()}

    @cached_property
    def trained_words(self) -> list[str]:
        """The taxonomy names of the model that the store was last opened with."""
        return [word for word, c in self.seed_classes.items() if c.state != "removed"]

    @cached_property
    def trained_ids(self) -> frozenset[int]:
        """The class ids of `trained_words`. An adopted class's origin is not `seed`."""
        return frozenset(self.seed_ids[word] for word in self.trained_words)

    @cached_property
    def trained_leaf_ids(self) -> frozenset[int]:
        """The classes that the network detects itself."""
        return self.trained_ids - {self.seed_classes[w].parent_id for w in self.trained_words}

    @cached_property
    def valid_training(self) -> TrainingRecord:
        """`training`, or an empty record after new weights or the adoption of an adapted class."""
        record = self.training
        trained_ids = self.trained_leaf_ids.intersection(record.adapter_class_ids)
        if record.fingerprint == self.fingerprint and trained_ids == set(record.trained_class_ids):
            return record
        return TrainingRecord(self.fingerprint)

    @cached_property
    def adapted_ids(self) -> frozenset[int]:
        """The live classes that the adapter detects."""
        ids = self.valid_training.adapter_class_ids
        return frozenset(id_ for id_ in ids if self.classes[id_].is_live)

    @property
    def adapter_digest(self) -> str | None:
        """The SHA-256 of the adapter that this version runs, if any."""
        return self.training.adapter_digest if self.adapted_ids else None

    @property
    def adapter_class_ids(self) -> tuple[int, ...]:
        """The class of each of that adapter's channels, before merges and rejections."""
        return self.training.adapter_class_ids if self.adapted_ids else ()

    @property
    def root_id(self) -> int:
        return next(c.id for c in self.listed_classes if c.parent_id is None)

    @property
    def next_class_id(self) -> int:
        return max([self.max_reserved_class_id, *self.classes]) + 1

    @property
    def next_prototype_id(self) -> int:
        return max(self.prototypes, default=0) + 1

    def find_by_name(self, name: str) -> VocabularyClass | None:
        return self._by_name.get(name.casefold())

    @cached_property
    def _by_name(self) -> dict[str, VocabularyClass]:
        return {c.name.casefold(): c for c in reversed(self.listed_classes)}

    def find_deepest_seed_id(self, words: Iterable[str]) -> int:
        """Return the id of the last trained class among `words`, or else the root's."""
        ids = (self.seed_ids[word] for word in words if word in self.seed_ids)
        return [self.root_id, *(id_ for id_ in ids if self.classes[id_].is_live)][-1]

    def resolve_merges(self, class_id: int) -> VocabularyClass:
        """Follow `merged_into` from `class_id`, and return the final class."""
        node = self.classes[class_id]
        return node if node.merged_into is None else self.resolve_merges(node.merged_into)

    def get_path(self, class_id: int) -> list[str]:
        """Return the names from the root to `class_id`, omitting unlisted ancestors."""
        node, names = self.classes[class_id], list[str]()
        while True:
            if node.is_listed or not names:
                names.append(node.name)
            if node.parent_id is None:
                return names[::-1]
            node = self.classes[node.parent_id]

    def compute_clip_mean(self, class_id: int) -> Vector | None:
        prototypes = self.prototypes_by_class.get(class_id, [])
        clip_vectors = [p.clip_vector for p in prototypes if p.clip_vector is not None]
        return np.mean(clip_vectors, axis=0) if clip_vectors else None

    def compute_cosines(self, vectors: Vector) -> Vector:
        """Return the cosines of `vectors` to `live_prototypes`, which must not be empty."""
        return vectors @ self._prototype_matrix.T

    def find_nearest_prototypes(self, vectors: Vector) -> list[tuple[Prototype, float]]:
        """Each vector's closest prototype and its cosine.

        A trained leaf's prototype is returned with `class_id=None`: the network detects that
        class, so the prototype only keeps similar objects out of other classes.
        """
        cosines = self.compute_cosines(vectors)
        return [
            (self._matching_prototypes[i], float(row[i]))
            for row, i in zip(cosines, cosines.argmax(axis=1), strict=True)
        ]

    @cached_property
    def _matching_prototypes(self) -> list[Prototype]:
        return [
            replace(p, class_id=None) if p.class_id in self.trained_leaf_ids else p
            for p in self.live_prototypes
        ]

    @cached_property
    def _prototype_matrix(self) -> Vector:
        return np.array([prototype.vector for prototype in self.live_prototypes])
