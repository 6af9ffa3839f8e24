"""Add jobs, their results and the webhook outbox."""

import sqlalchemy as sa
from alembic import op

revision = "0007"
down_revision = "0006"


def upgrade() -> None:
    timestamp = sa.DateTime(timezone=True)
    op.create_table(
        "jobs",
        sa.Column("id", sa.String(32), primary_key=True),
        sa.Column("status", sa.String(16), nullable=False, index=True),
        sa.Column("error", sa.Text),
        sa.Column("model", sa.Text, nullable=False),
        sa.Column("device", sa.String(16)),
        sa.Column("generation", sa.Integer, nullable=False),
        sa.Column("vocabulary_version", sa.Integer, nullable=False),
        sa.Column("created_at", timestamp, nullable=False, index=True),
        sa.Column("expires_at", timestamp, index=True),
        sa.Column("serviceable_at", timestamp, nullable=False),
        sa.Column("attempt_count", sa.Integer, nullable=False),
        sa.Column("lease_owner", sa.String(32)),
        sa.Column("lease_expires_at", timestamp),
        sa.Column("scene_bytes", sa.BigInteger, nullable=False),
        sa.Column("details", sa.Text, nullable=False),
    )
    op.create_table(
        "job_results",
        sa.Column("job_id", sa.String(32), primary_key=True),
        sa.Column("row_index", sa.Integer, primary_key=True, autoincrement=False),
        sa.Column("detection_count", sa.Integer, nullable=False),
        sa.Column("payload", sa.LargeBinary, nullable=False),
    )
    op.create_table(
        "webhook_events",
        sa.Column("id", sa.String(64), primary_key=True),
        sa.Column("created_at", timestamp, nullable=False),
        sa.Column("attempt_count", sa.Integer, nullable=False),
        sa.Column("next_attempt_at", timestamp, nullable=False, index=True),
        sa.Column("payload", sa.Text, nullable=False),
    )
    cursor = op.create_table(
        "webhook_cursor",
        sa.Column("id", sa.Integer, primary_key=True, autoincrement=False),
        sa.Column("class_id", sa.Integer),
    )
    op.bulk_insert(cursor, [{"id": 1, "class_id": None}])
