import zlib
from collections import Counter

import numpy as np
import pytest

from hsgdet.model.boxes import polygons_to_boxes
from hsgdet.model.embeddings import l2_normalize
from hsgdet.model.runtime.interface import RawOutputs
from hsgdet.service.catalog import view
from hsgdet.service.catalog.progress import read_catalog_stats
from hsgdet.service.catalog.relabelling import RelabellingThread
from hsgdet.service.schemas import Detection
from hsgdet.service.worker import loop
from tests.support.catalog import JUNE, MAY, CatalogHarness, encode_scene, make_scene
from tests.support.doubles import (
    BLUE,
    KINDS,
    BlockRuntime,
    encode_image,
    get_word_vector,
    make_image,
    make_object_embedding,
    make_rectangle,
    make_tile,
    open_block_service,
)
from tests.support.processes import wait_until
from tests.support.upgraded_model import build_upgraded_files

CLUTTER_WIDTH = 320
CLUTTER_COUNT = 300


class ClutterRuntime(BlockRuntime):
    """Wide images get overlapping predictions of every score and of every similarity to a word."""

    def _compute_outputs(self, pixels):
        if pixels.shape[1] < CLUTTER_WIDTH:
            return super()._compute_outputs(pixels)
        rng, taxonomy = np.random.default_rng(zlib.crc32(pixels)), self.files.config.taxonomy
        height, width = pixels.shape[:2]
        shapes = rng.uniform((0, 0, 8, 4, 0), (width, height, 40, 20, 180), (CLUTTER_COUNT, 5))
        polygons = np.array([make_rectangle(*shape) for shape in shapes.tolist()], "f")
        objectness = rng.uniform(0.02, 1, CLUTTER_COUNT).astype("f")
        confidence = np.zeros((CLUTTER_COUNT, len(taxonomy.names)), "f")
        airplane_path = taxonomy.get_node_path(taxonomy.names.index("airplane"))
        confidence[:, airplane_path] = rng.random((CLUTTER_COUNT, 1))
        words = np.array([get_word_vector(self.files, w) for w in (*KINDS, "fighter jet")])
        noise = l2_normalize(rng.normal(size=(CLUTTER_COUNT, words.shape[1])))
        semantic = words[rng.integers(len(words), size=CLUTTER_COUNT)]
        semantic = l2_normalize(semantic + rng.uniform(0, 2, (CLUTTER_COUNT, 1)) * noise)
        embeddings = np.array([make_object_embedding(self.files, s) for s in semantic], "f")
        boxes, scores = polygons_to_boxes(polygons), confidence[:, taxonomy.leaves]
        class_scores = scores * objectness[:, None]
        return RawOutputs(
            boxes, objectness, confidence, embeddings, boxes, scores, polygons, class_scores
        )


def list_values(detections):
    names = Detection.model_fields.keys() - {"id"}
    ordered = sorted(detections, key=lambda d: (d["polygon"], d["status"], d["score"]))
    return [{name: detection[name] for name in names} for detection in ordered]


def test_catalog_equals_detect_after_each_kind_of_edit(store_env, files):
    with open_block_service(files, ClutterRuntime(files)) as opened:
        catalog, image = CatalogHarness(*opened), encode_scene(make_scene([], CLUTTER_WIDTH, 512))
        catalog.store(image)
        seen_labels = set()

        def assert_equal_to_detect(**options):
            [result] = catalog.post(image, learn=False, **options)["results"]
            stored = catalog.list_detections(**options)
            assert list_values(stored) == list_values(result["detections"])
            assert catalog.count_labels(**options) == Counter(d["label"] for d in stored)
            seen_labels.update(d["subclass"] or d["label"] for d in stored)

        catalog.learn_classes(lighthouse=range(5))
        assert_equal_to_detect(min_score=0)
        teach = "/vocabulary/teach?name=tank&box=90,35,150,65"
        catalog.client.post(teach, content=encode_image(make_tile(9, "silo"))).raise_for_status()
        for name in ("pond", "fighter jet"):
            catalog.post_json("/vocabulary", name=name)
        assert_equal_to_detect()
        lighthouse, tank = map(catalog.get_class_id, ("lighthouse", "tank"))
        catalog.client.patch(f"/vocabulary/{tank}", json={"name": "bin"}).raise_for_status()
        assert_equal_to_detect(min_score=0.5)
        merge = catalog.post_json(f"/vocabulary/{lighthouse}/merge", into=tank)
        assert_equal_to_detect(min_score=0)
        catalog.post_json("/vocabulary/undo", version=merge["version"])
        catalog.client.delete(f"/vocabulary/{lighthouse}").raise_for_status()
        assert_equal_to_detect()
        assert seen_labels >= {"airplane", "unknown", "lighthouse", "tank", "bin", "pond"}
        assert "fighter jet" in seen_labels


def test_worker_relabels_in_the_background_and_keeps_ids_and_duplicates(catalog, monkeypatch):
    monkeypatch.setattr(view, "MAX_INLINE_RELABEL_COUNT", 0)
    pipeline, scene = catalog.pipeline, make_scene([(150, 50, KINDS["lighthouse"]), (30, 30)])
    catalog.store(encode_scene(scene), encode_scene(scene[:, 100:], 100), datetime=MAY)
    [unknown] = catalog.list_detections(status="unknown")
    catalog.learn_classes(lighthouse=range(5))
    assert catalog.query("/detections")["relabelling_pending"] == 3

    def count_pending():
        arguments = pipeline.vocabulary_cache.refresh(), pipeline.files, pipeline.settings
        return read_catalog_stats(pipeline.store, *arguments).relabelling_pending

    batch_count = pipeline.batcher.batch_count
    with (
        pipeline.store.write_lock(),
        RelabellingThread(pipeline.store, pipeline.files, pipeline.settings),
    ):
        wait_until(lambda: not count_pending(), 30, "relabelling")
    assert pipeline.batcher.batch_count == batch_count
    assert [d["id"] for d in catalog.list_detections(label="lighthouse")] == [unknown["id"]]

    class_id = catalog.get_class_id("lighthouse")
    catalog.client.patch(f"/vocabulary/{class_id}", json={"name": "tower"}).raise_for_status()
    assert count_pending() == 0
    assert catalog.count_labels() == {"airplane": 1, "tower": 1}
    catalog.client.delete(f"/vocabulary/{class_id}").raise_for_status()
    assert catalog.count_labels(status="unknown") == {"unknown": 1}


def test_image_sent_again_before_relabelling_gets_its_stored_ids(embedded_catalog):
    image = encode_scene(make_scene([(150, 50, KINDS["lighthouse"])]))
    [[first]] = (result["detections"] for result in embedded_catalog.store(image))
    embedded_catalog.learn_classes(lighthouse=range(5))
    [[second]] = (result["detections"] for result in embedded_catalog.store(image))
    assert (second["label"], second["id"]) == ("lighthouse", first["id"])


def test_detections_of_earlier_weights_keep_their_labels_and_model(files, tmp_path, monkeypatch):
    monkeypatch.setattr(loop, "build_lazy_embedder", lambda *_: lambda sighting: sighting)
    scene = make_scene([(30, 30), (90, 90, KINDS["lighthouse"]), (150, 150, KINDS["silo"])])
    with open_block_service(files, data_dir=tmp_path) as opened:
        catalog = CatalogHarness(*opened)
        catalog.learn_classes(lighthouse=range(5))
        catalog.store(encode_scene(scene), datetime=MAY)
        expected = list_values(catalog.list_detections())
    upgraded = build_upgraded_files(files, [])
    with open_block_service(upgraded, data_dir=tmp_path) as opened:
        catalog = CatalogHarness(*opened)
        catalog.create_worker().process_batch()
        catalog.store(encode_scene(scene), datetime=JUNE)
        catalog.post_json("/vocabulary", name="silo")
        assert list_values(catalog.list_detections(datetime=MAY)) == expected
        assert catalog.count_labels(datetime=JUNE) == {"airplane": 1, "lighthouse": 1, "silo": 1}
        models = {d["datetime"][:10]: d["model"] for d in catalog.list_detections()}
        assert models == {MAY: files.model_id, JUNE: upgraded.model_id}

        catalog.store(encode_scene(scene), datetime=MAY)
        assert [d["model"] for d in catalog.list_detections()] == [upgraded.model_id] * 6


def test_taught_box_size_follows_the_resolution(embedded_catalog):
    catalog, pixels = embedded_catalog, make_image(blocks=[(100, 40, 120, 50)], colour=BLUE)
    catalog.store(encode_image(pixels), gsd=0.8)
    options = {"name": "beacon", "box": "100,40,140,60", "gsd": 0.4}
    content = encode_image(make_tile(0))
    catalog.client.post("/vocabulary/teach", params=options, content=content).raise_for_status()
    [result] = catalog.store(encode_image(pixels), gsd=0.8, collection="other")
    detections = [*result["detections"], *catalog.list_detections()]
    expected = "beacon", pytest.approx(16, rel=0.1)
    assert [(d["label"], d["length_m"]) for d in detections] == [expected] * 3
