"""FAISS indexes of stored appearance embeddings. Only a child process imports this module."""

import math
from pathlib import Path

import faiss
import numpy as np

from hsgdet.graph_store.catalog.blocks import iter_batches
from hsgdet.graph_store.catalog.errors import IndexNotReadyError
from hsgdet.graph_store.catalog.reader import CatalogReader, open_catalog_reader
from hsgdet.graph_store.catalog.records import PREDICTIONS_PER_BLOCK, compute_detection_ids
from hsgdet.graph_store.database import build_sqlite_url
from hsgdet.graph_store.errors import TRANSIENT_STORE_ERRORS
from hsgdet.graph_store.vocabulary.store import VocabularyStore
from hsgdet.model.arrays import FloatArray, IntArray
from hsgdet.model.embeddings import APPEARANCE_WIDTH, l2_normalize

MAX_EXACT_SIZE = 100_000
_CELLS_PER_SQRT_SIZE = 0.25
_PROBED_CELL_COUNT = 16
_TRAINING_VECTORS_PER_CELL = 64
_REBUILD_GROWTH_FACTOR = 4
_BLOCKS_PER_ADD = 64


class _CollectionIndex:
    """One collection's predictions from one model, keyed by prediction id.

    Search is exact up to `MAX_EXACT_SIZE` vectors. A larger index is an inverted file of 8-bit
    codes, of which the nearest cells are probed.
    """

    def __init__(self, collection_id: int, fingerprint: str) -> None:
        self._collection_id, self._fingerprint = collection_id, fingerprint
        self._revision: int | None = None
        self._block_ids: set[int] = set()
        self._max_size = MAX_EXACT_SIZE
        self.index = _create_index("IDMap,SQfp16")

    def synchronize(self, reader: CatalogReader, revision: int) -> None:
        if revision == self._revision:
            return
        sizes = reader.read_block_sizes(self._collection_id, self._fingerprint)
        if (size := sum(sizes.values())) > self._max_size:
            self.index, self._block_ids = _train_index(reader, list(sizes), size), set()
            self._max_size = _REBUILD_GROWTH_FACTOR * size
        if deleted_ids := self._block_ids - sizes.keys():
            indices = np.arange(PREDICTIONS_PER_BLOCK)
            ids = np.concatenate([compute_detection_ids(id_, indices) for id_ in deleted_ids])
            self.index.remove_ids(ids)  # type: ignore[arg-type]
            self._block_ids -= deleted_ids
        for batch in iter_batches(sorted(sizes.keys() - self._block_ids), _BLOCKS_PER_ADD):
            ids, vectors = _read_vectors(reader, list(batch))
            self.index.add_with_ids(vectors, ids.astype(np.int64))
            self._block_ids.update(batch)
        self._revision = revision


class SimilarityIndex:
    """Builds a collection's index in memory on its first search, and then keeps it current."""

    def __init__(self, url: str | None, sqlite_path: str) -> None:
        faiss.omp_set_num_threads(1)  # a search is too short to share between threads
        self._store = VocabularyStore.open(
            url or build_sqlite_url(Path(sqlite_path)), migrate=False
        )
        self._generation: int | None = None
        self._indexes: dict[tuple[int, str], _CollectionIndex] = {}

    def search(
        self, vector: FloatArray, fingerprint: str, collection_id: int | None, count: int
    ) -> tuple[IntArray, FloatArray]:
        """Return up to `count` prediction ids and their cosines, most similar first."""
        try:
            return self._search(vector, fingerprint, collection_id, count)
        except TRANSIENT_STORE_ERRORS as error:
            raise IndexNotReadyError("the store cannot be reached; retry") from error

    def _search(
        self, vector: FloatArray, fingerprint: str, collection_id: int | None, count: int
    ) -> tuple[IntArray, FloatArray]:
        if (generation := self._store.read_head().generation) != self._generation:
            self._indexes, self._generation = {}, generation  # a restore replaces the blocks
        all_ids, all_cosines = [np.zeros(0, int)], [np.zeros(0)]
        with open_catalog_reader(self._store) as reader:
            revisions = {stored.id: stored.revision for stored in reader.read_collections()}
            self._indexes = {key: i for key, i in self._indexes.items() if key[0] in revisions}
            for id_, revision in revisions.items():
                if collection_id in (None, id_):
                    if (key := (id_, fingerprint)) not in self._indexes:
                        self._indexes[key] = _CollectionIndex(*key)
                    self._indexes[key].synchronize(reader, revision)
                    [cosines], [ids] = self._indexes[key].index.search(vector[None], count)
                    all_ids.append(ids[ids >= 0])
                    all_cosines.append(cosines[ids >= 0])
        ids, cosines = np.concatenate(all_ids), np.concatenate(all_cosines)
        order = np.lexsort((ids, -cosines))[:count]
        return ids[order], cosines[order]


def _create_index(description: str) -> faiss.Index:
    return faiss.index_factory(APPEARANCE_WIDTH, description, faiss.METRIC_INNER_PRODUCT)


def _train_index(reader: CatalogReader, block_ids: list[int], size: int) -> faiss.Index:
    cell_count = math.ceil(_CELLS_PER_SQRT_SIZE * size**0.5)
    step = max(1, size // (_TRAINING_VECTORS_PER_CELL * cell_count))
    index = _create_index(f"IVF{cell_count},SQ8")
    inverted_file = faiss.extract_index_ivf(index)
    inverted_file.nprobe, inverted_file.cp.min_points_per_centroid = _PROBED_CELL_COUNT, 1
    index.train(_read_vectors(reader, block_ids[::step])[1])
    return index


def _read_vectors(reader: CatalogReader, block_ids: list[int]) -> tuple[IntArray, FloatArray]:
    blocks = dict(reader.iter_block_embeddings(block_ids))
    ids = [compute_detection_ids(id_, np.arange(len(vectors))) for id_, vectors in blocks.items()]
    vectors = np.concatenate(list(blocks.values()), dtype=np.float32)
    return np.concatenate(ids), l2_normalize(vectors)
