from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from datetime import UTC, datetime, timedelta

import pytest
import redis

from hsgdet.graph_store.buffer import BufferFullError, BufferSize, connect_redis
from hsgdet.service.settings import Settings
from hsgdet.service.stores import open_buffer, open_store
from tests.support.servers import run_redis
from tests.support.sightings import make_payload

STOCK_OPTIONS = ["--appendonly", "no", "--appendfsync", "everysec"]
PAYLOAD = bytes(10_000)


@contextmanager
def open_test_buffer(**options):
    settings = Settings(**options)
    with closing(open_store(settings)) as store:
        yield open_buffer(settings, store)


@pytest.fixture
def buffer(store_env):
    with open_test_buffer() as buffer:
        yield buffer


@pytest.fixture
def open_on_redis(server_env):
    return lambda url: open_test_buffer(
        database_url=server_env["HSGDET_DATABASE_URL"], redis_url=url
    )


def drain(buffer):
    payloads = []
    while entries := buffer.read(64):
        payloads += entries.values()
        buffer.acknowledge(list(entries))
    return payloads


def test_byte_limit_holds_under_concurrent_pushes_and_frees_on_drain(buffer):
    limit = BufferSize(1000, 100_000)

    def try_push(_):
        with suppress(BufferFullError):
            buffer.push([PAYLOAD], limit)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(try_push, range(20)))
    for attempt in range(10):
        try_push(attempt)
    assert 70_000 <= buffer.count_bytes() <= 105_000  # Redis also counts its own overhead
    assert 7 <= len(drain(buffer)) <= 10
    assert buffer.count_bytes() == 0
    buffer.push([PAYLOAD], limit)
    assert buffer.count_pending() == 1


def test_limits_hold_while_size_of_large_backlog_is_cached(buffer):
    buffer.push([b"x"] * 1000)
    limit = BufferSize(1002, 10**6)
    buffer.push([b"x"], limit)
    buffer.push([b"x"], limit)
    with pytest.raises(BufferFullError):
        buffer.push([b"x"], limit)


def test_remove_source_deletes_only_its_earlier_entries(buffer):
    purged_at = datetime.now(UTC)
    earlier = make_payload("a", seen_at=purged_at)
    kept = [
        make_payload("a", seen_at=purged_at + timedelta(seconds=1)),
        make_payload("b", filename=f'"source":"{"a" * 64}"'),
        b"\xff junk",
    ]
    buffer.push([earlier, *kept, *[earlier] * 300, earlier[:-9]])
    delivered_ids = list(buffer.read(1))
    assert buffer.remove_source("a" * 64, purged_at) == 302
    buffer.acknowledge(delivered_ids)
    assert drain(buffer) == kept


def test_buffer_drains_while_redis_is_at_maxmemory(open_on_redis):
    with run_redis() as (_, url), open_on_redis(url) as buffer:
        buffer.push([PAYLOAD] * 100)
        connect_redis(url).config_set("maxmemory", 1)
        with pytest.raises(BufferFullError):
            buffer.push([PAYLOAD])
        assert len(drain(buffer)) == 100


@pytest.mark.parametrize(
    "options",
    [
        STOCK_OPTIONS,
        ["--appendfsync", "everysec"],
        ["--no-appendfsync-on-rewrite", "yes"],
        ["--maxmemory-policy", "allkeys-lru"],
        ["--rename-command", "CONFIG", ""],
    ],
    ids=lambda options: options[0],
)
def test_entries_survive_data_loss_in_non_durable_redis(open_on_redis, options, caplog):
    with run_redis(*options) as (_, url), open_on_redis(url) as buffer:
        buffer.push([b"a", b"b"])
        connect_redis(url).flushall()
        assert (buffer.count_pending(), drain(buffer)) == (2, [b"a", b"b"])
    assert caplog.text.count("buffered in the database") == 1


def test_entries_survive_sigkill_after_redis_restarts_with_other_settings(open_on_redis):
    with run_redis() as (daemon, url):
        durable_command = daemon.command

        def restart_redis(*options):
            daemon.kill()
            daemon.command = [*durable_command, *options]
            daemon.ensure_running()

        daemon.kill()
        with open_on_redis(url) as buffer:  # Redis is down at the start
            with pytest.raises(redis.ConnectionError):
                buffer.push([b"refused"])
            restart_redis()
            buffer.push([b"in Redis"])
            assert connect_redis(url).dbsize() == 1
            restart_redis(*STOCK_OPTIONS)
            buffer.push([b"in the database"])
            restart_redis()
            assert sum(map(len, buffer.iter_pages(10))) == 2
            assert sorted(drain(buffer)) == [b"in Redis", b"in the database"]
