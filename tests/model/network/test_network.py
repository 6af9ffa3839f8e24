import numpy as np
import pytest
import torch

from hsgdet.model.artifact import ModelFiles
from hsgdet.model.config import ModelConfig
from hsgdet.model.network.geometry import average_in_boxes, sample_points
from hsgdet.model.network.graph import SemanticGraph
from hsgdet.model.network.hsgdet import HSGDet
from hsgdet.model.postprocess import decode_predictions
from hsgdet.model.runtime.interface import RawOutputs
from hsgdet.model.taxonomy import Taxonomy
from tests.support.doubles import make_image

TAXONOMY = Taxonomy(("object", "craft", "airplane", "ship", "bridge"), (None, 0, 1, 1, 0))


def test_confidence_is_the_product_of_sibling_softmaxes():
    graph = SemanticGraph(TAXONOMY, 8, 2)
    # Under the root: craft 6, bridge 3, other 1. Under craft: airplane 2, ship 1, other 1.
    logits = torch.tensor([5.0, 6, 2, 1, 3, 1, 1]).log()
    expected = [1, 0.6, 0.3, 0.15, 0.3, 0.1, 0.15]
    assert graph.compute_log_confidence(logits).exp().tolist() == pytest.approx(expected, abs=1e-6)
    masked = torch.tensor([False, False, True, False, False])
    expected = [1, 0.6, 0, 0.3, 0.3, 0.1, 0.3]
    assert graph.compute_log_confidence(logits, masked).exp().tolist() == pytest.approx(
        expected, abs=1e-6
    )


def test_only_the_top_k_unmasked_nodes_refine_a_query():
    graph = SemanticGraph(TAXONOMY, 8, top_k=1).requires_grad_(False)
    graph.text.normal_()
    graph.keys.copy_(torch.eye(5, 8))
    query = torch.tensor([0, 0, 2, 1, 0, 0, 0, 0.0])
    texts = graph.from_text(graph.text)
    torch.testing.assert_close(graph.compute_query_update(query, None), texts[2])
    torch.testing.assert_close(graph.compute_query_update(query, torch.arange(5) == 2), texts[3])


def test_query_under_threshold_is_unknown_with_its_confident_ancestor():
    confidence = np.array([[1, 0.9, 0.41, 0.3, 0], [1, 0.9, 0.39, 0.3, 0], [1, 0.3, 0.1, 0.1, 0.2]])
    boxes, scores = np.zeros((3, 4)), 0.5 * confidence[:, TAXONOMY.leaves]
    predictions = decode_predictions(
        RawOutputs(
            boxes, np.full(3, 0.5), confidence, None, None, None, np.zeros((3, 4, 2)), scores
        ),
        TAXONOMY,
    )
    assert predictions.is_known.tolist() == [True, False, False]
    assert [TAXONOMY.names[node] for node in predictions.nodes] == ["airplane", "craft", "object"]
    assert predictions.scores == pytest.approx([0.5 * 0.41, 0.5 * 0.61, 0.5 * 0.8])


def test_feature_sampling_is_aligned_with_pixel_coordinates():
    features = torch.arange(8.0).view(1, 1, 2, 4)
    assert sample_points(features, torch.tensor([[[[20.0, 12]]]]), 8).item() == pytest.approx(6)
    box = torch.tensor([[[8.0, 0, 24, 8]]])
    assert average_in_boxes(features, box, 8).item() == pytest.approx(1.5, abs=1e-4)


@torch.no_grad()
def test_given_box_does_not_affect_other_queries(files):
    network, pixels = HSGDet.load(files), torch.from_numpy(make_image())[None]
    baseline = network.compute_outputs(pixels, 50)
    with_given_box = network.compute_outputs(pixels, 50, torch.tensor([[[100.0, 40, 140, 60]]]))
    torch.testing.assert_close(
        with_given_box.confidence[:, :50], baseline.confidence, atol=1e-4, rtol=0
    )


def test_clip_encoder_is_frozen_and_not_saved(tmp_path):
    network = HSGDet(ModelConfig(taxonomy=TAXONOMY, encoder="clip")).eval()
    pixels = torch.from_numpy(make_image(512, 256))[None]
    network.compute_outputs(pixels, 20).features[0][..., 0].sum().backward()
    assert all(p.grad is None for p in network.encoder.clip.parameters())
    assert network.encoder.fine[0][0][0].weight.grad.abs().sum() > 0
    network.save(tmp_path)
    assert ModelFiles.find(tmp_path).weights_path.stat().st_size < 12e6


def test_shipped_model_is_under_28_mb_and_has_no_turbine_class(files):
    assert files.weights_path.stat().st_size < 28e6
    assert "wind turbine" not in files.config.taxonomy.names
