import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from typer.testing import CliRunner

from hsgdet.graph_store import tables
from hsgdet.graph_store.errors import StoreError
from hsgdet.graph_store.sightings.queries import read_placements
from hsgdet.service.cli.app import app
from hsgdet.service.settings import Settings
from hsgdet.service.stores import open_store
from tests.support.doubles import open_block_service
from tests.support.service import ServiceHarness

EMBEDDED = {"HSGDET_DATABASE_URL": None, "HSGDET_REDIS_URL": None}


def run_command(*arguments, env=None):
    result = CliRunner().invoke(app, list(map(str, arguments)), env=env, catch_exceptions=False)
    assert result.exit_code == 0, result.output


def read_store_content(service):
    with service.pipeline.store.connect() as connection:
        return {
            name: connection.execute(table.select().order_by(*table.primary_key)).all()
            for name, table in tables.metadata.tables.items()
            if table not in (tables.store, tables.buffer)
        }


@pytest.fixture
def populated_service(service):
    service.learn_classes(lighthouse=range(7), silo=range(10, 15))
    lighthouse = service.get_class_id("lighthouse")
    service.client.patch(f"/vocabulary/{lighthouse}", json={"name": "灯台"})
    member = service.get(f"/vocabulary/{lighthouse}/members")["members"][0]
    service.post_json(f"/vocabulary/{lighthouse}/eject", members=[member["id"]])
    service.post_json("/vocabulary", name="greenhouse")
    service.client.put("/vocabulary/mode", json={"mode": "suggest"})
    service.post_tiles(range(20, 23), "pond")
    return service


def test_backup_restores_to_other_backend_while_both_run(
    populated_service, store_env, request, files, tmp_path
):
    run_command("backup", file := tmp_path / "store.backup")
    assert file.stat().st_mode & 0o077 == 0
    is_embedded = "HSGDET_DATA_DIR" in store_env
    env = request.getfixturevalue("server_env") if is_embedded else EMBEDDED
    env = env | {"HSGDET_DATA_DIR": str(tmp_path / "other")}
    options = {name.removeprefix("HSGDET_").lower(): value for name, value in env.items()}
    with open_block_service(files, **options) as opened:
        other = ServiceHarness(*opened)
        worker = other.create_worker()
        run_command("restore", file, env=env)
        assert read_store_content(other) == read_store_content(populated_service)
        assert other.get("/vocabulary") == populated_service.get("/vocabulary")
        assert other.detect_label(30, "silo") == "silo"
        stats = other.get("/stats")
        assert (stats["mode"], stats["buffer"]["pending"]) == ("suggest", 3)
        assert worker.process_batch() == 3
        other.post_json("/vocabulary/undo", version=stats["vocabulary_version"] - 1)
        assert other.get_added_classes()["灯台"] == 7


def test_restore_requires_replace_and_invalidates_caches(populated_service, tmp_path):
    run_command("backup", file := tmp_path / "store.backup")
    before, silo = populated_service.get_added_classes(), populated_service.get_class_id("silo")
    populated_service.client.patch(f"/vocabulary/{silo}", json={"name": "later"})
    populated_service.get("/vocabulary")
    etag = populated_service.client.get("/vocabulary").headers["etag"]
    with pytest.raises(StoreError, match="--replace"):
        run_command("restore", file)
    assert "later" in populated_service.get_added_classes()

    run_command("restore", file, "--replace")
    assert populated_service.get_added_classes() == before
    populated_service.client.patch(
        f"/vocabulary/{silo}", json={"name": "other"}
    )  # the same version number
    listing = populated_service.client.get("/vocabulary", headers={"if-none-match": etag})
    assert "other" in listing.text
    assert populated_service.detect_label(30, "silo") == "other"


def test_backup_under_load_contains_acknowledged_sightings(service, files, tmp_path):
    sent, stop = [], threading.Event()

    def generate_load():
        worker = service.create_worker()
        while not stop.is_set():
            service.post_tiles([len(sent)])
            sent.append(1)
            if len(sent) % 3 == 0:
                worker.process_batch()

    service.learn_classes(silo=range(900, 905))
    with ThreadPoolExecutor(1) as pool:
        load_future = pool.submit(generate_load)
        run_command("backup", tmp_path / "first")
        acknowledged = 5 + len(sent)
        run_command("backup", tmp_path / "second")
        stop.set()
        load_future.result()
    run_command("restore", tmp_path / "second", "--data-dir", tmp_path / "copy", env=EMBEDDED)
    with open_block_service(
        files, data_dir=tmp_path / "copy", database_url=None, redis_url=None
    ) as opened_copy:
        copy = ServiceHarness(*opened_copy)
        copy.create_worker().process_batch()
        worker, placements = (
            copy.get("/stats")["worker"],
            read_placements(opened_copy[1].store),
        )
        assert worker["learned"] == len(placements)
        assert worker["learned"] + worker["repeats"] >= acknowledged
        assert sum(copy.get_added_classes().values()) == sum(
            bool(p.prototype_id) for p in placements.values()
        )


@pytest.mark.parametrize("end_offset", [0, 20, -5000])
def test_truncated_backup_leaves_store_unchanged(populated_service, tmp_path, end_offset):
    run_command("backup", file := tmp_path / "store.backup")
    file.write_bytes(file.read_bytes()[:end_offset])
    before = read_store_content(populated_service)
    with pytest.raises(StoreError, match="not a backup"):
        run_command("restore", file, "--replace")
    assert read_store_content(populated_service) == before


def test_restore_does_not_reuse_discarded_class_ids(service, tmp_path):
    run_command("backup", file := tmp_path / "store.backup")
    service.learn_classes(silo=range(5))
    discarded_id = service.get_class_id("silo")
    export = service.client.get("/vocabulary/export").content
    for _ in range(2):  # the second restore finds the reservation, and no discarded class
        run_command("restore", file, "--replace")
    service.learn_classes(pond=range(10, 15))
    assert service.get_class_id("pond") == discarded_id + 1
    assert service.client.get(f"/vocabulary/{discarded_id}").status_code == 404

    run_command("restore", file, "--replace")
    service.post_json("/vocabulary", name="greenhouse")
    assert service.get_class_id("greenhouse") == discarded_id + 2

    run_command("restore", file, "--replace")
    service.client.post("/vocabulary/import", content=export).raise_for_status()
    assert service.get_class_id("silo") == discarded_id + 3


def test_backup_carries_reserved_class_ids_to_new_store(service, tmp_path):
    run_command("backup", tmp_path / "first")
    service.post_json("/vocabulary", name="greenhouse")
    discarded_id = service.get_class_id("greenhouse")
    run_command("restore", tmp_path / "first", "--replace")
    run_command("backup", tmp_path / "second")
    run_command("restore", tmp_path / "second", "--data-dir", tmp_path / "new", env=EMBEDDED)
    store = open_store(Settings(data_dir=tmp_path / "new", database_url=None, redis_url=None))
    next_class_id = store.load_latest().next_class_id
    store.close()
    assert next_class_id == discarded_id + 1
