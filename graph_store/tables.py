"""Table definitions. Classes and prototypes are append-only, so versions are immutable."""

from datetime import UTC, datetime

from sqlalchemy import (
    JSON,
    BigInteger,
    Column,
    DateTime,
    Dialect,
    Float,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    String,
    Table,
    Text,
    TypeDecorator,
    text,
)


class UtcTime(TypeDecorator[datetime]):
    """A UTC datetime. SQLite stores no time zone, and Postgres returns the session's."""

    impl = DateTime(timezone=True)
    cache_ok = True

    def process_bind_param(self, value: datetime | None, dialect: Dialect) -> datetime | None:
        return value and value.astimezone(UTC)

    def process_result_value(self, value: datetime | None, dialect: Dialect) -> datetime | None:
        return value and value.replace(tzinfo=value.tzinfo or UTC).astimezone(UTC)


metadata = MetaData()

store = Table(
    "store",
    metadata,
    Column("id", String(32), primary_key=True),
    Column("version", Integer, nullable=False),
    # Incremented by every write, with or without a new version, for optimistic locking.
    Column("revision", BigInteger, nullable=False),
    Column("mode", String(16), nullable=False),
    Column("worker_seen_at", UtcTime),
    # Incremented by every restore. Version numbers are unique only within a generation.
    Column("generation", Integer, nullable=False, server_default="0"),
)

IS_NOT_GROWTH = text("action <> 'grow'")
"""A literal, since a bound parameter would not match the partial index."""

versions = Table(
    "versions",
    metadata,
    Column("version", Integer, primary_key=True, autoincrement=False),
    Column("fingerprint", String(64), nullable=False),
    Column("created_at", UtcTime, nullable=False, index=True),
    Column("actor", String(16), nullable=False),
    Column("action", String(16), nullable=False, index=True),
    Column("summary", Text, nullable=False),
    Column("undoes", Integer),
    # The version of the purge that erased some of this version's prototypes.
    Column("purged_by", Integer),
    Index(
        "ix_versions_not_growth",
        "version",
        sqlite_where=IS_NOT_GROWTH,
        postgresql_where=IS_NOT_GROWTH,
    ),
)

classes = Table(
    "classes",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("version", Integer, primary_key=True, index=True),
    Column("name", Text, nullable=False),
    Column("parent_id", Integer),
    Column("origin", String(16), nullable=False),
    Column("word", Text),
    Column("state", String(16), nullable=False),
    Column("merged_into", Integer),
    Column("named_by", String(16), nullable=False),
    Column("decisions", Integer, nullable=False),
    Column("support", Integer, nullable=False),
)

prototypes = Table(
    "prototypes",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("version", Integer, primary_key=True, index=True),
    Column("class_id", Integer),
    Column("box_fit", JSON, nullable=False),
    Column("vector", LargeBinary),
    Column("clip_vector", LargeBinary),
    Column("text_vector", LargeBinary),
)

IS_TAUGHT = text("found_size IS NOT NULL")

# The large columns come last: SQLite reads a row from its start.
sightings = Table(
    "sightings",
    metadata,
    Column("id", BigInteger, primary_key=True, autoincrement=False),
    Column("state", String(16), nullable=False, index=True),
    Column("prototype_id", Integer),
    Column("source", String(64), nullable=False),
    Column("filename", Text),
    Column("box", JSON, nullable=False),
    Column("found_size", Float),
    Column("score", Float, nullable=False),
    Column("parent_id", Integer, nullable=False),
    Column("seen_at", UtcTime, nullable=False),
    Column("longitude", Float),
    Column("latitude", Float, index=True),
    Column("size_metres", Float),
    Column("window_box", JSON, nullable=False),
    Column("window_scale", Float, nullable=False),
    Column("embedding", LargeBinary, nullable=False),
    Column("clip", LargeBinary),
    Column("window", LargeBinary, nullable=False),
    # adapters.examples.TrainingCrop, for a taught example.
    Column("training_crop_box", JSON(none_as_null=True)),
    Column("training_crop_scale", Float),
    Column("training_crop", LargeBinary),
    # Covering indexes, so that listing members or sources reads none of the large rows.
    Index("ix_sightings_placement", "prototype_id", "id", "state"),
    Index("ix_sightings_source_summary", "source", "seen_at", "filename"),
    Index(
        "ix_sightings_taught",
        "id",
        "prototype_id",
        "found_size",
        sqlite_where=IS_TAUGHT,
        postgresql_where=IS_TAUGHT,
    ),
)

# Placement changes made by user edits, recorded for undo.
moves = Table(
    "moves",
    metadata,
    Column("version", Integer, primary_key=True),
    Column("sighting_id", BigInteger, primary_key=True),
    Column("from_state", String(16), nullable=False),
    Column("from_prototype_id", Integer),
    Column("to_prototype_id", Integer),
)

# Per prototype, the number of evicted members, which still count toward support.
unstored = Table(
    "unstored",
    metadata,
    Column("key", Integer, primary_key=True, autoincrement=False),
    Column("total", BigInteger, nullable=False),
)

counters = Table(
    "counters",
    metadata,
    Column("key", String(32), primary_key=True),
    Column("total", BigInteger, nullable=False),
)

purges = Table(
    "purges",
    metadata,
    Column("version", Integer, primary_key=True, autoincrement=False),
    Column("source", String(64), nullable=False),
)

buffer = Table(
    "buffer",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("payload", LargeBinary, nullable=False),
    sqlite_autoincrement=True,
)
