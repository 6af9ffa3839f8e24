"""The unknown buffer: a durable queue from the API processes to the worker."""

import logging
import re
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import datetime
from typing import Any, NamedTuple

import redis
from sqlalchemy import func, select

from hsgdet.graph_store import tables
from hsgdet.graph_store.database import Database
from hsgdet.graph_store.errors import StoreError
from hsgdet.graph_store.sightings.sighting import BufferEntry

_REDIS_TIMEOUT_SECONDS = 5
_REDIS_MEMORY_SAMPLES = 1024
_SCAN_PAGE_SIZE = 256
# Measuring a backlog takes time in proportion to its size, so a large one's usage is cached.
_MIN_CACHED_ENTRY_COUNT = 1000
_USAGE_CACHE_SECONDS = 2
log = logging.getLogger(__name__)


class BufferFullError(RuntimeError):
    """The payloads were not stored, because a limit is reached."""


class BufferSize(NamedTuple):
    entry_count: int
    byte_count: int


class Buffer(ABC):
    @abstractmethod
    def push(self, payloads: Sequence[bytes], limit: BufferSize | None = None) -> None:
        """Store `payloads` durably.

        Raises:
            BufferFullError: `limit.entry_count` is reached, `payloads` would exceed
                `limit.byte_count`, or Redis is at its `maxmemory`.
        """

    @abstractmethod
    def read(self, limit: int) -> dict[Any, bytes]:
        """Return the oldest `limit` entries by id. They are redelivered until acknowledged."""

    @abstractmethod
    def acknowledge(self, ids: Sequence[Any]) -> None:
        """Delete the entries. This needs no free capacity."""

    @abstractmethod
    def count_pending(self) -> int:
        """Return the number of unacknowledged entries."""

    @abstractmethod
    def count_bytes(self) -> int:
        """Return the size of the unacknowledged entries. A large backlog's is approximate."""

    @abstractmethod
    def iter_entries(self, page_size: int) -> Iterator[dict[Any, bytes]]:
        """Yield the entries that are pending now, in pages, without consuming them."""

    def iter_pages(self, size: int) -> Iterator[list[bytes]]:
        return (list(page.values()) for page in self.iter_entries(size))

    def remove_source(self, source: str, seen_until: datetime | None = None) -> int:
        """Delete the entries from the image whose SHA-256 is `source`, and return their number.

        Args:
            seen_until: entries with a later `seen_at` are kept.
        """
        removed_count = 0
        for ids in self._iter_source_ids(source, seen_until):
            self.acknowledge(ids)
            removed_count += len(ids)
        return removed_count

    def _iter_source_ids(self, source: str, seen_until: datetime | None) -> Iterator[list[Any]]:
        # A search also finds truncated entries. Quotes inside a JSON string are escaped, so a
        # filename cannot match.
        pattern = re.compile(rb'"source":\s*"%b"' % re.escape(source.encode()))
        for page in self.iter_entries(_SCAN_PAGE_SIZE):
            if ids := [
                id_
                for id_, payload in page.items()
                if pattern.search(payload) and not _is_seen_after(payload, seen_until)
            ]:
                yield ids


def _is_seen_after(payload: bytes, seen_until: datetime | None) -> bool:
    try:
        seen_at = BufferEntry.model_validate_json(payload).sighting.seen_at
    except ValueError:
        return False
    return seen_until is not None and seen_at > seen_until


class _LimitedBuffer(Buffer):
    """Enforces the limits of `push` on one backend."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._in_flight_bytes = 0
        self._pushed = BufferSize(0, 0)
        """The total that this object has pushed."""
        self._measurement = 0.0, self._pushed, self._pushed
        """Its expiry time, the measured size, and `_pushed` at that time."""

    def push(self, payloads: Sequence[bytes], limit: BufferSize | None = None) -> None:
        byte_count = sum(map(len, payloads))
        with self._lock:
            self._in_flight_bytes += byte_count
            reserved_bytes = self._in_flight_bytes
        try:
            if limit:
                size = self._estimate_size()
                if (
                    size.entry_count >= limit.entry_count
                    or size.byte_count + reserved_bytes > limit.byte_count
                ):
                    raise BufferFullError
            self._append(payloads)
            with self._lock:
                self._pushed = BufferSize(
                    self._pushed.entry_count + len(payloads), self._pushed.byte_count + byte_count
                )
        finally:
            with self._lock:
                self._in_flight_bytes -= byte_count

    def count_bytes(self) -> int:
        return self._estimate_size().byte_count

    def _estimate_size(self) -> BufferSize:
        (expiry, size, pushed_before), pushed = self._measurement, self._pushed
        if time.monotonic() < expiry:
            return BufferSize(
                size.entry_count + pushed.entry_count - pushed_before.entry_count,
                size.byte_count + pushed.byte_count - pushed_before.byte_count,
            )
        size = self._measure_size()
        if size.entry_count >= _MIN_CACHED_ENTRY_COUNT:
            self._measurement = time.monotonic() + _USAGE_CACHE_SECONDS, size, pushed
        return size

    @abstractmethod
    def _append(self, payloads: Sequence[bytes]) -> None: ...

    @abstractmethod
    def _measure_size(self) -> BufferSize: ...


class SqlBuffer(_LimitedBuffer):
    def __init__(self, database: Database) -> None:
        super().__init__()
        self._database = database

    def read(self, limit: int) -> dict[Any, bytes]:
        with self._database.connect() as connection:
            rows = connection.execute(select(tables.buffer).order_by("id").limit(limit))
            return {row.id: row.payload for row in rows}

    def acknowledge(self, ids: Sequence[Any]) -> None:
        with self._database.begin() as connection:
            connection.execute(tables.buffer.delete().where(tables.buffer.c.id.in_(ids)))

    def count_pending(self) -> int:
        with self._database.connect() as connection:
            return connection.execute(select(func.count()).select_from(tables.buffer)).scalar_one()

    def iter_entries(self, page_size: int) -> Iterator[dict[Any, bytes]]:
        query = select(tables.buffer).order_by("id").execution_options(yield_per=page_size)
        with self._database.connect() as connection:
            for rows in connection.execute(query).partitions():
                yield {row.id: row.payload for row in rows}

    def _append(self, payloads: Sequence[bytes]) -> None:
        with self._database.begin() as connection:
            connection.execute(tables.buffer.insert(), [{"payload": p} for p in payloads])

    def _measure_size(self) -> BufferSize:
        byte_count = func.coalesce(func.sum(func.length(tables.buffer.c.payload)), 0)
        with self._database.connect() as connection:
            return BufferSize(*connection.execute(select(func.count(), byte_count)).one())


class RedisBuffer(_LimitedBuffer):
    """A Redis stream, one per store.

    At `maxmemory` Redis refuses transactions and the creation of consumer groups, so the consumer
    uses only XRANGE and XDEL.
    """

    def __init__(self, client: redis.Redis, store_id: str) -> None:
        super().__init__()
        self.client: Any = client
        self._stream = f"hsgdet:{store_id}:sightings"

    def read(self, limit: int) -> dict[Any, bytes]:
        return self._read_range(b"-", b"+", limit)

    def acknowledge(self, ids: Sequence[Any]) -> None:
        self.client.xdel(self._stream, *ids)

    def count_pending(self) -> int:
        return self.client.xlen(self._stream)

    def iter_entries(self, page_size: int) -> Iterator[dict[Any, bytes]]:
        for last, _ in self.client.xrevrange(self._stream, count=1):
            start = b"-"
            while page := self._read_range(start, last, page_size):
                yield page
                start = b"(" + next(reversed(page))

    def remove_source(self, source: str, seen_until: datetime | None = None) -> int:
        """Also rewrite the append-only file, which still holds deleted and processed entries."""
        removed_count = super().remove_source(source, seen_until)
        with suppress(redis.ResponseError):  # a rewrite is running, or the command is disabled
            if self.client.info("persistence").get("aof_enabled"):
                self.client.bgrewriteaof()
        return removed_count

    def _read_range(self, start: bytes, end: bytes, count: int) -> dict[Any, bytes]:
        entries = self.client.xrange(self._stream, start, end, count)
        return {id_: fields.get(b"payload", b"") for id_, fields in entries}

    def _append(self, payloads: Sequence[bytes]) -> None:
        try:
            with self.client.pipeline() as pipeline:
                for payload in payloads:
                    pipeline.xadd(self._stream, {"payload": payload})
                pipeline.execute()
        except redis.ResponseError as error:
            # The exception's type depends on whether XADD or EXEC was refused.
            if "maxmemory" in str(error):
                raise BufferFullError from error
            raise

    def _measure_size(self) -> BufferSize:
        if not (entry_count := self.count_pending()):
            return BufferSize(0, 0)
        byte_count = self.client.memory_usage(self._stream, _REDIS_MEMORY_SAMPLES)
        return BufferSize(entry_count, byte_count or 0)


class DurableBuffer(Buffer):
    """Writes to Redis while its configuration is durable, and otherwise to the database.

    `CONFIG SET` would not do: a server restarted without `appendonly` ignores its append-only file.
    """

    def __init__(self, redis_buffer: RedisBuffer, sql_buffer: SqlBuffer) -> None:
        self._redis_buffer = redis_buffer
        self._sql_buffer = sql_buffer
        self._last_risk: str | None = None

    def push(self, payloads: Sequence[bytes], limit: BufferSize | None = None) -> None:
        if self.check_redis():
            self._redis_buffer.push(payloads, limit)
            # The client reconnects by itself, possibly to a server with another configuration.
            if self.check_redis():
                return
        self._sql_buffer.push(payloads, limit)

    def check_redis(self) -> bool:
        """Return whether Redis is durable now. Each change to a new risk is logged."""
        risk = find_durability_risk(self._redis_buffer.client)
        if risk and risk != self._last_risk:
            log.warning("sightings are buffered in the database: %s", risk)
        self._last_risk = risk
        return not risk

    def read(self, limit: int) -> dict[Any, bytes]:
        return self._sql_buffer.read(limit) or self._redis_buffer.read(limit)

    def acknowledge(self, ids: Sequence[Any]) -> None:
        if sql_ids := [id_ for id_ in ids if isinstance(id_, int)]:
            self._sql_buffer.acknowledge(sql_ids)
        if redis_ids := [id_ for id_ in ids if isinstance(id_, bytes)]:
            self._redis_buffer.acknowledge(redis_ids)

    def count_pending(self) -> int:
        return self._redis_buffer.count_pending() + self._sql_buffer.count_pending()

    def count_bytes(self) -> int:
        return self._redis_buffer.count_bytes() + self._sql_buffer.count_bytes()

    def iter_entries(self, page_size: int) -> Iterator[dict[Any, bytes]]:
        yield from self._sql_buffer.iter_entries(page_size)
        yield from self._redis_buffer.iter_entries(page_size)

    def remove_source(self, source: str, seen_until: datetime | None = None) -> int:
        buffers = self._sql_buffer, self._redis_buffer
        return sum(buffer.remove_source(source, seen_until) for buffer in buffers)


def connect_redis(url: str) -> redis.Redis:
    try:
        return redis.Redis.from_url(
            url,
            protocol=2,
            socket_timeout=_REDIS_TIMEOUT_SECONDS,
            socket_connect_timeout=_REDIS_TIMEOUT_SECONDS,
        )
    except ValueError:  # its message can contain part of the password
        raise StoreError(
            "the Redis URL cannot be read; start it with redis://, and percent-encode its password"
        ) from None


def find_durability_risk(client: Any) -> str | None:  # noqa: ANN401 (redis-py types replies as awaitable)
    """Return the reason why the server can lose accepted entries, or None if it cannot."""
    pipeline = client.pipeline(transaction=False)
    try:
        appending, eviction = pipeline.config_get("*append*").config_get("maxmemory-*").execute()
    except redis.ResponseError:
        return "Redis refuses CONFIG GET, so its appendonly and appendfsync cannot be verified"
    if (appending.get("appendonly"), appending.get("appendfsync")) != ("yes", "always"):
        return "Redis is durable only with --appendonly yes --appendfsync always"
    if appending.get("no-appendfsync-on-rewrite") == "yes":
        return "Redis is durable only with --no-appendfsync-on-rewrite no"
    if eviction.get("maxmemory-policy", "allkeys").startswith("allkeys"):
        return "Redis can evict the buffer unless it has --maxmemory-policy noeviction"
    return None
