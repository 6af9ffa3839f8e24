"""Random fault injection under load. For a longer run: `pytest tests/faults --faults 200`."""

import itertools
import random
import time
from collections import Counter

import pytest

from hsgdet.graph_store.sightings.queries import read_placements, read_sources
from hsgdet.graph_store.vocabulary.history import read_changes
from hsgdet.service.stores import open_store
from tests.faults.injection import build_faults
from tests.faults.load import RENAMED_CLASS_ID, SCENE_BLOCKS, generate_load
from tests.support.processes import wait_until

NO_LIMIT = 10**9


@pytest.mark.parametrize("backend", ["embedded", "servers"])
def test_acknowledged_requests_are_neither_lost_nor_duplicated(
    open_deployment, backend, pytestconfig
):
    deployment, rng = (
        open_deployment(backend, api_count=2),
        random.Random(pytestconfig.getoption("--fault-seed")),
    )
    faults = build_faults(deployment)
    fault_names = (
        name for _ in itertools.count() for name in rng.sample(sorted(faults), len(faults))
    )
    with generate_load(deployment.clients) as acknowledged:
        for name in itertools.islice(fault_names, pytestconfig.getoption("--faults")):
            time.sleep(rng.uniform(0, 0.3))
            faults[name](rng)
            time.sleep(rng.uniform(0, 0.2))
            deployment.restart_processes()
    wait_until(lambda: not deployment.get("/jobs?status=queued&status=running"), 120, "the jobs")
    deployment.wait_until_drained()
    counts = map(len, (acknowledged.tiles, acknowledged.names, acknowledged.jobs))
    print("\n{} tiles, {} edits, {} jobs".format(*counts))

    assert acknowledged.tiles and acknowledged.names and acknowledged.jobs
    assert acknowledged.statuses <= {200, 202, 503, 507}
    store = open_store(deployment.settings)
    check_sightings(deployment, store, acknowledged)
    check_edits(store, acknowledged)
    check_jobs(deployment, acknowledged)
    version = store.read_head().version
    for api_index in range(len(deployment.apis)):
        wait_until(
            lambda api_index=api_index: (
                deployment.get("/vocabulary", api_index)["version"] == version
            ),
            5,
            "a poll",
        )
    assert deployment.get("/vocabulary", 0) == deployment.get("/vocabulary", 1)
    store.close()


def check_sightings(deployment, store, acknowledged):
    stored = Counter({s.source: s.sightings for s in read_sources(store, 0, NO_LIMIT)})
    expected = dict.fromkeys(acknowledged.tiles, 1) | dict.fromkeys(
        acknowledged.jobs.values(), len(SCENE_BLOCKS)
    )
    assert {source: stored[source] for source in expected} == expected
    assert deployment.get("/stats")["worker"]["learned"] == stored.total()
    vocabulary, placements = store.load_latest(), read_placements(store).values()
    members = Counter(
        vocabulary.prototypes[p.prototype_id].class_id for p in placements if p.prototype_id
    )
    added = [c for c in vocabulary.live_classes if c.origin != "seed"]
    assert sorted(c.name for c in added) == ["lighthouse", "pond", "silo"]
    assert {c.id: c.support for c in added} == members


def check_edits(store, acknowledged):
    changes = read_changes(store, NO_LIMIT, after=0)
    assert [change.version for change in changes] == list(range(1, store.read_head().version + 1))
    renames = [(c.summary.split("'")[-2], c.version) for c in changes if c.action == "edit"]
    assert len(dict(renames)) == len(renames)
    assert acknowledged.names.items() <= set(renames)
    assert store.load_latest().classes[RENAMED_CLASS_ID].name == renames[-1][0]


def check_jobs(deployment, acknowledged):
    for job_id in acknowledged.jobs:
        [result] = deployment.get(f"/jobs/{job_id}/download")["results"]
        assert sorted(tuple(d["box"]) for d in result["detections"]) == SCENE_BLOCKS
