"""The interface of an inference runtime."""

from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple, Protocol, TypeVar

import numpy as np

from hsgdet.model.adapter.weights import Adapter
from hsgdet.model.arrays import FloatArray, ImageArray

Device = Literal["auto", "cpu", "cuda"]
Backend = Literal["onnx", "torch"]
Precision = Literal["auto", "float32"]
"""`auto` is half precision on a GPU, and int8 for the later convolutions on an x86-64 CPU."""
ArrayT = TypeVar("ArrayT")
WARM_UP_PIXELS = np.zeros((256, 256, 3), np.uint8)


class DeviceError(RuntimeError):
    """The requested device is unavailable."""


class RawOutputs(NamedTuple):
    """The network's outputs for one input, one row per query."""

    boxes: FloatArray  # (n, 4)
    objectness: FloatArray  # (n,), IoU-aware
    confidence: FloatArray  # (n, nodes), along the path from the root
    embeddings: FloatArray  # (n, 768): the semantic and appearance embeddings
    proposal_boxes: FloatArray | None  # (n, 4), from the dense head
    proposal_scores: FloatArray | None  # (n, classes), from the dense head
    polygons: FloatArray  # (n, 4, 2), the rotated rectangles whose envelopes are `boxes`
    class_scores: FloatArray  # (n, classes), from the decoder
    # An adapter's outputs have their own row count.
    adapter_polygons: FloatArray | None = None  # (m, 4, 2)
    adapter_scores: FloatArray | None = None  # (m,)
    adapter_channels: FloatArray | None = None  # (m,), indices into `Adapter.class_ids`
    adapter_embeddings: FloatArray | None = None  # (m, 768)


ADAPTER_OUTPUTS = tuple(name for name in RawOutputs._fields if name.startswith("adapter_"))
ALL_OUTPUTS = tuple(name for name in RawOutputs._fields if name not in ADAPTER_OUTPUTS)
"""The base network's outputs."""
SERVING_OUTPUTS = tuple(name for name in ALL_OUTPUTS if not name.startswith("proposal_"))
"""Only evaluation reads the dense head's outputs. An output that is not requested is None."""


class Runtime(Protocol):
    backend: Backend
    device: Device
    concurrency: int
    """The number of concurrent batches, one per thread, that gives the best throughput."""

    def run(self, batch: ImageArray) -> list[RawOutputs]:
        """Run on (batch, height, width, 3) uint8."""

    def with_adapter(self, adapter: Adapter) -> "Runtime":
        """Return a runtime that also computes `ADAPTER_OUTPUTS`. It takes seconds to load.

        Raises ModelError if `adapter` does not fit the model.
        """


def select_outputs(outputs: Sequence[ArrayT], names: Sequence[str]) -> dict[str, ArrayT]:
    """Select by name from all of the network's outputs, which are in `RawOutputs` order."""
    return {name: outputs[RawOutputs._fields.index(name)] for name in names}


def get_score_name(name: str) -> str:
    """Return the output that is zero in the pruned rows of output `name`. Those rows are last."""
    return "adapter_scores" if name in ADAPTER_OUTPUTS else "objectness"


def build_raw_outputs(outputs: Mapping[str, Sequence[FloatArray]]) -> list[RawOutputs]:
    """Regroup each output's arrays, one for each image, by image."""
    empty = RawOutputs._make([None] * len(RawOutputs._fields))
    return [
        empty._replace(**dict(zip(outputs, arrays, strict=True)))
        for arrays in zip(*outputs.values(), strict=True)
    ]


def split_batch(outputs: Mapping[str, FloatArray]) -> list[RawOutputs]:
    """Split by image, and remove the pruned rows."""
    row_counts = {name: np.count_nonzero(outputs[get_score_name(name)], axis=1) for name in outputs}
    return build_raw_outputs(
        {
            name: [rows[:count] for rows, count in zip(array, row_counts[name], strict=True)]
            for name, array in outputs.items()
        }
    )
