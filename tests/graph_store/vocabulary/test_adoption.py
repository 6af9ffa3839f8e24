"""Opening a store with a model whose taxonomy holds classes that the store has added."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace

import pytest

from hsgdet.graph_store.vocabulary.history import read_changes
from hsgdet.graph_store.vocabulary.store import VocabularyStore
from hsgdet.service.settings import Settings
from hsgdet.service.stores import has_different_taxonomy, open_stores
from tests.support.doubles import BlockRuntime, encode_image, make_tile, open_block_service
from tests.support.service import ServiceHarness
from tests.support.upgraded_model import UpgradedRuntime, build_upgraded_files

SILO_BOX = "100,40,140,60"


@pytest.fixture(autouse=True)
def use_block_runtime(monkeypatch):
    """The worker embeds stored sightings again with the test double."""
    monkeypatch.setattr(
        "hsgdet.service.sightings.embedder.open_runtime", lambda files, *_: BlockRuntime(files)
    )


@pytest.fixture(scope="module")
def upgraded_files(files):
    """Its new leaves, "silo" and "clock tower", lie under a new branch, "tower"."""
    return build_upgraded_files(files, ["silo", "clock tower"])


@contextmanager
def open_service(files, runtime=None, **settings):
    with open_block_service(files, runtime, **settings) as opened:
        service = ServiceHarness(*opened)
        service.create_worker()
        yield service


@pytest.fixture
def open_upgraded(migrated_store, upgraded_files):
    def open_with(confidence=1, **settings):
        runtime = UpgradedRuntime(upgraded_files, "silo", confidence)
        return open_service(upgraded_files, runtime, **settings)

    return open_with


@pytest.fixture
def silo_id(service):
    service.learn_classes(silo=range(5))
    return service.get_class_id("silo")


def detect_block(service, kind="silo", **options):
    """Return (status, class id, label) for each detection but the airplane."""
    [result] = service.post_tiles([99], kind, learn=False, **options)["results"]
    detections = (d for d in result["detections"] if d["label"] != "airplane")
    return [(d["status"], d["class_id"], d["label"]) for d in detections]


def get_class(service, class_id):
    return service.get(f"/vocabulary/{class_id}")


def edit_class(service, class_id, **body):
    return service.client.patch(f"/vocabulary/{class_id}", json=body).raise_for_status().json()


def add_class(service, name, **body):
    return service.post_json("/vocabulary", name=name, **body)["class"]["id"]


def teach_class(service, name, kind="silo", seed=50):
    parameters, image = {"name": name, "box": SILO_BOX}, encode_image(make_tile(seed, kind))
    return service.client.post("/vocabulary/teach", params=parameters, content=image)


def find_change(service, action):
    return next(c for c in service.get("/vocabulary/changes") if c["action"] == action)


def undo_change(service, action):
    return service.post_json("/vocabulary/undo", version=find_change(service, action)["version"])


def test_discovered_class_becomes_trained_class(silo_id, open_upgraded):
    with open_upgraded() as upgraded:
        assert detect_block(upgraded, min_score=0) == [("known", silo_id, "silo")]
        [result] = upgraded.post_tiles([99], "silo", learn=False)["results"]
        assert all(detection["confirmed"] for detection in result["detections"])
        silo = get_class(upgraded, silo_id)
        assert (silo["origin"], silo["is_trained"], silo["support"]) == ("discovered", True, 5)
        assert silo["path"][-2:] == ["tower", "silo"]
        assert len(upgraded.get("/vocabulary?search=silo")["classes"]) == 1


@pytest.mark.parametrize("name", ["Clock-Tower", "clock_tower", "CLOCKTOWER"])
def test_taught_class_matches_in_any_spelling(service, open_upgraded, name):
    class_id = teach_class(service, name).json()["class"]["id"]
    with open_upgraded() as upgraded:
        assert upgraded.pipeline.store.load_latest().seed_ids["clock tower"] == class_id
        adopted = get_class(upgraded, class_id)
        assert (adopted["name"], adopted["origin"]) == (name, "user")


def test_adopted_prototypes_yield_no_discovered_detection(service, open_upgraded):
    class_id = add_class(service, "silo")
    teach_class(service, "silo").raise_for_status()
    with open_upgraded(confidence=0.3) as upgraded:
        assert "discovered" not in [row[0] for row in detect_block(upgraded, min_score=0)]
    with open_upgraded() as upgraded:
        [result] = upgraded.post_tiles([99], "silo", learn=False)["results"]
        assert [d["subclass"] for d in result["detections"] if d["class_id"] == class_id] == [None]


def test_worker_neither_duplicates_nor_renames_adopted_class(silo_id, open_upgraded):
    with open_upgraded(confidence=0.6) as upgraded:
        upgraded.learn_classes(silo=range(10, 16))
        assert upgraded.get_added_classes() == {"silo": 11}
        assert get_class(upgraded, silo_id)["stored_members"] == 11


def test_name_parent_and_children_are_kept(service, silo_id, open_upgraded):
    service.learn_classes(pond=range(10, 15), lighthouse=range(20, 25))
    edit_class(service, silo_id, name="grenier", parent_id=service.get_class_id("pond"))
    child_id = teach_class(service, "grain bin", seed=51).json()["class"]["id"]
    edit_class(service, child_id, parent_id=silo_id)
    with open_upgraded() as upgraded:
        [result] = upgraded.post_tiles([99], "silo", learn=False)["results"]
        [detection] = (d for d in result["detections"] if d["class_id"] == silo_id)
        assert (detection["status"], detection["subclass"]) == ("known", "grain bin")
        assert detection["path"][-2:] == ["pond", "grenier"]
        assert upgraded.detect_label(99, "lighthouse") == "lighthouse"


def test_class_renamed_to_another_lexicon_word_is_not_adopted(service, silo_id, open_upgraded):
    edit_class(service, silo_id, name="Chimney")
    with open_upgraded() as upgraded:
        assert not get_class(upgraded, silo_id)["is_trained"]
        assert detect_block(upgraded) == [("known", upgraded.get_class_id("silo"), "silo")]


def test_name_match_outranks_word_match(service, silo_id, open_upgraded):
    service.learn_classes(pond=range(10, 15))
    pond_id = service.get_class_id("pond")
    edit_class(service, silo_id, name="grenier")
    edit_class(service, pond_id, name="silo")
    with open_upgraded() as upgraded:
        assert detect_block(upgraded) == [("known", pond_id, "silo")]
        assert upgraded.get_added_classes() == {"grenier": 5, "silo": 5}


def test_two_spellings_are_merged_undoably(service, silo_id, open_upgraded):
    taught_id = teach_class(service, "Si-lo").json()["class"]["id"]
    with open_upgraded() as upgraded:
        assert upgraded.get_added_classes() == {"Si-lo": 6}
        assert get_class(upgraded, silo_id)["id"] == taught_id
        undo_change(upgraded, "merge")
    with open_upgraded() as upgraded:
        assert upgraded.get_added_classes() == {"silo": 5, "Si-lo": 1}
        assert detect_block(upgraded) == [("known", taught_id, "Si-lo")]


def test_trained_class_follows_merge_and_its_undo(service, silo_id, open_upgraded):
    target_id = teach_class(service, "grenier").json()["class"]["id"]
    service.post_json(f"/vocabulary/{silo_id}/merge", into=target_id)
    with open_upgraded() as upgraded:
        assert detect_block(upgraded) == [("known", target_id, "grenier")]
        undo_change(upgraded, "merge")
        assert detect_block(upgraded) == [("known", silo_id, "silo")]


def test_merge_into_another_lexicon_word_keeps_that_class_detected(service, silo_id, open_upgraded):
    service.learn_classes(pond=range(10, 15))
    pond_id = service.get_class_id("pond")
    service.post_json(f"/vocabulary/{silo_id}/merge", into=pond_id)
    with open_upgraded() as upgraded:
        assert detect_block(upgraded, "pond") == [("discovered", pond_id, "pond")]
        assert "stays merged" in find_change(upgraded, "seed")["summary"]
        undo_change(upgraded, "merge")
        assert detect_block(upgraded) == [("known", silo_id, "silo")]


def test_ids_merged_into_adopted_class_still_redirect(service, silo_id, open_upgraded):
    source_id = teach_class(service, "grenier").json()["class"]["id"]
    service.post_json(f"/vocabulary/{source_id}/merge", into=silo_id)
    with open_upgraded() as upgraded:
        assert get_class(upgraded, source_id)["id"] == silo_id
        assert detect_block(upgraded) == [("known", silo_id, "silo")]


def test_suggested_class_is_detected_until_downgrade(service, files, open_upgraded):
    service.pipeline.store.set_mode("suggest")
    service.learn_classes(silo=range(5))
    [suggested] = service.get("/vocabulary?state=suggested")["classes"]
    with open_upgraded() as upgraded:
        assert detect_block(upgraded) == [("known", suggested["id"], "silo")]
    with open_service(files) as downgraded:
        assert downgraded.get("/vocabulary?state=suggested")["classes"] == [suggested]


def test_rejection_is_kept_reported_and_reversible(service, silo_id, open_upgraded, caplog):
    service.client.delete(f"/vocabulary/{silo_id}").raise_for_status()
    with open_upgraded() as upgraded:
        seed_id = upgraded.get_class_id("silo")
        assert seed_id != silo_id and get_class(upgraded, silo_id)["state"] == "rejected"
        remark = f"class {silo_id}, 'silo', stays rejected"
        assert remark in find_change(upgraded, "seed")["summary"] and remark in caplog.text
        upgraded.post_json(f"/vocabulary/{silo_id}/confirm")
        assert detect_block(upgraded) == [("known", silo_id, "silo")]
        assert get_class(upgraded, seed_id)["id"] == silo_id
        undo_change(upgraded, "confirm")
        assert detect_block(upgraded) == [("known", seed_id, "silo")]


def test_undone_adoption_is_not_repeated(service, silo_id, files, open_upgraded):
    with open_upgraded() as upgraded:
        undo_change(upgraded, "adopt")
        expected = [("known", upgraded.get_class_id("silo (trained)"), "silo (trained)")]
        assert detect_block(upgraded) == expected
        assert get_class(upgraded, silo_id)["state"] == "active"
        body = {"version": find_change(upgraded, "adopt")["version"]}
        assert upgraded.client.post("/vocabulary/undo", json=body).status_code == 409
    with open_service(files), open_upgraded() as upgraded:
        assert detect_block(upgraded) == expected


def test_name_held_by_renamed_trained_class_stays_unique(service, open_upgraded):
    ship_id = service.get_class_id("ship")
    edit_class(service, ship_id, name="silo")
    with open_upgraded() as upgraded:
        assert upgraded.get_class_id("silo") == ship_id
        assert detect_block(upgraded)[0][2] == "silo (trained)"


def test_added_class_becomes_branch_and_is_still_detected(service, open_upgraded):
    tower_id = teach_class(service, "Tower", "lighthouse").json()["class"]["id"]
    with open_upgraded() as upgraded:
        assert get_class(upgraded, upgraded.get_class_id("silo"))["parent_id"] == tower_id
        assert detect_block(upgraded, "lighthouse") == [("discovered", tower_id, "Tower")]
        undo_change(upgraded, "adopt")
        assert get_class(upgraded, upgraded.get_class_id("silo"))["path"][-2] == "tower (trained)"
        assert detect_block(upgraded, "lighthouse") == [("discovered", tower_id, "Tower")]


def test_downgrade_restores_added_class_with_examples(service, silo_id, files, open_upgraded):
    edit_class(service, silo_id, name="grenier")
    expected = service.get("/vocabulary")["classes"]
    for _ in range(2):
        with open_upgraded() as upgraded:
            assert detect_block(upgraded) == [("known", silo_id, "grenier")]
        with open_service(files) as downgraded:
            assert downgraded.get("/vocabulary")["classes"] == expected
            assert detect_block(downgraded) == [("discovered", silo_id, "grenier")]


def test_versions_before_upgrade_are_listed_but_not_served(service, silo_id, open_upgraded):
    listing = service.get("/vocabulary")
    with open_upgraded() as upgraded:
        assert upgraded.get(f"/vocabulary?version={listing['version']}") == listing
        path = f"/detect?vocabulary_version={listing['version']}"
        assert upgraded.client.post(path, content=encode_image(make_tile(0))).status_code == 410
        version = upgraded.get("/vocabulary")["version"]
        edit_class(upgraded, silo_id, name="grenier")
        assert detect_block(upgraded, vocabulary_version=version) == [("known", silo_id, "silo")]


def test_undo_rollback_and_purge_keep_trained_class_id(service, open_upgraded):
    taught = teach_class(service, "silo").json()
    class_id = taught["class"]["id"]
    edit_class(service, class_id, name="grenier")
    with open_upgraded() as upgraded:
        undo_change(upgraded, "edit")
        assert detect_block(upgraded) == [("known", class_id, "silo")]
        rejections = [
            upgraded.client.post("/vocabulary/undo", json={"version": taught["version"]}),
            upgraded.client.delete(f"/vocabulary/{class_id}"),
            upgraded.client.patch(f"/vocabulary/{class_id}", json={"parent_id": 1}),
        ]
        assert all(r.status_code == 409 and "trained" in r.text for r in rejections)
        upgraded.post_json("/vocabulary/rollback", version=taught["version"] + 1)
        assert detect_block(upgraded) == [("known", class_id, "grenier")]
        upgraded.post_json("/vocabulary/rollback", version=1)
        assert detect_block(upgraded) == [("known", class_id, "grenier")]


def test_purge_of_all_examples_keeps_trained_class(silo_id, open_upgraded):
    with open_upgraded() as upgraded:
        for source in upgraded.get("/sources"):
            upgraded.client.delete(f"/sources/{source['source']}").raise_for_status()
        assert upgraded.get_added_classes() == {"silo": 0}
        assert detect_block(upgraded) == [("known", silo_id, "silo")]


@pytest.mark.parametrize("name", ["silo", "grenier"])
def test_exports_import_across_upgrade(service, silo_id, files, open_upgraded, tmp_path, name):
    def build_settings(directory):
        return {"data_dir": tmp_path / directory, "database_url": None, "redis_url": None}

    edit_class(service, silo_id, name=name)
    exports = [service.get("/vocabulary/export")]
    with open_upgraded() as upgraded:
        exports.append(upgraded.get("/vocabulary/export"))
        assert not upgraded.post_json("/vocabulary/import", **exports[0])["changed"]
    for index, export in enumerate(exports):
        with open_upgraded(**build_settings(f"upgraded-{index}")) as other:
            seed_id = other.get_class_id("silo")
            other.post_json("/vocabulary/import", **export)
            assert other.get_added_classes() == {name: 5}
            assert detect_block(other) == [("known", get_class(other, seed_id)["id"], name)]
            assert not other.post_json("/vocabulary/import", **export)["changed"]
            undo_change(other, "import")
            assert detect_block(other) == [("known", seed_id, "silo")]
    with open_service(files, **build_settings("earlier")) as other:
        other.post_json("/vocabulary/import", **exports[1])
        assert detect_block(other) == [("discovered", silo_id, name)]


def test_concurrent_and_repeated_opening_upgrades_once(service, silo_id, upgraded_files):
    add_class(service, "clock tower")
    version, barrier = service.get("/vocabulary")["version"], threading.Barrier(4)

    def open_store_once(_):
        barrier.wait()
        store, _ = open_stores(Settings(), upgraded_files)
        store.close()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(open_store_once, range(8)))
    changes = read_changes(service.pipeline.store, 10, after=version)
    assert [change.action for change in changes] == ["adopt", "adopt", "seed"]
    assert not has_different_taxonomy(Settings(), upgraded_files)


def test_interrupted_upgrade_is_finished_by_next_opening(silo_id, open_upgraded, monkeypatch):
    commit = VocabularyStore.commit

    def fail_after_adoption(store, head, before, after, note):
        if note.action == "seed":
            raise InterruptedError
        return commit(store, head, before, after, note)

    with monkeypatch.context() as patch, pytest.raises(InterruptedError):
        patch.setattr(VocabularyStore, "commit", fail_after_adoption)
        open_upgraded().__enter__()
    with open_upgraded() as upgraded:
        assert detect_block(upgraded) == [("known", silo_id, "silo")]
        assert get_class(upgraded, silo_id)["path"][-2] == "tower"


def test_version_with_same_fingerprint_and_other_taxonomy_is_gone(service, upgraded_files):
    same_weights = replace(upgraded_files)  # without the overridden fingerprint
    with open_block_service(same_weights) as (client, _):
        response = client.post("/detect?vocabulary_version=1", content=encode_image(make_tile(0)))
    assert response.status_code == 410


def test_adding_or_teaching_trained_class_returns_it_unchanged(service, silo_id, open_upgraded):
    edit_class(service, silo_id, name="grenier")
    with open_upgraded() as upgraded:
        listing = upgraded.get("/vocabulary")
        expected_ids = {"silo": silo_id, "Grenier": silo_id}
        expected_ids |= dict.fromkeys(
            ["clock tower", "Clock_Tower"], upgraded.get_class_id("clock tower")
        )
        for name, class_id in expected_ids.items():
            added = upgraded.client.post("/vocabulary", json={"name": name})
            for response in (added, teach_class(upgraded, name)):
                assert response.status_code == 200
                assert (response.json()["class"]["id"], response.json()["changed"]) == (
                    class_id,
                    False,
                )
        assert upgraded.get("/vocabulary") == listing
