import numpy as np
import pytest

from hsgdet.graph_store.vocabulary.box_fit import fit_box_sizes


def compute_fitted_size(examples, predicted_size):
    return predicted_size * fit_box_sizes(examples).compute_scale_factor(
        np.array([0, 0, predicted_size, predicted_size])
    )


def test_fit_without_examples_is_identity():
    assert fit_box_sizes([]).compute_scale_factor(np.array([1, 2, 30, 40])) == 1


def test_uniform_class_rescales_partial_boxes_to_mean_size():
    examples = [(60, 30), (62, 55), (58, 25), (61, 40), (60, 60)]
    assert [
        compute_fitted_size(examples, predicted_size) for predicted_size in (28, 58)
    ] == pytest.approx([60, 60], rel=0.1)


def test_varied_class_keeps_accurate_predicted_sizes():
    examples = [(size, size) for size in (20, 40, 80, 160, 320)]
    assert [
        compute_fitted_size(examples, predicted_size) for predicted_size in (30, 200)
    ] == pytest.approx([30, 200], rel=0.05)


def test_sizes_are_in_metres_where_the_resolution_is_known():
    fit = fit_box_sizes(
        [(60, 30), (62, 55), (29, 13), (30, 20), (60, 60)], [0.3, 0.3, 0.6, 0.6, 0.3]
    )
    for gsd, predicted_size in ((0.15, 70), (0.3, 35), (1.2, 10)):
        box = np.array([0, 0, predicted_size, predicted_size])
        metres = predicted_size * fit.compute_scale_factor(box, gsd) * gsd
        assert metres == pytest.approx(18, rel=0.1)
