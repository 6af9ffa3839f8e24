import shutil
from dataclasses import replace
from unittest.mock import Mock, patch

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

from hsgdet.model.boxes import compute_pairwise_iou
from hsgdet.model.errors import ModelError
from hsgdet.model.imagery.decoding import decode_image
from hsgdet.model.network.adapter import AdapterNetwork
from hsgdet.model.network.hsgdet import HSGDet
from hsgdet.model.runtime.activation_ranges import ActivationRanges
from hsgdet.model.runtime.export_cache import open_onnx_export
from hsgdet.model.runtime.interface import SERVING_OUTPUTS
from hsgdet.model.runtime.quantization import quantize_graph
from hsgdet.service.inference.loading import load_runtime
from hsgdet.service.settings import Settings


@pytest.fixture(scope="module")
def batch(data):
    return np.ascontiguousarray(decode_image(data / "fair1m/images/1040.jpg")[None, :256, 320:576])


@pytest.fixture(scope="module")
def int8_runtime(files):
    return load_runtime(Settings(device="cpu", threads=2), files)


@pytest.fixture
def exported_model(files):
    with open_onnx_export(files, Settings().cache_dir) as export:
        return onnx.load(export)


def test_shipped_ranges_fuse_into_integer_convolutions(files, exported_model, tmp_path):
    quantize_graph(exported_model, ActivationRanges.load(files).ranges)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(tmp_path / "optimized.onnx")
    onnxruntime.InferenceSession(
        exported_model.SerializeToString(), options, ["CPUExecutionProvider"]
    )
    operators = [node.op_type for node in onnx.load(options.optimized_model_filepath).graph.node]
    assert operators.count("QLinearConv") == 27  # from the encoder's stride 32 to the towers


def test_int8_is_close_to_single_precision(files, batch, int8_runtime):
    [actual] = int8_runtime.run(batch)
    [expected] = load_runtime(Settings(device="cpu", precision="float32"), files).run(batch)
    rows = np.flatnonzero(expected.objectness > 0.4)
    ious = compute_pairwise_iou(expected.boxes[rows], actual.boxes)
    matches = ious.argmax(axis=1)
    errors = np.abs(actual.objectness[matches] - expected.objectness[rows])
    cosines = (actual.embeddings[matches] * expected.embeddings[rows]).sum(axis=1) / 2
    assert len(rows) >= 10 and np.median(ious.max(axis=1)) > 0.95
    assert 0 < np.median(errors) < 0.02 and np.median(cosines) > 0.99


def test_int8_adapter_is_close_to_the_base_networks_objectness(files, batch, int8_runtime):
    """An untrained adapter is a copy of the base network, with objectness as its class."""
    network = HSGDet.load(files)
    adapted = int8_runtime.with_adapter(AdapterNetwork.from_base(network, 1).to_adapter([100]))
    [actual], [base] = adapted.run(batch), int8_runtime.run(batch)
    with torch.no_grad():
        logits = network.compute_outputs(torch.from_numpy(batch), 1).dense.logits
    expected = logits[..., 0].max().sigmoid().item()
    assert actual.adapter_scores.max() == pytest.approx(expected, abs=0.04)
    np.testing.assert_array_equal(actual.class_scores, base.class_scores)


def test_outputs_do_not_depend_on_the_load(batch, int8_runtime):
    """A run uses one thread or all, depending on how many others are in progress."""
    spies = [Mock(wraps=session) for session in int8_runtime._sessions]
    with patch.object(int8_runtime, "_sessions", spies):
        [alone] = int8_runtime.run(batch)
        with patch.object(int8_runtime, "_active_runs", [None]):
            [under_load] = int8_runtime.run(batch)
    assert [spy.run.call_count for spy in spies] == [1, 1]
    for name in SERVING_OUTPUTS:
        np.testing.assert_allclose(getattr(under_load, name), getattr(alone, name), 1e-5, 1e-6)


def test_ranges_of_other_weights_are_ignored(files, tmp_path):
    copied = replace(files, directory=shutil.copytree(files.directory, tmp_path / "model"))
    ranges = ActivationRanges.load(copied)
    ranges.model_copy(update={"fingerprint": "other"}).save(copied)
    assert ActivationRanges.load(copied) is None


def test_range_of_a_missing_tensor_is_refused(exported_model):
    with pytest.raises(ModelError, match="HSGDET_PRECISION=float32"):
        quantize_graph(exported_model, {"missing": (0, 1)})
