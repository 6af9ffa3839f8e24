"""Tests that need a CUDA device."""

from unittest.mock import patch

import pytest
import torch

from hsgdet.model.runtime.stream_executor import _RUNS_BEFORE_CAPTURE
from tests.support.doubles import make_image
from tests.support.runtimes import assert_same_outputs, open_test_runtime

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device"),
]


@pytest.mark.parametrize("backend", ["onnx", "torch"])
def test_cuda_outputs_match_cpu_outputs(files, backend):
    batch = make_image(512, 512)[None]
    assert_same_outputs(
        open_test_runtime(files, backend, "cuda").run(batch)[0],
        open_test_runtime(files, "onnx", "cpu").run(batch)[0],
        2e-2,
    )


def test_replayed_cuda_graph_matches_cpu_outputs_on_new_inputs(files):
    runtime = open_test_runtime(files, "torch", "cuda")
    reference = open_test_runtime(files, "onnx", "cpu")
    replay = torch.cuda.CUDAGraph.replay
    with patch.object(torch.cuda.CUDAGraph, "replay", autospec=True, side_effect=replay) as spy:
        for _ in range(_RUNS_BEFORE_CAPTURE):
            runtime.run(make_image(512, 512, [])[None])
        assert spy.call_count == 0
        # The block moves, so a replay that reads a stale input buffer fails.
        for block in [(100, 40, 140, 60), (300, 360, 340, 380)]:
            batch = make_image(512, 512, [block])[None]
            assert_same_outputs(runtime.run(batch)[0], reference.run(batch)[0], 2e-2)
    assert spy.call_count == 2
