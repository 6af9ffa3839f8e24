"""A sighting: one detection of an unknown object, sent from a request to the worker."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from enum import StrEnum
from typing import Literal, NamedTuple

import numpy as np
from pydantic import AwareDatetime, BaseModel, ConfigDict, Field, field_validator

from hsgdet.graph_store.vectors import Vector, unpack_vector
from hsgdet.graph_store.vocabulary.box_fit import compute_box_size, fit_box_sizes
from hsgdet.graph_store.vocabulary.snapshot import Prototype

Box = tuple[float, float, float, float]
Projection = Callable[[Vector], Vector]
"""Maps a stored embedding to the space in which similarities are computed."""
SHA256_PATTERN = "^[0-9a-f]{64}$"
_MAX_FILENAME_LENGTH = 255
_EARLIEST, _LATEST = (datetime(year, 1, 1, tzinfo=UTC) for year in (1900, 9000))
_TYPICAL_COHESION = 0.9
_MAX_PROTOTYPE_NORM = 1.2


class SightingState(StrEnum):
    WAITING = "waiting"
    EXEMPLAR = "exemplar"
    """Contributes to a prototype's mean. Only a purge deletes it."""
    MEMBER = "member"
    """Joined a prototype later."""


class Placement(NamedTuple):
    state: SightingState = SightingState.WAITING
    prototype_id: int | None = None


class Sighting(BaseModel):
    model_config = ConfigDict(
        frozen=True, ser_json_bytes="base64", val_json_bytes="base64", allow_inf_nan=False
    )

    source: str = Field(pattern=SHA256_PATTERN)
    """The SHA-256 of the image's file."""
    filename: str | None = None
    box: Box
    found_size: float | None = Field(None, gt=0)
    """For a user-annotated box: the size of the predicted box on the same object."""
    score: float
    parent_id: int = Field(ge=0, lt=2**31)
    """The deepest class that the network was confident of."""
    embedding: bytes
    clip: bytes | None = None
    """The centred CLIP embedding, computed once the sighting is in a candidate cluster."""
    window: bytes
    """The context crop as a JPEG, from which any model can recompute the embedding."""
    window_box: Box
    window_scale: float = Field(gt=0, le=1)
    """Context crop pixels per network input pixel."""
    seen_at: AwareDatetime = Field(gt=_EARLIEST, lt=_LATEST)
    longitude: float | None = None
    latitude: float | None = Field(None, ge=-90, le=90)
    size_metres: float | None = Field(None, ge=0)

    @field_validator("filename")
    @classmethod
    def _sanitize_filename(cls, name: str | None) -> str | None:
        return name and name.replace("\0", "")[-_MAX_FILENAME_LENGTH:]  # Postgres rejects NUL

    @property
    def id(self) -> int:
        """A hash of `source` and `box`, which makes delivery idempotent."""
        digest = hashlib.sha256(f"{self.source}{[round(x) for x in self.box]}".encode()).digest()
        return int.from_bytes(digest[:8]) >> 1

    @property
    def gsd(self) -> float | None:
        """The metres per pixel of the image, if they are known."""
        x1, y1, x2, y2 = self.box
        return self.size_metres and self.size_metres / max(x2 - x1, y2 - y1, 1)

    def is_purged(self, purge_times: Mapping[str, datetime]) -> bool:
        """Whether the source was purged after this sighting was accepted."""
        purged_at = purge_times.get(self.source)
        return purged_at is not None and self.seen_at <= purged_at


class BufferEntry(BaseModel):
    format: Literal[1] = 1
    fingerprint: str
    """The fingerprint of the model that computed the embedding."""
    sighting: Sighting


def compute_prototype(
    prototype: Prototype, exemplars: Sequence[Sighting], projection: Projection
) -> Prototype:
    """Eq. 10: a prototype is the mean of its exemplars."""
    if not exemplars:
        return replace(prototype, vector=None, clip_vector=None)
    mean = np.mean([projection(unpack_vector(s.embedding)) for s in exemplars], axis=0)
    clip_embeddings = [unpack_vector(s.clip) for s in exemplars if s.clip]
    clip_vector = np.mean(clip_embeddings, axis=0) if clip_embeddings else None
    box_fit = fit_box_sizes(
        [(compute_box_size(s.box), s.found_size) for s in exemplars if s.found_size],
        [s.gsd for s in exemplars if s.found_size],
    )
    cohesion = float(np.linalg.norm(mean))
    # Diverse taught examples get a larger norm, which widens the match radius.
    is_taught = any(s.found_size for s in exemplars)
    norm = np.clip(_TYPICAL_COHESION / cohesion, 1, _MAX_PROTOTYPE_NORM) if is_taught else 1
    vector = mean * float(norm / cohesion)
    return replace(prototype, vector=vector, clip_vector=clip_vector, box_fit=box_fit)
