"""Bring stored labels up to date with the vocabulary, from the stored embeddings."""

import logging
import time
from collections.abc import Iterator, Sequence
from itertools import groupby

import numpy as np

from hsgdet.graph_store.catalog.deletion import erase_deleted_collections
from hsgdet.graph_store.catalog.records import (
    compute_detection_ids,
    compute_total_envelope,
    get_block_ids,
)
from hsgdet.graph_store.catalog.relabelling import (
    LabelChanges,
    LabelTarget,
    StaleBlock,
    StoredBatch,
    count_stale_predictions,
    iter_stale_batches,
    read_batch,
    read_row_blocks,
    write_labels,
)
from hsgdet.graph_store.catalog.tables import ENVELOPE_COLUMNS
from hsgdet.graph_store.catalog.writing import CollectionTransaction
from hsgdet.graph_store.database import Database
from hsgdet.graph_store.vectors import STORED_DTYPE
from hsgdet.graph_store.vocabulary.snapshot import Vocabulary
from hsgdet.graph_store.vocabulary.store import VocabularyStore
from hsgdet.model.artifact import ModelFiles
from hsgdet.model.embeddings import CLIP_WIDTH, EMBEDDING_WIDTH
from hsgdet.model.predictions import Predictions
from hsgdet.service.background import BackgroundThread
from hsgdet.service.catalog.ground import (
    decode_geometry,
    encode_labels,
    group_by_image,
    set_ground_columns,
)
from hsgdet.service.catalog.label_keys import get_keyed_labeller
from hsgdet.service.settings import Settings

_POLL_SECONDS = 0.5
_RETRY_SECONDS = 5
_VOCABULARY_REFRESH_SECONDS = 5
_LABEL_FIELDS = ["id", "class_id", "subclass_id", "status", "score", "polygon"]
log = logging.getLogger(__name__)


class Relabeller:
    """Relabels with one vocabulary version. Several processes may run one at the same time."""

    def __init__(
        self,
        database: Database,
        vocabulary: Vocabulary,
        files: ModelFiles,
        settings: Settings,
        collection_id: int | None = None,
    ) -> None:
        self._database, self._vocabulary = database, vocabulary
        self._labeller = get_keyed_labeller(vocabulary, files, settings)
        self._target = LabelTarget(files.fingerprint, self._labeller.label_key, collection_id)
        # Prototypes from other weights cannot be compared with these weights' embeddings.
        self._is_enabled = vocabulary.fingerprint == files.fingerprint
        self._needs_semantic = bool(vocabulary.text_prototypes)

    def count_pending(self) -> int:
        return count_stale_predictions(self._database, self._target) if self._is_enabled else 0

    def iter_pending_batches(self, first_block_id: int = 0) -> Iterator[list[StaleBlock]]:
        if self._is_enabled:
            yield from iter_stale_batches(self._database, self._target, first_block_id)

    def relabel_all(self) -> None:
        for blocks in self.iter_pending_batches():
            self.relabel_batch(blocks)

    def relabel_batch(self, blocks: Sequence[StaleBlock]) -> None:
        """Label with no lock held, then write only the detections that changed."""
        with self._database.open_snapshot() as connection:
            batch = read_batch(connection, blocks, with_semantic=self._needs_semantic)
        if batch.blocks:
            changes = self._compute_changes(batch)
            with self._database.begin() as connection:
                write_labels(connection, changes, self._vocabulary)

    def relabel_row(
        self, transaction: CollectionTransaction, image_id: int, slice_row: int
    ) -> None:
        """Relabel one row of slices, under its collection's lock."""
        connection = transaction.connection
        if blocks := read_row_blocks(connection, image_id, slice_row):
            batch = read_batch(connection, blocks, with_semantic=self._needs_semantic)
            write_labels(connection, self._compute_changes(batch), self._vocabulary)

    def _compute_changes(self, batch: StoredBatch) -> LabelChanges:
        rows = groupby(batch.blocks, lambda block: (block.image_id, block.slice_row))
        new = np.concatenate([self._label_row(batch, list(row)) for _, row in rows])
        new, old = new[new["id"].argsort()], batch.detections
        _, new_indices, old_indices = np.intersect1d(new["id"], old["id"], True, True)
        is_equal = new[_LABEL_FIELDS][new_indices] == old[_LABEL_FIELDS][old_indices]
        is_moved = (new["polygon"][new_indices] != old["polygon"][old_indices]).any(axis=(1, 2))
        for name in (*ENVELOPE_COLUMNS, "length_m"):
            new[name][new_indices] = old[name][old_indices]
        self._georeference(batch, new, np.delete(np.arange(len(new)), new_indices[~is_moved]))
        block_ids = get_block_ids(new["id"])
        return LabelChanges(
            batch.blocks,
            self._target.label_key,
            np.delete(old["id"], old_indices[is_equal]),
            np.delete(new, new_indices[is_equal]),
            {b.id: compute_total_envelope(new[block_ids == b.id]) for b in batch.blocks},
        )

    def _label_row(self, batch: StoredBatch, blocks: list[StaleBlock]) -> np.ndarray:
        parts = [batch.predictions[block.id] for block in blocks]
        attributes = np.concatenate([part.attributes for part in parts])
        embeddings = np.zeros((len(attributes), EMBEDDING_WIDTH), STORED_DTYPE)
        embeddings[:, CLIP_WIDTH:] = np.concatenate([part.appearance_embeddings for part in parts])
        if self._needs_semantic:
            embeddings[:, :CLIP_WIDTH] = np.concatenate(
                [part.semantic_embeddings for part in parts]
            )
        is_from_adapter = np.repeat(
            [block.is_from_adapter for block in blocks], [b.prediction_count for b in blocks]
        )
        predictions = Predictions(
            polygons=attributes["polygon"],
            scores=attributes["score"],
            objectness=attributes["objectness"],
            nodes=attributes["node"] * ~is_from_adapter,
            is_known=attributes["is_known"],
            embeddings=embeddings,
            cut_sides=np.zeros((len(attributes), 4), bool),
            class_ids=attributes["node"] * is_from_adapter,
        )
        geometry = decode_geometry(batch.images[blocks[0].image_id].geometry)
        labeller = self._labeller.get_labeller(batch.adapter_class_ids.get(blocks[0].id, ()))
        labels = labeller.assign_labels(
            predictions, 0, (geometry.width, geometry.height), geometry.gsd
        )
        prediction_ids = np.concatenate(
            [compute_detection_ids(b.id, np.arange(b.prediction_count)) for b in blocks]
        )
        return encode_labels(labels, prediction_ids[labels["row"]] + labels["slot"])

    def _georeference(
        self, batch: StoredBatch, detections: np.ndarray, indices: np.ndarray
    ) -> None:
        images_by_block = {block.id: batch.images[block.image_id] for block in batch.blocks}
        for image, positions in group_by_image(detections[indices], images_by_block):
            selected = detections[indices[positions]]
            set_ground_columns(selected, decode_geometry(image.geometry))
            detections[indices[positions]] = selected


class RelabellingThread(BackgroundThread):
    """Runs in the worker. It also finishes deleting collections after a crash."""

    def __init__(self, store: VocabularyStore, files: ModelFiles, settings: Settings) -> None:
        super().__init__()
        self._store, self._files, self._settings = store, files, settings
        self._vocabulary: Vocabulary | None = None
        self._next_block_id = 0

    def _run_loop(self) -> None:
        while not self._stopping.wait(_POLL_SECONDS):
            try:
                erase_deleted_collections(self._store)
                while not (self._relabel_until_refresh() or self._stopping.is_set()):
                    pass
            except Exception as error:  # the thread must survive any error
                log.warning("relabelling failed; retrying in %s s: %r", _RETRY_SECONDS, error)
                self._stopping.wait(_RETRY_SECONDS)

    def _relabel_until_refresh(self) -> bool:
        """Return whether no block is left. A later call continues at the next block."""
        self._vocabulary = self._store.load_latest(self._vocabulary)
        relabeller = Relabeller(self._store, self._vocabulary, self._files, self._settings)
        deadline = time.monotonic() + _VOCABULARY_REFRESH_SECONDS
        for index, blocks in enumerate(relabeller.iter_pending_batches(self._next_block_id)):
            self._next_block_id = blocks[0].id
            if self._stopping.is_set() or (index and time.monotonic() > deadline):
                return False
            relabeller.relabel_batch(blocks)
        return True
