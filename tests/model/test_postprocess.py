import numpy as np
import pytest

from hsgdet.model.boxes import polygons_to_boxes
from hsgdet.model.polygons import scale_polygons
from hsgdet.model.postprocess import decode_predictions
from hsgdet.model.runtime.interface import RawOutputs
from hsgdet.model.taxonomy import Taxonomy
from hsgdet.model.thresholds import Thresholds
from tests.support.doubles import make_rectangle

TAXONOMY = Taxonomy(("object", "ship", "vehicle"), (None, 0, 0))


def make_outputs(polygons, objectness, confidence, class_scores):
    polygons, class_scores = np.array(polygons), np.array(class_scores)
    boxes, embeddings = polygons_to_boxes(polygons), np.zeros((len(polygons), 1))
    return RawOutputs(
        boxes, np.array(objectness), np.array(confidence), embeddings, boxes, class_scores,
        polygons, class_scores,
    )  # fmt: skip


def test_known_status_compares_class_score_with_unknown_score():
    polygons = [make_rectangle(x, 50, 40, 10, 30) for x in (50, 150)]
    confidence = [[1, 0.5, 0.3], [1, 0.25, 0.1]]
    predictions = decode_predictions(
        make_outputs(polygons, [0.8] * 2, confidence, [[0.2, 0.7], [0.2, 0.39]]), TAXONOMY
    )
    assert (predictions.is_known.tolist(), predictions.nodes.tolist()) == ([True, False], [2, 0])
    assert predictions.scores == pytest.approx([0.7, 0.8 * 0.75])
    np.testing.assert_array_equal(predictions.polygons[0], polygons[0])


@pytest.mark.parametrize("first_corner", range(4))
def test_box_voting_is_invariant_to_corner_order_and_keeps_the_angle(first_corner):
    larger = np.roll(make_rectangle(50, 50, 60, 10, 45), first_corner, axis=0)
    adjacent = make_rectangle(58, 58, 60, 10, 45)  # its envelope overlaps, and it must not vote
    polygons = [make_rectangle(50, 50, 40, 10, 45), larger, adjacent]
    outputs = make_outputs(polygons, [0.8, 0.4, 0.4], [[1, 0, 0]] * 3, [[0, 0]] * 3)
    length = np.average([40, 60], weights=[0.8**2 * 400, 0.4**2 * 600])
    expected = np.array([make_rectangle(50, 50, length, 10, 45), larger, adjacent])
    predictions = decode_predictions(outputs, TAXONOMY)
    np.testing.assert_allclose(
        predictions.polygons, scale_polygons(expected, Thresholds().unknown_growth), atol=1e-3
    )
