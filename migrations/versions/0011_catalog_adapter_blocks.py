"""Record the adapter that searched each block's row of slices, and mark its own blocks."""

import sqlalchemy as sa
from alembic import op

revision = "0011"
down_revision = "0010"


def upgrade() -> None:
    for column in (
        sa.Column("is_from_adapter", sa.Boolean, nullable=False, server_default=sa.false()),
        sa.Column("adapter_digest", sa.String(64)),
        sa.Column("adapter_class_ids", sa.JSON(none_as_null=True)),
        sa.Column("vocabulary_version", sa.Integer, nullable=False, server_default="0"),
    ):
        op.add_column("catalog_blocks", column)
