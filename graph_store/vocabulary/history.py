"""Version history: the actor, action and changes of each version."""

from collections import defaultdict
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from itertools import pairwise
from typing import Literal

from pydantic import BaseModel, Field, computed_field
from sqlalchemy import Connection, func, select

from hsgdet.graph_store.database import Database
from hsgdet.graph_store.tables import IS_NOT_GROWTH, classes, purges, versions
from hsgdet.graph_store.vocabulary.snapshot import Actor, ClassState, Vocabulary, VocabularyClass
from hsgdet.graph_store.vocabulary.versioned_rows import select_first_rows

Action = Literal[
    "seed", "embed", "discover", "grow", "edit", "merge", "split", "eject", "confirm", "reject",
    "teach", "add", "import", "purge", "undo", "rollback", "adopt", "train",
]  # fmt: skip


@dataclass(frozen=True)
class CommitInfo:
    actor: Actor
    action: Action
    summary: str
    undoes: int | None = None


class Change(BaseModel):
    version: int
    created_at: datetime
    actor: Actor
    action: Action
    summary: str
    undoes: int | None
    purged_by: int | None = Field(description="The purge after which this version cannot be served")

    @computed_field  # type: ignore[prop-decorator]
    @property
    def is_undoable(self) -> bool:
        """True for a user edit other than a purge, an automatic merge, or an adoption."""
        if self.actor == "person":
            return self.action != "purge"
        return self.action in ("merge", "adopt")


class ClassChange(BaseModel):
    before: VocabularyClass | None
    after: VocabularyClass | None


def read_change(database: Database, version: int) -> Change:
    [change] = read_changes(database, 1, after=version - 1)
    return change


def read_changes(
    database: Database,
    limit: int,
    after: int | None = None,
    before: int | None = None,
    include_growth: bool = True,
) -> list[Change]:
    """Return up to `limit` changes: newest first, or oldest first if `after` is given."""
    number = versions.c.version
    query = select(versions).order_by(number.desc() if after is None else number).limit(limit)
    if after is not None:
        query = query.where(number > after)
    if before is not None:
        query = query.where(number < before)
    if not include_growth:
        query = query.where(IS_NOT_GROWTH)
    with database.connect() as connection:
        return [Change.model_validate(dict(row)) for row in connection.execute(query).mappings()]


def read_state_before_adoption(database: Database, class_id: int) -> ClassState | None:
    """Return the class's previous state if an adoption set its present one, or else None."""
    query = (
        select(classes.c.state, versions.c.action)
        .join(versions, versions.c.version == classes.c.version)
        .where(classes.c.id == class_id)
        .order_by(classes.c.version.desc())
    )
    with database.connect() as connection:
        for newer, older in pairwise(connection.execute(query).all()):
            if newer.state != older.state:
                return older.state if newer.action == "adopt" else None
    return None


def read_name_history(database: Database) -> dict[str, dict[int, bool]]:
    """Map each casefolded name to the classes that have had it, and whether an import gave it."""
    query = (
        select(classes.c.name, classes.c.id, versions.c.action)
        .join(versions, versions.c.version == classes.c.version)
        .where(IS_NOT_GROWTH)
        .order_by(versions.c.version)
    )
    history: dict[str, dict[int, bool]] = defaultdict(dict)
    with database.connect() as connection:
        for name, class_id, action in connection.execute(query):
            history[name.casefold()].setdefault(class_id, action == "import")
    return dict(history)


def diff_vocabularies(before: Vocabulary, after: Vocabulary) -> list[ClassChange]:
    pairs = (
        (before.classes.get(id_), after.classes.get(id_))
        for id_ in sorted({*before.classes, *after.classes})
    )
    return [ClassChange(before=old, after=new) for old, new in pairs if old != new]


def count_discovered_in_last_day(database: Database) -> int:
    since = datetime.now(UTC) - timedelta(days=1)
    first = select_first_rows(classes)
    is_recent = select((versions.c.created_at > since) & (versions.c.action == "discover")).where(
        versions.c.version == first.c.version
    )
    query = select(func.count()).where(first.c.origin == "discovered", is_recent.scalar_subquery())
    with database.connect() as connection:
        return connection.execute(query).scalar_one()


def read_last_embedding_version(database: Database) -> int:
    """Return the last version that replaced stored embeddings, or 0 if none did."""
    query = select(versions.c.version).filter_by(action="embed")
    with database.connect() as connection:
        return max(connection.scalars(query), default=0)


def read_purge_time(connection: Connection, source: str) -> datetime | None:
    """Return the last purge time of `source`. Data received until then must not be stored."""
    query = select(func.max(versions.c.created_at)).join(
        purges, versions.c.version == purges.c.version
    )
    return connection.scalar(query.where(purges.c.source == source))
