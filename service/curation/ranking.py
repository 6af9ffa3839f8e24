"""Rank a class's members by their cosine to the mean of all its members."""

import threading
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from cachetools import LRUCache
from numpy.typing import NDArray

from hsgdet.graph_store.errors import TRANSIENT_STORE_ERRORS
from hsgdet.graph_store.sightings.queries import read_embedding_suffixes, read_member_ids
from hsgdet.graph_store.vectors import unpack_vector
from hsgdet.graph_store.vocabulary.history import read_last_embedding_version
from hsgdet.graph_store.vocabulary.snapshot import Vocabulary
from hsgdet.graph_store.vocabulary.store import VocabularyStore
from hsgdet.graph_store.worker_status import read_worker_status
from hsgdet.model.embeddings import APPEARANCE_WIDTH, get_appearance_embedding, l2_normalize
from hsgdet.service.background import BackgroundThread

_MAX_CACHED_CLASSES = 256
_MIN_PRELOADED_SUPPORT = 2000
_SOURCE_HASH_DIGITS = 15
_DECIMALS = 4
_ROW_DTYPE = np.dtype(
    [("id", "i8"), ("source", "i8"), ("seen_at", "f8"), ("vector", "f4", APPEARANCE_WIDTH)]
)


class Ranking(NamedTuple):
    """Every array has one item per member, by descending similarity."""

    ids: NDArray[np.int64]
    similarities: NDArray[np.float64]
    source_hashes: NDArray[np.int64]
    timestamps: NDArray[np.float64]


class MemberRanker:
    """Caches the members' appearance embeddings, 1 KB each, and reads only those it lacks."""

    def __init__(self, store: VocabularyStore) -> None:
        self.store = store
        self._lock = threading.Lock()
        self._rows_by_class: LRUCache[int, np.ndarray] = LRUCache(_MAX_CACHED_CLASSES)
        self._embedding_key = 0, 0, False

    def rank_class(self, vocabulary: Vocabulary, class_id: int) -> Ranking:
        prototype_ids = [p.id for p in vocabulary.prototypes_by_class.get(class_id, [])]
        with self._lock:
            key = (
                vocabulary.generation,
                read_last_embedding_version(self.store),
                bool(read_worker_status(self.store).reembedding),
            )
            if key != self._embedding_key:
                self._rows_by_class.clear()
                self._embedding_key = key
            for merged_id in self._rows_by_class.keys() - vocabulary.prototypes_by_class.keys():
                del self._rows_by_class[merged_id]
            rows = self._rows_by_class.pop(class_id, np.empty(0, _ROW_DTYPE))
            self._update_rows(rows, read_member_ids(self.store, prototype_ids))
            self._rows_by_class[class_id] = rows
            # einsum is faster here than BLAS, whose threads would compete with inference.
            direction = l2_normalize(np.einsum("ij->j", rows["vector"]))
            cosines = np.einsum("ij,j->i", rows["vector"], direction).astype(float).round(_DECIMALS)
            # The id's high bits break ties, so every process pages in the same order.
            keys = (np.rint(-cosines * 10**_DECIMALS).astype(np.int64) << 48) | (rows["id"] >> 15)
            order = np.argsort(keys)
            return Ranking(
                rows["id"][order], cosines[order], rows["source"][order], rows["seen_at"][order]
            )

    def _update_rows(self, rows: np.ndarray, member_ids: NDArray[np.int64]) -> None:
        """Make `rows` hold `member_ids`. It is resized in place, since a copy takes longer."""
        # Set operations are several times faster on sorted arrays.
        order, member_ids = np.argsort(rows["id"]), np.sort(member_ids)
        cached_ids, is_member = rows["id"][order], np.empty(len(rows), bool)
        is_member[order] = np.isin(cached_ids, member_ids, assume_unique=True)
        kept_count = int(is_member.sum())
        tail_indices = kept_count + np.flatnonzero(is_member[kept_count:])
        rows[np.flatnonzero(~is_member[:kept_count])] = rows[tail_indices]
        new_ids = np.setdiff1d(member_ids, cached_ids, assume_unique=True)
        rows.resize(kept_count, refcheck=False)
        for page in read_embedding_suffixes(self.store, new_ids.tolist(), APPEARANCE_WIDTH):
            ids, sources, times, suffixes = zip(*page, strict=True)
            rows.resize(len(rows) + len(page), refcheck=False)
            new_rows = rows[-len(page) :]
            new_rows["id"] = ids
            new_rows["source"] = [int(source[:_SOURCE_HASH_DIGITS], 16) for source in sources]
            new_rows["seen_at"] = [time.timestamp() for time in times]
            vectors = unpack_vector(b"".join(suffixes)).reshape(len(page), APPEARANCE_WIDTH)
            new_rows["vector"] = get_appearance_embedding(vectors)


class RankingPreloader(BackgroundThread):
    """Ranks the large classes once, so that the first request for one is not slow."""

    def __init__(self, ranker: MemberRanker, vocabulary: Vocabulary) -> None:
        super().__init__()
        self._ranker = ranker
        self._vocabulary = vocabulary

    def _run_loop(self) -> None:
        for node in self._vocabulary.listed_classes:
            if node.support >= _MIN_PRELOADED_SUPPORT and not self._stopping.is_set():
                with suppress(*TRANSIENT_STORE_ERRORS):
                    self._ranker.rank_class(self._vocabulary, node.id)
