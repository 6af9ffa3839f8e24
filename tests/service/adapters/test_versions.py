"""An adapter is versioned, edited, exported and erased with the vocabulary."""

import base64
import hashlib
import json
from dataclasses import replace

import numpy as np
import pytest

from hsgdet.graph_store.adapters import weights
from hsgdet.graph_store.adapters.publishing import ObsoleteTrainingError
from hsgdet.graph_store.adapters.tables import adapters
from hsgdet.graph_store.backup import restore_backup, write_backup
from hsgdet.graph_store.vocabulary.history import CommitInfo
from hsgdet.model.adapter.weights import Adapter
from hsgdet.service.adapters.status import TrainingStatusReader
from hsgdet.service.stores import seed_store
from tests.support.adapters import AdapterHarness, FakeTrainer, train_pending
from tests.support.doubles import ADAPTER_SCORE, encode_image, make_tile, open_block_service
from tests.support.processes import wait_until
from tests.support.upgraded_model import build_upgraded_files

on_sqlite = pytest.mark.parametrize("store_env", ["embedded_env"], indirect=True)


def hash_tile(seed):
    return hashlib.sha256(encode_image(make_tile(seed, "silo"))).hexdigest()


def count_adapters(harness):
    with harness.pipeline.store.connect() as connection:
        return len(connection.execute(adapters.select()).all())


def get_digest(harness):
    return harness.pipeline.vocabulary_cache.refresh().adapter_digest


def get_version_status(harness, version):
    content = encode_image(make_tile(99))
    return harness.client.post(f"/detect?vocabulary_version={version}", content=content).status_code


def add_reviewed_silo(harness, seed):
    [result] = harness.store(encode_image(make_tile(seed, "silo")), keep_imagery=True)
    return harness.add_object(result["image_id"], "silo", [100, 40, 140, 60])


def test_each_version_answers_with_its_adapter_until_that_expires(harness, monkeypatch):
    monkeypatch.setattr(weights, "MAX_RETAINED_ADAPTERS", 1)
    taught = harness.teach("silo", 1)
    assert (harness.count_pending(), harness.detect_adapted_labels()) == (1, [])
    trained = train_pending(harness)
    assert (harness.count_pending(), harness.detect_adapted_labels()) == (0, ["silo"])
    assert train_pending(harness) == trained
    harness.teach("silo", 2)
    assert harness.detect_adapted_labels(vocabulary_version=taught) == []
    assert harness.detect_adapted_labels(vocabulary_version=trained) == ["silo"]
    train_pending(harness)
    assert (get_version_status(harness, trained), count_adapters(harness)) == (410, 1)
    harness.post_json("/vocabulary/rollback", version=trained)
    assert (harness.count_pending(), harness.detect_adapted_labels()) == (1, [])


@on_sqlite
def test_job_runs_its_versions_adapter_which_outlives_the_retention_limit(harness, monkeypatch):
    monkeypatch.setattr(weights, "MAX_RETAINED_ADAPTERS", 1)
    harness.teach("silo", 1)
    train_pending(harness)
    with monkeypatch.context() as patch:
        patch.setattr("hsgdet.service.jobs.eligibility.JobEligibility.can_run", lambda *_: False)
        content = encode_image(make_tile(99, "silo"))
        path = f"/jobs/{harness.client.post('/jobs?learn=false', content=content).json()['id']}"
        harness.teach("silo", 2)
        train_pending(harness)
    wait_until(lambda: harness.get(path)["status"] in ("done", "failed"), 120, "the job")
    harness.teach("silo", 3)
    train_pending(harness)
    assert count_adapters(harness) == 1
    detections = harness.get(f"{path}/detections?label=silo")["detections"]
    assert [d["label"] for d in detections if d["score"] == ADAPTER_SCORE] == ["silo"]


@on_sqlite
def test_undo_and_rollback_restore_the_earlier_adapter_without_training(harness):
    harness.teach("silo", 1)
    first_version, first_digest = train_pending(harness), get_digest(harness)
    taught = harness.teach("silo", 2)
    train_pending(harness)
    second_digest = get_digest(harness)
    undone = harness.post_json("/vocabulary/undo", version=taught)["version"]
    assert (get_digest(harness), harness.count_pending()) == (first_digest, 0)
    harness.post_json("/vocabulary/undo", version=undone)
    assert (get_digest(harness), harness.count_pending()) == (second_digest, 0)
    harness.post_json("/vocabulary/rollback", version=first_version)
    assert (get_digest(harness), harness.count_pending()) == (first_digest, 0)


@on_sqlite
def test_rollback_is_not_reversed_by_the_reviews_that_remain(harness):
    harness.teach("silo", 1)
    version, digest = train_pending(harness), get_digest(harness)
    add_reviewed_silo(harness, 2)
    train_pending(harness)
    harness.post_json("/vocabulary/rollback", version=version)
    assert (get_digest(harness), harness.count_pending()) == (digest, 0)
    assert harness.get_training("silo")["state"] == "rolled_back"
    add_reviewed_silo(harness, 3)
    assert harness.count_pending() == 1


@on_sqlite
def test_adapter_follows_rejection_and_merge(harness):
    harness.teach("silo", 1)
    harness.teach("bin", 2)
    train_pending(harness)
    silo_id, bin_id = map(harness.get_class_id, ("silo", "bin"))
    harness.client.delete(f"/vocabulary/{silo_id}").raise_for_status()
    assert (harness.count_pending(), harness.detect_adapted_labels()) == (0, [])
    harness.post_json(f"/vocabulary/{silo_id}/confirm")
    assert (harness.count_pending(), harness.detect_adapted_labels()) == (0, ["silo"])
    harness.post_json(f"/vocabulary/{silo_id}/merge", into=bin_id)
    assert (harness.count_pending(), harness.detect_adapted_labels()) == (1, ["bin"])
    train_pending(harness, trainer := FakeTrainer())
    [(classes, samples, _)] = trainer.calls
    assert [c.class_id for c in classes] == [bin_id]
    assert [a.class_id for sample in samples for a in sample.annotations] == [bin_id] * 2


@pytest.mark.parametrize(
    "path", ["/sources/{source}", "/collections/site/images/{image_id}", "/collections/site"]
)
def test_erasing_an_image_erases_its_adapters_and_discards_a_running_training(harness, path):
    def erase(seed, detection):
        url = path.format(source=hash_tile(seed), image_id=detection["image_id"])
        harness.client.delete(url).raise_for_status()

    harness.teach("silo", 1)
    untainted = train_pending(harness)
    detection = add_reviewed_silo(harness, 2)
    tainted = train_pending(harness)
    erase(2, detection)
    assert (harness.detect_adapted_labels(), harness.count_pending()) == ([], 1)
    assert (get_version_status(harness, tainted), count_adapters(harness)) == (410, 1)
    assert harness.detect_adapted_labels(vocabulary_version=untainted) == ["silo"]

    detection = add_reviewed_silo(harness, 3)
    with pytest.raises(ObsoleteTrainingError):
        train_pending(harness, FakeTrainer(during_training=lambda: erase(3, detection)))
    assert (count_adapters(harness), harness.count_pending()) == (1, 1)
    train_pending(harness)
    assert (harness.detect_adapted_labels(), harness.count_pending()) == (["silo"], 0)


@on_sqlite
def test_adapter_is_erased_with_the_imagery_of_one_that_it_continued_from(harness):
    harness.teach("silo", 1)
    harness.post_tiles([7], "pond")
    harness.create_worker().process_batch()
    train_pending(harness)  # with the pond's crop as background
    add_reviewed_silo(harness, 2)
    harness.store(encode_image(make_tile(3)), keep_imagery=True)
    train_pending(harness, trainer := FakeTrainer())  # with the collection as background
    assert trainer.calls[0][2] is not None
    source = hashlib.sha256(encode_image(make_tile(7, "pond"))).hexdigest()
    harness.client.delete(f"/sources/{source}").raise_for_status()
    assert count_adapters(harness) == 0
    train_pending(harness)
    harness.client.delete("/collections/site/imagery").raise_for_status()
    assert count_adapters(harness) == 0


@on_sqlite
def test_result_is_discarded_after_an_undo(harness):
    harness.teach("silo", 1)
    version = harness.teach("silo", 2)
    trainer = FakeTrainer(
        during_training=lambda: harness.post_json("/vocabulary/undo", version=version)
    )
    with pytest.raises(ObsoleteTrainingError):
        train_pending(harness, trainer)
    assert (count_adapters(harness), harness.count_pending()) == (0, 1)


def test_backup_restores_the_adapter(harness, tmp_path):
    store, buffer = harness.pipeline.store, harness.pipeline.buffer
    harness.teach("silo", 1)
    add_reviewed_silo(harness, 2)
    train_pending(harness)
    write_backup(store, buffer, tmp_path / "backup")
    harness.client.delete("/collections/site").raise_for_status()
    restore_backup(tmp_path / "backup", store, buffer, replace=True)
    assert (harness.count_pending(), harness.detect_adapted_labels()) == (0, ["silo"])


@on_sqlite
def test_import_serves_the_adapter_under_the_new_ids(harness, files, tmp_path):
    harness.teach("silo", 1)
    train_pending(harness)
    export = harness.client.get("/vocabulary/export").content
    with open_block_service(files, data_dir=tmp_path / "other") as opened:
        other = AdapterHarness(*opened)
        other.post_json("/vocabulary", name="greenhouse")
        version = other.client.post("/vocabulary/import", content=export).json()["version"]
        assert other.get_class_id("silo") != harness.get_class_id("silo")
        assert (other.count_pending(), other.detect_adapted_labels()) == (0, ["silo"])
        assert other.get("/vocabulary/export")["groups"][0]["training_crops"]
        assert not other.client.post("/vocabulary/import", content=export).json()["changed"]
        other.post_json("/vocabulary/undo", version=version)
        assert get_digest(other) is None
        other.client.delete(f"/sources/{hash_tile(1)}").raise_for_status()
        assert count_adapters(other) == 0


@on_sqlite
def test_imported_class_with_no_local_annotations_stays_in_later_adapters(harness, files, tmp_path):
    harness.post_json("/vocabulary", name="silo")
    for seed in range(5):
        add_reviewed_silo(harness, seed)
    train_pending(harness)
    export = harness.client.get("/vocabulary/export").content
    with open_block_service(files, data_dir=tmp_path / "other") as opened:
        other = AdapterHarness(*opened)
        other.client.post("/vocabulary/import", content=export).raise_for_status()
        add_reviewed_silo(other, 9)
        assert other.count_pending() == 0
        other.teach("bin", 1)
        train_pending(other)
        assert (other.count_pending(), other.detect_adapted_labels()) == (0, ["silo"])


@on_sqlite
def test_import_refuses_a_malformed_adapter_or_crop(harness):
    harness.teach("silo", 1)
    train_pending(harness)
    export, class_id = harness.get("/vocabulary/export"), harness.get_class_id("silo")
    not_finite = Adapter.from_tensors({"bias": np.full(4, np.nan)}, [class_id]).data
    [group] = export["groups"]
    crops = {"0": group["training_crops"]["0"] | {"box": [0, 0, 5000, 5000]}}
    for changes, message in (
        ({"weights": base64.urlsafe_b64encode(not_finite).decode()}, "not finite"),
        ({"weights": "AAAA"}, "cannot be read"),
        ({"class_ids": [1]}, "class_ids differ"),
        ({"class_ids": [10**6]}, "missing"),
        ({}, "does not fit"),
    ):
        changed = export | {"adapter": export["adapter"] | changes}
        changed["groups"] = [group if changes else group | {"training_crops": crops}]
        response = harness.client.post("/vocabulary/import", content=json.dumps(changed))
        assert (response.status_code, message in response.text) == (422, True), response.text


@on_sqlite
def test_adapter_of_other_weights_is_ignored_and_its_classes_are_pending(harness):
    store = harness.pipeline.store
    harness.teach("silo", 1)
    train_pending(harness)
    before, reader = store.load_latest(), TrainingStatusReader(store, "f" * 64)
    assert reader.read_status(before).count_classes("pending") == 1
    after = replace(before, fingerprint="f" * 64)
    store.commit(store.read_head(), before, after, CommitInfo("model", "embed", ""))
    assert store.load_latest().adapter_digest is None
    assert reader.read_status(store.load_latest()).count_classes("pending") == 1
    harness.pipeline.vocabulary_cache.refresh()
    assert harness.detect_adapted_labels() == []


@on_sqlite
def test_adopted_class_keeps_its_id_and_leaves_the_adapter(harness, files):
    store = harness.pipeline.store
    harness.teach("silo", 1)
    harness.teach("bin", 2)
    add_reviewed_silo(harness, 3)
    train_pending(harness)
    silo_id, bin_id = map(harness.get_class_id, ("silo", "bin"))
    seed_store(store, build_upgraded_files(files, ["silo"]))
    assert silo_id in store.load_latest().trained_leaf_ids
    assert get_digest(harness) is None
    train_pending(harness)
    assert store.load_latest().adapter_class_ids == (bin_id,)
    assert (harness.get_training("silo"), harness.count_pending()) == (None, 0)
