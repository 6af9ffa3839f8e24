import io

import numpy as np
import pytest
from PIL import Image


@pytest.fixture
def catalog(embedded_catalog):
    return embedded_catalog


@pytest.fixture
def class_path(catalog):
    catalog.post_tiles(range(6), gsd=0.5)
    catalog.create_worker().process_batch()
    return f"/vocabulary/{catalog.get_class_id('lighthouse')}"


def test_corrected_boxes_become_examples_in_one_undoable_version(catalog, class_path):
    candidates = catalog.get(f"{class_path}/boxes")["candidates"]
    first = candidates[0]
    crop = Image.open(io.BytesIO(catalog.client.get(f"/crops/{first['member']}/context").content))
    assert (len(candidates), crop.size) == (6, (first["width"], first["height"]))
    assert first["metres_per_pixel"] == pytest.approx(0.5)
    # The last box is unchanged, which must also count as an example.
    margins = [10, 10, 10, 10, 0]
    boxes = [
        {"member": c["member"], "box": np.add(c["box"], (-margin, 0, margin, 0)).tolist()}
        for c, margin in zip(candidates, margins, strict=False)
    ]
    reply = catalog.post_json(f"{class_path}/boxes", boxes=boxes)
    assert (reply["class"]["state"], reply["class"]["origin"]) == ("confirmed", "discovered")
    members = catalog.get(f"{class_path}/members")["members"]
    extents = sorted((round(m["box"][0]), round(m["box"][2])) for m in members)
    assert extents == [*[(90, 150)] * 4, *[(100, 140)] * 6, (100, 141)]
    assert catalog.get(f"{class_path}/boxes")["candidates"] == candidates[5:]
    assert not catalog.post_json(f"{class_path}/boxes", boxes=boxes)["changed"]
    catalog.post_json("/vocabulary/undo", version=reply["version"])
    assert catalog.get(f"{class_path}/boxes")["candidates"] == candidates


def test_invalid_box_or_member_changes_nothing(catalog, class_path):
    [candidate, *_] = catalog.get(f"{class_path}/boxes")["candidates"]
    valid, version = {key: candidate[key] for key in ("member", "box")}, catalog.get(class_path)
    for invalid, status, text in (
        ({"member": 1}, 409, "1 is not a member"),
        ({"box": [900, 900, 950, 950]}, 422, "at least 6 px"),
        ({"box": [50, 0, 10, 10]}, 422, "x1 < x2"),
    ):
        response = catalog.client.post(
            f"{class_path}/boxes", json={"boxes": [valid, valid | invalid]}
        )
        assert (response.status_code, text in response.json()["detail"]) == (status, True)
    assert catalog.get(class_path) == version
