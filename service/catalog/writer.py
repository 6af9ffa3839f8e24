"""Store the rows that `RowRecorder` built, and give the returned detections their ids."""

import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime
from functools import cache
from itertools import groupby
from typing import Protocol

import numpy as np

from hsgdet.graph_store.catalog.images import read_images
from hsgdet.graph_store.catalog.records import (
    IDS_PER_BLOCK,
    POLYGON_SCALE,
    SCORE_SCALE,
    AdapterSearch,
    ImageDescription,
    NewBlock,
    StoredImage,
    get_prediction_ids,
)
from hsgdet.graph_store.catalog.reviews import Review, read_reviews
from hsgdet.graph_store.catalog.writing import (
    CollectionTransaction,
    SliceRow,
    StoredRow,
    begin_collection_transaction,
)
from hsgdet.graph_store.vocabulary.snapshot import Vocabulary
from hsgdet.graph_store.vocabulary.store import VocabularyStore
from hsgdet.model.artifact import ModelFiles
from hsgdet.model.polygons import find_overlaps
from hsgdet.service.catalog.ground import get_polygons
from hsgdet.service.catalog.overlaps import link_overlapping_detections, pair_greedily
from hsgdet.service.catalog.recording import CatalogRow
from hsgdet.service.catalog.relabelling import Relabeller
from hsgdet.service.detection.labelling import KNOWN, STATUSES
from hsgdet.service.review.placement import ReviewPlacer
from hsgdet.service.schemas import CodedWarning, Detection, ImageSummary
from hsgdet.service.settings import Settings

_IMAGERY_FULL_WARNING = CodedWarning(
    "imagery_full",
    "the detections were stored, but not all of the imagery: delete a collection's imagery or "
    "raise HSGDET_MAX_IMAGERY_BYTES, then send the image again",
)


class RecordedStep(Protocol):
    @property
    def catalog_row(self) -> CatalogRow | None: ...

    @property
    def summary(self) -> ImageSummary: ...

    @property
    def detections(self) -> Sequence[Detection]: ...


class CatalogWriter:
    def __init__(self, store: VocabularyStore, files: ModelFiles, settings: Settings) -> None:
        self._store, self._files, self._settings = store, files, settings
        self._vocabulary: Vocabulary | None = None
        self._max_prediction_count = settings.max_collection_detections
        self._max_imagery_bytes = settings.max_imagery_bytes
        # Threads wait here, and so neither hold a connection nor poll SQLite's lock.
        self._lock = threading.Lock()

    def store_steps(self, steps: Iterable[RecordedStep], received_at: datetime) -> None:
        """Commit the steps' rows in one transaction, then set `image_id` and each `id` in place.

        Of a row that is stored already, only the predictions of an older adapter are replaced. An
        image is skipped if one of its files was purged after `received_at`.

        Raises:
            CollectionFullError: nothing was stored.
        """
        rows = [(step, step.catalog_row) for step in steps if step.catalog_row]
        for name, group in groupby(rows, lambda pair: pair[1].collection):
            with self.begin_transaction(name) as transaction:
                results = [
                    (step, patches, self._store_row(transaction, row))
                    for step, (_, row, patches) in group
                    if not transaction.is_purged(row.image, received_at)
                ]
                for step, patches, stored in results:
                    if patches and not transaction.store_patches(
                        stored.image_id, patches, self._max_imagery_bytes
                    ):
                        step.summary.add_warning(_IMAGERY_FULL_WARNING)
            for step, _, stored in results:
                step.summary.image_id = stored.image_id
                _assign_ids(step.detections, stored.detections)

    @contextmanager
    def begin_transaction(self, collection: str) -> Iterator[CollectionTransaction]:
        limit = self._max_prediction_count
        with self._lock, begin_collection_transaction(self._store, collection, limit) as opened:
            yield opened

    def replace_adapter_rows(
        self,
        transaction: CollectionTransaction,
        image_id: int,
        slice_row: int,
        search: AdapterSearch,
        blocks: Sequence[NewBlock],
    ) -> np.ndarray | None:
        """Replace the adapter's predictions in a stored row, and return its new detections.

        Returns None, and changes nothing, if the row has this adapter's or a later one's.
        """
        orphans = transaction.replace_adapter_blocks(image_id, slice_row, search, blocks)
        if orphans is None:
            return None
        relabeller = Relabeller(self._store, self._load_vocabulary(), self._files, self._settings)
        relabeller.relabel_row(transaction, image_id, slice_row)
        detections, is_from_adapter = transaction.read_row_detections(image_id, slice_row)
        [image] = read_images(transaction.connection, [image_id]).values()
        stored = StoredRow(image_id, True, detections[is_from_adapter], orphans)
        self._link_row(transaction, image, stored)
        return stored.detections

    def _load_vocabulary(self) -> Vocabulary:
        self._vocabulary = self._store.load_latest(self._vocabulary)
        return self._vocabulary

    def _store_row(self, transaction: CollectionTransaction, row: SliceRow) -> StoredRow:
        stored = transaction.store_row(row)
        self._link_row(transaction, row.image, stored)
        if stored.is_new:
            return stored
        image_id, slice_row = stored.image_id, row.slice_row
        blocks = [block for block in row.blocks if block.is_from_adapter]
        if self.replace_adapter_rows(transaction, image_id, slice_row, row.search, blocks) is None:
            return stored
        return stored._replace(detections=transaction.read_row_detections(image_id, slice_row)[0])

    def _link_row(
        self,
        transaction: CollectionTransaction,
        image: ImageDescription | StoredImage,
        stored: StoredRow,
    ) -> None:
        """Link the row's duplicates, and apply the reviews of the objects in it."""

        @cache
        def get_placer() -> ReviewPlacer:
            return ReviewPlacer(transaction, self._load_vocabulary())

        unlinked = stored.detections if stored.is_new else stored.detections[:0]
        moved: list[Review] = []
        if standalone := stored.standalone_reviews:
            moved += get_placer().attach_standalone_reviews(standalone, stored.detections)
        if stored.orphaned_reviews:
            moved += get_placer().adopt_reviews(stored.image_id, stored.orphaned_reviews)
        if moved:
            duplicate_ids = get_placer().link_to_copies(moved)
            unlinked = unlinked[~np.isin(get_prediction_ids(unlinked["id"]), duplicate_ids)]
        links = link_overlapping_detections(transaction, stored.image_id, image, unlinked)
        linked_ids = {*links, *links.values()}
        reviews = read_reviews(
            transaction.connection, "block_id", list({i // IDS_PER_BLOCK for i in linked_ids})
        )
        if reviews := [review for review in reviews if review.prediction_id in linked_ids]:
            get_placer().copy_to_duplicates(reviews, overwrite=False)


def _assign_ids(detections: Sequence[Detection], stored: np.ndarray) -> None:
    """Pair by value or, for a row that an earlier run stored with other labels, by overlap."""
    polygons = np.reshape([detection.polygon for detection in detections], (-1, 4, 2))
    corners = np.rint(polygons * POLYGON_SCALE).astype(stored["polygon"].dtype)
    indices_by_value = {
        (polygon.tobytes(), STATUSES[status], score): index
        for index, (polygon, status, score) in enumerate(
            stored[["polygon", "status", "score"]].tolist()
        )
    }
    unpaired, is_free = [], np.ones(len(stored), bool)
    for position, (detection, polygon) in enumerate(zip(detections, corners, strict=True)):
        value = polygon.tobytes(), detection.status, round(detection.score * SCORE_SCALE)
        if (index := indices_by_value.pop(value, None)) is None:
            unpaired.append(position)
        else:
            detection.id, is_free[index] = int(stored["id"][index]), False
    if unpaired:
        free = stored[is_free]
        pairs = find_overlaps(polygons[unpaired], get_polygons(free))
        is_known = np.array([detections[position].status == "known" for position in unpaired])
        is_same_slot = is_known[pairs.first] == (free["status"][pairs.second] == KNOWN)
        for first, second in pair_greedily(
            pairs.first, pairs.second, pairs.iou + is_same_slot / 10
        ):
            detections[unpaired[first]].id = int(free["id"][second])
