"""An uncommitted edit of classes and placements, from which prototypes are recomputed."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from dataclasses import replace
from functools import cached_property
from typing import Any

from sqlalchemy import Connection

from hsgdet.graph_store import tables
from hsgdet.graph_store.adapters.examples import (
    ExampleValues,
    TrainingCrop,
    read_example_prototype_ids,
    write_examples,
)
from hsgdet.graph_store.adapters.weights import StoredAdapter, insert_adapter
from hsgdet.graph_store.counters import increment_counters, read_counters
from hsgdet.graph_store.database import Database
from hsgdet.graph_store.sightings.queries import (
    count_by_prototype,
    read_placements,
    read_sightings,
    write_sightings,
)
from hsgdet.graph_store.sightings.sighting import (
    Placement,
    Projection,
    Sighting,
    SightingState,
    compute_prototype,
)
from hsgdet.graph_store.vectors import Vector
from hsgdet.graph_store.vocabulary.snapshot import Prototype, Vocabulary, VocabularyClass
from hsgdet.graph_store.vocabulary.tree import (
    ConflictError,
    check_tree,
    get_class,
    reparent_orphans,
)

_MIN_EXEMPLARS = 5
_MAX_EXEMPLARS = 16


class EditTransaction:
    def __init__(self, database: Database, before: Vocabulary) -> None:
        self.database = database
        self.before = self.vocabulary = before
        self.unstored_counts: Counter[int] = Counter()
        self.stale_prototype_ids: set[int] = set()
        """Prototypes whose vectors `finalize` recomputes."""
        self.deleted_sighting_ids: set[int] = set()
        self.new_adapter: StoredAdapter | None = None
        self._new_examples: dict[int, ExampleValues] = {}
        self._new_sightings: dict[int, Sighting] = {}
        self._previous_placements: dict[int, Placement] = {}

    @cached_property
    def placements(self) -> dict[int, Placement]:
        return read_placements(self.database)

    @cached_property
    def stored_example_prototype_ids(self) -> dict[int, int | None]:
        return read_example_prototype_ids(self.database)

    @property
    def is_empty(self) -> bool:
        after, before = self.vocabulary, self.before
        is_unchanged = after.classes == before.classes and after.training == before.training
        return is_unchanged and not (self._previous_placements or self._new_examples)

    def get_example_prototype_ids(self) -> dict[int, int | None]:
        """Return the prototype id of every taught example, as this edit leaves it."""
        ids = (*self.stored_example_prototype_ids, *self._new_examples)
        return {id_: self.placements[id_].prototype_id for id_ in ids}

    def is_example(self, id_: int) -> bool:
        return id_ in self._new_examples or id_ in self.stored_example_prototype_ids

    def get_listed_class(self, class_id: int) -> VocabularyClass:
        node = get_class(self.vocabulary, class_id)
        if not node.is_listed:
            target = f" into class {node.merged_into}" if node.merged_into else ""
            raise ConflictError(f"'{node.name}' was {node.state}{target}")
        return node

    def update_class(self, class_id: int, **values: Any) -> None:  # noqa: ANN401 (a class's fields)
        changed = replace(self.vocabulary.classes[class_id], **values)
        self.vocabulary = self.vocabulary.with_changes([changed])

    def add_class(self, name: str, parent_id: int) -> int:
        class_id = self.vocabulary.next_class_id
        node = VocabularyClass(
            class_id, name, parent_id, "user", name.casefold(), "confirmed", named_by="person"
        )
        self.vocabulary = self.vocabulary.with_changes([node])
        return class_id

    def add_prototype(self, class_id: int | None, ids: Iterable[int]) -> int:
        prototype = Prototype(self.vocabulary.next_prototype_id, class_id)
        self.vocabulary = self.vocabulary.with_changes(prototypes=[prototype])
        for rank, id_ in enumerate(ids):
            # A member can be evicted and is not exported, but training needs every example.
            is_exemplar = rank < _MAX_EXEMPLARS or self.is_example(id_)
            state = SightingState.EXEMPLAR if is_exemplar else SightingState.MEMBER
            self.set_placement(id_, Placement(state, prototype.id))
        return prototype.id

    def add_text_prototype(self, class_id: int, text_vector: Vector) -> None:
        prototype = Prototype(self.vocabulary.next_prototype_id, class_id, text_vector=text_vector)
        self.vocabulary = self.vocabulary.with_changes(prototypes=[prototype])

    def assign_prototype(self, prototype_id: int, class_id: int | None) -> None:
        prototype = self.vocabulary.prototypes[prototype_id]
        if prototype.class_id != class_id:
            moved = replace(prototype, class_id=class_id)
            self.vocabulary = self.vocabulary.with_changes(prototypes=[moved])

    def add_sighting(self, sighting: Sighting, crop: TrainingCrop | None = None) -> None:
        """If `sighting` is a taught example, a stored one with its id becomes an example too."""
        if sighting.id not in self.placements:
            self._new_sightings[sighting.id] = sighting
            self.placements[sighting.id] = Placement()
        if sighting.found_size and not self.is_example(sighting.id):
            self._new_examples[sighting.id] = ExampleValues(sighting.found_size, crop)
            if prototype_id := self.placements[sighting.id].prototype_id:
                self.set_placement(sighting.id, Placement(SightingState.EXEMPLAR, prototype_id))

    def get_sighting_class_id(self, id_: int) -> int | None:
        prototype_id = self.placements.get(id_, Placement()).prototype_id
        return self.vocabulary.prototypes[prototype_id].class_id if prototype_id else None

    def set_placement(self, id_: int, placement: Placement) -> None:
        old = self.placements[id_]
        if old != placement:
            self._previous_placements.setdefault(id_, old)
            self.placements[id_] = placement
            self.stale_prototype_ids |= {p.prototype_id for p in (old, placement) if p.prototype_id}

    def release_sightings(self, prototype_ids: Collection[int]) -> None:
        """Return the sightings of `prototype_ids` to the waiting state."""
        if prototype_ids:
            for id_, placement in self.placements.items():
                if placement.prototype_id in prototype_ids:
                    self.set_placement(id_, Placement())

    def finalize(self, projection: Projection) -> None:
        """Validate the tree, and update prototypes and support. Raises ConflictError."""
        check_tree(self.before, self.vocabulary)
        self.vocabulary = reparent_orphans(self.vocabulary)
        classes, prototypes = self.vocabulary.classes, self.vocabulary.prototypes.values()
        self.release_sightings(
            {
                p.id
                for p in prototypes
                if p.class_id and classes[p.class_id].state == "removed"
                if p.vector is not None or p.id in self.stale_prototype_ids
            }
        )
        if self.stale_prototype_ids:
            self._recompute_prototypes(projection)
        if self.vocabulary.live_prototypes != self.before.live_prototypes:
            self._count_support()

    def write_changes(self, connection: Connection) -> None:
        moved = {
            id_: self.placements[id_]
            for id_ in self._previous_placements
            if id_ not in self.deleted_sighting_ids
        }
        write_sightings(connection, self._new_sightings, moved, self.deleted_sighting_ids)
        write_examples(connection, self._new_examples)
        if self.new_adapter:
            insert_adapter(connection, self.new_adapter)
        increment_counters(connection, tables.unstored, self.unstored_counts)
        rows = [
            {
                "sighting_id": id_,
                "from_state": self._previous_placements[id_].state,
                "from_prototype_id": self._previous_placements[id_].prototype_id,
                "to_prototype_id": placement.prototype_id,
            }
            for id_, placement in moved.items()
        ]
        if rows:
            connection.execute(tables.moves.insert().values(version=self.before.version + 1), rows)

    def _recompute_prototypes(self, projection: Projection) -> None:
        ids_by_placement: dict[Placement, list[int]] = defaultdict(list)
        for id_, placement in self.placements.items():
            ids_by_placement[placement].append(id_)
        prototypes = []
        for prototype_id in sorted(self.stale_prototype_ids):
            exemplar_placement = Placement(SightingState.EXEMPLAR, prototype_id)
            missing_count = max(0, _MIN_EXEMPLARS - len(ids_by_placement[exemplar_placement]))
            promoted = ids_by_placement[Placement(SightingState.MEMBER, prototype_id)][
                :missing_count
            ]
            for id_ in promoted:
                self.set_placement(id_, exemplar_placement)
            ids = ids_by_placement[exemplar_placement] + promoted
            sightings = read_sightings(self.database, ids, self._new_sightings)
            exemplars = [sightings[id_] for id_ in ids if id_ in sightings]
            prototypes.append(
                compute_prototype(self.vocabulary.prototypes[prototype_id], exemplars, projection)
            )
        self.vocabulary = self.vocabulary.with_changes(prototypes=prototypes)

    def _count_support(self) -> None:
        sizes = read_counters(self.database, tables.unstored) + self.unstored_counts
        sizes.update(count_by_prototype(self.database))
        sizes.subtract(placement.prototype_id for placement in self._previous_placements.values())
        sizes.update(self.placements[id_].prototype_id for id_ in self._previous_placements)
        prototypes_by_class = self.vocabulary.prototypes_by_class
        self.vocabulary = self.vocabulary.with_changes(
            replace(c, support=sum(sizes[p.id] for p in prototypes_by_class.get(c.id, [])))
            for c in self.vocabulary.classes.values()
        )
