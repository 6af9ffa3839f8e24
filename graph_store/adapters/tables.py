"""Table definitions for adapters."""

from sqlalchemy import JSON, Column, Integer, LargeBinary, String, Table

from hsgdet.graph_store.tables import metadata

# Append-only: a row holds from its version until the next row's.
training_records = Table(
    "training_records",
    metadata,
    Column("version", Integer, primary_key=True, autoincrement=False),
    Column("adapter_digest", String(64)),
    Column("content", JSON, nullable=False),  # record.TrainingRecord
)

# A row is deleted when it expires, or when an image that it was trained from is erased.
adapters = Table(
    "adapters",
    metadata,
    Column("digest", String(64), primary_key=True),  # the SHA-256 of `weights`
    Column("annotation_keys", JSON, nullable=False),
    Column("weights", LargeBinary, nullable=False),
)

# The files whose pixels trained an adapter, or one that it was continued from.
adapter_sources = Table(
    "adapter_sources",
    metadata,
    Column("digest", String(64), primary_key=True),
    Column("source", String(64), primary_key=True),
    Column("collection_id", Integer, primary_key=True, autoincrement=False),  # 0 for none
)
