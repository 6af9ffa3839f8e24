"""Add `store.generation`, which a restore increments to invalidate caches."""

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    op.add_column("store", sa.Column("generation", sa.Integer, nullable=False, server_default="0"))
