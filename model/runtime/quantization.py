"""Rewrite the exported graph's convolutions in int8, which x86-64 runs up to twice as fast.

The rewrite inserts QuantizeLinear and DequantizeLinear pairs, which ONNX Runtime fuses into its
integer kernels. The decoder and the embeddings stay in single precision.
"""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from hsgdet.model.errors import ModelError

ACTIVATIONS = ("Clip", "Relu")
# AVX2 adds two products in 16 bits, so a larger weight could saturate. Depthwise kernels cannot.
_MAX_WEIGHT, _MAX_DEPTHWISE_WEIGHT = 64, 127
_MAX_BIAS = 2**30
_MIN_SCALE = 1e-12


def quantize_file(source: Path, ranges: Mapping[str, tuple[float, float]], target: Path) -> None:
    model = onnx.load(source)
    quantize_graph(model, ranges)
    onnx.save(model, target)


def quantize_graph(model: onnx.ModelProto, ranges: Mapping[str, tuple[float, float]]) -> None:
    """Quantize, in place, each tensor in `ranges` and each convolution between two of them.

    Raises:
        ModelError: the graph lacks a tensor of `ranges`.
    """
    graph = model.graph
    if missing := ranges.keys() - {name for node in graph.node for name in node.output}:
        raise ModelError(
            f"the model's activation ranges name {min(missing)}, which its export lacks; "
            "calibrate them again, or set HSGDET_PRECISION=float32"
        )
    initializers = {initializer.name: initializer for initializer in graph.initializer}
    activated = {n.input[0]: n.output[0] for n in graph.node if n.op_type in ACTIVATIONS}
    parameters = {name: _compute_parameters(*bounds) for name, bounds in ranges.items()}
    nodes = []

    def add_constants(name: str, **arrays: np.ndarray) -> list[str]:
        tensors = [numpy_helper.from_array(a, f"{name}/{key}") for key, a in arrays.items()]
        graph.initializer.extend(tensors)
        return [tensor.name for tensor in tensors]

    for node in graph.node:
        output = node.output[0]
        is_between = {*node.input[:1], activated.get(output, output)} <= ranges.keys()
        if node.op_type == "Conv" and is_between:
            weight, bias = (numpy_helper.to_array(initializers[name]) for name in node.input[1:])
            quantized = _quantize_weights(weight, bias, parameters[node.input[0]][0])
            for index, (values, scale) in enumerate(quantized, 1):
                graph.initializer.remove(initializers[node.input[index]])
                zero = np.zeros(len(scale), values.dtype)
                inputs = add_constants(node.input[index], values=values, scale=scale, zero=zero)
                nodes.append(
                    helper.make_node("DequantizeLinear", inputs, [node.input[index]], axis=0)
                )
        nodes.append(node)
        if output in ranges:
            scale, zero = parameters[output]
            inputs = add_constants(output, scale=scale, zero=zero)
            node.output[0], codes = f"{output}/float", f"{output}/codes"
            nodes.append(helper.make_node("QuantizeLinear", [node.output[0], *inputs], [codes]))
            nodes.append(helper.make_node("DequantizeLinear", [codes, *inputs], [output]))
    rewritten = onnx.GraphProto(node=nodes)
    graph.ClearField("node")
    graph.node.extend(rewritten.node)


def _compute_parameters(minimum: float, maximum: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the scale and the zero point of uint8 codes."""
    scale = max((maximum - minimum) / 255, _MIN_SCALE)
    return np.array(scale, np.float32), np.array(round(-minimum / scale), np.uint8)


def _quantize_weights(
    weight: np.ndarray, bias: np.ndarray, input_scale: np.ndarray
) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return the codes and the per-channel scales of `weight`, and then of `bias`."""
    max_code = _MAX_DEPTHWISE_WEIGHT if weight.shape[1] == 1 else _MAX_WEIGHT
    scale = np.maximum(
        np.abs(weight).max(axis=(1, 2, 3)) / max_code, np.abs(bias) / input_scale / _MAX_BIAS
    ).clip(_MIN_SCALE)
    return [
        (np.rint(weight / scale[:, None, None, None]).astype(np.int8), scale),
        (np.rint(bias / (scale * input_scale)).astype(np.int32), scale * input_scale),
    ]
