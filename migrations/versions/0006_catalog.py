"""Add the detection catalog."""

import sqlalchemy as sa
from alembic import op

revision = "0006"
down_revision = "0005"

_ID64 = sa.BigInteger().with_variant(sa.Integer, "sqlite")
_TIME = sa.DateTime(timezone=True)
_RTREE_INSERT = """INSERT INTO catalog_blocks_rtree
    SELECT new.id, new.west, new.east, new.south, new.north WHERE new.west IS NOT NULL"""
_RTREE_DELETE = "DELETE FROM catalog_blocks_rtree WHERE id = old.id"
_SQLITE_STATEMENTS = (
    "CREATE VIRTUAL TABLE catalog_blocks_rtree USING rtree(id, west, east, south, north)",
    f"CREATE TRIGGER catalog_blocks_insert AFTER INSERT ON catalog_blocks "
    f"BEGIN {_RTREE_INSERT}; END",
    f"CREATE TRIGGER catalog_blocks_delete AFTER DELETE ON catalog_blocks "
    f"BEGIN {_RTREE_DELETE}; END",
    f"CREATE TRIGGER catalog_blocks_update AFTER UPDATE OF west, south, east, north "
    f"ON catalog_blocks BEGIN {_RTREE_DELETE}; {_RTREE_INSERT}; END",
)
_POSTGRES_STATEMENTS = (
    "CREATE INDEX catalog_blocks_gist ON catalog_blocks "
    "USING gist (box(point(west, south), point(east, north)))",
    # Embeddings do not compress, and trying to would slow every write.
    "ALTER TABLE catalog_predictions ALTER attributes SET STORAGE EXTERNAL, "
    "ALTER appearance_embeddings SET STORAGE EXTERNAL, "
    "ALTER semantic_embeddings SET STORAGE EXTERNAL",
)


def _build_envelope_columns() -> list[sa.Column[float]]:
    return [sa.Column(name, sa.Double) for name in ("west", "south", "east", "north")]


def _build_label_columns() -> list[sa.Column[int]]:
    return [
        sa.Column("block_id", sa.Integer, nullable=False, index=True),
        sa.Column("class_id", sa.Integer, nullable=False),
        sa.Column("subclass_id", sa.Integer, nullable=False),
        sa.Column("status", sa.SmallInteger, nullable=False),
        sa.Column("score", sa.SmallInteger, nullable=False),
    ]


def upgrade() -> None:
    op.create_table(
        "catalog_collections",
        sa.Column("id", sa.Integer, primary_key=True),
        sa.Column("name", sa.Text, unique=True),
        sa.Column("created_at", _TIME, nullable=False),
        sa.Column("revision", sa.BigInteger, nullable=False),
        sa.Column("prediction_count", sa.BigInteger, nullable=False),
        sqlite_autoincrement=True,
    )
    op.create_table(
        "catalog_images",
        sa.Column("id", sa.Integer, primary_key=True),
        sa.Column("collection_id", sa.Integer, nullable=False),
        sa.Column("acquired_at", _TIME),
        sa.Column("acquired_on", sa.Date),
        *_build_envelope_columns(),
        sa.Column("searched_area_m2", sa.Double),
        sa.Column("input_key", sa.String(64), nullable=False),
        sa.Column("search_key", sa.String(64), nullable=False),
        sa.Column("model", sa.Text, nullable=False),
        sa.Column("fingerprint", sa.String(64), nullable=False),
        sa.Column("stored_at", _TIME, nullable=False),
        sa.Column("slice_rows", sa.JSON, nullable=False),
        sa.Column("summary", sa.JSON, nullable=False),
        sa.Column("searched_area", sa.LargeBinary, nullable=False),
        sa.Column("geometry", sa.JSON, nullable=False),
        sa.Index("ix_catalog_images_input", "collection_id", "input_key"),
        sqlite_autoincrement=True,
    )
    op.create_table(
        "catalog_sources",
        sa.Column("image_id", sa.Integer, primary_key=True, autoincrement=False),
        sa.Column("source", sa.String(64), primary_key=True, index=True),
        sa.Column("footprint", sa.LargeBinary),
    )
    op.create_table(
        "catalog_blocks",
        sa.Column("id", sa.Integer, primary_key=True),
        sa.Column("collection_id", sa.Integer, nullable=False, index=True),
        sa.Column("image_id", sa.Integer, nullable=False, index=True),
        sa.Column("slice_row", sa.Integer, nullable=False),
        sa.Column("prediction_count", sa.Integer, nullable=False),
        sa.Column("label_key", sa.BigInteger, nullable=False, index=True),
        *_build_envelope_columns(),
        sa.Column("source", sa.String(64), nullable=False),
        sqlite_autoincrement=True,
    )
    op.create_table(
        "catalog_predictions",
        sa.Column("block_id", sa.Integer, primary_key=True, autoincrement=False),
        sa.Column("attributes", sa.LargeBinary, nullable=False),
        sa.Column("appearance_embeddings", sa.LargeBinary, nullable=False),
        sa.Column("semantic_embeddings", sa.LargeBinary, nullable=False),
    )
    op.create_table(
        "catalog_detections",
        sa.Column("id", _ID64, primary_key=True, autoincrement=False),
        *_build_envelope_columns(),
        sa.Column("length_m", sa.Double),
        *_build_label_columns(),
        sa.Column("is_duplicate", sa.Boolean, nullable=False),
        sa.Column("polygon", sa.LargeBinary, nullable=False),
    )
    op.create_table(
        "catalog_counts",
        *_build_envelope_columns(),
        *_build_label_columns(),
        sa.Column("total", sa.SmallInteger, nullable=False),
        sa.Column("is_duplicate", sa.Boolean, nullable=False),
    )
    op.create_table(
        "catalog_duplicates",
        sa.Column("prediction_id", _ID64, primary_key=True, autoincrement=False),
        sa.Column("original_id", sa.BigInteger, nullable=False, index=True),
    )
    is_sqlite = op.get_bind().dialect.name == "sqlite"
    for statement in _SQLITE_STATEMENTS if is_sqlite else _POSTGRES_STATEMENTS:
        op.execute(statement)
