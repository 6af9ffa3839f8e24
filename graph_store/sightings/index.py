"""The worker's in-memory index of sightings, with its uncommitted changes."""

from collections import ChainMap, Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from itertools import islice
from typing import TYPE_CHECKING

import numpy as np
from cachetools import LRUCache
from sqlalchemy import Connection

from hsgdet.graph_store import tables
from hsgdet.graph_store.counters import increment_counters
from hsgdet.graph_store.database import Database
from hsgdet.graph_store.sightings.queries import (
    find_ids_near,
    read_embeddings,
    read_ids_with_clip,
    read_sightings,
    update_sightings,
    write_sightings,
)
from hsgdet.graph_store.sightings.sighting import Placement, Projection, Sighting, SightingState
from hsgdet.graph_store.vectors import Vector, unpack_vector

if TYPE_CHECKING:
    from hsgdet.graph_store.sightings.clustering import NeighbourIndex

IndexFactory = Callable[[int], "NeighbourIndex"]
"""Creates an empty index for vectors of a given width."""
_CACHE_BYTES = 2**25


def create_local_index(width: int) -> "NeighbourIndex":
    # Deferred: a process that may hold PyTorch must not import FAISS.
    from hsgdet.graph_store.sightings.clustering import NeighbourIndex

    return NeighbourIndex(width)


class SightingIndex:
    def __init__(
        self, database: Database, width: int, projection: Projection, create_index: IndexFactory
    ) -> None:
        self._database = database
        self.all_neighbours = create_index(width)
        self.waiting_neighbours = create_index(width)
        self.placements: dict[int, Placement] = {}
        self.ids_with_clip = read_ids_with_clip(database)
        self.counts: Counter[str] = Counter()
        self._new_sightings: dict[int, Sighting] = {}
        self._moved_ids: set[int] = set()
        self._clip_embeddings: dict[int, bytes] = {}
        self._cache = LRUCache[int, Sighting](_CACHE_BYTES, lambda s: len(s.window))
        rows = read_embeddings(database)
        while chunk := list(islice(rows, 4096)):
            ids, embeddings, placements = zip(*chunk, strict=True)
            vectors = np.stack([projection(unpack_vector(embedding)) for embedding in embeddings])
            is_waiting = [placement.state == SightingState.WAITING for placement in placements]
            self.all_neighbours.add(ids, vectors)
            self.waiting_neighbours.add(np.array(ids)[is_waiting].tolist(), vectors[is_waiting])
            self.placements.update(zip(ids, placements, strict=True))
        self.exemplar_count = sum(
            p.state == SightingState.EXEMPLAR for p in self.placements.values()
        )

    def add_sighting(self, sighting: Sighting, vector: Vector, placement: Placement) -> None:
        id_ = sighting.id
        self._new_sightings[id_] = sighting
        self.placements[id_] = placement
        self._moved_ids.add(id_)
        self.all_neighbours.add([id_], vector[None])
        if placement.state == SightingState.WAITING:
            self.waiting_neighbours.add([id_], vector[None])

    def make_exemplars(self, ids: Sequence[int], prototype_id: int) -> None:
        self.waiting_neighbours.remove(ids)
        self.placements.update(dict.fromkeys(ids, Placement(SightingState.EXEMPLAR, prototype_id)))
        self._moved_ids.update(ids)
        self.exemplar_count += len(ids)

    def set_clip_embeddings(self, clip_embeddings: Mapping[int, bytes]) -> None:
        self._clip_embeddings.update(clip_embeddings)
        self.ids_with_clip.update(clip_embeddings)

    def load_sightings(self, ids: Collection[int]) -> list[Sighting]:
        """Return the sightings in the order of `ids`, omitting concurrently purged ones."""
        sightings = read_sightings(self._database, ids, ChainMap(self._new_sightings, self._cache))
        for id_ in self._clip_embeddings.keys() & sightings.keys():
            sightings[id_] = sightings[id_].model_copy(update={"clip": self._clip_embeddings[id_]})
        self._cache.update(sightings)
        return [sightings[id_] for id_ in ids if id_ in sightings]

    def find_nearby_ids(self, sighting: Sighting) -> list[int]:
        """Return the ids of sightings that may be at the same geographic location."""
        if sighting.longitude is None or sighting.latitude is None or sighting.size_metres is None:
            return []
        stored = find_ids_near(
            self._database, sighting.longitude, sighting.latitude, sighting.size_metres
        )
        return [*stored, *self._new_sightings]

    def write_changes(self, connection: Connection, max_waiting: int, max_crops: int) -> None:
        """Write the changes, evicting the oldest non-exemplars over either limit."""
        placements = {id_: self.placements[id_] for id_ in self._moved_ids}
        waiting = (id_ for id_, p in self.placements.items() if p.state == SightingState.WAITING)
        evicted_waiting = self._evict(
            list(islice(waiting, max(0, len(self.waiting_neighbours) - max_waiting)))
        )
        evictable_ids = (
            id_ for id_, p in self.placements.items() if p.state != SightingState.EXEMPLAR
        )
        evicted_crops = self._evict(
            list(islice(evictable_ids, max(0, len(self.placements) - max_crops)))
        )
        self.counts.update(dropped_waiting=len(evicted_waiting), dropped_crops=len(evicted_crops))
        write_sightings(
            connection, self._new_sightings, placements, evicted_waiting | evicted_crops
        )
        update_sightings(
            connection, {id_: {"clip": clip} for id_, clip in self._clip_embeddings.items()}
        )
        members = Counter(p.prototype_id for p in evicted_crops.values() if p.prototype_id)
        increment_counters(connection, tables.unstored, members)
        increment_counters(connection, tables.counters, self.counts)
        self._cache.update(self._new_sightings)
        for id_ in (*self._clip_embeddings, *evicted_waiting, *evicted_crops):
            self._cache.pop(id_, None)
        self._new_sightings, self._moved_ids, self._clip_embeddings, self.counts = (
            {},
            set(),
            {},
            Counter(),
        )

    def _evict(self, ids: list[int]) -> dict[int, Placement]:
        self.all_neighbours.remove(ids)
        self.waiting_neighbours.remove(ids)
        self.ids_with_clip.difference_update(ids)
        return {id_: self.placements.pop(id_) for id_ in ids}
