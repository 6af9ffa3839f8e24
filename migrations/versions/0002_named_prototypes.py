"""Add `prototypes.text_vector`, the text embedding of a class added by name."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    op.add_column("prototypes", sa.Column("text_vector", sa.LargeBinary))
