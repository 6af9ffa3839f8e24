"""Add the worker's status and its re-embedding checkpoint."""

import sqlalchemy as sa
from alembic import op

revision = "0005"
down_revision = "0004"


def upgrade() -> None:
    op.create_table(
        "worker_status",
        sa.Column("id", sa.Integer, primary_key=True, autoincrement=False),
        sa.Column("error", sa.Text),
        sa.Column("busy_since", sa.DateTime(timezone=True)),
        sa.Column("reembedded_count", sa.Integer),
        sa.Column("reembedding_total", sa.Integer),
    )
    op.create_table(
        "reembedded_sightings",
        sa.Column("id", sa.BigInteger, primary_key=True, autoincrement=False),
        sa.Column("fingerprint", sa.String(64), nullable=False),
    )
    if op.get_bind().dialect.name == "postgresql":
        # The buffer table is now also used on Postgres, where its ids have 32 bits.
        op.execute("ALTER SEQUENCE buffer_id_seq CYCLE")
