import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from pydantic import ValidationError
from rasterio import Affine

from hsgdet.service.options import DetectOptions
from tests.support.catalog import JUNE, MAY, CatalogHarness, encode_scene, make_scene
from tests.support.doubles import BLUE, GREEN, encode_image, open_block_service

BLOCKS = [(30, 30), (120, 60, GREEN), (200, 200, BLUE)]


def sort_by_id(detections):
    return sorted(detections, key=lambda detection: detection["id"])


def test_stored_detections_equal_the_response(catalog):
    scene = make_scene(BLOCKS)
    assert catalog.post(encode_scene(scene))["results"][0]["image_id"] is None
    assert catalog.query("/collections")["collections"] == []
    results = catalog.store(encode_scene(scene), encode_image(scene), datetime=MAY)
    results += catalog.store(encode_image(scene[::-1]), gsd=0.3)
    expected = [
        detection
        | {"image_id": result["image_id"], "collection": "site", "review": None}
        | {"datetime": time, "model": catalog.pipeline.files.model_id}
        for result, time in zip(results, [f"{MAY}T00:00:00Z"] * 2 + [None], strict=True)
        for detection in result["detections"]
    ]
    assert len(expected) == 9
    assert catalog.list_detections() == sort_by_id(expected)
    assert catalog.query(f"/detections/{expected[0]['id']}") == expected[0]


def test_request_filters_do_not_reduce_what_is_stored(embedded_catalog):
    [result] = embedded_catalog.store(
        encode_scene(make_scene(BLOCKS)), min_score=0.99, label="ship"
    )
    assert result["detections"] == []
    assert embedded_catalog.count_labels() == {"airplane": 1, "ship": 1, "unknown": 1}


def test_repeated_image_is_stored_once_for_each_date(catalog):
    image = encode_image(make_scene(BLOCKS, 300, 1500))
    with ThreadPoolExecutor(4) as pool:
        first, *others = pool.map(lambda _: catalog.store(image, datetime=MAY), range(4))
    assert others == [first] * 3
    assert catalog.store(image, image, datetime=f"{MAY}T12:00:00+02:00") == first * 2
    assert len(catalog.list_detections()) == 3
    catalog.store(image, datetime=JUNE)
    assert len(catalog.list_detections()) == 6


def test_image_read_with_other_bands_replaces_its_detections(embedded_catalog):
    catalog = embedded_catalog
    image = encode_scene(make_scene([(30, 30)]))
    catalog.store(image)
    catalog.store(image, bands="2,1,3")
    assert catalog.count_labels() == {"ship": 1}
    assert catalog.query("/collections/site")["image_count"] == 1


def test_overlapping_images_of_one_date_count_an_object_once(catalog):
    # The third block is cut by the left image's edge, and the fourth by the right image's.
    scene = make_scene([(30, 30), (180, 60), (246, 100), (118, 150), (350, 200, GREEN)], 384)
    left, right = encode_scene(scene[:, :256]), encode_scene(scene[:, 128:], left=129)
    results = catalog.store(left, right, datetime=MAY)
    assert [len(result["detections"]) for result in results] == [4, 4]
    assert catalog.count_labels() == {"airplane": 4, "ship": 1}
    assert {d["length_m"] for d in catalog.list_detections()} == {10}
    for result in results:
        own = catalog.list_detections(image_id=result["image_id"])
        assert {d["id"] for d in own} == {d["id"] for d in result["detections"]}

    catalog.client.delete(f"/collections/site/images/{results[0]['image_id']}").raise_for_status()
    assert catalog.count_labels() == {"airplane": 3, "ship": 1}
    catalog.store(left, datetime=JUNE)
    assert catalog.count_labels() == {"airplane": 7, "ship": 1}


def test_offset_between_overlapping_images_is_corrected(embedded_catalog):
    scene = make_scene([(30 * x + 7 * y, 20 + 25 * y) for x in range(1, 6) for y in range(5)])
    embedded_catalog.store(encode_scene(scene), encode_scene(scene, 2, 9))
    assert embedded_catalog.count_labels() == {"airplane": 25}


def test_time_filter_within_a_date_counts_duplicates_of_other_times(catalog):
    for seed, hour in enumerate(("08", "12", "16")):
        catalog.store(encode_scene(make_scene(BLOCKS, seed=seed)), datetime=f"{MAY}T{hour}:00:00Z")
    for interval in (MAY, f"{MAY}T16:00:00Z", f"{MAY}T10:00:00Z/.."):
        assert len(catalog.list_detections(datetime=interval)) == 3
        assert sum(catalog.count_labels(datetime=interval).values()) == 3


def test_overlap_across_the_antimeridian_counts_once(embedded_catalog):
    grid = {"crs": "EPSG:4326", "transform": Affine(5e-6, 0, 180 - 128 * 5e-6, 0, -5e-6, 10)}
    scene = make_scene([(30, 30), (118, 60), (200, 100)])
    embedded_catalog.store(
        encode_scene(scene, grid=grid), encode_scene(scene[:, 100:], 100, 0, grid)
    )
    assert embedded_catalog.count_labels() == {"airplane": 3}


def test_writes_do_not_take_the_vocabulary_lock(catalog):
    stored = threading.Event()
    with catalog.pipeline.store.write_lock():
        image = encode_scene(make_scene(BLOCKS))
        threading.Thread(target=lambda: (catalog.store(image), stored.set())).start()
        assert stored.wait(20)


def test_full_collection_refuses_a_whole_request_and_keeps_its_data(store_env, files):
    with open_block_service(files, max_collection_detections=7) as opened:
        catalog = CatalogHarness(*opened)
        images = [encode_image(make_scene(BLOCKS, seed=seed)) for seed in range(3)]
        catalog.store(images[0])
        parts = [("file", ("tile", image)) for image in images[1:]]
        response = catalog.client.post("/detect?collection=site", files=parts)
        assert response.status_code == 409
        assert "HSGDET_MAX_COLLECTION_DETECTIONS" in response.json()["detail"]
        assert len(catalog.list_detections()) == 3
        catalog.store(*images[:2])
        catalog.store(images[2], collection="other")
        assert len(catalog.list_detections()) == 9


@pytest.mark.parametrize(
    "options",
    [
        *({"collection": name} for name in ("", "a/b", "..", " a", "a\0", "a" * 129)),
        *(
            {"datetime": time}
            for time in ("May", "2024-13-01", "1714521600", "0001-01-01T00:00+01:00")
        ),
    ],
)
def test_invalid_storage_option_is_rejected(options):
    with pytest.raises(ValidationError, match=next(iter(options))):
        DetectOptions(**options)
