"""The catalog's tables.

An image's predictions are immutable, and stored in blocks of neighbours. `catalog_detections` and
`catalog_counts` are derived from them and a vocabulary. The spatial index holds blocks.

An envelope's `west` is in [-180, 180), and its `east` exceeds 180 across the antimeridian. The
four columns are null without a georeference.
"""

from sqlalchemy import (
    JSON,
    BigInteger,
    Boolean,
    Column,
    Connection,
    Date,
    Double,
    Index,
    Integer,
    LargeBinary,
    SmallInteger,
    String,
    Table,
    Text,
    column,
    false,
    table,
    text,
)

from hsgdet.graph_store.tables import UtcTime, metadata

ENVELOPE_COLUMNS = ("west", "south", "east", "north")
BOUNDS_COLUMNS = ("x1", "y1", "x2", "y2")


def _build_envelope_columns() -> list[Column[float]]:
    return [Column(name, Double) for name in ENVELOPE_COLUMNS]


# On SQLite, only an INTEGER primary key is the row id. It has 64 bits.
_Id64 = BigInteger().with_variant(Integer, "sqlite")

collections = Table(
    "catalog_collections",
    metadata,
    Column("id", Integer, primary_key=True),
    # Null while the collection is being deleted.
    Column("name", Text, unique=True),
    Column("created_at", UtcTime, nullable=False),
    # Incremented when blocks are added or deleted, and when a review changes.
    Column("revision", BigInteger, nullable=False),
    Column("prediction_count", BigInteger, nullable=False),
    # Incremented when its reviews, its labelled areas or their imagery may have changed.
    Column("review_revision", BigInteger, nullable=False, server_default="0"),
    sqlite_autoincrement=True,
)

# The large columns come last: SQLite reads a row from its start.
images = Table(
    "catalog_images",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("collection_id", Integer, nullable=False),
    Column("acquired_at", UtcTime),
    Column("acquired_on", Date),  # in UTC
    *_build_envelope_columns(),
    Column("searched_area_m2", Double),
    # A hash of the input and its area of interest.
    Column("input_key", String(64), nullable=False),
    # A hash of the weights and the options that determine the predictions.
    Column("search_key", String(64), nullable=False),
    Column("model", Text, nullable=False),
    Column("fingerprint", String(64), nullable=False),
    Column("stored_at", UtcTime, nullable=False),
    # The `slice_row` of each stored row of slices, also of those that have no predictions.
    Column("slice_rows", JSON, nullable=False),
    Column("summary", JSON, nullable=False),
    # WKB in WGS 84, split at the antimeridian; in pixels without a georeference.
    Column("searched_area", LargeBinary, nullable=False),
    Column("geometry", JSON, nullable=False),
    Index("ix_catalog_images_input", "collection_id", "input_key"),
    sqlite_autoincrement=True,
)

# The files of an image: one, or the tiles of a mosaic.
sources = Table(
    "catalog_sources",
    metadata,
    Column("image_id", Integer, primary_key=True, autoincrement=False),
    Column("source", String(64), primary_key=True, index=True),
    Column("footprint", LargeBinary),  # WKB, for a tile of a mosaic
)

blocks = Table(
    "catalog_blocks",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("collection_id", Integer, nullable=False, index=True),
    Column("image_id", Integer, nullable=False, index=True),
    # The number of slices that were done when the row ended. A row is labelled as a whole.
    Column("slice_row", Integer, nullable=False),
    Column("prediction_count", Integer, nullable=False),
    # A hash of the vocabulary's inputs to matching, with which the block was last labelled.
    Column("label_key", BigInteger, nullable=False, index=True),
    *_build_envelope_columns(),
    Column("source", String(64), nullable=False),
    # Such a block is replaced when its row is searched with another adapter.
    Column("is_from_adapter", Boolean, nullable=False, server_default=false()),
    # The adapter that last searched the row, if any, and the vocabulary version of that search.
    Column("adapter_digest", String(64)),
    Column("adapter_class_ids", JSON(none_as_null=True)),
    Column("vocabulary_version", Integer, nullable=False, server_default="0"),
    sqlite_autoincrement=True,
)

# SQLite's R*Tree of `blocks`, which triggers maintain. Postgres has a GiST index instead.
block_rtree = table("catalog_blocks_rtree", column("id"), *map(column, ENVELOPE_COLUMNS))

predictions = Table(
    "catalog_predictions",
    metadata,
    Column("block_id", Integer, primary_key=True, autoincrement=False),
    Column("attributes", LargeBinary, nullable=False),  # records.PREDICTION_DTYPE
    Column("appearance_embeddings", LargeBinary, nullable=False),
    Column("semantic_embeddings", LargeBinary, nullable=False),
)


def _build_detection_columns() -> list[Column]:
    return [
        Column("id", _Id64, primary_key=True, autoincrement=False),  # records.compute_detection_ids
        *_build_envelope_columns(),
        Column("length_m", Double),
        Column("block_id", Integer, nullable=False, index=True),
        Column("class_id", Integer, nullable=False),  # of an unknown object, the likely ancestor
        Column("subclass_id", Integer, nullable=False),  # 0 for none
        Column("status", SmallInteger, nullable=False),  # 0 known, 1 discovered, 2 unknown
        Column("score", SmallInteger, nullable=False),  # in units of 1 / records.SCORE_SCALE
        Column("is_duplicate", Boolean, nullable=False),
        Column("polygon", LargeBinary, nullable=False),  # 8 int32, in tenths of a pixel
    ]


# As amended by reviews: see overrides.py.
detections = Table("catalog_detections", metadata, *_build_detection_columns())

# Each block's detections, grouped. `score` is rounded down to records.SCORE_BUCKET_WIDTH.
counts = Table(
    "catalog_counts",
    metadata,
    *_build_envelope_columns(),
    Column("block_id", Integer, nullable=False, index=True),
    Column("class_id", Integer, nullable=False),
    Column("subclass_id", Integer, nullable=False),
    Column("status", SmallInteger, nullable=False),
    Column("score", SmallInteger, nullable=False),
    Column("total", SmallInteger, nullable=False),
    Column("is_duplicate", Boolean, nullable=False),
)

# Predictions whose object is counted in another image of that date. No original is a duplicate.
duplicates = Table(
    "catalog_duplicates",
    metadata,
    Column("prediction_id", _Id64, primary_key=True, autoincrement=False),
    Column("original_id", BigInteger, nullable=False, index=True),
)

# The imagery kept for display: the pixels of each searched slice of the fine pass.
patches = Table(
    "catalog_patches",
    metadata,
    Column("image_id", Integer, primary_key=True, autoincrement=False),
    Column("slice_index", Integer, primary_key=True, autoincrement=False),
    Column("byte_count", Integer, nullable=False),  # of the three binary columns
    Column("width", Integer, nullable=False),  # of `content`, which may be resampled
    *(Column(name, Double, nullable=False) for name in BOUNDS_COLUMNS),  # in the image's pixels
    *_build_envelope_columns(),
    Column("mask", LargeBinary),  # a bilevel PNG of the valid pixels; null if all are valid
    Column("overview", LargeBinary, nullable=False),  # `content`, reduced
    Column("content", LargeBinary, nullable=False),  # JPEG
)

# The sum of each collection's `byte_count`. The collection's lock guards its row.
imagery_sizes = Table(
    "catalog_imagery_sizes",
    metadata,
    Column("collection_id", Integer, primary_key=True, autoincrement=False),
    Column("byte_count", BigInteger, nullable=False),
)

# The model's own rows of `detections`, where a review replaces or hides them.
overridden_detections = Table(
    "catalog_overridden_detections", metadata, *_build_detection_columns()
)

# `reviews.Review` describes the columns.
reviews = Table(
    "catalog_reviews",
    metadata,
    *_build_detection_columns(),
    Column("key", String(32), nullable=False, index=True),
    Column("image_id", Integer, nullable=False, index=True),
    Column("source", String(64), nullable=False),
    Column("accepted_class_id", Integer),
    Column("rejected_class_ids", JSON, nullable=False),
    Column("is_added", Boolean, nullable=False),
    Column("uncorrected_polygon", JSON(none_as_null=True)),
    Column("reviewed_at", UtcTime, nullable=False),
)

labelled_areas = Table(
    "catalog_labelled_areas",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("image_id", Integer, nullable=False, index=True),
    Column("class_id", Integer, nullable=False),
    *(Column(name, Integer, nullable=False) for name in BOUNDS_COLUMNS),  # in the image's pixels
    *_build_envelope_columns(),
    Column("created_at", UtcTime, nullable=False),
    sqlite_autoincrement=True,
)


def advance_id_sequences(connection: Connection) -> None:
    """After rows were inserted with their ids, move Postgres's sequences past them."""
    if connection.dialect.name == "postgresql":
        for name in (collections.name, images.name, blocks.name, labelled_areas.name):
            sequence = f"pg_get_serial_sequence('{name}', 'id')"
            maximum = f"greatest(max(id), nextval({sequence}))"
            connection.execute(text(f"SELECT setval({sequence}, {maximum}) FROM {name}"))
