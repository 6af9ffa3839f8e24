"""The catalog's records, the layout of detection ids, and the binary columns."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, date, datetime
from typing import Any, NamedTuple

import numpy as np
import shapely
from numpy.typing import NDArray

from hsgdet.graph_store.catalog import tables
from hsgdet.graph_store.catalog.geometry import Envelope, merge_envelopes
from hsgdet.graph_store.vectors import Vector

IdArray = NDArray[np.integer]

PREDICTIONS_PER_BLOCK = 256
SLOTS_PER_PREDICTION = 4
IDS_PER_BLOCK = PREDICTIONS_PER_BLOCK * SLOTS_PER_PREDICTION
SCORE_SCALE = 10_000
SCORE_BUCKET_WIDTH = 500
POLYGON_SCALE = 10
HIDDEN_SCORE_OFFSET = 2 * SCORE_SCALE
"""Subtracted from the score of a detection that a review hides."""
STANDALONE_SLICE_ROW = -1
"""The `slice_row` of a block that holds one reviewed object for which there is no prediction."""
UNLABELLED_KEY = 0
"""The `label_key` of a block that no vocabulary has labelled."""

PREDICTION_DTYPE = np.dtype(
    [
        ("polygon", "<f8", (4, 2)),
        ("score", "<f4"),
        ("objectness", "<f4"),
        ("node", "<i4"),  # an index into the model's taxonomy; in an adapter's block, a class id
        ("is_known", "?"),
    ]
)
DETECTION_DTYPE = np.dtype(
    [
        ("id", "<i8"),
        *((name, "<f8") for name in (*tables.ENVELOPE_COLUMNS, "length_m")),  # NaN for null
        ("class_id", "<i4"),
        ("subclass_id", "<i4"),
        ("status", "<i2"),
        ("score", "<i2"),
        ("is_duplicate", "?"),
        ("polygon", "<i4", (4, 2)),
    ]
)
DETECTION_COLUMNS = [tables.detections.c[name] for name in DETECTION_DTYPE.names or ()]


class BlockPredictions(NamedTuple):
    attributes: np.ndarray
    """A `PREDICTION_DTYPE` array."""
    appearance_embeddings: Vector
    semantic_embeddings: Vector | None
    """None if the reader did not ask for them."""


class NewBlock(NamedTuple):
    source: str
    predictions: BlockPredictions
    detections: np.ndarray
    """A `DETECTION_DTYPE` array, with the ids that block 0 would have."""
    is_from_adapter: bool = False


class AdapterSearch(NamedTuple):
    """The columns of `catalog_blocks` that identify the adapter which searched a row of slices."""

    vocabulary_version: int
    adapter_digest: str | None = None
    adapter_class_ids: Sequence[int] | None = None

    def supersedes(self, digest: str | None, vocabulary_version: int) -> bool:
        """Whether this search is to replace a stored one, which a slow job must not undo."""
        return digest != self.adapter_digest and vocabulary_version <= self.vocabulary_version


@dataclass(frozen=True)
class ImageDescription:
    """The values of an image that are the same for all its rows of slices."""

    input_key: str
    search_key: str
    acquired_at: datetime | None
    model: str
    fingerprint: str
    geometry: dict[str, Any]
    """The size and georeference, as JSON."""
    footprints_by_source: dict[str, shapely.Geometry | None]
    """Each file's SHA-256 and, in a mosaic, its footprint."""

    @property
    def acquired_on(self) -> date | None:
        return _get_utc_date(self.acquired_at)


class StoredImage(NamedTuple):
    id: int
    collection: str
    acquired_at: datetime | None
    model: str
    fingerprint: str
    searched_area_m2: float | None
    summary: dict[str, Any]
    geometry: dict[str, Any]

    @property
    def acquired_on(self) -> date | None:
        return _get_utc_date(self.acquired_at)


def _get_utc_date(time: datetime | None) -> date | None:
    return time.astimezone(UTC).date() if time else None


def compute_detection_ids(block_id: int, indices: IdArray, slots: IdArray | int = 0) -> IdArray:
    """An id does not change on relabelling. With slot 0, it is the prediction's id."""
    return block_id * IDS_PER_BLOCK + indices * SLOTS_PER_PREDICTION + slots


def get_block_ids(detection_ids: IdArray) -> IdArray:
    return detection_ids // IDS_PER_BLOCK


def get_prediction_ids(detection_ids: IdArray) -> IdArray:
    return detection_ids - detection_ids % SLOTS_PER_PREDICTION


def get_prediction_indices(detection_ids: IdArray) -> IdArray:
    """The index of each detection's prediction in its block."""
    return detection_ids % IDS_PER_BLOCK // SLOTS_PER_PREDICTION


def reveal_scores(detections: np.ndarray) -> np.ndarray:
    """Return a copy in which hidden detections have the model's scores."""
    revealed = detections.copy()
    revealed["score"][detections["score"] < 0] += HIDDEN_SCORE_OFFSET
    return revealed


def get_envelopes(detections: np.ndarray) -> Vector:
    """West, south, east and north, (n, 4)."""
    return np.column_stack([detections[name] for name in tables.ENVELOPE_COLUMNS])


def compute_total_envelope(detections: np.ndarray) -> Envelope | None:
    return merge_envelopes(get_envelopes(detections))


def rows_to_detections(rows: Sequence[Sequence[Any]]) -> np.ndarray:
    """Convert rows of `DETECTION_COLUMNS` to a `DETECTION_DTYPE` array."""
    detections = np.zeros(len(rows), DETECTION_DTYPE)
    if rows:
        *columns, polygons = zip(*rows, strict=True)
        for column, values in zip(DETECTION_COLUMNS[:-1], columns, strict=True):
            detections[column.name] = np.array(values, DETECTION_DTYPE[column.name])
        detections["polygon"] = np.frombuffer(b"".join(polygons), "<i4").reshape(-1, 4, 2)
    return detections


def detections_to_columns(detections: np.ndarray) -> dict[str, list[Any]]:
    """Convert a `DETECTION_DTYPE` array to the values of each column of its table."""
    columns = {"block_id": get_block_ids(detections["id"]).tolist()}
    for column in DETECTION_COLUMNS[:-1]:
        values = detections[column.name]
        if column.nullable and (is_null := np.isnan(values)).any():
            values = np.where(is_null, np.array(None), values)
        columns[column.name] = values.tolist()
    polygons = np.ascontiguousarray(detections["polygon"]).reshape(-1, 8)
    return columns | {"polygon": polygons.view("V32").ravel().tolist()}
