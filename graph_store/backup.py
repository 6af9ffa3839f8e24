"""Back up and restore a store. A backup is an SQLite file with the store's schema."""

import shutil
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from sqlalchemy import Connection, Engine, exists, select
from sqlalchemy.exc import DatabaseError

from hsgdet.graph_store import tables
from hsgdet.graph_store.adapters.tables import adapters  # noqa: F401
from hsgdet.graph_store.buffer import Buffer, SqlBuffer
from hsgdet.graph_store.catalog.collections import exclude_writers
from hsgdet.graph_store.catalog.tables import advance_id_sequences, collections
from hsgdet.graph_store.counters import read_max_issued_class_id, reserve_class_ids
from hsgdet.graph_store.database import (
    Database,
    build_sqlite_url,
    create_database_engine,
    read_schema_revision,
)
from hsgdet.graph_store.errors import StoreError
from hsgdet.graph_store.jobs.restore import JOB_TABLES, prepare_jobs_for_restore
from hsgdet.graph_store.sightings.checkpoint import reembedded_sightings  # noqa: F401
from hsgdet.graph_store.webhooks.outbox import skip_existing_classes
from hsgdet.graph_store.webhooks.tables import webhook_cursor, webhook_events
from hsgdet.graph_store.worker_status import worker_status

_ROWS_PER_BATCH = 256
_UNCOPIED_TABLES = {tables.store, tables.buffer, webhook_cursor, webhook_events, worker_status}
# Importing a subsystem's tables, as above, registers them in `metadata`.
CONTENT_TABLES = [t for t in tables.metadata.sorted_tables if t not in _UNCOPIED_TABLES]
_HAS_USER_DATA_QUERY = select(
    exists(tables.sightings.select())
    | exists().where(tables.versions.c.actor != "model")
    | exists(collections.select())
)


def write_backup(database: Database, buffer: Buffer, path: Path) -> None:
    """Write a consistent snapshot of a running store to `path`, atomically."""
    with TemporaryDirectory(dir=path.parent, prefix=".hsgdet-") as directory:
        partial = Path(directory, "backup")
        partial.touch(0o600)
        copy = Database.open(build_sqlite_url(partial))
        # Copy the buffer first: an entry is acknowledged only after it is in the tables.
        _copy_entries(buffer, SqlBuffer(copy))
        with database.open_snapshot() as source, copy.begin() as target:
            _copy_content(source, target)
        with copy.connect() as connection:
            connection.exec_driver_sql("PRAGMA wal_checkpoint(TRUNCATE)")
        copy.close()
        partial.replace(path)


def restore_backup(path: Path, database: Database, buffer: Buffer, *, replace: bool) -> None:
    """Replace the store's content with the backup at `path`, in one transaction.

    Entries in `buffer` are kept, as are jobs that the backup lacks. The ids of discarded classes
    are reserved, and never issued again.

    Raises:
        StoreError: the backup is invalid, or the store has user data and `replace` is false. The
            store is unchanged.
    """
    buffer.count_pending()  # fail before the commit if the buffer is unreachable
    with _open_backup(path) as backup:
        with backup.begin() as source, database.begin() as target:
            # Every vocabulary commit updates this row first, so its lock excludes them.
            columns = tables.store.c
            incremented = {"revision": columns.revision + 1, "generation": columns.generation + 1}
            target.execute(tables.store.update().values(incremented))
            exclude_writers(target)
            if not replace and target.scalar(_HAS_USER_DATA_QUERY):
                raise StoreError(
                    "the store contains sightings, edits or collections; --replace discards them"
                )
            max_issued_id = read_max_issued_class_id(target)
            prepare_jobs_for_restore(source, target)
            _copy_content(source, target)
            skip_existing_classes(target)
            reserve_class_ids(target, max_issued_id)
        _copy_entries(SqlBuffer(backup), buffer)


@contextmanager
def _open_backup(path: Path) -> Iterator[Database]:
    """Open a temporary copy of `path`, since opening migrates an older schema."""
    with TemporaryDirectory() as directory:
        url = build_sqlite_url(Path(shutil.copyfile(path, Path(directory, "backup"))))
        if not _is_valid_backup(create_database_engine(url)):
            raise StoreError(f"{path} is not a backup, or is truncated or corrupt")
        with closing(Database.open(url)) as backup:
            yield backup


def _is_valid_backup(engine: Engine) -> bool:
    try:
        with engine.connect() as connection:
            check_result = connection.exec_driver_sql("PRAGMA quick_check").scalar()
            return check_result == "ok" and read_schema_revision(connection) is not None
    except DatabaseError:
        return False
    finally:
        engine.dispose()


def _copy_content(source: Connection, target: Connection) -> None:
    head = source.execute(select(tables.store.c.version, tables.store.c.mode)).one()
    target.execute(tables.store.update().values(head._asdict()))
    for table in reversed(CONTENT_TABLES):
        if table not in JOB_TABLES:
            target.execute(table.delete())
    for table in CONTENT_TABLES:
        rows = source.execute(table.select().execution_options(yield_per=_ROWS_PER_BATCH))
        for batch in rows.mappings().partitions():
            target.execute(table.insert(), [dict(row) for row in batch])
    advance_id_sequences(target)


def _copy_entries(source: Buffer, target: Buffer) -> None:
    for payloads in source.iter_pages(_ROWS_PER_BATCH):
        target.push(payloads)
