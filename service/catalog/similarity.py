"""Find the stored detections that look most like a given one."""

from concurrent.futures import ThreadPoolExecutor
from typing import Self

import numpy as np

from hsgdet.graph_store.catalog.errors import IndexNotReadyError, NoEmbeddingError
from hsgdet.graph_store.catalog.reader import open_catalog_reader
from hsgdet.graph_store.catalog.records import SLOTS_PER_PREDICTION, get_prediction_ids
from hsgdet.model.arrays import FloatArray, IntArray
from hsgdet.model.embeddings import l2_normalize
from hsgdet.service.catalog.filters import CatalogFilters
from hsgdet.service.catalog.ground import select_best_labels
from hsgdet.service.catalog.schemas import SimilarDetection, SimilarReply
from hsgdet.service.catalog.view import Catalog
from hsgdet.service.child_process import ChildProcess
from hsgdet.service.stores import get_embedded_database_path

_TIMEOUT_SECONDS = 30
_CANDIDATES_PER_RESULT = 16
_CANDIDATE_GROWTH_FACTOR = 8
_MAX_CANDIDATES = 100_000


class SimilaritySearch:
    """FAISS runs in a child process, because this one may hold PyTorch and its OpenMP runtime."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._child = ChildProcess(
            "similarity index",
            "hsgdet.service.catalog.similarity_index:SimilarityIndex",
            url.get_secret_value() if (url := catalog.settings.database_url) else None,
            str(get_embedded_database_path(catalog.settings)),
        )
        # A search that times out keeps building the index on this thread.
        self._executor = ThreadPoolExecutor(1, "similarity")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._executor.shutdown(wait=False, cancel_futures=True)
        self._child.close()

    def find_similar(self, detection_id: int, filters: CatalogFilters, limit: int) -> SimilarReply:
        """Search the detections that the same weights made, and that `filters` select.

        Raises:
            CatalogNotFoundError, UnknownLabelError, IndexNotReadyError, NoEmbeddingError
        """
        catalog = self._catalog
        with open_catalog_reader(catalog.database) as reader:
            row = reader.find_detection(detection_id)
            [image] = reader.read_detection_images(row).values()
            vector = l2_normalize(reader.read_embeddings(row["id"])[0].astype(np.float32))
        if not vector.any():
            raise NoEmbeddingError(
                f"detection {detection_id} comes from a review alone, and has no embedding to "
                "compare; search from one that the model made"
            )
        name, count = filters.collection, _CANDIDATES_PER_RESULT * limit
        collection_id = None if name is None else catalog.find_collection_id(name)
        while True:
            # No connection is held during the search, which may have to build an index.
            ids, cosines = self._search(vector, image.fingerprint, collection_id, count)
            candidates = ids[ids != get_prediction_ids(row["id"][0]), None]
            with catalog.open_view(name) as view:
                candidate_ids = (candidates + np.arange(SLOTS_PER_PREDICTION)).ravel().tolist()
                rows = view.reader.read_by_ids(candidate_ids, view.build_selection(filters))
                rows = select_best_labels(rows)
                if len(rows) >= limit or len(ids) < count or count >= _MAX_CANDIDATES:
                    order = ids.argsort()
                    ranks = order[ids[order].searchsorted(get_prediction_ids(rows["id"]))]
                    best = ranks.argsort()[:limit]
                    similarities = cosines[ranks[best]].clip(-1, 1).round(4).tolist()
                    detections = [
                        SimilarDetection(**vars(found), similarity=similarity)
                        for found, similarity in zip(
                            view.build_detections(rows[best]), similarities, strict=True
                        )
                    ]
                    return SimilarReply(detections=detections, **view.reply_fields)
            count = min(_CANDIDATE_GROWTH_FACTOR * count, _MAX_CANDIDATES)

    def _search(
        self, vector: FloatArray, fingerprint: str, collection_id: int | None, count: int
    ) -> tuple[IntArray, FloatArray]:
        arguments = vector, fingerprint, collection_id, count
        future = self._executor.submit(self._child.call, "search", *arguments)
        try:
            return future.result(_TIMEOUT_SECONDS)
        except TimeoutError:
            future.cancel()
            raise IndexNotReadyError("the similarity index is being built; retry") from None
        except ChildProcessError as error:
            raise IndexNotReadyError(f"{error}; retry, which builds the index again") from error
