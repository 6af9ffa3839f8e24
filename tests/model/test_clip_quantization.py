"""The int8 transformer block, as ONNX Runtime runs it."""

import io

import numpy as np
import onnxruntime
import pytest
import torch
from open_clip.transformer import ResidualAttentionBlock

from hsgdet.model.clip.quantization import Int8Block


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("outlier_gain", [1, 1000])
def test_exported_block_matches_float_block_beside_an_outlier_token(outlier_gain):
    torch.manual_seed(0)
    block = ResidualAttentionBlock(64, 4).eval().requires_grad_(False)
    block.ln_2 = torch.nn.Identity()  # so that the outlier reaches the matrix products
    tokens = torch.randn(2, 9, 64)
    tokens[:, 0] *= outlier_gain
    graph = io.BytesIO()
    torch.onnx.export(Int8Block(block), (tokens,), graph, input_names=["tokens"], dynamo=False)
    session = onnxruntime.InferenceSession(graph.getvalue(), providers=["CPUExecutionProvider"])
    [actual] = session.run(None, {"tokens": tokens.numpy()})
    expected = block(tokens).numpy()
    errors = np.linalg.norm(actual - expected, axis=-1)
    assert (errors < 0.05 * np.linalg.norm(expected - tokens.numpy(), axis=-1)).all()
