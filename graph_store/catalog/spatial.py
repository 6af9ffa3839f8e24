"""SQL conditions on envelopes."""

from typing import Any

from sqlalchemy import (
    ColumnElement,
    Double,
    FromClause,
    and_,
    between,
    bindparam,
    func,
    or_,
    select,
    union_all,
)

from hsgdet.graph_store.catalog.geometry import Envelope
from hsgdet.graph_store.catalog.tables import ENVELOPE_COLUMNS, block_rtree, blocks


def _build_box(west: object, south: object, east: object, north: object) -> ColumnElement[Any]:
    return func.box(func.point(west, south), func.point(east, north))


_INDEXED_BOX = _build_box(*(blocks.c[name] for name in ENVELOPE_COLUMNS))
ENVELOPE_PARAMETERS = Envelope._make(bindparam(name, type_=Double) for name in ENVELOPE_COLUMNS)
"""For a statement that is built once, and executed with `Envelope._asdict()`."""


def build_intersects_condition(table: FromClause, envelope: Envelope) -> ColumnElement[bool]:
    """Whether the envelope columns of `table` intersect `envelope`. It uses no index."""
    return or_(*(_compare(table, equivalent) for equivalent in _list_equivalents(envelope)))


def build_corner_condition(table: FromClause, envelope: Envelope) -> ColumnElement[bool]:
    """Whether the envelope columns of `table` contain a corner of `envelope`."""
    columns = table.c
    longitudes = [x for e in _list_equivalents(envelope) for x in (e.west, e.east)]
    return or_(*(between(x, columns.west, columns.east) for x in longitudes)) & or_(
        *(between(y, columns.south, columns.north) for y in (envelope.south, envelope.north))
    )


def build_within_condition(table: FromClause, envelope: Envelope) -> ColumnElement[bool]:
    columns = table.c
    longitude_conditions = (
        (columns.west >= equivalent.west) & (columns.east <= equivalent.east)
        for equivalent in _list_equivalents(envelope)
    )
    return and_(
        columns.south >= envelope.south, columns.north <= envelope.north, or_(*longitude_conditions)
    )


def build_block_condition(dialect_name: str, envelope: Envelope) -> ColumnElement[bool]:
    """Whether a block intersects `envelope`, by the R*Tree or the GiST index."""
    equivalents = _list_equivalents(envelope)
    if dialect_name == "sqlite":
        ids = (select(block_rtree.c.id).where(_compare(block_rtree, e)) for e in equivalents)
        return blocks.c.id.in_(union_all(*ids))
    return or_(*(_INDEXED_BOX.bool_op("&&")(_build_box(*e)) for e in equivalents))


def build_envelope_aggregates(table: FromClause) -> list[ColumnElement[float]]:
    columns = table.c
    return [
        func.min(columns.west),
        func.min(columns.south),
        func.max(columns.east),
        func.max(columns.north),
    ]


def _list_equivalents(envelope: Envelope) -> list[Envelope]:
    """Shift by multiples of 360 degrees, as far as a stored envelope can intersect the result."""
    may_cross = envelope is ENVELOPE_PARAMETERS or envelope.east >= 180
    return [envelope, *map(envelope.shift, (-360.0, 360.0) if may_cross else (360.0,))]


def _compare(table: FromClause, envelope: Envelope) -> ColumnElement[bool]:
    return and_(
        table.c.west <= envelope.east,
        table.c.east >= envelope.west,
        table.c.south <= envelope.north,
        table.c.north >= envelope.south,
    )
