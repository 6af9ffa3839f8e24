"""Find clusters among the waiting sightings, and decide which of them are worth CLIP's time."""

from statistics import fmean
from typing import NamedTuple

import numpy as np

from hsgdet.graph_store.sightings.index import SightingIndex
from hsgdet.graph_store.sightings.sighting import Sighting
from hsgdet.graph_store.vocabulary.snapshot import Prototype, Vocabulary
from hsgdet.model.arrays import FloatArray
from hsgdet.model.class_naming import ClassNamer
from hsgdet.model.embeddings import l2_normalize
from hsgdet.model.thresholds import ClusteringThresholds
from hsgdet.service.settings import Settings
from hsgdet.service.worker.budget import ClipBudget, Priority, compute_tile_key
from hsgdet.service.worker.verification import ClusterVerifier, CropEmbedder

_EXTRA_EXEMPLARS = 4
_MIN_ESTABLISHED_PROTOTYPES = 10
_MIN_ESTABLISHED_SUPPORT = 50
_RENAMING_GROWTH_FACTOR = 3
_MAX_NAMING_ATTEMPTS = 6
_MIN_REFERENCE_COUNT = 2
# Attempts stop once this many of a cluster's nearest sightings have a CLIP embedding.
_MAX_EMBEDDED_FOR_DISCOVERY, _MAX_EMBEDDED_FOR_GROWTH = 10, 40
_NEIGHBOURHOOD_SIZE = 256


class Cluster(NamedTuple):
    sightings: list[Sighting]
    reference: Prototype | None = None
    """If set, the sightings have no CLIP embeddings, and take this prototype's class."""


class _Candidate(NamedTuple):
    ids: list[int]
    is_loose: bool
    mean: FloatArray
    nearest_cosine: float
    """To the nearest prototype."""
    class_id: int | None
    """Of the nearest prototype, if its cosine is over `cluster_similarity`."""
    references: list[tuple[Prototype, float]]
    """The prototypes of `class_id` that CLIP named and that match, nearest first, with cosines."""


class ClusterFinder:
    def __init__(
        self,
        settings: Settings,
        sighting_index: SightingIndex,
        clip_embedder: CropEmbedder,
        budget: ClipBudget,
        namer: ClassNamer,
        thresholds: ClusteringThresholds,
    ) -> None:
        self._size = settings.cluster_size
        self._max_size = settings.cluster_size + _EXTRA_EXEMPLARS
        self._tight_similarity = settings.cluster_similarity
        self._loose_similarity = settings.cluster_similarity - thresholds.loose_margin
        self._max_crops = settings.max_crops
        self._sighting_index = sighting_index
        self._budget = budget
        self._namer = namer
        self._thresholds = thresholds
        self._verifier = ClusterVerifier(sighting_index, clip_embedder, budget, namer, self._size)

    def find_cluster(self, id_: int, vocabulary: Vocabulary) -> Cluster | None:
        """Return the cluster of sighting `id_`, or None if it has to wait for another member."""
        if not (candidate := self._find_candidate(id_, vocabulary)):
            return None
        if self._sighting_index.exemplar_count + len(candidate.ids) > self._max_crops:
            self._sighting_index.counts["dropped_groups"] += 1
            return None
        priority = (
            self._prioritize_matched(candidate, vocabulary)
            if candidate.nearest_cosine > self._tight_similarity
            else self._prioritize_novel(candidate)
        )
        if priority and self._budget.allows(priority):
            cluster = Cluster(self._verify_candidate(candidate))
        else:
            cluster = self._build_from_reference(candidate, vocabulary)
        return cluster if len(cluster.sightings) >= self._size else None

    def _verify_candidate(self, candidate: _Candidate) -> list[Sighting]:
        sightings = self._sighting_index.load_sightings(candidate.ids)
        if len(sightings) < self._size:  # a concurrent purge removed some
            return []
        if candidate.is_loose or self._is_salient(sightings):
            return self._verifier.find_inliers(sightings, is_loose=candidate.is_loose)
        return self._verifier.screen_cluster(sightings)

    def _find_candidate(self, id_: int, vocabulary: Vocabulary) -> _Candidate | None:
        """A diverse category rarely forms a tight clique, so a loose one is the fallback."""
        ids = self._find_clique(id_, self._tight_similarity)
        if (is_loose := not ids) and self._is_underrepresented(id_, vocabulary):
            ids = self._find_clique(id_, self._loose_similarity)
        if not ids:
            return None
        mean = l2_normalize(self._sighting_index.waiting_neighbours.get_vectors(ids).mean(axis=0))
        prototypes = vocabulary.live_prototypes
        cosines = vocabulary.compute_cosines(mean) if prototypes else np.zeros(0)
        matches = [
            (prototypes[index], float(cosines[index]))
            for index in np.flatnonzero(cosines > self._tight_similarity)
        ]
        matches.sort(key=lambda match: -match[1])
        class_id = matches[0][0].class_id if matches else None
        references = [
            (p, cosine)
            for p, cosine in matches
            if p.class_id == class_id and p.clip_vector is not None
        ]
        return _Candidate(ids, is_loose, mean, cosines.max(initial=-1), class_id, references)

    def _prioritize_novel(self, candidate: _Candidate) -> Priority | None:
        """Return the priority of a cluster that matches no prototype, or None to skip CLIP."""
        if candidate.is_loose and self._count_embedded(candidate) >= _MAX_EMBEDDED_FOR_DISCOVERY:
            return None
        sightings = self._sighting_index.load_sightings(candidate.ids)
        is_salient = self._is_salient(sightings)
        is_distinct = is_salient and candidate.nearest_cosine < self._loose_similarity
        if candidate.is_loose:
            return Priority.HIGH if is_distinct and self._is_dispersed(sightings) else Priority.LOW
        # A cluster that keeps waiting reaches the maximum size, so none is postponed for ever.
        if is_distinct or len(candidate.ids) == self._max_size:
            return Priority.HIGH
        return Priority.NORMAL if is_salient else Priority.LOW

    def _prioritize_matched(self, candidate: _Candidate, vocabulary: Vocabulary) -> Priority | None:
        """Return the priority of a cluster that matches a prototype, or None to skip CLIP."""
        class_id, references = candidate.class_id, candidate.references
        if class_id and self._extends_rare_class(candidate, class_id, vocabulary):
            return Priority.HIGH
        if candidate.is_loose:
            return None
        if class_id:
            prototypes = vocabulary.prototypes_by_class[class_id]
            named_count = sum(prototype.clip_vector is not None for prototype in prototypes)
            if not vocabulary.classes[class_id].word and named_count < _MAX_NAMING_ATTEMPTS:
                return Priority.HIGH
            if len(prototypes) + 1 >= _RENAMING_GROWTH_FACTOR**named_count:
                return Priority.NORMAL
        is_settled = (
            len(references) >= _MIN_REFERENCE_COUNT
            and references[0][1] > self._thresholds.reference_appearance
        )
        return None if is_settled else Priority.LOW

    def _extends_rare_class(
        self, candidate: _Candidate, class_id: int, vocabulary: Vocabulary
    ) -> bool:
        node = vocabulary.classes[class_id]
        return (
            node.word is not None
            and node.support < _MIN_ESTABLISHED_SUPPORT
            and (clip_mean := vocabulary.compute_clip_mean(class_id)) is not None
            and self._namer.has_confident_name(clip_mean)
            and self._count_embedded(candidate) < _MAX_EMBEDDED_FOR_GROWTH
            and self._is_dispersed(self._sighting_index.load_sightings(candidate.ids))
        )

    def _build_from_reference(self, candidate: _Candidate, vocabulary: Vocabulary) -> Cluster:
        """Return the members that can take the class of the nearest reference, if any."""
        thresholds, index = self._thresholds, self._sighting_index
        reference, cosine = candidate.references[0] if candidate.references else (None, -1.0)
        if candidate.is_loose or cosine <= thresholds.reference_appearance:
            return Cluster([])
        vectors = index.waiting_neighbours.get_vectors(candidate.ids)
        ids = [
            id_
            for id_, (nearest, _) in zip(
                candidate.ids, vocabulary.find_nearest_prototypes(vectors), strict=True
            )
            # A waiting sighting has a CLIP embedding only if it failed a verification.
            if nearest.class_id == candidate.class_id and id_ not in index.ids_with_clip
        ]
        return Cluster(index.load_sightings(ids) if len(ids) >= self._size else [], reference)

    def _is_underrepresented(self, id_: int, vocabulary: Vocabulary) -> bool:
        """Whether the sighting is far from all prototypes, or nearest a small named class."""
        if not vocabulary.live_prototypes:
            return True
        [(nearest, cosine)] = vocabulary.find_nearest_prototypes(
            self._sighting_index.waiting_neighbours.get_vectors([id_])
        )
        is_named = nearest.class_id and vocabulary.classes[nearest.class_id].word
        has_few_prototypes = (
            len(vocabulary.prototypes_by_class.get(nearest.class_id, []))
            < _MIN_ESTABLISHED_PROTOTYPES
        )
        return bool(is_named and has_few_prototypes) or cosine < self._loose_similarity

    def _is_salient(self, sightings: list[Sighting]) -> bool:
        return fmean([s.score for s in sightings] or [0]) >= self._thresholds.salient_score

    def _is_dispersed(self, sightings: list[Sighting]) -> bool:
        """Whether nearly every member is from another tile, as in a rare category."""
        return len(set(map(compute_tile_key, sightings[: self._size]))) >= self._size - 1

    def _count_embedded(self, candidate: _Candidate) -> int:
        """Count the sightings around the cluster that have a CLIP embedding."""
        ids = self._sighting_index.all_neighbours.find_neighbours(
            candidate.mean, self._loose_similarity, _NEIGHBOURHOOD_SIZE
        )
        return len(self._sighting_index.ids_with_clip.intersection(ids).difference(candidate.ids))

    def _find_clique(self, id_: int, similarity: float) -> list[int]:
        return self._sighting_index.waiting_neighbours.find_clique(
            id_, self._size, self._max_size, similarity
        )
