"""Table definitions for webhooks. Backups omit them, so that a restore repeats no event."""

from sqlalchemy import Column, Integer, String, Table, Text

from hsgdet.graph_store.tables import UtcTime, metadata

webhook_events = Table(
    "webhook_events",
    metadata,
    Column("id", String(64), primary_key=True),
    Column("created_at", UtcTime, nullable=False),
    Column("attempt_count", Integer, nullable=False),
    Column("next_attempt_at", UtcTime, nullable=False, index=True),
    Column("payload", Text, nullable=False),
)

# One row, inserted by the migration.
webhook_cursor = Table(
    "webhook_cursor",
    metadata,
    Column("id", Integer, primary_key=True, autoincrement=False),
    # Classes up to this id need no further event. Null until a server has a webhook.
    Column("class_id", Integer),
)
