import csv
import hashlib
import io
import json

import pytest
from PIL import Image

from hsgdet.graph_store import tables
from hsgdet.graph_store.sightings.queries import read_placements
from tests.support.doubles import encode_image, make_tile, open_block_service
from tests.support.service import ServiceHarness

HOSTILE = '=<img src=x onerror="alert(1)">\'"; 塔 {%s}'


@pytest.fixture
def populated_service(service):
    service.learn_classes(lighthouse=range(6), silo=range(10, 16), pond=range(20, 25))
    return service


def get_class_url(service, name, verb=""):
    return f"/vocabulary/{service.get_class_id(name)}{verb}"


def list_member_ids(service, name):
    return [
        member["id"] for member in service.get(get_class_url(service, name, "/members"))["members"]
    ]


def compute_tile_digest(seed, class_name):
    return hashlib.sha256(encode_image(make_tile(seed, class_name))).hexdigest()


def test_evidence_lists_sources_names_and_crops(populated_service):
    evidence = populated_service.get(get_class_url(populated_service, "silo"))
    assert evidence["path"][0] == "object" and evidence["path"][-1] == "silo"
    assert (evidence["support"], evidence["source_images"], evidence["cohesion"]) == (6, 6, 1)
    assert evidence["first_seen"] == evidence["last_seen"] is not None  # one request
    assert evidence["named_by"] == "worker" and len(evidence["other_names"]) == 5
    shown = evidence["typical"] + evidence["borderline"]
    assert {m["source"] for m in shown} == {
        compute_tile_digest(seed, "silo") for seed in range(10, 16)
    }
    crop = Image.open(io.BytesIO(populated_service.client.get(shown[0]["crop"]).content))
    assert crop.getpixel((112, 112)) == pytest.approx((40, 0, 255), abs=12)
    assert populated_service.get(get_class_url(populated_service, "ship"))["typical"] == []
    assert populated_service.client.get("/vocabulary/999").status_code == 404


def test_listing_is_filtered_paginated_and_nested(populated_service):
    page = populated_service.get("/vocabulary?origin=discovered&offset=1&limit=1")
    assert (page["total"], [c["name"] for c in page["classes"]]) == (3, ["silo"])
    assert [c["name"] for c in populated_service.get("/vocabulary?search=LIGHT")["classes"]] == [
        "lighthouse"
    ]
    [root] = populated_service.get("/vocabulary?tree=true")["classes"]
    assert "pond" in [child["name"] for child in root["children"]]


def test_rename_merge_and_reject_persist_across_data_and_restart(populated_service):
    client, pond, silo = (
        populated_service.client,
        get_class_url(populated_service, "pond"),
        get_class_url(populated_service, "silo"),
    )
    client.patch(
        get_class_url(populated_service, "lighthouse"), json={"name": "beacon"}
    ).raise_for_status()
    populated_service.post_json(f"{silo}/merge", into=populated_service.get_class_id("beacon"))
    client.delete(pond).raise_for_status()
    populated_service.learn_classes(
        lighthouse=range(30, 36), silo=range(40, 46), pond=range(50, 56)
    )
    assert populated_service.get_added_classes() == {"beacon": 24}
    labels = [
        populated_service.detect_label(99, class_name)
        for class_name in ("lighthouse", "silo", "pond")
    ]
    assert labels == ["beacon", "beacon", "unknown"]
    assert client.get(silo, follow_redirects=False).headers["location"] == get_class_url(
        populated_service, "beacon"
    )
    assert client.patch(silo, json={"name": "x"}).status_code == 409
    populated_service.post_json(f"{pond}/confirm")
    assert populated_service.detect_novel_object(99, "pond")["confirmed"]
    assert not populated_service.detect_novel_object(99, "silo")["confirmed"]


EDITS = {
    "rename": lambda s: s.client.patch(get_class_url(s, "silo"), json={"name": "bin"}).json(),
    "move": lambda s: s.client.patch(
        get_class_url(s, "silo"), json={"parent_id": s.get_class_id("pond")}
    ).json(),
    "confirm": lambda s: s.post_json(get_class_url(s, "silo", "/confirm")),
    "reject": lambda s: s.client.delete(get_class_url(s, "silo")).json(),
    "merge": lambda s: s.post_json(get_class_url(s, "silo", "/merge"), into=s.get_class_id("pond")),
    "eject": lambda s: s.post_json(
        get_class_url(s, "silo", "/eject"), members=list_member_ids(s, "silo")[:2]
    ),
    "split": lambda s: s.post_json(
        get_class_url(s, "silo", "/split"), members=list_member_ids(s, "silo")[:2], name="bin"
    ),
    "rollback": lambda s: s.post_json("/vocabulary/rollback", version=1),
}


def test_each_edit_creates_one_version_and_can_be_undone_once(populated_service):
    def state():
        return populated_service.get("/vocabulary")["classes"], read_placements(
            populated_service.pipeline.store
        )

    before = state()
    for name, edit in EDITS.items():
        version = populated_service.get("/vocabulary")["version"] + 1
        assert edit(populated_service)["version"] == version and state() != before, name
        populated_service.post_json("/vocabulary/undo", version=version)
        assert state() == before, name
        assert (
            populated_service.client.post("/vocabulary/undo", json={"version": version}).status_code
            == 409
        )


def test_undo_preserves_later_learning_and_edits(populated_service):
    merge = EDITS["merge"](populated_service)
    populated_service.learn_classes(silo=[17], pond=[27])
    populated_service.client.patch(get_class_url(populated_service, "pond"), json={"name": "pool"})
    populated_service.post_json("/vocabulary/undo", version=merge["version"])
    assert populated_service.get_added_classes() == {"lighthouse": 6, "silo": 7, "pool": 6}


def test_split_class_matches_similar_objects_and_ejected_member_is_unknown(populated_service):
    silos, ponds = (
        list_member_ids(populated_service, "silo"),
        list_member_ids(populated_service, "pond"),
    )
    for name in ("silo", "pond"):
        populated_service.post_json(
            get_class_url(populated_service, name, "/merge"),
            into=populated_service.get_class_id("lighthouse"),
        )
    populated_service.post_json(
        get_class_url(populated_service, "lighthouse", "/split"), members=silos, name="bin"
    )
    populated_service.post_json(
        get_class_url(populated_service, "lighthouse", "/eject"), members=ponds
    )
    assert populated_service.get_added_classes() == {"lighthouse": 6, "bin": 6}
    assert (
        populated_service.detect_label(10, "silo"),
        populated_service.detect_label(20, "pond"),
    ) == ("bin", "unknown")


def test_stale_edit_is_rejected_unless_only_support_changed(populated_service):
    silo, base_version = (
        get_class_url(populated_service, "silo"),
        {"base_version": populated_service.get("/vocabulary")["version"]},
    )
    populated_service.learn_classes(silo=[17])
    assert (
        populated_service.client.patch(silo, params=base_version, json={"name": "bin"}).status_code
        == 200
    )
    assert (
        populated_service.client.patch(silo, params=base_version, json={"name": "vat"}).status_code
        == 409
    )
    assert populated_service.client.delete(silo, params=base_version).status_code == 409


def test_edits_that_invalidate_the_tree_are_rejected(populated_service):
    client, silo, version = (
        populated_service.client,
        get_class_url(populated_service, "silo"),
        EDITS["move"](populated_service)["version"],
    )
    rejections = [
        (
            client.patch(
                get_class_url(populated_service, "pond"),
                json={"parent_id": populated_service.get_class_id("silo")},
            ),
            409,
        ),
        (client.patch(silo, json={"parent_id": 999}), 404),
        (client.patch(silo, json={"name": " POND "}), 409),
        *((client.patch(silo, json={"name": n}), 422) for n in ("", "a\0", "x" * 101, "Unknown")),
        (client.patch(silo, json={}), 422),
        (client.delete(get_class_url(populated_service, "ship")), 409),
        (client.post(f"{silo}/merge", json={"into": populated_service.get_class_id("silo")}), 422),
        (
            client.post(
                f"{silo}/eject", json={"members": list_member_ids(populated_service, "pond")}
            ),
            409,
        ),
        (client.post("/vocabulary/undo", json={"version": 1}), 422),
        (client.post("/vocabulary/rollback", json={"version": 999}), 404),
    ]
    assert [response.status_code for response, _ in rejections] == [
        status for _, status in rejections
    ]
    assert populated_service.get("/vocabulary")["version"] == version


def test_a_renamed_trained_class_keeps_its_name_after_a_restart(service, files):
    service.client.patch(
        get_class_url(service, "airplane"), json={"name": "aircraft"}
    ).raise_for_status()
    with open_block_service(files) as opened:
        [result] = ServiceHarness(*opened).post_tiles([0], learn=False)["results"]
    assert sorted(d["label"] for d in result["detections"]) == ["aircraft", "unknown"]


def test_pinned_version_gives_the_same_response_after_fifty_changes(populated_service):
    version = populated_service.get("/vocabulary")["version"]
    images = [
        encode_image(make_tile(77, class_name)) for class_name in ("lighthouse", "silo", "pond")
    ]
    pinned, listed = (
        populated_service.post(*images, learn=False),
        populated_service.get("/vocabulary"),
    )
    lighthouse = get_class_url(populated_service, "lighthouse")
    for number in range(48):
        populated_service.client.patch(lighthouse, json={"name": f"beacon {number}"})
    EDITS["eject"](populated_service), EDITS["merge"](populated_service)
    assert populated_service.get("/vocabulary")["version"] == version + 50
    assert populated_service.post(*images, learn=False, vocabulary_version=version) == pinned
    assert populated_service.get(f"/vocabulary?version={version}") == listed


def test_change_feed_is_paginated_and_diff_lists_changes(populated_service):
    EDITS["rename"](populated_service)
    populated_service.learn_classes(pond=[27])

    def feed(query):
        return [
            (c["version"], c["action"])
            for c in populated_service.get(f"/vocabulary/changes?{query}")
        ]

    assert feed("after=2") == [(3, "edit"), (4, "grow")]
    assert feed("growth=false&limit=2") == [(3, "edit"), (2, "discover")]
    assert feed("before=2") == [(1, "seed")]
    [change] = populated_service.get("/vocabulary/diff?old=2&new=3")
    assert (change["before"]["name"], change["after"]["name"]) == ("silo", "bin")


def test_taught_class_is_detected_immediately_and_gains_sightings(service):
    parts = [("file", ("tile", encode_image(make_tile(seed, "silo")))) for seed in (0, 1)]
    teach_options = {"name": "grain bin", "box": ["1:100,40,140,60", "2:100,40,140,60"]}
    taught = service.client.post("/vocabulary/teach", params=teach_options, files=parts).json()[
        "class"
    ]
    assert (taught["origin"], taught["state"], taught["support"]) == ("user", "confirmed", 2)
    assert (service.detect_label(5, "silo"), service.detect_label(5, "pond")) == (
        "grain bin",
        "unknown",
    )
    service.learn_classes(silo=range(5, 11))
    assert service.get_added_classes() == {"grain bin": 8}
    for box in ("100,40,140,60", "3:1,1,50,50", "1:300,300,350,350", "1:9,9,1,1", "junk"):
        response = service.client.post(
            "/vocabulary/teach", params=teach_options | {"box": box}, files=parts
        )
        assert response.status_code == 422 and "box" in response.json()["detail"]


def test_export_imports_completely_and_idempotently(
    populated_service, files, tmp_path, monkeypatch
):
    populated_service.client.delete(get_class_url(populated_service, "pond"))
    populated_service.client.patch(
        get_class_url(populated_service, "ship"), json={"name": "vessel"}
    )
    EDITS["rename"](populated_service)
    populated_service.learn_classes(silo=[17])
    exported, classes = (
        populated_service.client.get("/vocabulary/export").content,
        populated_service.get("/vocabulary"),
    )
    for name in ("HSGDET_DATABASE_URL", "HSGDET_REDIS_URL"):
        monkeypatch.delenv(name, raising=False)
    with open_block_service(files, data_dir=tmp_path / "other") as opened:
        other = ServiceHarness(*opened)
        # As an editor on Windows would save it, and as if other weights had made it.
        resaved = json.dumps(json.loads(exported) | {"fingerprint": "other"}, indent=1)
        files = {"file": resaved.replace("\n", "\r\n").encode("utf-8-sig")}
        other.client.post("/vocabulary/import", files=files).raise_for_status()
        assert other.get("/vocabulary")["classes"] == classes["classes"]
        assert not other.client.post("/vocabulary/import", content=exported).json()["changed"]
        other.learn_classes(pond=range(50, 56))
        assert (other.detect_label(9, "silo"), other.detect_label(9, "pond")) == ("bin", "unknown")


def test_corrupt_export_is_rejected_with_its_cause(populated_service):
    exported = populated_service.client.get("/vocabulary/export").content
    cyclic, cropless = json.loads(exported), json.loads(exported)
    cyclic["classes"][-1]["parent_id"] = cyclic["classes"][-1]["id"]
    cropless["groups"][0]["exemplars"][0]["window"] = "AAAA"
    newer = json.loads(exported) | {"format": 4}
    bodies = {"itself": cyclic, "JPEG": cropless, "format": newer}
    for cause, body in {**{k: json.dumps(v) for k, v in bodies.items()}, "JSON": "{"}.items():
        response = populated_service.client.post("/vocabulary/import", content=body)
        assert response.status_code == 422 and cause in response.json()["detail"]


def test_purge_erases_crops_and_dependent_versions(populated_service):
    store, version = (
        populated_service.pipeline.store,
        populated_service.get("/vocabulary")["version"],
    )
    members = populated_service.get(get_class_url(populated_service, "silo", "/members"))["members"]
    [gone] = [m for m in members if m["source"] == compute_tile_digest(10, "silo")]
    populated_service.post_tiles([10], "silo")  # still in the buffer when the purge comes
    purge = populated_service.client.delete(f"/sources/{gone['source']}").raise_for_status().json()
    populated_service.learn_classes()
    assert (
        populated_service.get_added_classes()["silo"] == 5
        and populated_service.detect_label(9, "silo") == "silo"
    )
    assert populated_service.client.get(gone["crop"]).status_code == 404
    assert gone["source"] not in [source["source"] for source in populated_service.get("/sources")]
    old = populated_service.client.post(
        f"/detect?vocabulary_version={version}", content=encode_image(make_tile(0))
    )
    assert old.status_code == 410 and "purged" in old.json()["detail"]
    assert len(store.load_version(version).live_prototypes) == 2
    assert (
        populated_service.detect_novel_object(9, "silo", vocabulary_version=1)["label"] == "unknown"
    )
    undo = populated_service.client.post("/vocabulary/undo", json={"version": purge["version"]})
    assert undo.status_code == 422


def test_purged_crop_is_absent_from_store_files(files, tmp_path):
    with open_block_service(files, data_dir=tmp_path) as opened:
        service = ServiceHarness(*opened)
        service.learn_classes(pond=range(5))
        with service.pipeline.store.connect() as connection:
            rows = connection.execute(tables.sightings.select()).all()

        def count_copies():
            stored = b"".join(path.read_bytes() for path in tmp_path.glob("*.sqlite*"))
            return sum(row.window[-600:-560] in stored for row in rows)

        assert count_copies() >= 4  # a piece can straddle two pages
        for row in rows:
            service.client.delete(f"/sources/{row.source}").raise_for_status()
        assert (count_copies(), service.get_added_classes()) == (0, {})


def test_class_name_is_escaped_in_csv_headers_and_metrics(populated_service):
    populated_service.client.patch(
        get_class_url(populated_service, "silo"), json={"name": HOSTILE}
    ).raise_for_status()
    response = populated_service.client.post(
        "/detect?format=csv", files={"file": ("=1+1", encode_image(make_tile(0, "silo")))}
    )
    rows = list(csv.DictReader(io.StringIO(response.text)))
    assert {(r["filename"], r["label"]) for r in rows} >= {("'=1+1", f"'{HOSTILE}")}
    assert "onerror" not in str(response.headers) + populated_service.client.get("/metrics").text
    assert populated_service.detect_label(0, "silo") == HOSTILE


def test_one_ten_and_a_thousand_added_classes_change_no_trained_detection(service):
    def detect_trained_objects():
        [result] = service.post_tiles([0], learn=False)["results"]
        return [d for d in result["detections"] if d["status"] == "known"]

    before = detect_trained_objects()
    service.learn_classes(pond=range(5))
    export = service.get("/vocabulary/export")
    template, [group] = export["classes"][-1], export["groups"]
    for class_count in (1, 10, 1000):
        for id_ in range(100 + len(export["groups"]), 100 + class_count):
            export["classes"].append(template | {"id": id_, "name": f"kind {id_}"})
            exemplar = group["exemplars"][0] | {"source": f"{id_:064x}"}
            export["groups"].append(group | {"class_id": id_, "exemplars": [exemplar]})
        service.client.post("/vocabulary/import", json=export).raise_for_status()
        assert len(service.get_added_classes()) == class_count
        assert detect_trained_objects() == before != []


def test_tile_posted_a_hundred_times_counts_once(service):
    service.learn_classes(silo=range(5))
    for _ in range(2):
        service.learn_classes(silo=[5] * 50)
    assert service.get_added_classes() == {"silo": 6}
    assert service.get("/stats")["worker"]["repeats"] == 99


def test_taught_class_boxes_match_the_example_size(service):
    teach_options = {"name": "silo", "box": "90,35,150,65"}
    service.client.post(
        "/vocabulary/teach", params=teach_options, content=encode_image(make_tile(0, "silo"))
    )
    assert service.detect_novel_object(1, "silo")["box"] == pytest.approx([90, 35, 150, 65], abs=2)
