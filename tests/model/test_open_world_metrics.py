"""Each test derives its expected values."""

from pathlib import Path

import numpy as np
import pytest

from hsgdet.model import open_world_metrics
from hsgdet.model.attributes import compute_attribute_scores, compute_hauf_scores, select_attributes
from hsgdet.model.boxes import as_boxes
from hsgdet.model.data.images import Label, LabelledImage
from hsgdet.model.embeddings import l2_normalize
from hsgdet.model.metrics import ScoredBoxes, compute_class_average_precisions

HIDDEN = ["ship", "harbor"]


def make_box(index):
    return (20 * index, 0, 20 * index + 10, 10)


def make_labelled_image(*names):
    labels = [Label(name.strip("?"), make_box(i), "?" in name) for i, name in enumerate(names)]
    return LabelledImage.from_labels(Path(), labels, ["car", "tank", *HIDDEN])


def make_ranked_boxes(label, *indices):
    """Scores fall from 0.9 by 0.1."""
    scores = 0.9 - 0.1 * np.arange(len(indices))
    return ScoredBoxes(as_boxes([make_box(p) for p in indices]), scores, [label] * len(indices))


def test_unknown_recall_respects_the_box_budget():
    images, predictions = (
        [make_labelled_image("ship", "harbor", "ship", "car")],
        [make_ranked_boxes("unknown", 3, 0, 9, 1)],
    )
    recalls = [
        open_world_metrics.compute_unknown_recall(images, predictions, HIDDEN, count)
        for count in (1, 2, 4)
    ]
    assert recalls == pytest.approx([0, 1 / 3, 2 / 3])
    # Hits at ranks 2 and 4, of three objects.
    assert open_world_metrics.compute_unknown_precision(
        images, predictions, HIDDEN
    ) == pytest.approx((1 / 2 + 2 / 4) / 3)


def test_tile_recall_has_a_budget_for_each_cell_by_box_centre():
    # The second box starts in the first cell, and has its centre in the next.
    truth = [(0, 0, 10, 10), (1020, 0, 1030, 10), (0, 1030, 10, 1040)]
    scene = LabelledImage.from_labels(Path(), [Label("ship", corners) for corners in truth], HIDDEN)
    boxes, scores = as_boxes([make_box(5)] * 100 + truth), np.linspace(0.9, 0.1, 103)
    predictions = ScoredBoxes(boxes, scores, ["unknown"] * 103)
    assert open_world_metrics.compute_tile_recall([scene], [predictions], HIDDEN) == pytest.approx(
        2 / 3
    )


def test_wilderness_impact_is_measured_at_recall_80_per_class():
    images = [
        make_labelled_image(*["car"] * 5, "ship", "ship"),
        make_labelled_image("tank", "tank", "harbor"),
    ]
    # Cars reach 4 of 5 at rank 6, past one ship and one background box. Tanks never reach 0.8,
    # so both of their detections count, and one is on the harbor.
    predictions = [
        make_ranked_boxes("car", 0, 5, 1, 9, 2, 3, 6, 4),
        make_ranked_boxes("tank", 0, 2),
    ]
    assert open_world_metrics.compute_wilderness_impact(
        images, predictions, HIDDEN
    ) == pytest.approx(2 / 8)
    assert open_world_metrics.count_open_set_errors(images, predictions, HIDDEN, 0) == 3
    assert open_world_metrics.count_open_set_errors(images, predictions, HIDDEN, 0.35) == 2


def test_difficult_objects_are_ignored():
    assert compute_class_average_precisions(
        [make_labelled_image("car?", "car", "car?")], [make_ranked_boxes("car", 0, 1)]
    ) == {"car": 1}


def test_text_alignment_reports_centred_raw_and_constant_scores():
    texts, mean = {"a": np.array([0.8, 0.6, 0]), "b": np.array([0.8, -0.6, 0])}, np.eye(3)[0] * 0.8
    # One object points at its word and one across it: raw, they are (.8, .6, 0) and (.8, 0, .6).
    embeddings = {"a": np.eye(3)[[1]], "b": np.eye(3)[[2]]}
    assert open_world_metrics.compute_text_alignment(embeddings, texts, mean) == pytest.approx(
        {"centred": 0.5, "raw": (1 + 0.64) / 2, "constant": 0.8}
    )


def test_coherence_excludes_self_similarity():
    embeddings = {"a": np.array([[1, 0], [0.6, 0.8]]), "b": np.array([[0, 1], [0, 1]])}
    assert open_world_metrics.compute_semantic_coherence(embeddings) == pytest.approx(
        {"within": (0.6 + 1) / 2, "between": (0 + 0.8) / 2}
    )


def test_hauf_combines_attribute_scores_and_uncertainty():
    embedding, attributes = np.eye(2)[:1], np.array([[0.2, 0.98]])
    [[similarities]] = compute_attribute_scores(embedding, attributes)
    # Two classes at one half: the entropy is ln 2, and half is left for the unknown.
    assert compute_hauf_scores(embedding, attributes, np.full((1, 2), 0.5)) == pytest.approx(
        [(similarities + np.log(2)) / 2 * 0.5]
    )
    assert compute_hauf_scores(embedding, attributes, np.array([[1.0, 0]])) == pytest.approx(
        [0], abs=1e-5
    )


def test_vsas_skips_class_specific_and_redundant_attributes(monkeypatch):
    monkeypatch.setattr("hsgdet.model.attributes._ATTRIBUTES_PER_CLASS", 2)
    attributes = np.eye(4)[[0, 1, 1, 2]]
    others = l2_normalize(np.random.default_rng(0).normal(0, 0.1, (400, 4)) + np.eye(4)[3])
    assert select_attributes(attributes, [l2_normalize(others + 0.3 * attributes[0])], others) == [
        1,
        3,
    ]
