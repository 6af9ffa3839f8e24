"""Queries on the `sightings` table."""

import math
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from datetime import datetime
from operator import itemgetter

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, Field
from sqlalchemy import Connection, LargeBinary, Row, Select, Text, bindparam, cast, func, select

from hsgdet.graph_store.database import Database
from hsgdet.graph_store.sightings.sighting import Placement, Sighting, SightingState
from hsgdet.graph_store.tables import sightings
from hsgdet.graph_store.vectors import BYTES_PER_VALUE

_METRES_PER_DEGREE = 110_000
_IDS_PER_QUERY = 1000


class SourceSummary(BaseModel):
    source: str = Field(description="The SHA-256 of the file")
    filename: str | None
    sightings: int
    last_seen: datetime


def read_embeddings(database: Database) -> Iterator[tuple[int, bytes, Placement]]:
    """Yield (id, embedding, placement) for every sighting, oldest first."""
    columns = sightings.c.id, sightings.c.embedding, sightings.c.state, sightings.c.prototype_id
    with database.connect() as connection:
        for id_, embedding, state, prototype_id in connection.execute(
            select(*columns).order_by("seen_at")
        ):
            yield id_, embedding, Placement(SightingState(state), prototype_id)


def read_ids_with_clip(database: Database) -> set[int]:
    """Return the ids of the sightings that have a CLIP embedding."""
    with database.connect() as connection:
        return set(connection.scalars(select(sightings.c.id).where(sightings.c.clip.is_not(None))))


def read_placements(database: Database) -> dict[int, Placement]:
    """Return every placement, ordered by id."""
    query = select(sightings.c.id, sightings.c.state, sightings.c.prototype_id)
    with database.connect() as connection:
        # ORDER BY would use the primary key instead of the covering index.
        rows = sorted(connection.execute(query), key=itemgetter(0))
    return {id_: Placement(SightingState(state), p) for id_, state, p in rows}


def read_exemplar_prototype_ids(database: Database) -> dict[int, int]:
    """Return the prototype id of every exemplar, by sighting id."""
    query = select(sightings.c.id, sightings.c.prototype_id).filter_by(state=SightingState.EXEMPLAR)
    with database.connect() as connection:
        return {row.id: row.prototype_id for row in connection.execute(query)}


def read_sightings(
    database: Database, ids: Collection[int], unwritten: Mapping[int, Sighting] | None = None
) -> dict[int, Sighting]:
    """Return the sightings of `ids` that are in `unwritten` or in the store."""
    sightings_by_id = {id_: unwritten[id_] for id_ in ids if id_ in unwritten} if unwritten else {}
    missing_ids = [id_ for id_ in ids if id_ not in sightings_by_id]
    for page in _read_pages(database, select(sightings), missing_ids):
        sightings_by_id |= {row.id: Sighting.model_validate(row._asdict()) for row in page}
    return sightings_by_id


def read_member_ids(database: Database, prototype_ids: Collection[int]) -> NDArray[np.int64]:
    # One string is parsed several times faster than one row per id is fetched.
    concatenate = func.group_concat if database.is_sqlite else func.string_agg
    query = select(concatenate(cast(sightings.c.id, Text), ","))
    with database.connect() as connection:
        ids = connection.scalar(query.where(sightings.c.prototype_id.in_(prototype_ids)))
    return np.fromstring(ids or "", np.int64, sep=",")


def read_embedding_suffixes(
    database: Database, ids: Sequence[int], width: int
) -> Iterator[Sequence[Row]]:
    """Yield pages of (id, source, seen_at, the last `width` packed values of the embedding)."""
    start = func.length(sightings.c.embedding) - width * BYTES_PER_VALUE + 1
    suffix = func.substr(sightings.c.embedding, start, type_=LargeBinary)
    query = select(sightings.c.id, sightings.c.source, sightings.c.seen_at, suffix)
    return _read_pages(database, query, ids)


def read_member_rows(database: Database, ids: Sequence[int]) -> dict[int, Row]:
    """Return the stored sightings of `ids`, without their embeddings and context crops."""
    query = select(*(c for c in sightings.c if not isinstance(c.type, LargeBinary)))
    return {row.id: row for page in _read_pages(database, query, ids) for row in page}


def _read_pages(database: Database, query: Select, ids: Sequence[int]) -> Iterator[Sequence[Row]]:
    """Yield the rows of `query` for `ids`, in non-empty pages."""
    for start in range(0, len(ids), _IDS_PER_QUERY):
        is_in_page = sightings.c.id.in_(ids[start : start + _IDS_PER_QUERY])
        with database.connect() as connection:
            page = connection.execute(query.where(is_in_page)).all()
        if page:
            yield page


def read_sources(database: Database, offset: int, limit: int) -> list[SourceSummary]:
    """Return a page of source images, most recent first."""
    last_seen = func.max(sightings.c.seen_at).label("last_seen")
    filename = func.max(sightings.c.filename).label("filename")
    query = select(sightings.c.source, filename, func.count().label("sightings"), last_seen)
    query = query.group_by("source").order_by(last_seen.desc(), "source")
    with database.connect() as connection:
        rows = connection.execute(query.offset(offset).limit(limit)).mappings()
        return [SourceSummary.model_validate(dict(row)) for row in rows]


def find_ids_by_source(database: Database, source: str) -> list[int]:
    with database.connect() as connection:
        return list(connection.scalars(select(sightings.c.id).filter_by(source=source)))


def find_ids_near(
    database: Database, longitude: float, latitude: float, metres: float
) -> list[int]:
    """Return the ids in a bounding box that covers `metres` around the point."""
    latitude_radius = metres / _METRES_PER_DEGREE
    longitude_difference = func.abs(sightings.c.longitude - longitude)
    longitude_radius = latitude_radius / max(math.cos(math.radians(latitude)), 1e-6)
    is_near = sightings.c.latitude.between(
        latitude - latitude_radius, latitude + latitude_radius
    ) & (
        (longitude_difference < longitude_radius) | (longitude_difference > 360 - longitude_radius)
    )
    with database.connect() as connection:
        return list(connection.scalars(select(sightings.c.id).where(is_near)))


def count_by_state(database: Database) -> Counter[SightingState]:
    query = select(sightings.c.state, func.count()).group_by("state")
    with database.connect() as connection:
        return Counter({SightingState(state): count for state, count in connection.execute(query)})


def count_by_prototype(database: Database) -> Counter[int | None]:
    query = select(sightings.c.prototype_id, func.count()).group_by("prototype_id")
    with database.connect() as connection:
        return Counter({row[0]: row[1] for row in connection.execute(query)})


def write_sightings(
    connection: Connection,
    new: Mapping[int, Sighting],
    placements: Mapping[int, Placement],
    deleted: Collection[int],
) -> None:
    if new:
        rows = [
            s.model_dump() | {"id": id_, "state": SightingState.WAITING} for id_, s in new.items()
        ]
        connection.execute(sightings.insert(), rows)
    update_sightings(
        connection, {id_: placement._asdict() for id_, placement in placements.items()}
    )
    if deleted:
        statement = sightings.delete().where(sightings.c.id == bindparam("key"))
        connection.execute(statement, [{"key": id_} for id_ in deleted])


def update_sightings(connection: Connection, values: Mapping[int, dict]) -> None:
    """Update rows by id. Every entry of `values` must have the same columns."""
    if values:
        statement = sightings.update().where(sightings.c.id == bindparam("key"))
        connection.execute(statement, [row | {"key": id_} for id_, row in values.items()])
