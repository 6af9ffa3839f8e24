"""Read any version of the vocabulary, and commit the next one."""

from collections.abc import Callable
from dataclasses import asdict, fields, replace
from datetime import UTC, datetime
from typing import Literal, NamedTuple

from sqlalchemy import Connection, Row, bindparam, select

from hsgdet.graph_store import tables
from hsgdet.graph_store.adapters.record import RECORD_CODEC
from hsgdet.graph_store.adapters.tables import training_records
from hsgdet.graph_store.counters import read_max_reserved_class_id
from hsgdet.graph_store.database import Database
from hsgdet.graph_store.vectors import pack_vector, unpack_vector
from hsgdet.graph_store.vocabulary.box_fit import BoxFit
from hsgdet.graph_store.vocabulary.history import CommitInfo
from hsgdet.graph_store.vocabulary.snapshot import Prototype, Vocabulary, VocabularyClass
from hsgdet.graph_store.vocabulary.versioned_rows import select_changed_rows

Mode = Literal["automatic", "suggest", "frozen"]
_VECTOR_COLUMNS = ("vector", "clip_vector", "text_vector")
_CLASS_FIELDS = [column.name for column in fields(VocabularyClass)]


class StaleWriteError(RuntimeError):
    """Another writer committed first. The caller must reload and retry."""


class UnknownVersionError(LookupError):
    pass


class StoreHead(NamedTuple):
    id: str
    version: int
    revision: int
    mode: Mode
    generation: int


_HEAD_QUERY = select(*(tables.store.c[name] for name in StoreHead._fields))
_LAST_RECORD_QUERY = (
    select(training_records.c.content)
    .where(training_records.c.version.between(bindparam("first"), bindparam("last")))
    .order_by(training_records.c.version.desc())
    .limit(1)
)


class VocabularyStore(Database):
    def read_head(self) -> StoreHead:
        with self.connect() as connection:
            return StoreHead(*connection.execute(_HEAD_QUERY).one())

    def load_version(self, version: int) -> Vocabulary:
        if version > (head := self.read_head()).version:
            raise UnknownVersionError(
                f"there is no version {version}; the latest is {head.version}"
            )
        return self.load_vocabulary(head._replace(version=version))

    def load_vocabulary(self, head: StoreHead, since: Vocabulary | None = None) -> Vocabulary:
        """Load the version of `head`. With `since`, only later changes are fetched."""
        if since is None or since.generation != head.generation:
            # Only a restore changes the reserved ids, and it also changes the generation.
            with self.connect() as connection:
                reserved_id = read_max_reserved_class_id(connection)
            since = Vocabulary(generation=head.generation, max_reserved_class_id=reserved_id)
        if (version := head.version) == since.version:
            return since
        with self.connect() as connection:
            fingerprint = connection.execute(
                select(tables.versions.c.fingerprint).filter_by(version=version)
            ).scalar_one()
            classes, prototypes = (
                connection.execute(select_changed_rows(table, since.version, version)).all()
                for table in (tables.classes, tables.prototypes)
            )
            bounds = {"first": since.version + 1, "last": version}
            content = connection.scalar(_LAST_RECORD_QUERY, bounds)
        training = RECORD_CODEC.validate_python(content) if content else since.training
        loaded = replace(since, version=version, fingerprint=fingerprint, training=training)
        return loaded.with_changes(
            (VocabularyClass(*(getattr(r, name) for name in _CLASS_FIELDS)) for r in classes),
            map(_row_to_prototype, prototypes),
        )

    def load_latest(self, since: Vocabulary | None = None) -> Vocabulary:
        return self.load_vocabulary(self.read_head(), since)

    def set_mode(self, mode: Mode) -> None:
        """Set `mode`. A worker batch in progress becomes stale, and is retried."""
        with self.begin() as connection:
            connection.execute(
                tables.store.update().values(mode=mode, revision=tables.store.c.revision + 1)
            )

    def commit(
        self,
        expected_head: StoreHead,
        before: Vocabulary,
        after: Vocabulary,
        commit_info: CommitInfo,
        write_extra: Callable[[Connection], None] | None = None,
    ) -> StoreHead:
        """One transaction that stores any difference as a new version, with `write_extra`'s writes.

        Slow work such as naming is done before, with no lock held.

        Raises:
            StaleWriteError: something was committed since `expected_head` was read.
        """
        classes = [asdict(c) for c in after.classes.values() if c != before.classes.get(c.id)]
        prototypes = [
            _prototype_to_row(p)
            for p in after.prototypes.values()
            if p is not before.prototypes.get(p.id)
        ]
        records = [
            {"adapter_digest": record.adapter_digest, "content": asdict(record)}
            for record in {after.training} - {before.training}
        ]
        differs = bool(classes or prototypes or records) or after.fingerprint != before.fingerprint
        head = expected_head._replace(
            version=expected_head.version + (differs or commit_info.actor == "person"),
            revision=expected_head.revision + 1,
        )
        fields = {"fingerprint": after.fingerprint, "created_at": datetime.now(UTC)}
        new_rows = {
            tables.versions: [asdict(commit_info) | fields]
            if head.version > expected_head.version
            else [],
            tables.classes: classes,
            tables.prototypes: prototypes,
            training_records: records,
        }
        with self.write_lock(), self.begin() as connection:
            advance = tables.store.update().filter_by(revision=expected_head.revision)
            if not connection.execute(
                advance.values(version=head.version, revision=head.revision)
            ).rowcount:
                raise StaleWriteError
            for table, rows in new_rows.items():
                if rows:
                    connection.execute(table.insert().values(version=head.version), rows)
            if write_extra:
                write_extra(connection)
        return head


def _row_to_prototype(row: Row) -> Prototype:
    vectors = {
        name: (packed := getattr(row, name)) and unpack_vector(packed) for name in _VECTOR_COLUMNS
    }
    return Prototype(row.id, row.class_id, box_fit=BoxFit(*row.box_fit), **vectors)


def _prototype_to_row(prototype: Prototype) -> dict[str, object]:
    vectors = {name: getattr(prototype, name) for name in _VECTOR_COLUMNS}
    packed = {
        name: None if vector is None else pack_vector(vector) for name, vector in vectors.items()
    }
    return vars(prototype) | packed
