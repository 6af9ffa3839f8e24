import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import replace

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from hsgdet.graph_store.database import read_schema_revision
from hsgdet.graph_store.errors import StoreError
from hsgdet.graph_store.tables import metadata
from hsgdet.graph_store.vocabulary.history import CommitInfo
from hsgdet.graph_store.vocabulary.seeding import seed_vocabulary
from hsgdet.graph_store.vocabulary.snapshot import VocabularyClass
from hsgdet.graph_store.vocabulary.store import StaleWriteError
from hsgdet.service.settings import Settings
from hsgdet.service.stores import open_store, open_stores

COMMIT_INFO = CommitInfo("worker", "discover", "")


@pytest.fixture
def stores(store_env, files):
    store, buffer = open_stores(Settings(), files)
    yield store, buffer
    store.close()


def add_class(store, name, parent_id=1):
    before = store.load_latest()
    added = VocabularyClass(before.next_class_id, name, parent_id, "discovered")
    store.commit(store.read_head(), before, before.with_changes([added]), COMMIT_INFO)
    return added


def test_migrations_match_declared_tables(stores):
    with stores[0].connect() as connection:
        # Each dialect's spatial index exists only in the migration.
        spatial_prefixes = ("catalog_blocks_rtree", "catalog_blocks_gist")
        options = {"include_name": lambda name, *_: not str(name).startswith(spatial_prefixes)}
        context = MigrationContext.configure(connection, opts=options)
        assert compare_metadata(context, metadata) == []


def test_newer_schema_is_rejected_without_writes(stores, files):
    with stores[0].begin() as connection:
        connection.exec_driver_sql("UPDATE alembic_version SET version_num = '9999'")
        connection.exec_driver_sql("DELETE FROM store")  # opening would reinsert this row
    with pytest.raises(StoreError, match="newer release"):
        open_stores(Settings(), files)
    with stores[0].connect() as connection:
        assert read_schema_revision(connection) == "9999"
        assert not connection.exec_driver_sql("SELECT * FROM store").all()


def test_write_lock_blocks_other_writer(stores):
    lock_holder, other_store = stores[0], open_store(Settings())
    with ThreadPoolExecutor(1) as pool:
        with lock_holder.write_lock():
            blocked_commit = pool.submit(add_class, other_store, "late")
            assert not wait([blocked_commit], 0.3).done
            add_class(lock_holder, "first")
        assert isinstance(blocked_commit.exception(), StaleWriteError)
    other_store.close()


def test_concurrent_processes_seed_once(store_env):
    program = (
        "from hsgdet.model.artifact import ModelFiles;"
        "from hsgdet.service.settings import Settings;"
        "from hsgdet.service.stores import open_store, open_stores;"
        "print(*open_stores(Settings(), ModelFiles.find('default'))[0].read_head())"
    )
    with ThreadPoolExecutor(3) as pool:
        heads = set(pool.map(subprocess.check_output, [[sys.executable, "-c", program]] * 3))
    assert [head.split()[1:] for head in heads] == [[b"1", b"1", b"automatic", b"0"]]


def test_versions_are_immutable(stores):
    store, _ = stores
    added = add_class(store, "pond")
    second = store.load_latest()
    store.commit(
        store.read_head(),
        second,
        second.with_changes([replace(added, name="'); -- 池", support=9)]),
        COMMIT_INFO,
    )
    assert added.id not in store.load_version(1).classes
    assert store.load_version(2).classes[added.id] == added
    assert store.load_latest(since=second) == store.load_version(3)
    assert store.load_latest().classes[added.id].name == "'); -- 池"


def test_stale_commit_is_rejected(stores):
    store, _ = stores
    head, before = store.read_head(), store.load_latest()
    added = add_class(store, "pond")
    with pytest.raises(StaleWriteError):
        store.commit(head, before, before.with_changes([replace(added, name="lake")]), COMMIT_INFO)
    assert store.load_latest().classes[added.id].name == "pond"


def test_new_taxonomy_keeps_ids_and_reparents_orphans(stores):
    store, _ = stores
    ids = store.load_latest().seed_ids
    added = add_class(store, "airship", ids["craft"])
    seed_vocabulary(store, {"object": None, "ship": "object", "silo": "object"}, "other")
    live = {c.name: (c.id, c.parent_id) for c in store.load_latest().live_classes}
    assert live == {
        "object": (1, None),
        "ship": (ids["ship"], 1),
        "airship": (added.id, 1),
        "silo": (added.id + 1, 1),
    }


def test_entries_are_redelivered_until_acknowledged(stores, files):
    _, buffer = stores
    buffer.push([b"a", b"b", b"c"])
    first = buffer.read(2)
    _, restarted = open_stores(Settings(), files)
    assert list(first.values()) == [b"a", b"b"]
    assert (restarted.read(2), restarted.count_pending()) == (first, 3)
    restarted.acknowledge(list(first))
    assert (list(restarted.read(2).values()), restarted.count_pending()) == ([b"c"], 1)
