"""Persistent counters and reserved class ids."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from sqlalchemy import Connection, Table, func, select

from hsgdet.graph_store import tables
from hsgdet.graph_store.database import Database

_MAX_RESERVED_CLASS_ID_KEY = "max_reserved_class_id"


def increment_counters(connection: Connection, table: Table, amounts: Mapping[Any, int]) -> None:
    """Add `amounts` to `table`. Call it inside a commit, which excludes other writers."""
    for key, amount in amounts.items():
        increment = table.update().filter_by(key=key).values(total=table.c.total + amount)
        if amount and not connection.execute(increment).rowcount:
            connection.execute(table.insert().values(key=key, total=amount))


def read_counters(database: Database, table: Table = tables.counters) -> Counter[Any]:
    with database.connect() as connection:
        return Counter({row.key: row.total for row in connection.execute(select(table))})


def read_max_reserved_class_id(connection: Connection) -> int:
    """Return the highest class id that a restore discarded, or 0 if there is none."""
    query = select(tables.counters.c.total).filter_by(key=_MAX_RESERVED_CLASS_ID_KEY)
    return connection.scalar(query) or 0


def read_max_issued_class_id(connection: Connection) -> int:
    """Return the highest class id that is stored or reserved, or 0 in an empty store."""
    max_stored_id = connection.scalar(select(func.max(tables.classes.c.id))) or 0
    return max(max_stored_id, read_max_reserved_class_id(connection))


def reserve_class_ids(connection: Connection, max_class_id: int) -> None:
    """Prevent ids up to `max_class_id` from being issued. The caller must exclude other writers."""
    if max_class_id > read_max_issued_class_id(connection):
        increment = max_class_id - read_max_reserved_class_id(connection)
        increment_counters(connection, tables.counters, {_MAX_RESERVED_CLASS_ID_KEY: increment})
