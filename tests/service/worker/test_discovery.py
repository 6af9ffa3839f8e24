import shutil

import numpy as np
import pytest
from rasterio import Affine
from safetensors.numpy import load_file, save_file

from hsgdet.graph_store import tables
from hsgdet.graph_store.counters import read_counters
from hsgdet.graph_store.sightings.index import SightingIndex
from hsgdet.graph_store.sightings.queries import read_embeddings
from hsgdet.graph_store.sightings.sighting import BufferEntry
from hsgdet.graph_store.vectors import pack_vector, unpack_vector
from hsgdet.graph_store.vocabulary.snapshot import Prototype
from hsgdet.model.artifact import ModelFiles
from hsgdet.model.class_naming import ClassNamer
from hsgdet.model.embeddings import APPEARANCE_WIDTH, get_appearance_embedding, l2_normalize
from hsgdet.model.errors import ModelError
from hsgdet.service.worker.class_assignment import assign_prototype
from tests.support.doubles import (
    KINDS,
    FixedClipEmbedder,
    encode_image,
    get_word_vector,
    make_image,
    make_object_embedding,
    make_tile,
)
from tests.support.rasters import UTM, encode_tiff
from tests.support.sightings import make_sighting


def test_fifth_sighting_creates_class_for_next_request(service):
    worker = service.create_worker()
    before = service.post_tiles(range(4))
    worker.process_batch()
    assert service.client.get("/stats").json()["buffer"] == {"pending": 0, "waiting": 4}
    assert service.get_added_classes() == {}
    service.post_tiles([4])
    worker.process_batch()
    assert service.get_added_classes() == {"lighthouse": 5}
    old, new = (
        response["results"][0]["detections"] for response in (before, service.post_tiles([0]))
    )
    assert sorted(d["label"] for d in new) == ["airplane", "lighthouse"]
    assert [d for d in new if d["status"] == "known"] == [d for d in old if d["status"] == "known"]
    assert (
        service.post(encode_image(make_tile(0)), vocabulary_version=1)["results"][0]["detections"]
        == old
    )
    service.post_tiles([5, 6])
    worker.process_batch()
    assert service.get_added_classes() == {"lighthouse": 7}


@pytest.mark.parametrize("store_env", ["embedded_env"], indirect=True)
@pytest.mark.parametrize(
    ("side", "metres", "expected_name"),
    [(40, None, "sand trap"), (150, None, "golf course"), (150, 30, "sand trap")],
)
def test_only_large_objects_are_named_after_a_site(service, files, side, metres, expected_name):
    embedding = pack_vector(make_object_embedding(files, get_word_vector(files, "sand trap")))
    for seed in range(5):
        sighting = make_sighting(
            str(seed),
            embedding=embedding,
            window=encode_image(make_image(blocks=[], seed=seed), "JPEG"),
            window_box=(0, 0, side, side),
            size_metres=metres,
        )
        entry = BufferEntry(fingerprint=files.fingerprint, sighting=sighting)
        service.pipeline.buffer.push([entry.model_dump_json().encode()])
    embedder = FixedClipEmbedder(files, "golf course")
    embedder.vector = l2_normalize(2 * embedder.vector + get_word_vector(files, "sand trap"))
    service.create_worker(embedder).process_batch()
    assert service.get_added_classes() == {expected_name: 5}


def test_transformed_copies_of_object_are_deduplicated(service):
    pixels = make_tile(0)
    copies = [
        pixels,
        pixels[10:, 30:],
        np.rot90(pixels),
        pixels[::-1],
        pixels.repeat(2, 0).repeat(2, 1),
    ]
    service.post(*[encode_image(pixels)] * 10, *map(encode_image, copies), encode_tiff(pixels))
    service.create_worker().process_batch()
    assert service.client.get("/stats").json()["buffer"] == {"pending": 0, "waiting": 1}


def test_sightings_at_same_location_are_deduplicated(service):
    shifted_georeference = UTM | {"transform": Affine.translation(30, 0) @ UTM["transform"]}
    worker = service.create_worker()
    for images in (
        [encode_tiff(make_tile(0), **UTM), encode_tiff(make_tile(1), **UTM)],
        [encode_tiff(make_tile(2), **UTM), encode_tiff(make_tile(3), **shifted_georeference)],
    ):
        service.post(*images)
        worker.process_batch()
    assert service.client.get("/stats").json()["buffer"]["waiting"] == 2


@pytest.mark.parametrize("word", ["farmland", "airplane"])
def test_background_and_trained_classes_create_no_class(service, files, word):
    service.post_tiles(range(6))
    service.create_worker(FixedClipEmbedder(files, word)).process_batch()
    assert service.get_added_classes() == {}
    assert service.client.get("/stats").json()["buffer"] == {"pending": 0, "waiting": 0}


def test_crash_between_commit_and_acknowledgement_is_idempotent(service, monkeypatch):
    service.post_tiles(range(5))
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(service.pipeline.buffer, "acknowledge", lambda _: 1 / 0)
        service.create_worker().process_batch()
    assert service.create_worker().process_batch() == 5
    assert service.get_added_classes() == {"lighthouse": 5}


def test_concurrent_workers_create_one_class(service, files):
    service.post_tiles(range(5))

    def embed_after_concurrent_commit(sightings):
        service.create_worker().process_batch()
        return FixedClipEmbedder(files, "silo")(sightings)

    service.create_worker(embed_after_concurrent_commit).process_batch()
    assert service.get_added_classes() == {"lighthouse": 5}


def test_sightings_stay_buffered_while_clip_is_unavailable(service, files):
    responses = iter([None, FixedClipEmbedder(files, "silo")])

    def embed_or_fail(sightings):
        if (clip_embedder := next(responses)) is None:
            raise ModelError("no network")
        return clip_embedder(sightings)

    service.post_tiles(range(5))
    worker = service.create_worker(embed_or_fail)
    with pytest.raises(ModelError):
        worker.process_batch()
    assert worker.process_batch() == 5
    assert service.get_added_classes() == {"silo": 5}


def test_unreadable_entry_does_not_block_batch(service):
    service.pipeline.buffer.push([b"\xff junk", b"{}"])
    service.post_tiles(range(5))
    assert service.create_worker().process_batch() == 7
    assert service.get_added_classes() == {"lighthouse": 5}
    assert service.get("/stats")["worker"]["unreadable"] == 2


def test_only_failing_entry_is_dropped(service, monkeypatch):
    def find_nearby_or_fail(_, sighting):
        return [] if sighting.filename == "tile" else [1 // 0]

    monkeypatch.setattr(SightingIndex, "find_nearby_ids", find_nearby_or_fail)
    service.post_tiles(range(3))
    service.client.post("/detect", files={"file": ("odd", encode_image(make_tile(9)))})
    service.post_tiles(range(3, 5))
    service.create_worker().process_batch()
    assert service.get_added_classes() == {"lighthouse": 5}
    stats = service.get("/stats")
    assert (stats["buffer"]["pending"], stats["worker"]["unreadable"]) == (0, 1)


def test_error_unrelated_to_entries_drops_none(service, monkeypatch):
    monkeypatch.setattr(SightingIndex, "write_changes", lambda *_, **__: 1 // 0)
    service.post_tiles(range(3))
    with pytest.raises(ZeroDivisionError):
        service.create_worker().process_batch()
    assert service.pipeline.buffer.count_pending() == 3


def test_max_crops_evicts_members_and_keeps_exemplars(service):
    service.pipeline.settings.max_crops = 6
    worker = service.create_worker()
    for seeds in (range(5), range(5, 9)):
        service.post_tiles(seeds)
        worker.process_batch()
    states = [placement.state for *_, placement in read_embeddings(service.pipeline.store)]
    assert states == ["exemplar"] * 5 + ["member"]
    assert service.get("/stats")["caps"]["crops"] == {"used": 6, "limit": 6, "dropped": 3}
    service.post_json(f"/vocabulary/{service.get_class_id('lighthouse')}/confirm")
    assert service.get_added_classes() == {"lighthouse": 9}


def test_waiting_and_daily_class_caps_are_enforced_and_reported(service):
    service.pipeline.settings.max_classes_a_day = 1
    service.pipeline.settings.max_waiting = 3
    service.learn_classes(lighthouse=range(5))
    service.learn_classes(silo=range(5, 10))
    caps = service.get("/stats")["caps"]
    assert service.get_added_classes() == {"lighthouse": 5}
    assert caps["classes_a_day"] == {"used": 1, "limit": 1, "dropped": 5}
    assert caps["waiting"] == {"used": 3, "limit": 3, "dropped": 2}


def test_suggested_class_is_not_detected_until_confirmed(service):
    service.client.put("/vocabulary/mode", json={"mode": "suggest"}).raise_for_status()
    service.learn_classes(silo=range(5))
    [suggested] = service.get("/vocabulary?state=suggested")["classes"]
    assert (service.get_added_classes(), service.detect_label(9, "silo")) == ({}, "unknown")
    service.post_json(f"/vocabulary/{suggested['id']}/confirm")
    assert (service.get_added_classes(), service.detect_label(9, "silo")) == ({"silo": 5}, "silo")


def test_frozen_mode_creates_no_version(service):
    service.learn_classes(silo=range(5))
    service.client.put("/vocabulary/mode", json={"mode": "frozen"}).raise_for_status()
    before = service.get("/vocabulary")
    service.learn_classes(silo=range(5, 10), pond=range(10, 15))
    assert service.get("/vocabulary") == before
    service.client.put("/vocabulary/mode", json={"mode": "automatic"}).raise_for_status()
    service.learn_classes(pond=[15])
    assert service.get_added_classes() == {"silo": 5, "pond": 6}


def test_new_weights_reembed_store_and_keep_ids_and_names(service, files, tmp_path):
    service.post_tiles(range(5))
    service.create_worker().process_batch()
    store, before = service.pipeline.store, service.pipeline.store.load_latest()
    shutil.copytree(files.directory, tmp_path / "other")
    weights = load_file(files.weights_path)
    weights["cr2t.fuse.5.bias"] += 0.01
    save_file(weights, tmp_path / "other" / files.weights_path.name)
    other = ModelFiles.find(tmp_path / "other")

    service.create_worker(files=other)
    after = store.load_latest()
    assert (after.fingerprint, after.classes) == (other.fingerprint, before.classes)
    members = np.stack([unpack_vector(embedding) for _, embedding, _ in read_embeddings(store)])
    assert after.prototypes[1].vector @ before.prototypes[1].vector < 0.9
    assert (
        after.prototypes[1].vector @ l2_normalize(get_appearance_embedding(members).mean(axis=0))
        > 0.999
    )

    service.get_added_classes()
    [result] = service.post_tiles([9])["results"]
    assert "these weights" in result["warnings"][0]
    assert sorted(d["status"] for d in result["detections"]) == ["known", "unknown"]


def test_clusters_with_same_name_join_one_class_under_its_parent(service, files):
    namer, vocabulary = (
        ClassNamer(files.lexicon, files.config.taxonomy.classes),
        service.pipeline.store.load_latest(),
    )
    for number, word in enumerate(["airship", "pond", "airship"], 1):
        vector = get_word_vector(files, word)
        vocabulary = assign_prototype(
            vocabulary, Prototype(number, None, vector, vector), namer, "object"
        ).vocabulary
    paths = [
        vocabulary.get_path(prototype.class_id) for prototype in vocabulary.prototypes.values()
    ]
    assert paths[0] == paths[2] == ["object", "conveyance", "craft", "airship"]
    assert paths[1] == ["object", "pond"]


def test_namer_abstains_when_no_word_matches(files):
    noise = l2_normalize(np.random.default_rng(0).normal(size=512))
    naming_result = ClassNamer(files.lexicon, []).predict_name(
        noise + 0.15 * get_word_vector(files, "silo")
    )
    assert naming_result.makes_class and naming_result.name is None


@pytest.mark.parametrize(("cosine", "expected"), [(0.33, "building"), (0.37, "factory")])
def test_hyponym_of_broad_word_requires_a_higher_cosine(files, cosine, expected):
    orthogonal = np.linalg.svd(files.lexicon.centred_embeddings)[2][-1]
    clip_vector = cosine * get_word_vector(files, "factory") + (1 - cosine**2) ** 0.5 * orthogonal
    assert ClassNamer(files.lexicon, []).predict_name(clip_vector).name == expected


def test_naming_restores_part_of_the_image_mean(files):
    """Centring moves every crop toward "crater", which is unlike the mean crop."""
    orthogonal = np.linalg.svd(files.lexicon.centred_embeddings)[2][-1]
    crater, fence = (get_word_vector(files, word) for word in ("crater", "fence"))
    clip_vector = 0.42 * crater + 0.35 * fence + 0.84 * orthogonal
    assert ClassNamer(files.lexicon, []).predict_name(clip_vector).name == "crater"
    assert ClassNamer.from_model(files).predict_name(clip_vector).name == "fence"


def test_sighting_selection_keeps_rare_category_in_dense_tile(service):
    pixels = make_image(
        900,
        300,
        [(x, y, x + 20, y + 20) for x in range(10, 880, 40) for y in (20, 80)],
        KINDS["silo"],
    )
    pixels[250:270, 400:420] = KINDS["pond"]
    service.post(encode_image(pixels))
    entries = map(BufferEntry.model_validate_json, service.pipeline.buffer.read(100).values())
    tops = [round(entry.sighting.box[1]) for entry in entries]
    assert (len(tops), tops.count(250)) == (24, 1)


def test_crop_with_different_word_is_marked_outlier(files):
    shared = get_word_vector(files, "park")
    words = ["silo"] * 3 + ["fountain"] * 2
    clip_embedding = l2_normalize(
        np.stack([get_word_vector(files, word) + 0.8 * shared for word in words])
    )
    assert (
        ClassNamer(files.lexicon, []).mark_inliers(clip_embedding).tolist()
        == [True] * 3 + [False] * 2
    )


@pytest.mark.parametrize(("word_weight", "expected"), [(2, {"silo": 5}), (0.15, {})])
def test_loose_cluster_requires_confident_name(service, files, word_weight, expected):
    service.post_tiles(range(5), "silo")
    buffer, rng = service.pipeline.buffer, np.random.default_rng(0)
    entries = buffer.read(5)
    for entry in map(BufferEntry.model_validate_json, entries.values()):
        embedding = unpack_vector(entry.sighting.embedding)
        # Any two then have a cosine of about 0.6.
        embedding[-APPEARANCE_WIDTH:] += 0.8 * l2_normalize(rng.normal(size=APPEARANCE_WIDTH))
        entry.sighting = entry.sighting.model_copy(update={"embedding": pack_vector(embedding)})
        buffer.push([entry.model_dump_json().encode()])
    buffer.acknowledge(list(entries))
    clip_embedder = FixedClipEmbedder(files, "silo")
    clip_embedder.vector = l2_normalize(
        word_weight * clip_embedder.vector + l2_normalize(rng.normal(size=512))
    )
    service.create_worker(clip_embedder).process_batch()
    assert service.get_added_classes() == expected


def test_ambiguous_cluster_requires_confident_name_to_create_class(files, service):
    def add_cluster(vocabulary, appearance_embedding, clip_embedding):
        prototype = Prototype(
            vocabulary.next_prototype_id,
            None,
            l2_normalize(appearance_embedding),
            l2_normalize(clip_embedding),
        )
        return assign_prototype(vocabulary, prototype, namer, "object")

    namer, (along, across) = ClassNamer(files.lexicon, files.config.taxonomy.classes), np.eye(2)
    silo, pond = (get_word_vector(files, name) for name in ("silo", "pond"))
    # Orthogonal to every word, like the component that a scene's crops have in common.
    scene_component = np.linalg.svd(files.lexicon.centred_embeddings)[2][-1]
    first = add_cluster(service.pipeline.store.load_latest(), along, silo + 3 * scene_component)

    def list_classes_after_assignment(appearance_embedding, word_weight):
        result = add_cluster(
            first.vocabulary, appearance_embedding, word_weight * pond + 3 * scene_component
        )
        return [c.name for c in result.vocabulary.live_classes if c.origin != "seed"], result.reason

    assert list_classes_after_assignment(along + across, 0.85) == (["silo"], "ambiguous")
    assert list_classes_after_assignment(across, 0.85) == (["silo", "pond"], "no_matching_class")
    assert list_classes_after_assignment(along + across, 2) == (
        ["silo", "pond"],
        "no_matching_class",
    )


def test_assignments_are_logged_and_counted(service, files, caplog):
    caplog.set_level("INFO", "hsgdet.service.worker.learner")
    service.pipeline.settings.max_classes_a_day = 1
    service.learn_classes(silo=range(5))
    service.post_tiles(range(10, 15), "lighthouse")
    service.create_worker(FixedClipEmbedder(files, "farmland")).process_batch()
    service.learn_classes(pond=range(20, 25))
    records = [record for record in caplog.records if record.name.endswith("learner")]
    assert [(r.action, r.reason, r.class_id, r.size) for r in records] == [
        ("create", "no_matching_class", service.get_class_id("silo"), 5),
        ("discard", "background_or_trained", None, 5),
        *[("defer", "daily_class_limit", None, 5)] * 5,
    ]
    totals = read_counters(service.pipeline.store, tables.counters)
    assert {key: total for key, total in totals.items() if ":" in key} == {
        "create:no_matching_class": 1,
        "discard:background_or_trained": 1,
        "defer:daily_class_limit": 5,
    }
