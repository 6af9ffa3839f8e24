"""Add reviews, the model's detections that they override, and wholly labelled areas."""

import sqlalchemy as sa
from alembic import op

revision = "0009"
down_revision = "0008"

_ID_64 = sa.BigInteger().with_variant(sa.Integer, "sqlite")


def _build_envelope_columns() -> list[sa.Column[float]]:
    return [sa.Column(name, sa.Double) for name in ("west", "south", "east", "north")]


def _build_detection_columns() -> list[sa.Column]:
    return [
        sa.Column("id", _ID_64, primary_key=True, autoincrement=False),
        *_build_envelope_columns(),
        sa.Column("length_m", sa.Double),
        sa.Column("block_id", sa.Integer, nullable=False, index=True),
        *(sa.Column(name, sa.Integer, nullable=False) for name in ("class_id", "subclass_id")),
        *(sa.Column(name, sa.SmallInteger, nullable=False) for name in ("status", "score")),
        sa.Column("is_duplicate", sa.Boolean, nullable=False),
        sa.Column("polygon", sa.LargeBinary, nullable=False),
    ]


def upgrade() -> None:
    op.create_table("catalog_overridden_detections", *_build_detection_columns())
    op.create_table(
        "catalog_reviews",
        *_build_detection_columns(),
        sa.Column("key", sa.String(32), nullable=False, index=True),
        sa.Column("image_id", sa.Integer, nullable=False, index=True),
        sa.Column("source", sa.String(64), nullable=False),
        sa.Column("accepted_class_id", sa.Integer),
        sa.Column("rejected_class_ids", sa.JSON, nullable=False),
        sa.Column("is_added", sa.Boolean, nullable=False),
        sa.Column("uncorrected_polygon", sa.JSON(none_as_null=True)),
        sa.Column("reviewed_at", sa.DateTime(timezone=True), nullable=False),
    )
    op.create_table(
        "catalog_labelled_areas",
        sa.Column("id", sa.Integer, primary_key=True),
        sa.Column("image_id", sa.Integer, nullable=False, index=True),
        sa.Column("class_id", sa.Integer, nullable=False),
        *(sa.Column(name, sa.Integer, nullable=False) for name in ("x1", "y1", "x2", "y2")),
        *_build_envelope_columns(),
        sa.Column("created_at", sa.DateTime(timezone=True), nullable=False),
        sqlite_autoincrement=True,
    )
