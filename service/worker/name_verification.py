"""Verify the names that ViT-B/32 predicts with ViT-L/14, wherever they would change a class."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain, zip_longest

from hsgdet.graph_store.sightings.index import SightingIndex
from hsgdet.graph_store.sightings.sighting import Sighting, SightingState
from hsgdet.graph_store.vocabulary.snapshot import Vocabulary, VocabularyClass
from hsgdet.model.arrays import FloatArray
from hsgdet.model.class_naming import ClassNamer, NamingResult
from hsgdet.model.taxonomy import ROOT
from hsgdet.service.worker.budget import compute_tile_key

LargeEmbedder = Callable[[Sequence[Sighting]], FloatArray | None]
"""Returns the mean embedding of some sightings, or None if the model is unavailable."""
_SCREENING_SAMPLE_SIZE, _CLUSTER_SAMPLE_SIZE, _CLASS_SAMPLE_SIZE = 2, 4, 8
_RENAMING_PROTOTYPE_COUNTS = (2, 3, 9, 27)
_MAX_SHORTFALL = 0.02
_MIN_UNNAMED_TILE_COUNT = 3


@dataclass(frozen=True)
class NameVerifier:
    """For one new cluster, whose members are `sightings`."""

    embedder: LargeEmbedder
    namer: ClassNamer
    """For the embeddings of `embedder`."""
    sighting_index: SightingIndex
    sightings: Sequence[Sighting]
    voted_parent: str

    def verify_cluster_name(self, base_result: NamingResult) -> NamingResult:
        """An unnamed cluster from few tiles makes no class: most are of a trained one."""
        is_dispersed = len(set(map(compute_tile_key, self.sightings))) >= _MIN_UNNAMED_TILE_COUNT
        if is_dispersed or base_result.name:
            result = self._screen_cluster(base_result) or self._predict_name(
                self.sightings[:_CLUSTER_SAMPLE_SIZE], base_result
            )
            if is_dispersed or result.name:
                return result
        return NamingResult(makes_class=False)

    def is_synonym(self, word: str) -> bool:
        """Whether `word` fits the cluster nearly as well as its best word, and is not broad."""
        embedding = self.embedder(self.sightings[:_CLUSTER_SAMPLE_SIZE])
        return (
            embedding is not None
            and word not in self.namer.broad_words
            and self.namer.compute_shortfall(embedding, word) < _MAX_SHORTFALL
        )

    def verify_class_name(
        self, vocabulary: Vocabulary, node: VocabularyClass, base_result: NamingResult
    ) -> NamingResult | None:
        """Name `node`, which the cluster has joined. Returns None if it keeps its name."""
        prototypes = vocabulary.prototypes_by_class[node.id]
        ids = {prototype.id for prototype in prototypes if prototype.clip_vector is not None}
        if node.word and len(ids) not in _RENAMING_PROTOTYPE_COUNTS:
            return None
        exemplar_ids = defaultdict(list)
        for id_, placement in self.sighting_index.placements.items():
            if placement.state == SightingState.EXEMPLAR and placement.prototype_id in ids:
                exemplar_ids[placement.prototype_id].append(id_)
        # One exemplar of each prototype in turn.
        sample_ids = filter(None, chain.from_iterable(zip_longest(*exemplar_ids.values())))
        new_count = max(_CLASS_SAMPLE_SIZE // len(ids), 1)
        old = self.sighting_index.load_sightings(list(sample_ids)[: _CLASS_SAMPLE_SIZE - new_count])
        return self._predict_name([*old, *self.sightings[:new_count]], base_result)

    def _screen_cluster(self, base_result: NamingResult) -> NamingResult | None:
        """Return a result that needs no more crops: no class, or a broad name on the base path."""
        if not base_result.name:
            return None
        result = self._predict_name(self.sightings[:_SCREENING_SAMPLE_SIZE], base_result)
        is_final = not result.makes_class or (result.is_broad and result.name in base_result.path)
        return result if is_final else None

    def _predict_name(self, sample: Sequence[Sighting], base_result: NamingResult) -> NamingResult:
        embedding = self.embedder(sample)
        return predict_verified_name(self.namer, embedding, base_result, self.voted_parent)


def predict_verified_name(
    namer: ClassNamer,
    embedding: FloatArray | None,
    base_result: NamingResult,
    voted_parent: str = ROOT,
) -> NamingResult:
    """`base_result` stands with no `embedding`, or if its name fits one that gets no name."""
    if embedding is None:
        return base_result
    result = namer.predict_name(embedding, voted_parent)
    if result.makes_class and not result.name and base_result.name:
        is_plausible = namer.compute_shortfall(embedding, base_result.name) < _MAX_SHORTFALL
        return base_result if is_plausible else result
    return result
