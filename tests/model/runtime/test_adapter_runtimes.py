import numpy as np
import pytest
import torch

from hsgdet.model.adapter.weights import Adapter
from hsgdet.model.errors import ModelError
from hsgdet.model.network.adapter import AdapterNetwork
from hsgdet.model.network.hsgdet import HSGDet
from hsgdet.model.runtime.interface import ADAPTER_OUTPUTS, ALL_OUTPUTS
from tests.support.doubles import make_image
from tests.support.runtimes import open_test_runtime

BLOCKS = [(30, 40, 70, 60), (100, 120, 180, 170)]


@pytest.fixture(scope="module")
def runtimes(files):
    return [open_test_runtime(files, backend, "cpu") for backend in ("onnx", "torch")]


@pytest.fixture(scope="module")
def network(files):
    return HSGDet.load(files)


def build_adapter(network, class_count):
    """Each class repeats the base network's objectness, and the last has the highest logit."""
    adapter_network = AdapterNetwork.from_base(network, class_count)
    adapter_network.dense_head.predict.bias.data[5:-1] -= 1
    return adapter_network.to_adapter(range(100, 100 + class_count))


@pytest.mark.parametrize("class_count", [1, 50])
def test_adapter_adds_the_same_rows_in_both_runtimes_and_changes_no_base_output(
    runtimes, network, class_count
):
    batch = np.stack([make_image(320, 256, BLOCKS, seed=seed) for seed in range(2)])
    adapter = build_adapter(network, class_count)
    exported, eager = (runtime.with_adapter(adapter).run(batch) for runtime in runtimes)
    with torch.no_grad():
        logits = network.compute_outputs(torch.from_numpy(batch), 1).dense.logits
    for index, base in enumerate(runtimes[0].run(batch)):
        for name in ALL_OUTPUTS:
            np.testing.assert_array_equal(getattr(exported[index], name), getattr(base, name))
        for name in ADAPTER_OUTPUTS:
            actual, expected = (getattr(outputs[index], name)[:2] for outputs in (exported, eager))
            np.testing.assert_allclose(actual, expected, atol=0.01, err_msg=name)
        top_score = logits[index, :, 0].max().sigmoid().item()
        assert exported[index].adapter_scores[0] == pytest.approx(top_score, abs=0.01)
        assert set(exported[index].adapter_channels) == {class_count - 1}


def test_adapter_with_other_shapes_is_refused(runtimes, network):
    adapter = Adapter.from_tensors(build_adapter(network, 2).load_tensors(), [1, 2, 3])
    for runtime in runtimes:
        with pytest.raises(ModelError, match="do not match"):
            runtime.with_adapter(adapter)


def test_file_that_is_not_an_adapter_is_refused():
    with pytest.raises(ModelError, match="cannot be read"):
        Adapter(b"not safetensors")
