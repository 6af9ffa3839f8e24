from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hsgdet.model.boxes import as_boxes, compute_intersection
from hsgdet.model.data.images import LabelledImage
from hsgdet.model.taxonomy import ROOT, Taxonomy
from hsgdet.model.training.examples import ExampleBuilder
from hsgdet.model.training.sampler import CropSampler
from hsgdet.model.training.synthetic_groups import paint_crowns, paint_fixtures
from tests.support.doubles import encode_image

GREY = 120
OCCUPIED = as_boxes([60, 60, 110, 110])
ROOF = as_boxes([-20, 20, 200, 300])


@given(seed=st.integers(0, 10**6), side=st.sampled_from([224, 256, 512]), is_crown=st.booleans())
def test_boxes_lie_on_painted_pixels_and_avoid_other_objects(seed, side, is_crown):
    pixels, rng = np.full((side, side, 3), GREY, "u1"), np.random.default_rng(seed)
    boxes = (
        paint_crowns(pixels, OCCUPIED, rng)
        if is_crown
        else paint_fixtures(pixels, ROOF, OCCUPIED, rng)
    )
    assert bool(len(boxes)) == (pixels != GREY).any()
    assert not compute_intersection(boxes, OCCUPIED).any()
    assert not np.triu(compute_intersection(boxes[:, None], boxes[None]), 1).any()
    for left, top, right, bottom in boxes.astype(int):
        assert 0 <= left < right <= (side if is_crown else 200) and 0 <= top < bottom <= side
        assert (pixels[top:bottom, left:right] != GREY).any(axis=2).mean() > 0.25


def test_fixtures_need_a_large_flat_roof():
    rng = np.random.default_rng(0)
    flat, textured = np.full((256, 256, 3), GREY, "u1"), rng.integers(0, 255, (256, 256, 3), "u1")
    assert len(paint_fixtures(flat.copy(), ROOF, OCCUPIED, rng))
    assert not len(paint_fixtures(flat, as_boxes([0, 0, 50, 200]), OCCUPIED, rng))
    assert not len(paint_fixtures(textured, ROOF, OCCUPIED, rng))


@pytest.mark.parametrize(("class_name", "expected"), [("ship", True), ("oak", False)])
def test_run_with_a_users_class_paints_no_crowns(files, tmp_path, class_name, expected):
    (path := tmp_path / "flat.png").write_bytes(encode_image(np.full((320, 320, 3), GREY, "u1")))
    builder = ExampleBuilder([class_name], (), np.zeros(512, "f"), files.lexicon)
    taxonomy = Taxonomy.from_paths([(ROOT, class_name)])
    sampler = CropSampler([builder.build(LabelledImage(path), None)], taxonomy)
    with patch("hsgdet.model.training.crops.paint_crowns", wraps=paint_crowns) as paint:
        sampler.draw_batch(np.random.default_rng(0), 320, 16)
    assert paint.called == expected
