import io

import geopandas
import numpy as np
import pytest
from rasterio import Affine

from tests.support.catalog import JUNE, MAY, CatalogHarness, encode_scene, make_scene
from tests.support.doubles import BLUE, GREEN, RED, BlockRuntime, encode_image, open_block_service

KINDS = ("appeared", "disappeared", "unchanged")
DIM_RED = (210, 0, 0)


class DimBlockRuntime(BlockRuntime):
    """A block of `DIM_RED` scores just under the default `min_score`."""

    def _compute_outputs(self, pixels):
        outputs = super()._compute_outputs(pixels)
        x, y = outputs.polygons.mean(axis=1).astype(int).T
        is_dim = pixels[y, x, 0] == DIM_RED[0]
        outputs.class_scores[is_dim] *= 0.3
        outputs.objectness[is_dim] *= 0.3
        return outputs


def list_corners(catalog, **options):
    reply = catalog.query("/collections/site/changes", before=MAY, after=JUNE, **options)
    return [sorted(tuple(round(v) for v in d["box"][:2]) for d in reply[kind]) for kind in KINDS]


@pytest.mark.filterwarnings("ignore:.*non conformant file extension")
def test_change_is_reported_only_where_both_dates_were_searched(embedded_catalog):
    catalog = embedded_catalog
    before = make_scene([(20, 20), (120, 20), (120, 60, GREEN), (200, 100), (200, 220)])
    after = make_scene([(20, 20), (20, 100), (200, 20), (60, 160, GREEN)], seed=1)
    after[200:] = 0
    catalog.store(encode_scene(before), datetime=MAY)
    catalog.store(encode_scene(after, 100, nodata=0), datetime=JUNE)
    assert list_corners(catalog) == [[(20, 100), (60, 160)], [(120, 60), (200, 100)], [(20, 20)]]
    assert list_corners(catalog, label="ship") == [[(60, 160)], [(120, 60)], []]

    path = f"/collections/site/changes?before={MAY}&after={JUNE}&format=gpkg"
    layer = geopandas.read_file(io.BytesIO(catalog.client.get(path).raise_for_status().content))
    assert layer["change"].value_counts().to_dict() == dict(zip(KINDS, (2, 2, 1), strict=True))


def test_shift_larger_than_the_spacing_of_objects_is_registered(embedded_catalog):
    """Cars 2.5 m apart, shifted by 3 m across the antimeridian: the nearest is another one."""
    grid = {"crs": "EPSG:32660", "transform": Affine(0.25, 0, 833_950, 0, -0.25, 100)}
    rng = np.random.default_rng(0)
    spaces = [(x, y) for x in range(30, 220, 10) for y in range(30, 220, 40)]
    states = rng.choice(4, len(spaces), p=[0.1, 0.1, 0.6, 0.2])  # KINDS, or empty
    for date, present, left in ((MAY, (1, 2), 0), (JUNE, (0, 2), 12)):
        scene = make_scene([])
        for (x, y), state in zip(spaces, states, strict=True):
            scene[y : y + 18, x : x + 7] = RED if state in present else 70
        embedded_catalog.store(encode_scene(scene, left, grid=grid), datetime=date)
    expected = [
        [s for s, state in zip(spaces, states, strict=True) if state == k] for k in range(3)
    ]
    assert list_corners(embedded_catalog) == expected


def test_object_just_under_the_threshold_on_one_date_is_unchanged(files, tmp_path):
    with open_block_service(files, DimBlockRuntime(files), data_dir=tmp_path) as opened:
        catalog = CatalogHarness(*opened)
        catalog.store(encode_scene(make_scene([(20, 20), (99, 99, DIM_RED)])), datetime=MAY)
        catalog.store(encode_scene(make_scene([(20, 20, DIM_RED), (99, 99)])), datetime=JUNE)
        assert catalog.count_labels() == {"airplane": 2}
        assert list_corners(catalog) == [[], [], [(20, 20), (99, 99)]]


def test_object_replaced_by_another_kind_is_two_changes(embedded_catalog):
    embedded_catalog.store(encode_scene(make_scene([(20, 20)])), datetime=MAY)
    embedded_catalog.store(encode_scene(make_scene([(20, 20, BLUE)])), datetime=JUNE)
    assert list_corners(embedded_catalog) == [[(20, 20)], [(20, 20)], []]


def test_dates_that_cannot_be_compared_say_why(embedded_catalog):
    scene = make_scene([(20, 20, BLUE)])
    embedded_catalog.store(encode_scene(scene), datetime=MAY)
    path = f"/collections/site/changes?before={MAY}&after={JUNE}"
    assert "has no image" in embedded_catalog.client.get(path).json()["detail"]
    embedded_catalog.store(encode_image(scene), datetime=JUNE)
    assert "no georeference" in embedded_catalog.client.get(path).json()["detail"]
    embedded_catalog.store(encode_scene(scene, 1000), datetime=JUNE)
    assert list_corners(embedded_catalog) == [[], [], []]
    assert embedded_catalog.get(path)["compared_area_m2"] == 0
