"""Add adapters, the record of their training, and larger crops of taught examples."""

import sqlalchemy as sa
from alembic import op

revision = "0010"
down_revision = "0009"


def upgrade() -> None:
    op.create_table(
        "training_records",
        sa.Column("version", sa.Integer, primary_key=True, autoincrement=False),
        sa.Column("adapter_digest", sa.String(64)),
        sa.Column("content", sa.JSON, nullable=False),
    )
    op.create_table(
        "adapters",
        sa.Column("digest", sa.String(64), primary_key=True),
        sa.Column("annotation_keys", sa.JSON, nullable=False),
        sa.Column("weights", sa.LargeBinary, nullable=False),
    )
    op.create_table(
        "adapter_sources",
        sa.Column("digest", sa.String(64), primary_key=True),
        sa.Column("source", sa.String(64), primary_key=True),
        sa.Column("collection_id", sa.Integer, primary_key=True, autoincrement=False),
    )
    op.add_column("sightings", sa.Column("training_crop_box", sa.JSON(none_as_null=True)))
    op.add_column("sightings", sa.Column("training_crop_scale", sa.Float))
    op.add_column("sightings", sa.Column("training_crop", sa.LargeBinary))
    is_taught = sa.text("found_size IS NOT NULL")
    op.create_index(
        "ix_sightings_taught",
        "sightings",
        ["id", "prototype_id", "found_size"],
        sqlite_where=is_taught,
        postgresql_where=is_taught,
    )
    op.add_column(
        "catalog_collections",
        sa.Column("review_revision", sa.BigInteger, nullable=False, server_default="0"),
    )
    op.execute("UPDATE catalog_collections SET review_revision = 1")
