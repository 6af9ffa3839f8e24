"""Add indexes that keep the history, member and source queries fast in a large store."""

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"


def upgrade() -> None:
    is_not_growth = sa.text("action <> 'grow'")
    op.create_index(
        "ix_versions_not_growth",
        "versions",
        ["version"],
        sqlite_where=is_not_growth,
        postgresql_where=is_not_growth,
    )
    op.create_index("ix_sightings_placement", "sightings", ["prototype_id", "id", "state"])
    op.create_index("ix_sightings_source_summary", "sightings", ["source", "seen_at", "filename"])
    op.drop_index("ix_sightings_prototype_id", "sightings")
    op.drop_index("ix_sightings_source", "sightings")
