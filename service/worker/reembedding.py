"""Re-embed a store with different weights, preserving class ids and names."""

import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

from hsgdet.graph_store.sightings.checkpoint import read_checkpoint, write_checkpoint
from hsgdet.graph_store.sightings.queries import read_placements, read_sightings
from hsgdet.graph_store.sightings.sighting import Sighting, SightingState, compute_prototype
from hsgdet.graph_store.vectors import pack_vector
from hsgdet.graph_store.vocabulary.history import CommitInfo
from hsgdet.graph_store.vocabulary.snapshot import Prototype
from hsgdet.graph_store.vocabulary.store import StaleWriteError, VocabularyStore
from hsgdet.graph_store.vocabulary.tree import EditError
from hsgdet.graph_store.worker_status import Progress
from hsgdet.model.embeddings import get_appearance_embedding
from hsgdet.service.sightings.embedder import SightingEmbedder

CHUNK_SIZE = 64
_COMMIT_INFO = CommitInfo("model", "embed", "Embedded the sightings with new weights")
log = logging.getLogger(__name__)


def reembed_store(
    store: VocabularyStore,
    fingerprint: str,
    embed: SightingEmbedder,
    on_progress: Callable[[Progress], object],
) -> None:
    """Re-embed every stored sighting from its context crop, unless the store is up to date.

    Each chunk is committed with a checkpoint, from which an interrupted run resumes.
    """
    uncommitted: dict[int, Sighting] = {}
    while (checkpoint := read_checkpoint(store)) or store.load_latest().fingerprint != fingerprint:
        done_ids = {id_ for id_, used in checkpoint.items() if used == fingerprint}
        with suppress(StaleWriteError):  # an edit can change the exemplars, so plan again
            _ReembeddingPass(store, fingerprint, embed, uncommitted).run(done_ids, on_progress)


class _ReembeddingPass:
    """Re-embeds one revision of the store. A concurrent commit raises StaleWriteError."""

    def __init__(
        self,
        store: VocabularyStore,
        fingerprint: str,
        embed: SightingEmbedder,
        uncommitted: dict[int, Sighting],
    ) -> None:
        self._store = store
        self._fingerprint = fingerprint
        self._embed = embed
        self._uncommitted = uncommitted
        self._head = store.read_head()
        self._vocabulary = store.load_vocabulary(self._head)
        self._placements = read_placements(store)
        self._exemplar_ids: dict[int | None, list[int]] = {}
        for id_, placement in self._placements.items():
            if placement.state == SightingState.EXEMPLAR:
                self._exemplar_ids.setdefault(placement.prototype_id, []).append(id_)

    def run(self, done_ids: set[int], on_progress: Callable[[Progress], object]) -> None:
        """Process the classes' exemplars, then those of classless prototypes, then the rest.

        The first stage's version has the new fingerprint, so added classes are detected from then.
        """
        prototypes = self._vocabulary.live_prototypes
        class_prototypes = [p for p in prototypes if p.class_id]
        stages = [
            (self._list_exemplar_ids(class_prototypes), class_prototypes),
            (self._list_exemplar_ids(prototypes), prototypes),
            (list(self._placements), prototypes),
        ]
        done_ids &= self._placements.keys()
        total = len(self._placements)
        log.info("embedding %d of %d sightings with these weights", total - len(done_ids), total)
        for stage_ids, stage_prototypes in stages:
            pending_ids = [id_ for id_ in stage_ids if id_ not in done_ids]
            for start in range(0, len(pending_ids), CHUNK_SIZE):
                on_progress(Progress(len(done_ids), total))
                self._commit_chunk(chunk_ids := pending_ids[start : start + CHUNK_SIZE])
                done_ids.update(chunk_ids)
            # With the new fingerprint, an empty checkpoint means that nothing is left to do.
            if done_ids or not total:
                self._commit_prototypes(stage_prototypes)
        self._commit_checkpoint(None)

    def _list_exemplar_ids(self, prototypes: Sequence[Prototype]) -> list[int]:
        return [id_ for p in prototypes for id_ in self._exemplar_ids.get(p.id, [])]

    def _commit_chunk(self, ids: Sequence[int]) -> None:
        for id_, sighting in read_sightings(self._store, ids).items():
            if id_ not in self._uncommitted:
                try:
                    self._uncommitted[id_] = self._embed(sighting)
                except EditError as error:  # a blank crop, which earlier releases accepted
                    log.warning("sighting %d keeps its earlier embedding: %s", id_, error)
                    self._uncommitted[id_] = sighting
        self._commit_checkpoint({i: self._uncommitted[i] for i in ids if i in self._uncommitted})
        self._uncommitted.clear()

    def _commit_checkpoint(self, sightings: Mapping[int, Sighting] | None) -> None:
        write = partial(write_checkpoint, sightings=sightings, fingerprint=self._fingerprint)
        vocabulary = self._vocabulary
        self._head = self._store.commit(self._head, vocabulary, vocabulary, _COMMIT_INFO, write)

    def _commit_prototypes(self, prototypes: Sequence[Prototype]) -> None:
        before, changed = self._vocabulary, []
        for old in (before.prototypes[prototype.id] for prototype in prototypes):
            exemplars = read_sightings(self._store, self._exemplar_ids.get(old.id, []))
            new = compute_prototype(old, list(exemplars.values()), get_appearance_embedding)
            if _pack_prototype(new) != _pack_prototype(old):
                changed.append(new)
        after = replace(before.with_changes(prototypes=changed), fingerprint=self._fingerprint)
        self._head = self._store.commit(self._head, before, after, _COMMIT_INFO)
        self._vocabulary = after


def _pack_prototype(prototype: Prototype) -> bytes | None:
    """Return the vector at its stored precision."""
    return None if prototype.vector is None else pack_vector(prototype.vector)
