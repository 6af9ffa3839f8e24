"""An adapter's rows in the catalog. The adapter double detects every blue block, also ponds."""

import hashlib

import cv2
import numpy as np
import pytest

from hsgdet.graph_store.catalog.reader import open_catalog_reader
from hsgdet.model.imagery.options import ReadOptions
from hsgdet.model.imagery.source import ImageSource
from hsgdet.service.catalog.kept_scene import KeptScene
from hsgdet.service.detection.scene_slices import plan_scene_slices
from tests.support.adapters import AdapterHarness, train_pending
from tests.support.catalog import MAY, encode_scene, make_scene
from tests.support.doubles import ADAPTER_SCORE, KINDS, encode_image, open_block_service
from tests.support.jobs import PausingRuntime, submit_job, wait_for_job
from tests.support.rasters import cut_tiles

POND = KINDS["pond"]
PIXELS = make_scene([(16, 16), (160, 48, POND), (160, 112, POND), (160, 176, POND)])
SCENE = encode_scene(PIXELS)
TALL_SCENE = encode_scene(make_scene([(48, y, POND) for y in (96, 1600, 2800)], 128, 3000))


@pytest.fixture
def site(catalog):
    return AdapterHarness(catalog.client, catalog.pipeline)


@pytest.fixture
def embedded_site(embedded_catalog):
    return AdapterHarness(embedded_catalog.client, embedded_catalog.pipeline)


def publish_adapter(site, seed=0):
    site.teach("silo", seed)
    return train_pending(site)


def search_again(site):
    response = site.client.post("/collections/site/search")
    assert response.status_code == 202, response.text
    job = wait_for_job(site.client, response.headers["location"])
    assert (job["status"], job["progress"]) == ("done", 1), job["error"]
    return job


def list_scores(site, **options):
    return [d["score"] for d in site.list_by_position(label="silo", **options)]


def count_stored(site):
    return site.query("/collections/site")["stored_detections"]


def test_search_adds_the_adapters_detections_once_and_keeps_ids(embedded_site):
    site = embedded_site
    [kept] = site.store(SCENE, keep_imagery=True)
    [unkept] = site.store(encode_image(PIXELS))
    assert site.client.post("/collections/site/search").status_code == 409
    airplanes = site.list_detections(label="airplane")
    version = publish_adapter(site)
    job = search_again(site)
    assert (job["counts"], job["image"]["warning_codes"]) == ({"silo": 3}, ["imagery_not_kept"])
    assert (job["search"]["searched_count"], job["search"]["skipped_image_ids"]) == (
        1,
        [unkept["image_id"]],
    )
    silos = site.list_by_position(label="silo")
    expected = [(160, y, 180, y + 10) for y in (48, 112, 176)]
    np.testing.assert_allclose([silo["box"] for silo in silos], expected, atol=2)
    assert site.count_labels(image_id=kept["image_id"]) == {"airplane": 1, "silo": 3}
    assert site.list_detections(label="airplane") == airplanes

    stored_count = count_stored(site)
    assert search_again(site)["search"]["unchanged_count"] == 1
    assert site.list_by_position(label="silo") == silos
    publish_adapter(site, 1)
    assert search_again(site)["search"]["searched_count"] == 1
    assert (list_scores(site), count_stored(site)) == ([ADAPTER_SCORE] * 3, stored_count)
    assert site.client.get(f"/jobs/{job['id']}/download").status_code == 409
    assert site.client.post("/collections/other/search").status_code == 404

    site.post_json("/vocabulary/rollback", version=version - 1)
    assert site.count_labels(image_id=kept["image_id"]) == {"airplane": 1, "unknown": 3}


def test_reviews_of_either_networks_rows_survive_searches(site):
    site.store(SCENE, keep_imagery=True)
    site.teach("silo", 0)
    accepted, rejected, _ = site.list_by_position(label="unknown")
    site.review(accepted, label="silo")
    site.review(rejected, label="silo", accepted=False)
    train_pending(site)
    search_again(site)
    assert list_scores(site) == [1, ADAPTER_SCORE]
    precision = site.query("/review", label="silo")["precision"]
    assert (precision["reviewed_count"], precision["lower"] > 0.3) == (2, True)

    site.review(site.list_by_position(label="silo")[1], accepted=False)
    publish_adapter(site, 1)
    search_again(site)
    assert [d["id"] for d in site.list_detections(label="silo")] == [accepted["id"]]
    reviews = site.list_reviews()
    assert len(reviews) == 3
    for review in reviews:
        site.undo(review)
    assert list_scores(site) == [ADAPTER_SCORE] * 3


@pytest.mark.parametrize("as_job", [False, True])
def test_sending_an_image_again_stores_the_new_adapters_detections(embedded_site, as_job):
    site = embedded_site
    [first] = site.store(TALL_SCENE)
    old_version = publish_adapter(site)
    publish_adapter(site, 1)
    if as_job:
        url = submit_job(site.client, TALL_SCENE, collection="site", learn=False)
        second = wait_for_job(site.client, url)["image"] | site.query(f"{url}/detections")
    else:
        [second] = site.store(TALL_SCENE)
    assert (second["image_id"], site.count_labels()) == (first["image_id"], {"silo": 3})
    stored = site.list_detections()
    assert {d["id"] for d in second["detections"]} == {d["id"] for d in stored}
    site.store(TALL_SCENE, vocabulary_version=old_version)
    assert site.list_detections() == stored


@pytest.mark.parametrize("is_stored_first", [False, True])
def test_object_in_overlapping_images_counts_once(embedded_site, is_stored_first):
    site, scenes = embedded_site, (SCENE, encode_scene(PIXELS[:, 96:], left=96))
    if is_stored_first:
        site.store(*scenes, datetime=MAY, keep_imagery=True)
    for seed in range(2):
        publish_adapter(site, seed)
        if is_stored_first:
            search_again(site)
        else:
            site.store(*scenes, datetime=MAY)
        assert site.count_labels() == {"airplane": 1, "silo": 3}


def test_purge_of_a_mosaics_tile_erases_what_a_search_found_in_it(embedded_site):
    site, tiles = embedded_site, cut_tiles(make_scene([(16, 16, POND), (160, 176, POND)]), 128)
    parts = [("file", tile) for tile in tiles.items()]
    response = site.client.post("/jobs?collection=site&keep_imagery=true&learn=false", files=parts)
    wait_for_job(site.client, response.headers["location"])
    publish_adapter(site)
    assert search_again(site)["counts"] == {"silo": 2}
    source = hashlib.sha256(next(iter(tiles.values()))).hexdigest()
    site.client.delete(f"/sources/{source}").raise_for_status()
    publish_adapter(site, 1)
    assert search_again(site)["search"]["not_kept_count"] == 1
    assert [round(d["box"][1], -1) for d in site.list_detections(label="silo")] == [180]


@pytest.mark.parametrize("interruption", ["cancel", "delete"])
def test_interrupted_search_stores_nothing_more(files, tmp_path, fast_job_polling, interruption):
    runtime = PausingRuntime(files, batch_count=10**6)
    with open_block_service(files, runtime, data_dir=tmp_path) as opened:
        site = AdapterHarness(*opened)
        site.store(SCENE, keep_imagery=True)
        publish_adapter(site)
        runtime._batch_count = 0
        try:
            job = site.post_json("/collections/site/search")
            assert runtime.paused.wait(60)
            assert site.post_json("/collections/site/search")["id"] == job["id"]
            if interruption == "cancel":
                site.post_json(f"/jobs/{job['id']}/cancel")
            else:
                site.client.delete("/collections/site").raise_for_status()
        finally:
            runtime.resumed.set()
        # Jobs run one at a time, so the search has stopped when the next one ends.
        wait_for_job(site.client, submit_job(site.client, SCENE, learn=False))
        status = site.query(f"/jobs/{job['id']}")["status"]
        assert status == {"cancel": "cancelled", "delete": "failed"}[interruption]
        assert len(site.query("/collections")["collections"]) == (interruption == "cancel")
        assert list_scores(site) == []


@pytest.mark.parametrize("gsd", [None, 0.07, 1.7])
def test_kept_scene_has_the_originals_fine_and_coarse_slices(embedded_site, gsd):
    noise = np.random.default_rng(0).integers(64, 192, (125, 12), np.uint8)
    pixels = cv2.resize(noise, (192, 2000), interpolation=cv2.INTER_CUBIC)[..., None].repeat(3, 2)
    content, store = encode_image(pixels), embedded_site.pipeline.store
    [result] = embedded_site.store(content, keep_imagery=True, **({"gsd": gsd} if gsd else {}))
    with open_catalog_reader(store) as reader:
        kept = KeptScene(store, *reader.read_images([result["image_id"]]).values())
    with ImageSource(None, content).open(ReadOptions(gsd=gsd), pixels.size) as scene:
        assert plan_scene_slices(kept) == plan_scene_slices(scene)
        for scene_slice in plan_scene_slices(scene):
            size = scene_slice.image_slice.width, scene_slice.image_slice.height
            actual, expected = (s.read(scene_slice.bounds, *size) for s in (kept, scene))
            assert actual.valid.all()
            assert np.abs(actual.pixels.astype(int) - expected.pixels).mean() < 3
