"""Store webhook events in the transaction that causes them, and lease them for delivery."""

import json
import uuid
from collections.abc import Mapping
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

from sqlalchemy import Connection, func, select

from hsgdet.graph_store.clock import read_database_clock
from hsgdet.graph_store.database import Database
from hsgdet.graph_store.tables import classes, versions
from hsgdet.graph_store.webhooks.tables import webhook_cursor, webhook_events

EVENT_RETENTION = timedelta(days=3)
_MAX_CLASS_ID = select(func.coalesce(func.max(classes.c.id), 0)).scalar_subquery()


class EventContent(NamedTuple):
    type: str
    timestamp: datetime
    data: Mapping[str, object]


class WebhookEvent(NamedTuple):
    id: str
    created_at: datetime
    attempt_count: int
    payload: str


def insert_event(connection: Connection, content: EventContent) -> None:
    payload = content._asdict() | {"timestamp": content.timestamp.isoformat()}
    connection.execute(
        webhook_events.insert().values(
            id=f"msg_{uuid.uuid4().hex}",
            created_at=content.timestamp,
            attempt_count=0,
            next_attempt_at=read_database_clock(connection),
            payload=json.dumps(payload),
        )
    )


def initialize_class_cursor(database: Database) -> None:
    """Start at the present classes, unless an earlier server has set the cursor."""
    with database.begin() as connection:
        is_unset = webhook_cursor.c.class_id.is_(None)
        connection.execute(webhook_cursor.update().where(is_unset).values(class_id=_MAX_CLASS_ID))


def skip_existing_classes(connection: Connection) -> None:
    """Advance the cursor past every class, so that restored classes are not reported as new."""
    is_behind = webhook_cursor.c.class_id < _MAX_CLASS_ID
    connection.execute(webhook_cursor.update().where(is_behind).values(class_id=_MAX_CLASS_ID))


def insert_class_events(database: Database) -> None:
    """Insert an event for each class added since the last call by any process.

    Class ids increase in commit order, so the cursor finds a class whichever process added it.
    """
    with database.begin() as connection:
        cursor = connection.execute(select(webhook_cursor.c.class_id)).scalar_one()
        first = (
            select(classes.c.id, func.min(classes.c.version).label("version"))
            .where(classes.c.id > cursor)
            .group_by(classes.c.id)
            .subquery()
        )
        rows = connection.execute(
            select(classes, versions.c.created_at)
            .join(first, (classes.c.id == first.c.id) & (classes.c.version == first.c.version))
            .join(versions, versions.c.version == classes.c.version)
            .order_by(classes.c.id)
        ).all()
        advance = webhook_cursor.update().filter_by(class_id=cursor)
        if not (rows and connection.execute(advance.values(class_id=rows[-1].id)).rowcount):
            return
        for row in rows:
            if row.origin != "seed" and row.created_at > datetime.now(UTC) - EVENT_RETENTION:
                names = ("id", "name", "parent_id", "origin", "state", "support")
                data = {name: getattr(row, name) for name in names}
                data["vocabulary_version"] = row.version
                insert_event(connection, EventContent("class.created", row.created_at, data))


def claim_event(database: Database, lease: timedelta) -> WebhookEvent | None:
    """Return the event that is due first, and hide it from other servers for `lease`."""
    events = webhook_events.c
    with database.begin() as connection:
        now = read_database_clock(connection)
        due = select(events.id).where(events.next_attempt_at <= now).limit(1)
        if connection.scalar(due) is None:  # an idle poll must not take SQLite's write lock
            return None
        first = due.order_by(events.next_attempt_at).with_for_update(skip_locked=True)
        row = connection.execute(
            webhook_events.update()
            .where(events.id == first.correlate(None).scalar_subquery())
            .values(attempt_count=events.attempt_count + 1, next_attempt_at=now + lease)
            .returning(*(events[name] for name in WebhookEvent._fields))
        ).first()
        return WebhookEvent(*row) if row else None


def postpone_event(database: Database, event_id: str, delay: timedelta) -> None:
    with database.begin() as connection:
        due_at = read_database_clock(connection) + delay
        connection.execute(
            webhook_events.update().filter_by(id=event_id).values(next_attempt_at=due_at)
        )


def delete_event(database: Database, event_id: str) -> None:
    with database.begin() as connection:
        connection.execute(webhook_events.delete().filter_by(id=event_id))
