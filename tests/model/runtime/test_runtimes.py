from unittest.mock import Mock, patch

import numpy as np
import pytest
import torch

from hsgdet.model.artifact import ModelFiles
from hsgdet.model.config import ModelConfig
from hsgdet.model.errors import ModelError
from hsgdet.model.network.hsgdet import HSGDet
from hsgdet.model.runtime.factory import open_runtime
from hsgdet.model.runtime.interface import ADAPTER_OUTPUTS, SERVING_OUTPUTS, DeviceError
from hsgdet.model.runtime.stream_executor import CudaStreamExecutor
from hsgdet.service.settings import Settings
from tests.support.doubles import make_image
from tests.support.runtimes import assert_same_outputs, open_test_runtime


@pytest.mark.parametrize(
    ("count", "height", "width"), [(1, 192, 192), (3, 320, 448), (1, 768, 640)]
)
def test_onnx_export_matches_eager_model(files, count, height, width):
    blocks = [(30, 40, 70, 60), (100, 120, 180, 170)]
    batch = np.stack([make_image(width, height, blocks, seed=seed) for seed in range(count)])
    exported, eager = (
        open_test_runtime(files, backend, "cpu").run(batch) for backend in ("onnx", "torch")
    )
    for actual, expected in zip(exported, eager, strict=True):
        assert_same_outputs(actual, expected, 1e-3)


@pytest.mark.parametrize("backend", ["onnx", "torch"])
def test_dense_head_outputs_are_omitted_by_default(files, backend):
    runtime = open_runtime(files, backend, "cpu", Settings().cache_dir)
    [outputs] = runtime.run(make_image(192, 192)[None])
    omitted = [name for name, array in outputs._asdict().items() if array is None]
    assert omitted == ["proposal_boxes", "proposal_scores", *ADAPTER_OUTPUTS]


@pytest.fixture(scope="module")
def dense_and_sparse_images():
    blocks = [(x, y, x + 14, y + 8) for x in range(10, 240, 24) for y in range(10, 240, 24)]
    return np.stack([make_image(blocks=blocks, colour=(255, 255, 255)), make_image()])


def test_query_pruning_is_independent_of_the_batch(files, dense_and_sparse_images):
    exported = open_test_runtime(files, "onnx", "cpu")
    dense, sparse = exported.run(dense_and_sparse_images)
    [unbatched] = exported.run(dense_and_sparse_images[1:])
    assert len(unbatched.boxes) == len(sparse.boxes) < len(dense.boxes)
    assert_same_outputs(sparse, unbatched, 1e-4)


def test_stream_executor_on_cpu_matches_onnx(files, dense_and_sparse_images):
    network = HSGDet.load(files)
    network.prune_queries = False
    executor = CudaStreamExecutor(network, SERVING_OUTPUTS)
    exported = open_test_runtime(files, "onnx", "cpu")
    images = dense_and_sparse_images[:, :192, :192]
    # Half precision on a CPU takes seconds per image with all queries, so drop most masked ones.
    query_count = 2 * max(len(outputs.boxes) for outputs in exported.run(images))
    network.config = files.config.model_copy(update={"queries": query_count})
    # The third run captures a batch size of 4, and the fourth leaves one row unused.
    for rows in ([0, 1, 0], [0, 0, 0, 0], [0, 0, 0, 0], [1, 0, 1]):
        batch = images[rows]
        for actual, expected in zip(executor.run(batch), exported.run(batch), strict=True):
            assert actual.objectness.max() == pytest.approx(expected.objectness.max(), abs=0.03)
            assert len(actual.boxes) == pytest.approx(len(expected.boxes), rel=0.1)
            assert actual.proposal_boxes is None
    assert list(executor.captured_graphs) == [(4, 192, 192, 3)]


def test_clip_encoder_export_matches_eager_model(files, tmp_path):
    torch.manual_seed(0)
    HSGDet(ModelConfig(taxonomy=files.config.taxonomy, encoder="clip")).save(tmp_path)
    batch = make_image(256, 512)[None]
    exported, eager = (
        open_test_runtime(ModelFiles.find(tmp_path), b, "cpu").run(batch)[0]
        for b in ("onnx", "torch")
    )
    np.testing.assert_allclose(
        np.sort(exported.objectness)[-20:], np.sort(eager.objectness)[-20:], rtol=1e-4
    )


@pytest.mark.parametrize("backend", ["onnx", "torch"])
def test_requested_gpu_is_used_or_raises(files, backend):
    if torch.cuda.is_available():
        assert open_test_runtime(files, backend, "cuda").device == "cuda"
    else:
        assert open_test_runtime(files, backend, "auto").device == "cpu"
        with pytest.raises(DeviceError, match="no usable GPU"):
            open_test_runtime(files, backend, "cuda")


def test_unknown_model_error_lists_shipped_models():
    with pytest.raises(ModelError, match="default"):
        ModelFiles.find("no-such-model")


def test_unpruned_network_reads_no_value_on_the_host(files):
    """A CUDA graph cannot capture such a read, and a tensor on the meta device has no values."""
    network = HSGDet.load(files).to("meta")
    network.prune_queries = False
    with patch("torch.autocast"):  # it does not support this device
        outputs = network(torch.zeros(2, 256, 256, 3, dtype=torch.uint8, device="meta"))
    assert {output.shape[:2] for output in outputs} == {(2, files.config.queries)}


@pytest.mark.parametrize(
    ("device", "has_torch_cuda", "expected"),
    [("auto", True, "torch"), ("auto", False, "onnx"), ("cpu", True, "onnx")],
)
def test_default_backend_is_pytorch_only_on_a_gpu(files, device, has_torch_cuda, expected):
    with (
        patch("hsgdet.model.runtime.factory.count_cuda_devices", return_value=1),
        patch("torch.cuda.is_available", return_value=has_torch_cuda),
        patch("hsgdet.model.runtime.factory.OnnxRuntime", return_value=Mock(backend="onnx")),
        patch(
            "hsgdet.model.runtime.torch_runtime.TorchRuntime", return_value=Mock(backend="torch")
        ),
    ):
        assert open_runtime(files, None, device, Settings().cache_dir).backend == expected
