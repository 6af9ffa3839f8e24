"""Collections, and their write locks, which are independent of the vocabulary's.

On Postgres, a collection's row is its lock. On SQLite, any write takes the database's lock.
"""

from datetime import UTC, datetime
from typing import NamedTuple

from sqlalchemy import Connection, bindparam, select, text
from sqlalchemy.dialects import postgresql, sqlite

from hsgdet.graph_store.catalog.tables import collections

_LOCK = collections.update().values(revision=collections.c.revision)
_LOCK_BY_NAME = _LOCK.filter_by(name=bindparam("collection")).returning(collections.c.id)
_ADD_PREDICTIONS = (
    collections.update()
    .filter_by(id=bindparam("collection_id"))
    .values(
        prediction_count=collections.c.prediction_count + bindparam("amount"),
        revision=collections.c.revision + 1,
    )
    .returning(collections.c.prediction_count)
)
_INCREMENT_REVIEW_REVISION = (
    collections.update()
    .filter_by(id=bindparam("collection_id"))
    .values(review_revision=collections.c.review_revision + 1)
)
_INCREMENT_IF_REVIEWED = _INCREMENT_REVIEW_REVISION.where(collections.c.review_revision > 0)


class StoredCollection(NamedTuple):
    id: int
    name: str
    created_at: datetime
    revision: int
    prediction_count: int


def read_collections(connection: Connection) -> list[StoredCollection]:
    query = select(*collections.c[StoredCollection._fields])
    query = query.where(collections.c.name.is_not(None)).order_by(collections.c.name)
    return [StoredCollection(*row) for row in connection.execute(query)]


def lock_collection(connection: Connection, collection_id: int) -> None:
    """Exclude the collection's other writers until the transaction ends."""
    connection.execute(_LOCK.filter_by(id=collection_id))


def lock_or_create_collection(connection: Connection, name: str) -> int:
    """As `lock_collection`, by name. Returns the collection's id."""
    while (collection_id := connection.scalar(_LOCK_BY_NAME, {"collection": name})) is None:
        dialect = sqlite if connection.dialect.name == "sqlite" else postgresql
        insert = dialect.insert(collections).on_conflict_do_nothing()
        connection.execute(
            insert.values(name=name, created_at=datetime.now(UTC), revision=0, prediction_count=0)
        )
    return collection_id


def increment_review_revision(
    connection: Connection, collection_id: int, *, only_if_reviewed: bool = False
) -> None:
    """Record that the collection's training inputs may have changed. This also takes its lock."""
    statement = _INCREMENT_IF_REVIEWED if only_if_reviewed else _INCREMENT_REVIEW_REVISION
    connection.execute(statement, {"collection_id": collection_id})


def exclude_writers(connection: Connection) -> None:
    """In a transaction that has already written, take the locks of all collections."""
    if connection.dialect.name == "postgresql":
        connection.execute(text(f"LOCK TABLE {collections.name} IN SHARE ROW EXCLUSIVE MODE"))


def add_to_prediction_count(connection: Connection, collection_id: int, amount: int) -> int:
    """Record that blocks were added or deleted, and return the new count."""
    return (
        connection.scalar(_ADD_PREDICTIONS, {"collection_id": collection_id, "amount": amount}) or 0
    )
