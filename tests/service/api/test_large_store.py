"""The work of the vocabulary routes does not grow with the history, and stays exact."""

import threading
from contextlib import contextmanager

import numpy as np
import pytest
from sqlalchemy import Engine, event

from hsgdet.graph_store import tables
from hsgdet.graph_store.sightings.queries import read_sightings
from hsgdet.graph_store.vectors import unpack_vector
from hsgdet.model.embeddings import get_appearance_embedding, l2_normalize
from tests.support.large_store import add_growth_versions, add_members

VERSION_COUNT = 20_000


@contextmanager
def record_queries():
    """Yield a list that receives the (statement, parameters) of each query of a request."""
    queries = []

    def record_query(connection, cursor, statement, parameters, context, executemany):
        is_request = threading.current_thread().name.startswith("AnyIO")
        if is_request and statement.startswith(("SELECT", "WITH")):
            queries.append((statement, parameters))

    event.listen(Engine, "before_cursor_execute", record_query)
    yield queries
    event.remove(Engine, "before_cursor_execute", record_query)


def count_plan_rows(plan):
    rows = (plan["Actual Rows"] + plan.get("Rows Removed by Filter", 0)) * plan["Actual Loops"]
    return rows + sum(map(count_plan_rows, plan.get("Plans", [])))


def measure_query_cost(store, statement, parameters):
    """Return the rows that Postgres visits, or the instructions that SQLite executes."""
    with store.connect() as connection:
        if not store.is_sqlite:
            explain = f"EXPLAIN (ANALYZE, FORMAT JSON) {statement}"
            [result] = connection.exec_driver_sql(explain, parameters).scalar_one()
            return count_plan_rows(result["Plan"])
        calls, driver_connection = [], connection.connection.driver_connection
        driver_connection.set_progress_handler(lambda: calls.append(1), 100)
        connection.exec_driver_sql(statement, parameters).all()
        driver_connection.set_progress_handler(None, 0)
        return 100 * len(calls)


def test_no_route_scans_the_history(service):
    service.learn_classes(silo=range(5))
    store, silo = service.pipeline.store, service.get_class_id("silo")
    add_growth_versions(store, silo, VERSION_COUNT)
    with store.begin() as connection:
        connection.exec_driver_sql("ANALYZE")
    service.pipeline.vocabulary_cache.refresh()
    with record_queries() as queries:
        assert service.get("/stats")["caps"]["classes_a_day"]["used"] == 1
        assert service.get(f"/vocabulary/{silo}")["support"] == 5 + VERSION_COUNT
        assert service.get("/vocabulary?version=19002")["classes"][-1]["support"] == 19_005
        assert [c["version"] for c in service.get("/vocabulary/changes?growth=false")] == [2, 1]
        assert service.get("/vocabulary/changes?growth=false&after=2") == []
        assert len(service.get("/vocabulary/diff?old=18000&new=19000")) == 1
        assert service.get("/vocabulary/export")["classes"][-1]["name"] == "silo"
        service.post_json("/vocabulary/rollback", version=19_000)
    costs = {query[0]: measure_query_cost(store, *query) for query in queries}
    assert len(costs) > 10
    assert {query: cost for query, cost in costs.items() if cost > VERSION_COUNT / 2} == {}


def assert_members_are_ranked_exactly(service, class_id, member_count):
    members = service.get(f"/vocabulary/{class_id}/members?limit=1000")["members"]
    stored = read_sightings(service.pipeline.store, [int(member["id"]) for member in members])
    sightings = [stored[int(member["id"])] for member in members]
    vectors = get_appearance_embedding(np.stack([unpack_vector(s.embedding) for s in sightings]))
    similarities = [member["similarity"] for member in members]
    assert similarities == pytest.approx(vectors @ l2_normalize(vectors.mean(axis=0)), abs=1e-4)
    assert similarities == sorted(similarities, reverse=True)
    evidence = service.get(f"/vocabulary/{class_id}")
    assert evidence["stored_members"] == len(stored) == member_count
    assert evidence["source_images"] == len({s.source for s in sightings})
    times = [member["seen_at"] for member in members]
    assert evidence["first_seen"] == min(times) < max(times) == evidence["last_seen"]
    assert (evidence["typical"], evidence["borderline"]) == (members[:8], members[::-1][:8])


def test_ranking_reads_only_new_members_and_stays_exact(service):
    service.learn_classes(silo=range(5))
    store, silo = service.pipeline.store, service.get_class_id("silo")
    ids = add_members(store, 1, 300)
    assert_members_are_ranked_exactly(service, silo, 305)

    with store.begin() as connection:  # as an eviction does
        connection.execute(tables.sightings.delete().where(tables.sightings.c.id.in_(ids[::3])))
    [outlier_id] = add_members(store, 1, 1, seed=1, noise_std=0.2)
    with record_queries() as queries:
        assert service.get(f"/vocabulary/{silo}")["borderline"][0]["id"] == str(outlier_id)
    with store.connect() as connection:
        results = [
            connection.exec_driver_sql(*q).all() for q in queries if "sightings.embedding" in q[0]
        ]
    assert [len(rows) for rows in results] == [1]
    assert_members_are_ranked_exactly(service, silo, 206)

    service.post_json(f"/vocabulary/{silo}/eject", members=ids[1:100:3])
    assert_members_are_ranked_exactly(service, silo, 173)
