"""The vocabulary, its history, the sightings and the embedded buffer."""

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None


def upgrade() -> None:
    op.create_table(
        "store",
        sa.Column("id", sa.String(32), primary_key=True),
        sa.Column("version", sa.Integer, nullable=False),
        sa.Column("revision", sa.BigInteger, nullable=False),
        sa.Column("mode", sa.String(16), nullable=False),
        sa.Column("worker_seen_at", sa.DateTime(timezone=True)),
    )
    op.create_table(
        "versions",
        sa.Column("version", sa.Integer, primary_key=True, autoincrement=False),
        sa.Column("fingerprint", sa.String(64), nullable=False),
        sa.Column("created_at", sa.DateTime(timezone=True), nullable=False, index=True),
        sa.Column("actor", sa.String(16), nullable=False),
        sa.Column("action", sa.String(16), nullable=False, index=True),
        sa.Column("summary", sa.Text, nullable=False),
        sa.Column("undoes", sa.Integer),
        sa.Column("purged_by", sa.Integer),
    )
    op.create_table(
        "classes",
        sa.Column("id", sa.Integer, primary_key=True),
        sa.Column("version", sa.Integer, primary_key=True, index=True),
        sa.Column("name", sa.Text, nullable=False),
        sa.Column("parent_id", sa.Integer),
        sa.Column("origin", sa.String(16), nullable=False),
        sa.Column("word", sa.Text),
        sa.Column("state", sa.String(16), nullable=False),
        sa.Column("merged_into", sa.Integer),
        sa.Column("named_by", sa.String(16), nullable=False),
        sa.Column("decisions", sa.Integer, nullable=False),
        sa.Column("support", sa.Integer, nullable=False),
    )
    op.create_table(
        "prototypes",
        sa.Column("id", sa.Integer, primary_key=True),
        sa.Column("version", sa.Integer, primary_key=True, index=True),
        sa.Column("class_id", sa.Integer),
        sa.Column("box_fit", sa.JSON, nullable=False),
        sa.Column("vector", sa.LargeBinary),
        sa.Column("clip_vector", sa.LargeBinary),
    )
    op.create_table(
        "sightings",
        sa.Column("id", sa.BigInteger, primary_key=True, autoincrement=False),
        sa.Column("state", sa.String(16), nullable=False, index=True),
        sa.Column("prototype_id", sa.Integer, index=True),
        sa.Column("source", sa.String(64), nullable=False, index=True),
        sa.Column("filename", sa.Text),
        sa.Column("box", sa.JSON, nullable=False),
        sa.Column("found_size", sa.Float),
        sa.Column("score", sa.Float, nullable=False),
        sa.Column("parent_id", sa.Integer, nullable=False),
        sa.Column("seen_at", sa.DateTime(timezone=True), nullable=False),
        sa.Column("longitude", sa.Float),
        sa.Column("latitude", sa.Float, index=True),
        sa.Column("size_metres", sa.Float),
        sa.Column("window_box", sa.JSON, nullable=False),
        sa.Column("window_scale", sa.Float, nullable=False),
        sa.Column("embedding", sa.LargeBinary, nullable=False),
        sa.Column("clip", sa.LargeBinary),
        sa.Column("window", sa.LargeBinary, nullable=False),
    )
    op.create_table(
        "moves",
        sa.Column("version", sa.Integer, primary_key=True),
        sa.Column("sighting_id", sa.BigInteger, primary_key=True),
        sa.Column("from_state", sa.String(16), nullable=False),
        sa.Column("from_prototype_id", sa.Integer),
        sa.Column("to_prototype_id", sa.Integer),
    )
    op.create_table(
        "unstored",
        sa.Column("key", sa.Integer, primary_key=True, autoincrement=False),
        sa.Column("total", sa.BigInteger, nullable=False),
    )
    op.create_table(
        "counters",
        sa.Column("key", sa.String(32), primary_key=True),
        sa.Column("total", sa.BigInteger, nullable=False),
    )
    op.create_table(
        "purges",
        sa.Column("version", sa.Integer, primary_key=True, autoincrement=False),
        sa.Column("source", sa.String(64), nullable=False),
    )
    op.create_table(
        "buffer",
        sa.Column("id", sa.Integer, primary_key=True),
        sa.Column("payload", sa.LargeBinary, nullable=False),
        sqlite_autoincrement=True,
    )
