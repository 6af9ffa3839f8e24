from pathlib import Path

import numpy as np
import pytest
import shapely
from hypothesis import given
from hypothesis import strategies as st

from hsgdet.model.boxes import as_boxes
from hsgdet.model.data.datasets import load_split
from hsgdet.model.data.images import LabelledImage
from hsgdet.model.metrics import (
    ScoredBoxes,
    compute_average_precision,
    compute_class_average_precisions,
    compute_voc07_average_precision,
    match_oriented_truth,
    rank_classes,
)
from tests.support.doubles import make_rectangle


def make_labelled_image(boxes, labelled=("car",)):
    return LabelledImage(Path(), as_boxes(boxes), ("car",) * len(boxes), frozenset(labelled))


def make_scored_boxes(boxes, scores):
    return ScoredBoxes(as_boxes(boxes), np.array(scores), ["car"] * len(boxes))


def test_precision_is_taken_from_the_envelope():
    # Hits at ranks 1, 3 and 4 of four objects: (1 + 3/4 + 3/4) / 4.
    hits = np.array([True, False, True, True])
    assert compute_average_precision(np.array([0.9, 0.8, 0.7, 0.6]), hits, 4) == pytest.approx(
        0.625
    )


def test_perfect_predictions_have_ap_1_with_400_objects():
    boxes = [(10 * i, 0, 10 * i + 8, 8) for i in range(400)]
    assert compute_class_average_precisions(
        [make_labelled_image(boxes)], [make_scored_boxes(boxes, [1] * 400)]
    ) == {"car": 1}


def test_no_predictions_have_ap_0():
    assert compute_class_average_precisions(
        [make_labelled_image([(0, 0, 8, 8)])], [make_scored_boxes([], [])]
    ) == {"car": 0}


def test_duplicate_detection_is_a_false_positive():
    a, b = (0, 0, 8, 8), (20, 0, 28, 8)
    result = compute_class_average_precisions(
        [make_labelled_image([a, b])], [make_scored_boxes([a, a, b], [0.9, 0.8, 0.7])]
    )
    assert result["car"] == pytest.approx((1 + 2 / 3) / 2)


def test_images_without_the_class_labelled_are_ignored():
    box = (0, 0, 8, 8)
    images = [make_labelled_image([box]), make_labelled_image([], labelled=())]
    assert compute_class_average_precisions(
        images, [make_scored_boxes([box], [0.5]), make_scored_boxes([box], [0.9])]
    ) == {"car": 1}


@pytest.mark.parametrize(
    ("hits", "objects", "expected"),
    [
        ([True, False, True, True], 4, (3 * 1 + 5 * 0.75) / 11),  # recall 0-0.2, then 0.3-0.7
        ([True] * 3, 10, 4 / 11),
        ([True] * 3, 3, 1),
        ([False], 3, 0),
    ],
)
def test_voc07_precision_is_the_mean_at_eleven_recalls(hits, objects, expected):
    scores = np.linspace(0.9, 0.1, len(hits))
    assert compute_voc07_average_precision(scores, np.array(hits), objects) == pytest.approx(
        expected
    )


@given(seed=st.integers(0, 10**6))
def test_oriented_matching_equals_a_sequential_reference(seed):
    rng = np.random.default_rng(seed)
    truth, polygons = (
        np.array(
            [make_rectangle(x, y, 40, 16, angle) for x, y, angle in rng.uniform(0, 40, (count, 3))]
        )
        for count in (12, 40)
    )
    scores, is_difficult = rng.random(40), rng.random(12) < 0.3
    truth_shapes, matched, expected = shapely.polygons(truth), set(), np.zeros((2, 40), bool)
    for row in np.argsort(-scores):
        shape = shapely.Polygon(polygons[row])
        iou = shapely.area(truth_shapes & shape) / shapely.area(truth_shapes | shape)
        if iou[best := iou.argmax()] > 0.5:
            expected[:, row] = not is_difficult[best] and best not in matched, is_difficult[best]
            matched.add(best)
    actual = match_oriented_truth(polygons, scores, truth, is_difficult)
    np.testing.assert_array_equal(actual, expected)


def test_dota_labels_match_themselves_and_their_envelopes_do_not(data):
    images = load_split(data / "label_formats" / "dota", "val", hold_out=False)
    exact = [
        ScoredBoxes.from_polygons(i.polygons, np.ones(len(i.labels)), i.labels) for i in images
    ]
    for ranking in rank_classes(images, exact, oriented=True).values():
        assert ranking.hits.tolist() == [True] * ranking.object_count
    envelopes = [predictions._replace(corners=None) for predictions in exact]
    ships = rank_classes(images, envelopes, oriented=True)["ship"]
    assert ships.hits.sum() < ships.object_count / 2
