"""Which classes train, from which samples, and what their state says."""

import numpy as np
import pytest

from hsgdet.graph_store.adapters.inputs import MISSED_SCORE
from hsgdet.model.adapter.samples import AdaptedClass
from hsgdet.model.boxes import polygons_to_boxes
from hsgdet.service.adapters import samples as sample_loading
from hsgdet.service.adapters import training
from hsgdet.service.options import DEFAULT_MIN_SCORE
from tests.support.adapters import FakeTrainer, train_pending
from tests.support.catalog import encode_scene, make_scene
from tests.support.doubles import BLUE, GREEN, encode_image, make_image, make_tile

on_sqlite = pytest.mark.parametrize("store_env", ["embedded_env"], indirect=True)


def train_once(harness, **options):
    train_pending(harness, trainer := FakeTrainer(**options))
    [call] = trainer.calls
    return call


def get_box(annotation):
    return polygons_to_boxes(annotation.polygon[None])[0].round().astype(int).tolist()


def is_filled(sample, annotation, colour):
    x1, y1, x2, y2 = get_box(annotation)
    return np.abs(sample.pixels[y1:y2, x1:x2].mean(axis=(0, 1)) - colour).max() < 30


def test_missed_score_is_the_default_min_score():
    assert MISSED_SCORE == DEFAULT_MIN_SCORE


def test_reviews_and_areas_train_under_default_options(harness):
    harness.post_json("/vocabulary", name="silo")
    scene = encode_scene(make_scene([(20, 20), (80, 20), (20, 80, GREEN), (150, 150, BLUE)]))
    [result] = harness.post(scene, collection="site")["results"]
    correct, incorrect, ship, _ = harness.list_by_position()
    harness.review(correct)
    harness.review(ship)
    assert (harness.count_pending(), harness.get_training("airplane")["state"]) == (0, "waiting")
    harness.review(incorrect, accepted=False)
    harness.add_object(result["image_id"], "silo", [150, 150, 170, 160])
    assert (harness.count_pending(), harness.get_training("silo")["state"]) == (1, "waiting")
    harness.post_json("/collections/site/labelled-areas", image_id=result["image_id"], label="silo")
    assert harness.count_pending() == 2

    classes, [sample], _ = train_once(harness)
    airplane_id, silo_id = map(harness.get_class_id, ("airplane", "silo"))
    assert classes == [AdaptedClass(airplane_id, "airplane"), AdaptedClass(silo_id)]
    silo, rejected, accepted = sample.annotations
    assert [(a.class_id, a.is_rejected, a.is_drawn) for a in sample.annotations] == [
        (silo_id, False, True),
        (airplane_id, True, False),
        (airplane_id, False, False),
    ]
    assert is_filled(sample, silo, BLUE)
    assert all(is_filled(sample, a, (255, 0, 0)) for a in (rejected, accepted))
    height, width = sample.valid.shape if sample.valid is not None else sample.pixels.shape[:2]
    assert [(a.class_id, a.box) for a in sample.complete_areas] == [
        (silo_id, (0, 0, width, height))
    ]
    assert (harness.count_pending(), sample.gsd) == (0, pytest.approx(0.5, rel=0.5))

    harness.undo(incorrect)
    assert harness.count_pending() == 1
    classes, _, previous = train_once(harness)
    assert (classes, previous) == ([AdaptedClass(silo_id)], None)
    assert (harness.count_pending(), harness.get_training("airplane")["is_adapted"]) == (0, False)


@on_sqlite
def test_review_trains_once_its_image_is_sent_with_imagery(harness):
    scene = encode_scene(make_scene([(20, 20)]))
    harness.store(scene)
    harness.review(harness.list_detections()[0], accepted=False)
    assert harness.count_pending() == 0
    assert "keep_imagery=true" in harness.get_training("airplane")["detail"]
    harness.store(scene, keep_imagery=True)
    assert harness.count_pending() == 1


@on_sqlite
def test_relabelling_to_an_added_class_leaves_the_trained_class_alone(harness):
    harness.teach("silo", 1)
    harness.store(encode_scene(make_scene([(20, 20)])), keep_imagery=True)
    harness.review(harness.list_detections()[0], label="silo")
    assert train_once(harness)[0] == [AdaptedClass(harness.get_class_id("silo"))]


@on_sqlite
def test_example_has_a_wide_crop_in_which_its_neighbours_are_annotated(harness):
    boxes = [(10, 10, 50, 30), (200, 100, 240, 120), (900, 700, 940, 720)]
    content = encode_image(make_image(1000, 800, boxes, BLUE))
    parameters = {"name": "silo", "box": [",".join(map(str, box)) for box in boxes]}
    harness.client.post("/vocabulary/teach", params=parameters, content=content).raise_for_status()
    _, samples, _ = train_once(harness)
    assert [sample.pixels.shape for sample in samples] == [(512, 512, 3)] * 3
    assert sorted(len(sample.annotations) for sample in samples) == [1, 2, 2]
    assert all(is_filled(s, a, BLUE) and a.is_new for s in samples for a in s.annotations)

    harness.teach("silo", 1)
    _, samples, previous = train_once(harness)
    assert previous is not None
    assert sum(a.is_new for sample in samples for a in sample.annotations) == 1


@on_sqlite
def test_object_across_slices_is_stitched(harness):
    harness.teach("silo", 1)
    box = [600, 50, 1000, 90]
    content = encode_image(make_image(1600, 160, [box], BLUE))
    [result] = harness.store(content, keep_imagery=True)
    harness.add_object(result["image_id"], "silo", box)
    [sample] = [sample for sample in train_once(harness)[1] if sample.scale < 1]
    [annotation] = sample.annotations
    assert (sample.scale, get_box(annotation)[::2]) == (0.64, [256, 512])
    assert is_filled(sample, annotation, BLUE)


@on_sqlite
def test_teaching_a_stored_sighting_trains_its_discovered_class(harness):
    harness.learn_classes(lighthouse=range(5))
    assert harness.get_training("lighthouse") is None
    class_id = harness.get_class_id("lighthouse")
    members = harness.get(f"/vocabulary/{class_id}/members")["members"]
    harness.teach("lighthouse", 0, "lighthouse")
    assert harness.get(f"/vocabulary/{class_id}/members")["total"] == len(members)
    assert harness.get_training("lighthouse")["state"] == "pending"


@on_sqlite
def test_state_names_undetected_examples_and_changes_the_etag(harness):
    harness.teach("silo", 1)
    train_pending(harness)
    [result] = harness.store(encode_image(make_tile(2)), keep_imagery=True)
    etag = harness.client.get("/vocabulary").headers["ETag"]
    added = harness.add_object(result["image_id"], "silo", [10, 100, 50, 130])
    assert harness.count_pending() == 1
    assert harness.client.get("/vocabulary", headers={"If-None-Match": etag}).status_code == 200
    assert "hsgdet_training_pending 1.0" in harness.client.get("/metrics").text
    train_once(harness, is_missing=True)
    state = harness.get(f"/vocabulary/{harness.get_class_id('silo')}")["training"]
    assert (state["state"], state["example_count"], state["undetected_count"]) == ("trained", 2, 2)
    assert [(found["box"], found["detection_id"]) for found in state["undetected"]] == [
        ([100, 40, 140, 60], None),
        ([10, 100, 50, 130], added["id"]),
    ]
    assert {harness.client.get(found["crop"]).status_code for found in state["undetected"]} == {200}


@on_sqlite
def test_refused_class_drains_and_keeps_its_detector(harness, monkeypatch):
    harness.teach("silo", 1)
    refuse = {"refused_ids": [harness.get_class_id("silo")]}
    train_once(harness, **refuse)
    assert (harness.count_pending(), harness.detect_adapted_labels()) == (0, [])
    assert "0.25 on 2 held-back examples" in harness.get_training("silo")["detail"]
    assert harness.detect_label(5, "silo") == "silo"
    harness.teach("silo", 2)
    train_once(harness)
    harness.teach("silo", 3)
    harness.teach("shed", 6)
    train_once(harness, **refuse)
    assert (harness.count_pending(), harness.detect_adapted_labels()) == (1, ["silo"])
    new_ids = [a.class_id for s in train_once(harness)[1] for a in s.annotations if a.is_new]
    assert new_ids == [harness.get_class_id("shed")]
    assert [harness.get_training(name)["state"] for name in ("silo", "shed")] == [
        "refused",
        "trained",
    ]

    monkeypatch.setattr(training, "MAX_ADAPTED_CLASSES", 2)
    harness.teach("bin", 4)
    train_pending(harness)
    assert (harness.count_pending(), harness.detect_adapted_labels()) == (0, ["silo"])
    assert "limit of 2 classes" in harness.get_training("bin")["detail"]


@on_sqlite
def test_example_taught_during_training_stays_pending(harness):
    harness.teach("silo", 1)
    train_once(harness, during_training=lambda: harness.teach("silo", 2))
    assert (harness.count_pending(), harness.detect_adapted_labels()) == (1, ["silo"])


@on_sqlite
def test_many_new_classes_are_trained_in_turn_and_outlast_a_withdrawal(harness, monkeypatch):
    monkeypatch.setattr(training, "MAX_NEW_CLASSES", 1)
    harness.post_json("/vocabulary", name="shed")
    *_, version = (harness.teach(name, seed) for seed, name in enumerate(["silo", "bin", "shed"]))
    for class_count in (1, 2, 3):
        assert len(train_once(harness)[0]) == class_count
        assert harness.count_pending() == 3 - class_count
    harness.post_json("/vocabulary/undo", version=version)
    assert harness.count_pending() == 1
    train_once(harness, refused_ids=[harness.get_class_id("silo")])
    assert harness.get_training("shed") is None
    assert (harness.count_pending(), harness.detect_adapted_labels()) == (1, [])


@on_sqlite
def test_pixel_limit_is_shared_between_classes(harness, monkeypatch):
    monkeypatch.setattr(sample_loading, "MAX_ANNOTATED_PIXELS", 2 * 256**2)
    for seed, name in enumerate(["silo", "silo", "silo", "bin"]):
        harness.teach(name, seed)
    classes, samples, _ = train_once(harness)
    assert [a.class_id for s in samples for a in s.annotations] == [c.class_id for c in classes]
