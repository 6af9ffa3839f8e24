"""Store, expire and erase adapters' weights."""

from collections.abc import Collection
from typing import NamedTuple

from sqlalchemy import ColumnElement, Connection, Select, bindparam, func, select

from hsgdet.graph_store.adapters.tables import adapter_sources, adapters, training_records
from hsgdet.graph_store.catalog.tables import sources
from hsgdet.graph_store.database import Database
from hsgdet.graph_store.jobs.records import OPEN_STATUSES
from hsgdet.graph_store.jobs.tables import jobs

MAX_RETAINED_ADAPTERS = 20
_SELECT_DIGEST = select(adapters.c.digest).filter_by(digest=bindparam("digest"))


class AdapterSource(NamedTuple):
    source: str
    collection_id: int = 0
    """0 for a sighting's crop, and for an imported adapter."""


class StoredAdapter(NamedTuple):
    digest: str
    weights: bytes
    annotation_keys: Collection[str]
    sources: frozenset[AdapterSource]


def has_adapter(database: Database, digest: str) -> bool:
    with database.connect() as connection:
        return connection.scalar(_SELECT_DIGEST, {"digest": digest}) is not None


def read_adapter(database: Database, digest: str | None) -> StoredAdapter | None:
    """Return None if there is no `digest`, or its adapter has expired or was erased."""
    if digest is None:
        return None
    query = select(*adapter_sources.c["source", "collection_id"]).where(
        adapter_sources.c.digest == digest
    )
    with database.open_snapshot() as connection:
        if not (row := connection.execute(select(adapters).filter_by(digest=digest)).first()):
            return None
        found = frozenset(map(AdapterSource._make, connection.execute(query)))
    return StoredAdapter(digest, row.weights, row.annotation_keys, found)


def insert_adapter(connection: Connection, adapter: StoredAdapter) -> None:
    """Also deletes the expired adapters. Call it in the commit of the record that names it."""
    _delete_adapters(connection, [adapter.digest])
    keys = sorted(adapter.annotation_keys)
    connection.execute(
        adapters.insert(),
        {"digest": adapter.digest, "annotation_keys": keys, "weights": adapter.weights},
    )
    if rows := [source._asdict() for source in adapter.sources]:
        connection.execute(adapter_sources.insert().values(digest=adapter.digest), rows)
    _delete_adapters(connection, _find_expired_digests(connection))


def is_trained_from(database: Database, digest: str, source: str) -> bool:
    query = select(adapter_sources.c.digest).filter_by(digest=digest, source=source)
    with database.connect() as connection:
        return connection.scalar(query) is not None


def erase_source_adapters(connection: Connection, source: str) -> None:
    _erase_adapters(connection, adapter_sources.c.source == source)


def erase_collection_adapters(
    connection: Connection, collection_id: int, image_id: int | None = None
) -> None:
    """Erase the adapters trained from the collection, or its image. The caller holds its lock."""
    condition = adapter_sources.c.collection_id == collection_id
    if image_id is not None:
        image_sources = select(sources.c.source).filter_by(image_id=image_id)
        condition &= adapter_sources.c.source.in_(image_sources)
    _erase_adapters(connection, condition)


def _erase_adapters(connection: Connection, condition: ColumnElement[bool]) -> None:
    query = select(adapter_sources.c.digest).where(condition).distinct()
    _delete_adapters(connection, connection.scalars(query).all())


def _delete_adapters(connection: Connection, digests: Collection[str]) -> None:
    for table in (adapter_sources, adapters) if digests else ():
        connection.execute(table.delete().where(table.c.digest.in_(digests)))


def _find_expired_digests(connection: Connection) -> list[str]:
    """Return all but the most recently served adapters, and those that open jobs need."""
    records = training_records.c
    by_recency: Select = (
        select(adapters.c.digest)
        .join(training_records, records.adapter_digest == adapters.c.digest)
        .group_by(adapters.c.digest)
        .order_by(func.max(records.version).desc())
    )
    job_digest = (
        select(records.adapter_digest)
        .where(records.version <= jobs.c.vocabulary_version)
        .order_by(records.version.desc())
        .limit(1)
        .scalar_subquery()
    )
    needed = set(connection.scalars(select(job_digest).where(jobs.c.status.in_(OPEN_STATUSES))))
    oldest = connection.scalars(by_recency.offset(MAX_RETAINED_ADAPTERS))
    return [digest for digest in oldest if digest not in needed]
