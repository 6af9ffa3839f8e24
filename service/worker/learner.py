"""Turn sightings into prototypes and classes (the paper's continual vocabulary expansion)."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from statistics import fmean, mode

import numpy as np

from hsgdet.graph_store.editing.purge import read_purge_times
from hsgdet.graph_store.errors import StoreError
from hsgdet.graph_store.sightings.index import IndexFactory, SightingIndex, create_local_index
from hsgdet.graph_store.sightings.sighting import (
    Placement,
    Sighting,
    SightingState,
    compute_prototype,
)
from hsgdet.graph_store.vectors import unpack_vector
from hsgdet.graph_store.vocabulary.history import (
    CommitInfo,
    count_discovered_in_last_day,
    diff_vocabularies,
)
from hsgdet.graph_store.vocabulary.snapshot import ClassState, Prototype, Vocabulary
from hsgdet.graph_store.vocabulary.store import StaleWriteError, VocabularyStore
from hsgdet.graph_store.vocabulary.tree import merge_classes
from hsgdet.model.artifact import ModelFiles
from hsgdet.model.boxes import compute_box_sizes
from hsgdet.model.class_naming import ClassNamer
from hsgdet.model.embeddings import (
    APPEARANCE_WIDTH,
    get_appearance_embedding,
    get_semantic_embedding,
)
from hsgdet.model.taxonomy import ROOT
from hsgdet.service.settings import Settings
from hsgdet.service.worker.budget import ClipBudget
from hsgdet.service.worker.class_assignment import (
    ClassAssignment,
    assign_by_reference,
    assign_prototype,
)
from hsgdet.service.worker.clouds import is_cloud_cluster
from hsgdet.service.worker.clustering import Cluster, ClusterFinder
from hsgdet.service.worker.deduplication import is_same_image, is_same_location
from hsgdet.service.worker.duplicate_classes import find_duplicate
from hsgdet.service.worker.name_verification import LargeEmbedder, NameVerifier
from hsgdet.service.worker.verification import CropEmbedder

_SAME_OBJECT_CANDIDATES = 4
log = logging.getLogger(__name__)


class VocabularyLearner:
    """Keeps one revision of the store in memory, and updates both with each commit."""

    def __init__(
        self,
        settings: Settings,
        files: ModelFiles,
        store: VocabularyStore,
        clip_embedder: CropEmbedder,
        create_index: IndexFactory = create_local_index,
        budget: ClipBudget | None = None,
        large_embedder: LargeEmbedder | None = None,
    ) -> None:
        self.head = store.read_head()
        self._vocabulary = self._committed = store.load_vocabulary(self.head)
        if self._vocabulary.fingerprint != files.fingerprint:
            raise StoreError(
                f"a worker with other weights re-embedded this store: its fingerprint is "
                f"{self._vocabulary.fingerprint[:12]}, not {files.fingerprint[:12]}"
            )
        self._settings = settings
        self._store = store
        self.budget = budget or ClipBudget(settings.clip_crops_per_tile)
        self._thresholds = files.config.thresholds.discovery
        self._clustering_thresholds = files.config.thresholds.clustering
        self._naming_thresholds = files.config.thresholds.naming
        self._files, self._large_embedder = files, large_embedder
        self._get_namer = cache(partial(ClassNamer.from_model, files))
        self._namer = self._get_namer(allows_sites=True)
        self._purged_at = read_purge_times(store)
        self._sighting_index = SightingIndex(
            store, APPEARANCE_WIDTH, get_appearance_embedding, create_index
        )
        self._cluster_finder = ClusterFinder(
            settings,
            self._sighting_index,
            clip_embedder,
            self.budget,
            self._namer,
            self._clustering_thresholds,
        )

    def process_sightings(self, sightings: Sequence[Sighting], unreadable: int = 0) -> None:
        """Index and cluster `sightings`, and commit the result. Repeats are only counted."""
        new_sightings = [
            s for s in sightings if not s.is_purged(self._purged_at) and self._index_sighting(s)
        ]
        self._sighting_index.counts.update(
            learned=len(new_sightings),
            repeats=len(sightings) - len(new_sightings),
            unreadable=unreadable,
        )
        log_fields = []
        for sighting in new_sightings if self.head.mode != "frozen" else []:
            self.budget.record_sighting(sighting)
            if self._sighting_index.placements[sighting.id].state != SightingState.WAITING:
                continue
            if cluster := self._cluster_finder.find_cluster(sighting.id, self._vocabulary):
                prototype_id = self._vocabulary.next_prototype_id
                vocabulary, action, reason = self._create_prototype(cluster)
                self._sighting_index.counts[f"{action}:{reason}"] += 1
                class_id = (
                    None if action == "defer" else vocabulary.prototypes[prototype_id].class_id
                )
                size = len(cluster.sightings)
                log_fields.append(
                    {"action": action, "reason": reason, "class_id": class_id, "size": size}
                )
        before, after, settings = self._committed, self._vocabulary, self._settings
        write = partial(
            self._sighting_index.write_changes,
            max_waiting=settings.max_waiting,
            max_crops=settings.max_crops,
        )
        self.head = self._store.commit(
            self.head, before, after, _build_commit_info(before, after), write
        )
        self._committed = after
        for fields in log_fields:  # only after the commit, since a stale batch is processed again
            log.info("assigned a cluster: %(action)s (%(reason)s)", fields, extra=fields)
        new_ids = range(before.next_prototype_id, after.next_prototype_id)
        if updated_class_ids := {
            after.prototypes[prototype_id].class_id for prototype_id in new_ids
        }:
            # The batch is committed. After a concurrent edit, the next new prototype retries this.
            with suppress(StaleWriteError):
                self._merge_duplicates(updated_class_ids)

    def _merge_duplicates(self, class_ids: set[int | None]) -> None:
        """Commit each merge as a version of its own, so that it can be undone alone."""
        while duplicate := find_duplicate(
            self._committed, class_ids, self._namer, self._thresholds
        ):
            _, source, target = duplicate
            after = merge_classes(self._committed, source, target)
            commit_info = CommitInfo(
                "worker", "merge", f"Merged '{source.name}' into '{target.name}'"
            )
            self.head = self._store.commit(self.head, self._committed, after, commit_info)
            self._vocabulary = self._committed = after
            class_ids.add(target.id)

    def _index_sighting(self, sighting: Sighting) -> bool:
        """Add `sighting` to the index. Return False if it repeats an indexed object."""
        if sighting.id in self._sighting_index.placements:
            return False
        vector = get_appearance_embedding(unpack_vector(sighting.embedding))
        similar_ids = self._sighting_index.all_neighbours.find_neighbours(
            vector, self._clustering_thresholds.same_object_appearance, _SAME_OBJECT_CANDIDATES
        )
        if any(
            is_same_image(sighting, other)
            for other in self._sighting_index.load_sightings(similar_ids)
        ):
            return False
        nearby = self._sighting_index.load_sightings(self._sighting_index.find_nearby_ids(sighting))
        if any(is_same_location(sighting, other) for other in nearby):
            return False
        placement = Placement()
        if self._vocabulary.live_prototypes and self.head.mode != "frozen":
            [(prototype, cosine)] = self._vocabulary.find_nearest_prototypes(vector[None])
            if self._may_join(sighting, prototype, cosine):
                placement = Placement(SightingState.MEMBER, prototype.id)
                self._add_support(self._vocabulary.prototypes[prototype.id].class_id, 1)
        self._sighting_index.add_sighting(sighting, vector, placement)
        return True

    def _may_join(self, sighting: Sighting, prototype: Prototype, cosine: float) -> bool:
        """Whether `sighting` can join `prototype` without a CLIP embedding.

        The threshold scales with the cosine to the class's next prototype. A fixed one would let a
        compact class absorb its neighbours, or send most of a diffuse class's sightings to CLIP.
        """
        thresholds = self._clustering_thresholds
        certain_similarity = thresholds.certain_join_appearance
        if cosine <= max(thresholds.min_join_appearance, self._settings.cluster_similarity):
            return False
        if not prototype.class_id:
            return cosine > certain_similarity
        prototypes = self._vocabulary.prototypes_by_class[prototype.class_id]
        others = (np.asarray(p.vector) for p in prototypes if p is not prototype)
        spacing = max((vector @ np.asarray(prototype.vector) for vector in others), default=1)
        word = self._vocabulary.classes[prototype.class_id].word
        semantic_embedding = get_semantic_embedding(unpack_vector(sighting.embedding))
        is_likely = (
            not word
            or self._namer.compute_shortfall(semantic_embedding, word) < thresholds.member_shortfall
        )
        return cosine > certain_similarity or (
            cosine > thresholds.spacing_fraction * spacing and is_likely
        )

    def _create_prototype(self, cluster: Cluster) -> ClassAssignment:
        vocabulary, sightings = self._vocabulary, cluster.sightings
        prototype = compute_prototype(
            Prototype(vocabulary.next_prototype_id, None), sightings, get_appearance_embedding
        )
        assignment = (
            assign_by_reference(vocabulary, prototype, cluster.reference)
            if cluster.reference
            else self._assign_by_name(prototype, sightings)
        )
        updated = assignment.vocabulary
        if len(updated.classes) > len(vocabulary.classes) and not self._may_add_class():
            self._sighting_index.counts["dropped_groups"] += 1
            return ClassAssignment(vocabulary, "defer", "daily_class_limit")
        self._vocabulary = updated
        self._add_support(updated.prototypes[prototype.id].class_id, len(sightings))
        self._sighting_index.make_exemplars([sighting.id for sighting in sightings], prototype.id)
        return assignment

    def _assign_by_name(self, prototype: Prototype, sightings: list[Sighting]) -> ClassAssignment:
        vocabulary = self._vocabulary
        voted_class = vocabulary.classes.get(mode(sighting.parent_id for sighting in sightings))
        voted_parent = (voted_class and voted_class.word) or ROOT
        state: ClassState = "suggested" if self.head.mode == "suggest" else "active"
        clip_mean = np.asarray(prototype.clip_vector)
        is_cloud = is_cloud_cluster(sightings, clip_mean, self._namer, self._thresholds)
        is_large = fmean(map(self._has_site_size, sightings)) > 0.5
        namer = self._get_namer(allows_sites=is_large)
        verifier = None
        if self._large_embedder and self._files.lexicon.large_text_embeddings is not None:
            verifier = NameVerifier(
                self._large_embedder,
                self._get_namer("large", allows_sites=is_large),
                self._sighting_index,
                sightings,
                voted_parent,
            )
        return assign_prototype(
            vocabulary, prototype, namer, voted_parent, state, self._thresholds, is_cloud, verifier
        )

    def _has_site_size(self, sighting: Sighting) -> bool:
        if sighting.size_metres is not None:
            return sighting.size_metres >= self._naming_thresholds.min_site_metres
        side = compute_box_sizes(np.array(sighting.window_box)).max() / sighting.window_scale
        return bool(side >= self._naming_thresholds.min_site_side)

    def _may_add_class(self) -> bool:
        uncommitted = len(self._vocabulary.classes) - len(self._committed.classes)
        discovered_count = count_discovered_in_last_day(self._store) + uncommitted
        return discovered_count < self._settings.max_classes_a_day

    def _add_support(self, class_id: int | None, count: int) -> None:
        if class_id is not None:
            updated = self._vocabulary.classes[class_id]
            self._vocabulary = self._vocabulary.with_changes(
                [replace(updated, support=updated.support + count)]
            )


def _build_commit_info(before: Vocabulary, after: Vocabulary) -> CommitInfo:
    summaries = []
    for old, new in ((change.before, change.after) for change in diff_vocabularies(before, after)):
        if new and new.merged_into:
            summaries.append(f"Merged '{new.name}' into '{after.resolve_merges(new.id).name}'")
        elif new and old is None:
            summaries.append(f"{'Discovered' if new.is_live else 'Suggested'} '{new.name}'")
        elif new and old and new.name != old.name:
            summaries.append(f"Renamed '{old.name}' to '{new.name}'")
    if summaries:
        return CommitInfo("worker", "discover", "; ".join(summaries))
    return CommitInfo("worker", "grow", "Added evidence")
