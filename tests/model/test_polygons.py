import numpy as np
import pytest
import shapely
from hypothesis import given
from hypothesis import strategies as st

from hsgdet.model.boxes import boxes_to_polygons, clip_boxes, polygons_to_boxes, scale_boxes
from hsgdet.model.polygons import (
    clip_polygons,
    compute_polygon_areas,
    find_overlaps,
    scale_polygons,
)
from tests.support.doubles import make_rectangle

SEEDS = st.integers(0, 10**6)


def make_random_rectangles(seed, count=30):
    parameters = np.random.default_rng(seed).uniform(2, (100, 100, 80, 30, 180), (count, 5))
    return np.array([make_rectangle(*row) for row in parameters])


def make_grid_quadrilaterals(seed):
    """Integer corners give concave shapes, both windings, and collinear and vertical edges."""
    polygons = np.random.default_rng(seed).integers(0, 6, (80, 4, 2)).astype(float)
    return polygons[shapely.is_valid(shapely.polygons(polygons))]


@pytest.mark.parametrize("make_polygons", [make_random_rectangles, make_grid_quadrilaterals])
@given(seed=SEEDS, offset=st.sampled_from([0, 150_000]))
def test_overlaps_equal_geos_intersections(make_polygons, seed, offset):
    polygons = make_polygons(seed) + offset
    shapes = shapely.polygons(polygons)
    pairs, shared_areas = find_overlaps(polygons), np.zeros((len(polygons),) * 2)
    shared_areas[pairs.first, pairs.second] = pairs.shared_areas
    expected = np.triu(shapely.area(shapely.intersection(shapes[:, None], shapes)), 1)
    np.testing.assert_allclose(shared_areas, expected, atol=1e-5)
    np.testing.assert_allclose(compute_polygon_areas(polygons), shapely.area(shapes), atol=1e-5)


@given(seed=SEEDS)
def test_min_coverage_omits_no_pair_that_reaches_it(seed):
    polygons, others = make_random_rectangles(seed), make_random_rectangles(seed + 1)

    def list_covered_pairs(pairs):
        is_covered = np.maximum(pairs.first_coverage, pairs.second_coverage) >= 0.5
        return np.column_stack([pairs.first, pairs.second])[is_covered].tolist()

    expected = list_covered_pairs(find_overlaps(polygons, others))
    assert list_covered_pairs(find_overlaps(polygons, others, 0.5)) == expected


def test_degenerate_polygons_have_finite_iou():
    square, bow_tie = [(0, 0), (4, 0), (4, 4), (0, 4)], [(0, 0), (4, 4), (4, 0), (0, 4)]
    polygons = np.array([square, bow_tie, [(2, 2)] * 4], float)
    assert np.isfinite(find_overlaps(polygons, polygons).iou).all()


@given(seed=SEEDS)
def test_clipped_polygons_are_convex_and_inside_both_the_image_and_the_original(seed):
    polygons = make_random_rectangles(seed)
    clipped = clip_polygons(polygons, 100, 100)
    assert ((clipped >= 0) & (clipped <= 100)).all()
    hulls = shapely.convex_hull(shapely.multipoints(clipped))
    np.testing.assert_allclose(compute_polygon_areas(clipped), shapely.area(hulls), atol=1e-6)
    assert shapely.covers(shapely.buffer(shapely.polygons(polygons), 1e-3), hulls).all()


def test_clipping_keeps_the_direction_and_width_of_an_elongated_polygon():
    [clipped] = clip_polygons(make_rectangle(0, 50, 80, 10, 45)[None], 100, 100)
    assert compute_polygon_areas(clipped[None]) == pytest.approx(400, abs=0.01)
    assert np.sort(clipped.sum(axis=1)) == pytest.approx([42.93, 42.93, 57.07, 57.07], abs=0.01)


@given(seed=SEEDS)
def test_clipping_and_scaling_match_upright_box_functions(seed):
    polygons = make_random_rectangles(seed)
    boxes = polygons_to_boxes(polygons)
    expected = boxes_to_polygons(clip_boxes(boxes, 100, 100))
    np.testing.assert_allclose(
        clip_polygons(boxes_to_polygons(boxes), 100, 100), expected, atol=1e-9
    )
    scaled = polygons_to_boxes(scale_polygons(polygons, 1.5))
    np.testing.assert_allclose(scaled, scale_boxes(boxes, 1.5), atol=1e-9)
