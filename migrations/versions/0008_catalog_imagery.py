"""Add the imagery that collections keep for display."""

import sqlalchemy as sa
from alembic import op

revision = "0008"
down_revision = "0007"


def upgrade() -> None:
    op.create_table(
        "catalog_patches",
        sa.Column("image_id", sa.Integer, primary_key=True, autoincrement=False),
        sa.Column("slice_index", sa.Integer, primary_key=True, autoincrement=False),
        sa.Column("byte_count", sa.Integer, nullable=False),
        sa.Column("width", sa.Integer, nullable=False),
        *(sa.Column(name, sa.Double, nullable=False) for name in ("x1", "y1", "x2", "y2")),
        *(sa.Column(name, sa.Double) for name in ("west", "south", "east", "north")),
        sa.Column("mask", sa.LargeBinary),
        sa.Column("overview", sa.LargeBinary, nullable=False),
        sa.Column("content", sa.LargeBinary, nullable=False),
    )
    op.create_table(
        "catalog_imagery_sizes",
        sa.Column("collection_id", sa.Integer, primary_key=True, autoincrement=False),
        sa.Column("byte_count", sa.BigInteger, nullable=False),
    )
    if op.get_bind().dialect.name == "postgresql":
        # JPEG does not compress, and trying to would slow every write.
        op.execute(
            "ALTER TABLE catalog_patches ALTER overview SET STORAGE EXTERNAL, "
            "ALTER content SET STORAGE EXTERNAL"
        )
