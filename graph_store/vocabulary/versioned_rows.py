"""Queries on the append-only tables, whose primary key is (id, version).

A class gains a row with every change of its support, so these tables grow without bound. Each
query seeks the primary key once per id, and its cost does not depend on the number of versions.
"""

from sqlalchemy import CTE, Select, Subquery, Table, literal, select, tuple_

_MAX_SCANNED_VERSIONS = 200


def select_changed_rows(table: Table, since: int, version: int) -> Select:
    """Select rows that, applied in order to version `since`, give the content of `version`."""
    if version - since <= _MAX_SCANNED_VERSIONS:
        is_in_range = table.c.version.between(since + 1, version)
        return select(table).where(is_in_range).order_by(table.c.version)
    ids, row = _select_distinct_ids(table), table.alias()
    last_version = (
        select(row.c.version)
        .where(tuple_(row.c.id, row.c.version) <= tuple_(ids.c.id, literal(version)))
        .order_by(row.c.id.desc(), row.c.version.desc())
        .limit(1)
        .scalar_subquery()
    )
    keys = select(ids.c.id, last_version)
    return select(table).where(tuple_(table.c.id, table.c.version).in_(keys))


def select_first_rows(table: Table) -> Subquery:
    """Select each id's row in the version that created it."""
    ids, row = _select_distinct_ids(table), table.alias()
    first_version = (
        select(row.c.version)
        .where(row.c.id >= ids.c.id)
        .order_by(row.c.id, row.c.version)
        .limit(1)
        .scalar_subquery()
    )
    keys = select(ids.c.id, first_version)
    return select(table).where(tuple_(table.c.id, table.c.version).in_(keys)).subquery()


def _select_distinct_ids(table: Table) -> CTE:
    """A loose index scan, which neither database performs for DISTINCT. The last id is NULL."""
    row = table.alias()
    lowest_id = select(row.c.id).order_by(row.c.id).limit(1)
    ids = select(lowest_id.scalar_subquery().label("id")).cte(recursive=True)
    next_id = lowest_id.where(row.c.id > ids.c.id).scalar_subquery()
    return ids.union_all(select(next_id).where(ids.c.id.is_not(None)))
