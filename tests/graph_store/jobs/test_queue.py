from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import UTC, datetime, timedelta

import pytest
from sqlalchemy import event, select

from hsgdet.graph_store.jobs.queue import JobQueue, LeaseLostError
from hsgdet.graph_store.jobs.records import (
    JobRecord,
    ResultRow,
    insert_jobs,
    read_expired_job_ids,
    read_job,
    read_job_page,
    read_open_jobs,
    read_result_counts,
)
from hsgdet.graph_store.jobs.tables import jobs
from hsgdet.service.settings import Settings
from hsgdet.service.stores import open_store

ROW = ResultRow(1, b"")


@pytest.fixture
def store(migrated_store):
    with closing(open_store(Settings())) as store:
        yield store


def insert_queued_jobs(store, count):
    now = datetime.now(UTC)
    fields = {
        "model": "",
        "generation": 0,
        "vocabulary_version": 1,
        "scene_bytes": 1,
        "details": "",
    }
    records = [
        JobRecord(id=str(n), created_at=now + timedelta(seconds=n), serviceable_at=now, **fields)
        for n in range(count)
    ]
    insert_jobs(store, [(record, []) for record in records])
    return [record.id for record in records]


def create_queue(store):
    return JobQueue(store, timedelta(hours=1))


def test_concurrent_servers_claim_each_job_once(store):
    job_ids = insert_queued_jobs(store, 24)

    def drain_queue(_):
        queue, claimed_ids = create_queue(store), []
        while record := queue.claim_job(job_ids):
            claimed_ids.append(record.id)
            queue.finish_job(record.id, "done")
        return claimed_ids

    with ThreadPoolExecutor(4) as pool:
        claimed_ids = [id_ for ids in pool.map(drain_queue, range(4)) for id_ in ids]
    assert sorted(claimed_ids, key=int) == job_ids


@pytest.mark.parametrize("store_env", ["server_env"], indirect=True)
def test_claim_skips_a_locked_row(store):
    job_ids = insert_queued_jobs(store, 2)
    with store.begin() as connection:
        connection.execute(select(jobs).filter_by(id="0").with_for_update())
        assert create_queue(store).claim_job(job_ids).id == "1"


def test_expired_lease_passes_to_another_server_and_fences_the_first(store, monkeypatch):
    job_ids, first, second = insert_queued_jobs(store, 1), create_queue(store), create_queue(store)
    assert first.claim_job(job_ids).attempt_count == 1
    assert second.claim_job(job_ids) is None
    monkeypatch.setattr("hsgdet.graph_store.jobs.queue.LEASE_SECONDS", -1)
    assert first.claim_job(job_ids).attempt_count == 1
    assert second.claim_job(job_ids).attempt_count == 2
    with pytest.raises(LeaseLostError):
        first.append_result("0", ROW, "")
    first.finish_job("0", "failed")
    second.append_result("0", ROW, "")
    assert (read_job(store, "0").status, read_result_counts(store, "0")) == ("running", [1])
    second.release_job("0", count_attempt=False)
    assert first.claim_job(job_ids).attempt_count == 1
    second.abort_job("0", "cancelled", "a\0\ud800")
    with pytest.raises(LeaseLostError):
        first.renew_lease("0")


@pytest.mark.parametrize("store_env", ["embedded_env"], indirect=True)
def test_polls_and_pages_use_indexes(store):
    plans = []

    def explain_query(connection, cursor, statement, parameters, *_):
        plans.append(str(cursor.execute(f"EXPLAIN QUERY PLAN {statement}", parameters).fetchall()))

    with store.connect() as connection:
        event.listen(connection.engine, "before_cursor_execute", explain_query)
    read_open_jobs(store)
    read_expired_job_ids(store, datetime.now(UTC))
    read_job_page(store, [], 0, 100)
    assert ["USING INDEX ix_jobs_" in plan for plan in plans] == [True] * 3
