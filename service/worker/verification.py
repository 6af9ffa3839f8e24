"""Verify a candidate cluster with CLIP, embedding as few of its crops as possible."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import compress

import numpy as np

from hsgdet.graph_store.sightings.index import SightingIndex
from hsgdet.graph_store.sightings.sighting import Sighting
from hsgdet.graph_store.vectors import pack_vector, unpack_vector
from hsgdet.model.arrays import FloatArray
from hsgdet.model.class_naming import ClassNamer
from hsgdet.model.embeddings import CLIP_WIDTH
from hsgdet.service.worker.budget import ClipBudget

CropEmbedder = Callable[[Sequence[Sighting]], FloatArray]
_SCREENING_SIZE = 2


@dataclass(frozen=True)
class ClusterVerifier:
    sighting_index: SightingIndex
    clip_embedder: CropEmbedder
    budget: ClipBudget
    namer: ClassNamer
    min_size: int

    def find_inliers(self, sightings: list[Sighting], *, is_loose: bool) -> list[Sighting]:
        """Return at least `min_size` inliers, or []. That many have CLIP embeddings.

        The rest of a tight cluster is accepted without them if none of those is an outlier.
        A loose cluster needs an agreed name. Most have none, so it is abandoned as soon as the
        crops embedded so far match no word. The embeddings are stored for later attempts.
        """
        embedded = [sighting for sighting in sightings if sighting.clip]
        pending = [sighting for sighting in sightings if not sighting.clip]
        # A single stored embedding may be an outlier's, so it does not end an attempt.
        has_evidence = len(embedded) > 1
        while True:
            if len(embedded) >= self.min_size:
                is_inlier = self.namer.mark_inliers(_stack_clip_embeddings(embedded))
                inliers = list(compress(embedded, is_inlier))
                if len(inliers) + len(pending) < self.min_size:
                    return []
                if not is_loose and is_inlier.all():
                    return inliers + pending
                if len(inliers) >= self.min_size and (not is_loose or self._agree_on_name(inliers)):
                    return inliers
            if not pending or (
                is_loose
                and has_evidence
                and not self.namer.matches_novel_word(_compute_clip_mean(embedded))
            ):
                return []
            count = 1 if is_loose else max(1, self.min_size - len(embedded))
            embedded += self._embed_sightings(pending[:count])
            pending, has_evidence = pending[count:], True

    def screen_cluster(self, sightings: list[Sighting]) -> list[Sighting]:
        """As `find_inliers` for a tight cluster, but stop early if it is clearly no new class."""
        sample, rest = sightings[:_SCREENING_SIZE], sightings[_SCREENING_SIZE:]
        if pending := [sighting for sighting in sample if not sighting.clip]:
            sample = [s for s in sample if s.clip] + self._embed_sightings(pending)
        mean = _compute_clip_mean(sample + rest)
        if self.namer.matches_novel_word(mean) or self.namer.predict_name(mean).makes_class:
            return self.find_inliers(sample + rest, is_loose=False)
        return sample + rest

    def _agree_on_name(self, sightings: list[Sighting]) -> bool:
        """Whether their mean has a confident name, or `min_size` of them each have its name."""
        embeddings = _stack_clip_embeddings(sightings)
        return (
            self.namer.has_confident_name(embeddings.mean(axis=0))
            or self.namer.count_name_votes(embeddings) >= self.min_size
        )

    def _embed_sightings(self, sightings: list[Sighting]) -> list[Sighting]:
        clips = [pack_vector(embedding) for embedding in self.clip_embedder(sightings)]
        self.budget.charge_crops(len(sightings))
        pairs = list(zip(sightings, clips, strict=True))
        self.sighting_index.set_clip_embeddings({sighting.id: clip for sighting, clip in pairs})
        return [sighting.model_copy(update={"clip": clip}) for sighting, clip in pairs]


def _stack_clip_embeddings(sightings: list[Sighting]) -> FloatArray:
    return np.array([unpack_vector(s.clip) for s in sightings if s.clip]).reshape(-1, CLIP_WIDTH)


def _compute_clip_mean(sightings: list[Sighting]) -> FloatArray:
    return _stack_clip_embeddings(sightings).mean(axis=0)
