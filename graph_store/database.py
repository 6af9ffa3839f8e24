"""Connect to SQLite or Postgres, and migrate the schema."""

import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from importlib.resources import files
from pathlib import Path
from typing import Self

from alembic import command
from alembic.config import Config
from alembic.migration import MigrationContext
from alembic.script import ScriptDirectory
from sqlalchemy import URL, Connection, Engine, create_engine, event, func, make_url, select
from sqlalchemy.exc import ArgumentError

from hsgdet.graph_store import tables
from hsgdet.graph_store.errors import StoreError
from hsgdet.graph_store.locks import TRAINING_LOCK_ID, WRITE_LOCK_ID, StoreLock

_MIGRATION_LOCK_ID = 0x68736764
_SQLITE_TIMEOUT_SECONDS = 30
# The last two options detect an unreachable server before the hours-long TCP timeout.
_POSTGRES_OPTIONS = {"connect_timeout": 5, "tcp_user_timeout": 30_000, "keepalives_idle": 20}
# Not every build defaults to FULL. secure_delete erases purged crops from free pages.
_SQLITE_SETUP = "PRAGMA synchronous=FULL; PRAGMA secure_delete=ON"


DatabaseUrl = str | URL


class Database:
    """A connection pool. The service passes it to this package's functions, which run the SQL."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self.is_sqlite = engine.name == "sqlite"
        self.write_lock = StoreLock(engine, WRITE_LOCK_ID, "-turn").acquire
        """Editors hold it from read to commit, so that a busy worker cannot starve them."""
        self.training_lock = StoreLock(engine, TRAINING_LOCK_ID, "-training").acquire
        """Held while an adapter trains, so that two processes do not repeat that work."""

    @classmethod
    def open(cls, url: DatabaseUrl, *, migrate: bool = True) -> Self:
        """Open the database at `url`. With `migrate=False`, nothing is written to it."""
        return cls(open_database(url) if migrate else create_database_engine(url))

    def close(self) -> None:
        self._engine.dispose()

    def connect(self) -> Connection:
        """Return a connection for reading, as a context manager."""
        return self._engine.connect()

    @contextmanager
    def open_snapshot(self) -> Iterator[Connection]:
        """Yield a connection whose reads all see the same committed state."""
        with self.connect() as connection:
            if self.is_sqlite:
                connection.exec_driver_sql("BEGIN")  # sqlite3 opens no transaction for a SELECT
            else:
                connection.execution_options(isolation_level="REPEATABLE READ")
            yield connection

    def begin(self) -> AbstractContextManager[Connection]:
        """Return a transaction, which commits when its `with` block exits normally."""
        return self._engine.begin()

    def read_schema_status(self) -> tuple[str | None, int]:
        """Return the schema revision, and the number of pending migrations."""
        with self.connect() as connection:
            return read_schema_revision(connection), count_pending_migrations(connection)

    def find_fault(self) -> str | None:
        """Describe corruption (SQLite) or a setting that can lose commits (Postgres), if any."""
        with self.connect() as connection:
            if self.is_sqlite:
                if (result := connection.exec_driver_sql("PRAGMA quick_check").scalar()) != "ok":
                    return f"it is corrupt; restore a backup into a new --data-dir ({result})"
                return None
            for option in ("fsync", "synchronous_commit"):
                if connection.exec_driver_sql(f"SHOW {option}").scalar() == "off":
                    return f"a crash can lose commits; set {option} = on in postgresql.conf"
        return None


def build_sqlite_url(path: Path) -> URL:
    return URL.create("sqlite", database=str(path))


def create_database_engine(url: DatabaseUrl) -> Engine:
    """Create an engine without connecting. Its errors omit the password and SQL parameters."""
    parsed = _parse_url(url)
    if parsed.get_backend_name() == "sqlite":
        options = {"timeout": _SQLITE_TIMEOUT_SECONDS}
        engine = create_engine(parsed, connect_args=options, hide_parameters=True)
        event.listen(engine, "connect", lambda raw, _: raw.executescript(_SQLITE_SETUP))
        return engine
    return create_engine(
        parsed.set(drivername="postgresql+psycopg"),
        pool_pre_ping=True,
        connect_args=_POSTGRES_OPTIONS,
        hide_parameters=True,
    )


def open_database(url: DatabaseUrl) -> Engine:
    """Connect, migrate and initialize the store. Safe to call from concurrent processes."""
    engine = create_database_engine(url)
    with engine.begin() as connection:
        count_pending_migrations(connection)  # rejects a newer schema before any write
        if engine.name == "sqlite":
            connection.exec_driver_sql("PRAGMA journal_mode=WAL")
            connection.exec_driver_sql("BEGIN IMMEDIATE")
        else:
            connection.execute(select(func.pg_advisory_xact_lock(_MIGRATION_LOCK_ID)))
        command.upgrade(build_alembic_config(connection), "head")
        if connection.scalar(select(tables.store.c.id)) is None:
            connection.execute(
                tables.store.insert().values(
                    id=uuid.uuid4().hex, version=0, revision=0, mode="automatic"
                )
            )
    return engine


def build_alembic_config(connection: Connection) -> Config:
    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", str(files("hsgdet.migrations")).replace("%", "%%"))
    return config


def read_schema_revision(connection: Connection) -> str | None:
    return MigrationContext.configure(connection).get_current_revision()


def count_pending_migrations(connection: Connection) -> int:
    """Raises StoreError for a schema that this release does not know."""
    scripts = ScriptDirectory.from_config(build_alembic_config(connection))
    newest_first = [*(script.revision for script in scripts.walk_revisions()), None]
    if (schema := read_schema_revision(connection)) not in newest_first:
        raise StoreError(f"the store has schema {schema}, from a newer release; upgrade hsgdet")
    return newest_first.index(schema)


def _parse_url(url: DatabaseUrl) -> URL:
    try:
        parsed = make_url(url)
    except (ArgumentError, ValueError):
        parsed = None
    # After an unescaped @, the password is parsed as the host and would appear in errors.
    if parsed is None or "@" in f"{parsed.host}{parsed.host and parsed.database}":
        raise StoreError("the database URL cannot be read; percent-encode its password")
    return parsed
