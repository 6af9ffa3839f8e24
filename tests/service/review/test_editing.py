"""Decisions, corrections, added objects and undo."""

import csv
import io

from tests.support.catalog import JUNE, MAY, encode_scene, make_scene
from tests.support.doubles import GREEN, KINDS, encode_image, open_block_service
from tests.support.review import ReviewHarness

SCENE = make_scene([(30, 30), (30, 60), (30, 90), (150, 120, GREEN)])


def test_reviews_outrank_the_model_everywhere_until_undone(catalog):
    [result] = catalog.store(encode_scene(SCENE))
    original = rejected, relabelled, corrected, _ = catalog.list_by_position()
    reply = catalog.review(rejected, label="airplane", accepted=False)
    assert (reply["score"], reply["review"]["accepted"]) == (rejected["score"], False)
    catalog.review(relabelled, label="Ship", accepted=True)
    reply = catalog.review(corrected, box=[28, 88, 60, 104])
    assert (reply["id"], reply["review"]["box_corrected"]) == (corrected["id"], True)
    assert reply["length_m"] > corrected["length_m"]
    added = catalog.add_object(result["image_id"], "vehicle", [200, 200, 220, 210])
    assert catalog.add_object(result["image_id"], "vehicle", added["box"])["id"] == added["id"]

    expected = [
        ("ship", relabelled["box"]),
        ("airplane", [28, 88, 60, 104]),
        ("ship", [150, 120, 170, 130]),
        ("vehicle", [200, 200, 220, 210]),
    ]
    assert catalog.list_objects() == catalog.list_objects(min_score=0) == expected
    assert catalog.list_objects(min_score=0.99) == [*expected[:2], expected[3]]
    lon, lat = added["centre"]
    assert catalog.list_objects(bbox=f"{lon},{lat},{lon},{lat}") == expected[3:]
    assert catalog.query("/collections/site/items")["numberMatched"] == 4
    assert catalog.client.get(f"/collections/site/items/{rejected['id']}").status_code == 404
    table = csv.DictReader(io.StringIO(catalog.client.get("/detections?format=csv").text))
    assert sorted(row["label"] for row in table if row["accepted"] == "True") == [
        "airplane",
        "ship",
        "vehicle",
    ]
    assert catalog.store(encode_scene(SCENE)) == [result]
    assert catalog.client.get(f"/detections/{added['id']}/similar").status_code == 422

    reviewed = catalog.list_reviews()
    assert len(reviewed) == 4
    for detection in reviewed:
        catalog.undo(detection)
    catalog.undo(rejected)
    assert catalog.list_by_position() == original
    assert catalog.query("/collections/site")["stored_detections"] == 4


def test_later_decision_replaces_those_that_it_contradicts(embedded_catalog):
    catalog = embedded_catalog
    catalog.store(encode_image(make_scene([(30, 30)])))
    [found] = catalog.list_detections()
    catalog.post_json("/vocabulary", name="fighter jet")
    parent = found["path"][-2]
    steps = [
        ("ship", False, [("airplane", None)]),
        (parent, False, []),
        ("fighter jet", True, [("airplane", "fighter jet")]),
        ("fighter jet", False, [("airplane", None)]),
        (parent, True, [("airplane", None)]),
        ("ship", True, [("ship", None)]),
        ("ship", False, []),
        ("unknown", True, [("unknown", None)]),
        ("unknown", False, []),
        ("airplane", True, [("airplane", None)]),
    ]
    for label, accepted, expected in steps:
        catalog.review(found, label=label, accepted=accepted)
        shown = [(d["label"], d["subclass"]) for d in catalog.list_detections(min_score=0)]
        assert shown == expected, (label, accepted)


def test_reviews_survive_relabelling_renames_and_merges(catalog):
    colour = KINDS["lighthouse"]
    catalog.store(encode_scene(make_scene([(30, y, colour) for y in (30, 80, 130, 180)])))
    first, second, third, _ = catalog.list_by_position()
    catalog.review(first, label="ship")
    catalog.learn_classes(lighthouse=range(5), silo=range(5, 10))
    assert catalog.count_labels() == {"ship": 1, "lighthouse": 3}
    catalog.review(second, label="lighthouse", accepted=False)
    catalog.review(third, label="lighthouse")
    lighthouse, silo = map(catalog.get_class_id, ("lighthouse", "silo"))
    catalog.client.patch(f"/vocabulary/{silo}", json={"name": "tower"}).raise_for_status()
    catalog.post_json(f"/vocabulary/{lighthouse}/merge", into=silo)
    assert catalog.count_labels() == {"ship": 1, "tower": 2}
    decisions = [(d["review"]["label"], d["review"]["accepted"]) for d in catalog.list_reviews()]
    assert sorted(decisions) == [("ship", True), ("tower", False), ("tower", True)]
    catalog.undo(first)
    assert catalog.count_labels() == {"tower": 3}


def test_review_reaches_the_object_in_overlapping_images(catalog):
    [first] = catalog.store(encode_scene(SCENE))
    rejected, corrected, *_ = catalog.list_by_position()
    catalog.review(rejected, accepted=False)
    catalog.review(corrected, label="ship", box=[28, 58, 54, 72])
    [second] = catalog.store(encode_scene(SCENE[:, 20:], 20))
    [duplicate] = (d for d in second["detections"] if d["label"] == "ship")
    catalog.review(duplicate, label="vehicle")
    assert catalog.count_labels() == {"ship": 1, "airplane": 1, "vehicle": 1}
    expected = [
        ("ship", [8, 58, 34, 72]),
        ("airplane", [10, 90, 30, 100]),
        ("vehicle", duplicate["box"]),
    ]
    assert catalog.list_objects(image_id=second["image_id"]) == expected
    catalog.undo(rejected)
    catalog.client.delete(f"/collections/site/images/{first['image_id']}").raise_for_status()
    assert catalog.list_objects() == [("airplane", [10, 30, 30, 40]), *expected]


def test_changes_follow_reviews(embedded_catalog):
    catalog = embedded_catalog
    [before] = catalog.store(encode_scene(make_scene([(30, 30), (30, 60)])), datetime=MAY)
    catalog.store(encode_scene(make_scene([(30, 30), (30, 60), (30, 90)])), datetime=JUNE)
    accepted, rejected = catalog.list_by_position(datetime=MAY)
    catalog.review(accepted)
    catalog.review(rejected, accepted=False)
    catalog.add_object(before["image_id"], "airplane", [30, 90, 50, 100])
    changes = catalog.query("/collections/site/changes", before=MAY, after=JUNE)
    kinds = ("appeared", "disappeared", "unchanged")
    assert [sorted(d["box"][1] for d in changes[k]) for k in kinds] == [[60], [], [30, 90]]


def test_invalid_requests_and_weaker_keys_change_nothing(files, tmp_path):
    keys = {"api_key": "e" * 32, "detect_keys": ["d" * 32], "max_collection_detections": 4}
    with open_block_service(files, data_dir=tmp_path, **keys) as opened:
        catalog, client = ReviewHarness(*opened), opened[0]
        client.headers["Authorization"] = f"Bearer {'d' * 32}"
        [result] = catalog.store(encode_scene(SCENE))
        path = f"/detections/{result['detections'][0]['id']}/review"
        new = {"image_id": result["image_id"], "label": "ship", "box": [200, 0, 220, 9]}
        assert client.put(path, json={}).status_code == client.delete(path).status_code == 403
        assert client.post("/detections", json=new).status_code == 403
        client.headers["Authorization"] = f"Bearer {'e' * 32}"
        for body in (
            {"label": "no such class"},
            {"accept": False},
            {"accepted": False, "box": [0, 0, 9, 9]},
            {"box": [9, 0, 0, 9]},
            {"box": [300, 300, 320, 320]},
            {"polygon": [[0, 0], [9, 9], [9, 0], [0, 9]]},
        ):
            assert client.put(path, json=body).status_code == 422, body
        assert client.put("/detections/5/review", json={}).status_code == 404
        assert client.post("/detections", json=new | {"image_id": 9}).status_code == 404
        assert client.post("/detections", json=new).status_code == 409
        assert catalog.list_reviews() == []


def test_second_box_of_an_accepted_object_is_hidden(embedded_catalog):
    catalog = embedded_catalog
    [result] = catalog.store(encode_scene(make_scene([(30, 30), (30, 80, KINDS["silo"])])))
    airplane, unknown = catalog.list_by_position()
    catalog.learn_classes(silo=range(5))
    catalog.review(airplane, label="silo", box=unknown["box"])
    assert [d["id"] for d in catalog.list_detections(image_id=result["image_id"])] == [
        airplane["id"]
    ]
    catalog.post_json("/vocabulary", name="pond")  # relabels every block
    assert catalog.count_labels() == {"silo": 1}
    catalog.undo(airplane)
    assert catalog.count_labels() == {"airplane": 1, "silo": 1}
