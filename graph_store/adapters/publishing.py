"""Commit the result of a training as a vocabulary version."""

from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import replace

from sqlalchemy import Connection, select

from hsgdet.graph_store.adapters.inputs import build_imagery_condition, select_in_collections
from hsgdet.graph_store.adapters.record import TrainingRecord
from hsgdet.graph_store.adapters.tables import adapters
from hsgdet.graph_store.adapters.weights import (
    AdapterSource,
    StoredAdapter,
    has_adapter,
    insert_adapter,
)
from hsgdet.graph_store.catalog.collections import exclude_writers
from hsgdet.graph_store.catalog.tables import images, sources
from hsgdet.graph_store.tables import purges, versions
from hsgdet.graph_store.vocabulary.history import CommitInfo
from hsgdet.graph_store.vocabulary.snapshot import Vocabulary
from hsgdet.graph_store.vocabulary.store import StaleWriteError, VocabularyStore


class ObsoleteTrainingError(RuntimeError):
    """What the training started from was erased, undone or replaced meanwhile."""


def publish_training(
    store: VocabularyStore,
    start: Vocabulary,
    record: TrainingRecord,
    summary: str,
    adapter: StoredAdapter | None = None,
    read_sources: Collection[AdapterSource] = (),
) -> None:
    """Commit `record`, and `adapter` if it is new. Raises ObsoleteTrainingError.

    Args:
        start: the version whose inputs were read.
        read_sources: those of the adapter's sources whose pixels this training read.
    """

    def write_adapter(connection: Connection) -> None:
        if _has_reverted(connection, start.version):
            raise ObsoleteTrainingError("an edit was undone or rolled back")
        if adapter:
            exclude_writers(connection)  # a deletion then either precedes this, or sees the adapter
            _check_sources(connection, start, adapter, read_sources)
            insert_adapter(connection, adapter)

    if not _commit_record(store, start, record, summary, write_adapter):
        raise ObsoleteTrainingError("the store has other weights or another adapter")


def withdraw_erased_adapter(store: VocabularyStore, vocabulary: Vocabulary) -> bool:
    """If the adapter of `vocabulary` was erased, make a version without it, and return True.

    A deletion in the catalog erases the weights, but cannot take the vocabulary's lock.
    """
    digest = vocabulary.training.adapter_digest
    if digest is None or has_adapter(store, digest):
        return False
    summary = "Removed the adapter, since imagery that trained it was deleted"
    _commit_record(store, vocabulary, TrainingRecord(), summary, None)
    return True


def _commit_record(
    store: VocabularyStore,
    start: Vocabulary,
    record: TrainingRecord,
    summary: str,
    write_extra: Callable[[Connection], None] | None,
) -> bool:
    """Return False, and write nothing, if the latest record is not that of `start`."""
    with store.write_lock():
        while True:
            latest = store.load_vocabulary(head := store.read_head(), start)
            names = ("generation", "fingerprint", "training")
            if any(getattr(latest, name) != getattr(start, name) for name in names):
                return False
            if record == latest.training:
                return True
            after, commit_info = (
                replace(latest, training=record),
                CommitInfo("worker", "train", summary),
            )
            with suppress(StaleWriteError):  # a concurrent mode change or restore
                store.commit(head, latest, after, commit_info, write_extra)
                return True


def _has_reverted(connection: Connection, since_version: int) -> bool:
    query = select(versions.c.version).where(
        versions.c.version > since_version, versions.c.action.in_(["undo", "rollback"])
    )
    return connection.scalar(query.limit(1)) is not None


def _check_sources(
    connection: Connection,
    start: Vocabulary,
    adapter: StoredAdapter,
    read_sources: Collection[AdapterSource],
) -> None:
    purged = connection.scalars(select(purges.c.source).where(purges.c.version > start.version))
    stored_query = select_in_collections(sources, sources.c.source, images.c.collection_id).where(
        images.c.collection_id.in_({source.collection_id for source in read_sources}),
        build_imagery_condition(sources),
    )
    stored = set(map(AdapterSource._make, connection.execute(stored_query)))
    previous_query = select(adapters.c.digest).filter_by(digest=start.adapter_digest)
    if (
        not set(purged).isdisjoint(source for source, _ in adapter.sources)
        or any(source.collection_id and source not in stored for source in read_sources)
        or (start.adapter_digest and connection.scalar(previous_query) is None)
    ):
        raise ObsoleteTrainingError("imagery that it was trained from was erased")
