"""Find M sightings that are pairwise similar (the paper's buffer-and-cluster rule)."""

from collections.abc import Sequence

import faiss
import numpy as np

from hsgdet.graph_store.vectors import Vector

_CANDIDATE_COUNT = 48
_MAX_EXACT_SEARCH_SIZE = 4096
_CELLS_PER_SQRT_SIZE = 2
_PROBED_CELL_COUNT = 4
_REPARTITION_GROWTH_FACTOR = 2


class NeighbourIndex:
    """A cosine-similarity index of unit vectors, keyed by id.

    Search is exact up to `_MAX_EXACT_SEARCH_SIZE` vectors. Beyond that, only the nearest cells of
    an inverted file are probed; a missed cluster can be found from its next member.
    """

    def __init__(self, width: int) -> None:
        # Each search is for one vector, so OpenMP threads would only busy-wait for each other.
        faiss.omp_set_num_threads(1)
        self._ids: set[int] = set()
        self._index = _create_index(np.zeros((1, width), dtype=np.float32))
        self._repartition_size = _MAX_EXACT_SEARCH_SIZE

    def __len__(self) -> int:
        return len(self._ids)

    def add(self, ids: Sequence[int], vectors: Vector) -> None:
        self._index.add_with_ids(vectors, np.asarray(ids, dtype=np.int64))
        self._ids.update(ids)
        if len(self) > self._repartition_size:
            self._repartition()

    def remove(self, ids: Sequence[int]) -> None:
        if indexed_ids := self._ids.intersection(ids):
            self._index.remove_ids(np.fromiter(indexed_ids, np.int64))  # type: ignore[arg-type]
            self._ids -= indexed_ids

    def get_vectors(self, ids: Sequence[int]) -> Vector:
        return self._index.reconstruct_batch(np.asarray(ids, dtype=np.int64))

    def _repartition(self) -> None:
        ids, cell_count = sorted(self._ids), round(_CELLS_PER_SQRT_SIZE * len(self) ** 0.5)
        vectors = self.get_vectors(ids)
        kmeans = faiss.Kmeans(
            self._index.d, cell_count, niter=4, spherical=True, min_points_per_centroid=1,
            max_points_per_centroid=32,
        )  # fmt: skip
        kmeans.train(vectors)
        self._index = _create_index(np.asarray(kmeans.centroids))
        self._index.add_with_ids(vectors, np.asarray(ids, dtype=np.int64))
        self._repartition_size = _REPARTITION_GROWTH_FACTOR * len(self)

    def find_neighbours(self, vector: Vector, similarity: float, limit: int) -> list[int]:
        """Return up to `limit` ids with a cosine over `similarity`, nearest first."""
        cosines, ids = self._index.search(vector[None], limit)
        return ids[0][cosines[0] > similarity].tolist()

    def find_clique(self, id_: int, min_size: int, max_size: int, similarity: float) -> list[int]:
        """Return `min_size` to `max_size` ids, `id_` first, pairwise over `similarity`, or []."""
        neighbour_ids = self.find_neighbours(
            self.get_vectors([id_])[0], similarity, max(_CANDIDATE_COUNT, 2 * max_size)
        )
        ids = [id_, *(other for other in neighbour_ids if other != id_)]
        if len(ids) < min_size:
            return []
        vectors = self.get_vectors(ids)
        cosines = vectors @ vectors.T
        # Greedy growth can fail, so each neighbour is tried as the second member.
        for second in range(1, len(ids)):
            members = _grow_clique([0, second], cosines, max_size, similarity)
            if len(members) >= min_size:
                return [ids[member] for member in members]
        return []


def _create_index(centroids: Vector) -> faiss.Index:
    cell_count, width = centroids.shape
    coarse_quantizer = faiss.IndexFlatIP(width)
    coarse_quantizer.add(centroids)
    quantizer_type, cosine = faiss.ScalarQuantizer.QT_fp16, faiss.METRIC_INNER_PRODUCT
    index = faiss.IndexIVFScalarQuantizer(
        coarse_quantizer, width, cell_count, quantizer_type, cosine, False
    )
    index.train(centroids)  # centroids are precomputed, and fp16 needs no training
    index.set_direct_map_type(faiss.DirectMap.Hashtable)  # type: ignore[attr-defined]
    index.nprobe = _PROBED_CELL_COUNT
    return index


def _grow_clique(
    members: list[int], cosines: Vector, max_size: int, similarity: float
) -> list[int]:
    while len(members) < max_size:
        min_cosines = cosines[members].min(axis=0)
        min_cosines[members] = -1
        if min_cosines.max() <= similarity:
            break
        members.append(int(min_cosines.argmax()))
    return members
