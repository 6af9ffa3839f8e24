"""Put an adapter's weights in the exported graph, so that a new adapter needs no export."""

from pathlib import Path

import onnx

from hsgdet.model.adapter.weights import NON_CLASS_ROW_COUNT, Adapter
from hsgdet.model.errors import ModelError
from hsgdet.model.runtime.activation_ranges import ActivationRanges
from hsgdet.model.runtime.quantization import quantize_graph

_PREFIX = "adapter."
_RANGE_FACTOR = 1.25  # fine-tuning can raise an activation over the calibrated maximum
_CLASS_ROW_TENSORS = ("dense_head.predict.weight", "dense_head.predict.bias")


def build_adapted_graph(export: Path, adapter: Adapter, ranges: ActivationRanges | None) -> bytes:
    """With `ranges`, the adapter is quantized too, within the base network's widened ranges.

    Raises:
        ModelError: `adapter` does not fit the placeholder in `export`.
    """
    model = onnx.load(export)
    _insert_adapter(model, adapter)
    if ranges:
        adapter_ranges = {
            f"/adapter{name}": (_RANGE_FACTOR * minimum, _RANGE_FACTOR * maximum)
            for name, (minimum, maximum) in ranges.ranges.items()
            if not name.startswith("/encoder/")
        }
        quantize_graph(model, ranges.ranges | adapter_ranges)
    return model.SerializeToString()


def _insert_adapter(model: onnx.ModelProto, adapter: Adapter) -> None:
    tensors = adapter.load_tensors()
    placeholders = {
        initializer.name.removeprefix(_PREFIX): initializer
        for initializer in model.graph.initializer
        if initializer.name.startswith(_PREFIX)
    }
    shapes = {name: list(initializer.dims) for name, initializer in placeholders.items()}
    for name in _CLASS_ROW_TENSORS:
        shapes[name][0] = NON_CLASS_ROW_COUNT + len(adapter.class_ids)
    if shapes != {name: list(tensor.shape) for name, tensor in tensors.items()}:
        raise ModelError("the adapter's keys or shapes do not match the model")
    for name, initializer in placeholders.items():
        initializer.CopyFrom(onnx.numpy_helper.from_array(tensors[name], initializer.name))
