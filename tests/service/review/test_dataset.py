"""Labelled areas, and datasets as training reads them."""

import io
from zipfile import ZipFile

import numpy as np
import pytest

from hsgdet.model.data.datasets import load_split
from tests.support.catalog import encode_scene, make_scene
from tests.support.doubles import GREEN, RED

AREAS = "/collections/site/labelled-areas"
SCENE = make_scene([(30, 30), (30, 60), (90, 90, GREEN), (30, 900), (90, 930, GREEN)], 256, 1000)


def extract_dataset(catalog, directory, **options):
    response = catalog.client.get("/collections/site/dataset", params=options)
    assert response.status_code == 200, response.text
    ZipFile(io.BytesIO(response.content)).extractall(directory)


def test_export_keeps_partial_labels_partial(catalog, tmp_path):
    [result] = catalog.store(encode_scene(SCENE), keep_imagery=True)
    assert catalog.client.get("/collections/site/dataset").status_code == 409
    _, rejected, _, _, ship = catalog.list_by_position()
    catalog.review(rejected, accepted=False)
    catalog.review(ship)
    area = {"image_id": result["image_id"], "label": "airplane", "box": [0, 0, 200, 150]}
    assert catalog.client.post(AREAS, json=area).status_code == 409
    created = catalog.post_json(AREAS, **area, unreviewed="accept")
    assert catalog.post_json(AREAS, **area) == created
    # Other bands replace the image.
    catalog.store(encode_scene(SCENE), keep_imagery=True, bands="1,2,2")

    for format_ in ("coco", "yolo-obb"):
        extract_dataset(catalog, tmp_path / format_, format=format_)
        images = load_split(tmp_path / format_, "train")
        assert sorted((i.labels, set(i.labelled_classes)) for i in images) == [
            (("airplane",), {"airplane"}),
            (("ship",), set()),
        ]
        for image in images:
            [(x1, y1, x2, y2)] = np.rint(image.boxes).astype(int)
            assert (x2 - x1, y2 - y1) == (20, 10)
            channel = np.argmax(RED if image.labels == ("airplane",) else GREEN)
            assert image.read_pixels()[y1:y2, x1:x2, channel].mean() > 190

    assert catalog.client.delete(f"{AREAS}/{created['id']}").status_code == 204
    assert catalog.query(AREAS) == {"areas": []}


@pytest.mark.parametrize("format_", ["coco", "yolo-obb"])
def test_labels_for_own_files_need_no_kept_imagery(embedded_catalog, tmp_path, format_):
    catalog, image = embedded_catalog, encode_scene(SCENE[:256])
    options = {"collection": "site", "learn": False, "keep_imagery": False}
    reply = catalog.client.post("/detect", files={"file": ("../a.tif", image)}, params=options)
    image_id = reply.json()["results"][0]["image_id"]
    catalog.add_object(image_id, "vehicle", [200, 200, 220, 210])
    catalog.post_json(AREAS, image_id=image_id, label="ship", unreviewed="reject")
    response = catalog.client.get("/collections/site/dataset")
    assert (response.status_code, "images=own" in response.text) == (409, True)

    extract_dataset(catalog, tmp_path / "set", format=format_, images="own")
    (tmp_path / "set/images/a.tif").write_bytes(image)
    [read] = load_split(tmp_path / "set", "train")
    assert (read.labels, read.labelled_classes) == (("vehicle",), {"ship"})
    np.testing.assert_allclose(read.boxes, [[200, 200, 220, 210]], atol=0.01)
    assert catalog.count_labels() == {"airplane": 2, "vehicle": 1}
