"""Limit the worker's CLIP embeddings, which are most of the cost of learning."""

import math
from datetime import datetime, timedelta
from enum import Enum

from hsgdet.graph_store.sightings.sighting import Sighting

TileKey = tuple[str, float, float]
CAPACITY = 30
_MAX_DEBT = 10
_TILE_SIDE = 768
_RECENT_TILE_COUNT = 256
_IDLE_PERIOD = timedelta(minutes=1)


class Priority(Enum):
    """A cluster's priority. The value is the balance above which it may be embedded."""

    HIGH = -math.inf
    NORMAL = 0
    LOW = 15


def compute_tile_key(sighting: Sighting) -> TileKey:
    """Identify the `_TILE_SIDE` px cell of the source image that holds `sighting`."""
    return sighting.source, sighting.box[0] // _TILE_SIDE, sighting.box[1] // _TILE_SIDE


class ClipBudget:
    """A token bucket that counts crops. It starts full, and each tile adds `crops_per_tile`.

    It depends on the sightings alone, not on the worker's speed. A shallow copy is independent.
    """

    def __init__(self, crops_per_tile: float) -> None:
        self._crops_per_tile = crops_per_tile
        self._balance: float = CAPACITY
        self._recent_tiles: tuple[TileKey, ...] = ()
        self._last_seen_at: datetime | None = None

    def record_sighting(self, sighting: Sighting) -> None:
        """Credit the tile of `sighting` once. After `_IDLE_PERIOD` with none, refill the bucket."""
        last_seen_at = self._last_seen_at or sighting.seen_at
        if sighting.seen_at - last_seen_at > _IDLE_PERIOD:
            self._balance = CAPACITY
        self._last_seen_at = max(last_seen_at, sighting.seen_at)
        if (tile := compute_tile_key(sighting)) not in self._recent_tiles:
            self._recent_tiles = (tile, *self._recent_tiles[: _RECENT_TILE_COUNT - 1])
            self._balance = min(CAPACITY, self._balance + self._crops_per_tile)

    def allows(self, priority: Priority) -> bool:
        return self._balance > priority.value

    def charge_crops(self, crop_count: int) -> None:
        """The debt is limited, so that high-priority clusters delay the others only briefly."""
        self._balance = max(-_MAX_DEBT, self._balance - crop_count)
