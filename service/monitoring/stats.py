"""Statistics of the store, the worker and this server."""

from datetime import datetime
from typing import Protocol

from pydantic import BaseModel, Field

from hsgdet.graph_store.vocabulary.store import Mode


class BufferStats(BaseModel):
    pending: int = Field(description="Sightings that the worker has not acknowledged")
    waiting: int = Field(description="Processed sightings that are in no cluster yet")


class Cap(BaseModel):
    used: int
    limit: int
    dropped: int


class ReembeddingStats(BaseModel):
    done: int
    total: int


class CatalogStats(BaseModel):
    collections: int
    detections: int = Field(description="Stored detections of any score, duplicates included")
    relabelling_pending: int = Field(
        description="Those whose labels predate the vocabulary's last change. It drains to 0"
    )


class TrainingStats(BaseModel):
    pending: int = Field(
        0, description="Classes with examples or reviews that await training. It drains to 0"
    )
    failed: int = Field(
        0, description="Classes whose last training failed; GET /vocabulary has the cause"
    )
    adapted_classes: int = Field(0, description="Classes that the adapter detects")


class WorkerStats(BaseModel):
    healthy: bool
    error: str | None = Field(description="Why nothing is being learned; null if healthy")
    last_seen: datetime | None
    reembedding: ReembeddingStats | None = Field(description="Sightings, after new weights")
    learned: int = Field(description="Distinct objects")
    repeats: int = Field(description="Sightings of an object that was already known")
    unreadable: int = Field(description="Buffer entries that were dropped as invalid")


class InferenceStats(BaseModel):
    runtime: str
    device: str
    images: int
    batches: int
    slices: int
    max_batch: int
    detections: dict[str, int]
    seconds: dict[str, float] = Field(description="Time in the network and in each stage")


class RequestStats(BaseModel):
    in_progress: int
    limit: int
    refused: int


class Stats(BaseModel):
    model: str
    store_id: str = Field(description="Differs between stores, and changes with each restore")
    vocabulary_version: int
    mode: Mode
    discovered_classes: int
    user_classes: int
    suggested_classes: int
    buffer: BufferStats
    caps: dict[str, Cap]
    worker: WorkerStats
    catalog: CatalogStats
    training: TrainingStats = TrainingStats()
    inference: InferenceStats
    requests: RequestStats


class StatsReader(Protocol):
    def read_stats(self) -> Stats: ...

    def read_inference_stats(self) -> InferenceStats:
        """It reads no store, so it also works during an outage."""

    def read_request_stats(self) -> RequestStats:
        """It reads no store, so it also works during an outage."""
