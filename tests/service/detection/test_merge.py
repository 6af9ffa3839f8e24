import tracemalloc

import numpy as np
import pytest

from hsgdet.model.predictions import Predictions
from hsgdet.service.detection.merge import merge_predictions, suppress_nested_polygons
from tests.support.doubles import make_rectangle

UNKNOWN, SHIP, HARBOR = 0, 1, 2
UNCUT, CUT_LEFT, CUT_RIGHT = [False] * 4, [True, False, False, False], [False, False, True, False]


def merge_rows(*rows, cut_sides=None):
    """Each row is (node, score, polygon)."""
    nodes, scores, polygons = map(np.array, zip(*rows, strict=True))
    cut_sides, embeddings = np.array(cut_sides or [UNCUT] * len(rows)), np.zeros((len(rows), 1))
    return merge_predictions(
        Predictions(
            polygons, scores, scores, nodes, nodes != UNKNOWN, embeddings, cut_sides, 0 * nodes
        )
    )


def make_horizontal(length, width, x=500, y=500):
    return make_rectangle(x, y, length, width, 90)


@pytest.mark.parametrize("node", [SHIP, UNKNOWN])
def test_adjacent_diagonal_objects_survive_and_their_duplicates_do_not(node):
    boats = [make_rectangle(100 + 8 * i, 100 + 8 * i, 80, 10, 45) for i in range(6)]
    rows = [(node, 0.9, boat) for boat in boats] + [(node, 0.8, boat + 1) for boat in boats]
    np.testing.assert_array_equal(merge_rows(*rows).polygons, boats)
    assert suppress_nested_polygons([row[2] for row in rows], [node] * 12) == list(range(6))


@pytest.mark.parametrize(("score", "expected"), [(0.35, [SHIP]), (0.3, [UNKNOWN])])
def test_an_unknown_suppresses_a_known_detection_only_under_the_default_min_score(score, expected):
    merged = merge_rows(
        (UNKNOWN, 0.9, make_horizontal(44, 22)), (SHIP, score, make_horizontal(40, 20))
    )
    assert merged.nodes.tolist() == expected


@pytest.mark.parametrize(("score", "expected"), [(0.6, [HARBOR, SHIP]), (0.3, [HARBOR])])
def test_coincident_objects_of_two_classes_survive_if_both_are_confident(score, expected):
    merged = merge_rows(
        (SHIP, score, make_horizontal(90, 55)), (HARBOR, 0.9, make_horizontal(100, 60))
    )
    assert merged.nodes.tolist() == expected


@pytest.mark.parametrize(("node", "score"), [(HARBOR, 0.2), (UNKNOWN, 0.2), (SHIP, 0.6)])
def test_small_objects_survive_inside_a_large_one(node, score):
    boats = [(SHIP, score, make_horizontal(20, 8, x)) for x in (400, 500, 600)]
    assert len(merge_rows((node, 0.9, make_horizontal(400, 100)), *boats)) == 4


@pytest.mark.parametrize(
    ("whole_score", "part_score", "part_length"), [(0.9, 0.7, 120), (0.7, 0.9, 120), (0.9, 0.4, 30)]
)
def test_nested_predictions_of_one_object_give_one_detection(whole_score, part_score, part_length):
    whole, part = make_horizontal(400, 60), make_horizontal(part_length, 50, 400)
    assert merge_rows((SHIP, whole_score, whole), (SHIP, part_score, part)).scores.tolist() == [0.9]


def test_lower_scoring_box_over_several_confident_objects_is_dropped():
    piers = [(HARBOR, 0.85, make_horizontal(200, 50, y=y)) for y in (470, 530)]
    assert (
        merge_rows(*piers, (HARBOR, 0.65, make_horizontal(260, 80))).scores.tolist() == [0.85] * 2
    )


def test_weaker_oversized_duplicate_of_a_low_scoring_object_is_dropped():
    pier, oversized = make_horizontal(170, 36), make_horizontal(257, 54)
    assert merge_rows((HARBOR, 0.46, pier), (HARBOR, 0.45, oversized)).scores.tolist() == [0.46]


def test_faint_prediction_does_not_complete_a_fragment_above_the_default_floor():
    rows = (SHIP, 0.2, make_horizontal(100, 20)), (SHIP, 0.12, make_horizontal(120, 20))
    assert merge_rows(*rows, cut_sides=[CUT_LEFT, UNCUT]).scores.tolist() == [0.2]


def test_many_boxes_merge_without_a_pairwise_matrix():
    """A dense 20,000 x 20,000 matrix of booleans alone would take 400 MB."""
    box = make_horizontal(20, 10)
    rows = [(SHIP, 0.9, box + np.array(divmod(i // 2, 100)) * 30) for i in range(20_000)]
    tracemalloc.start()
    try:
        assert len(merge_rows(*rows)) == 10_000
        assert tracemalloc.get_traced_memory()[1] < 10**8
    finally:
        tracemalloc.stop()


def test_fragments_cut_on_opposite_sides_are_joined():
    rows = [(SHIP, 0.5 + x / 10_000, make_horizontal(400, 60, x)) for x in (200, 500, 800)]
    merged = merge_rows(*rows, cut_sides=[CUT_RIGHT, [True, False, True, False], CUT_LEFT])
    np.testing.assert_allclose(merged.boxes, [[0, 470, 1000, 530]], atol=0.01)


def test_fragments_side_by_side_or_at_an_angle_are_not_joined():
    first = (SHIP, 0.9, make_horizontal(400, 60))
    parallel = (SHIP, 0.8, make_horizontal(400, 60, y=545))
    crossing = (SHIP, 0.8, make_rectangle(750, 600, 400, 60, 150))
    assert len(merge_rows(first, parallel, cut_sides=[CUT_RIGHT, CUT_RIGHT])) == 2
    assert len(merge_rows(first, crossing, cut_sides=[CUT_RIGHT, CUT_LEFT])) == 2
