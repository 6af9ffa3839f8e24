"""An adapter's serialised weights. Reading them needs no PyTorch."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load, save

from hsgdet.model.arrays import FloatArray
from hsgdet.model.errors import ModelError

OBJECTNESS_ROW = 4
NON_CLASS_ROW_COUNT = OBJECTNESS_ROW + 1
"""The dense head's output rows before the class logits: the box and the objectness."""
_CLASS_IDS_KEY, _SERVED_FRACTION_KEY = "class_ids", "served_fraction"


@dataclass(frozen=True)
class Adapter:
    """A safetensors file: `AdapterNetwork`'s tensors, and the class id of each output channel.

    Raises ModelError if `data` is not such a file.
    """

    data: bytes = field(repr=False)

    def __post_init__(self) -> None:
        if not self.class_ids or min(self.class_ids) < 1:
            raise ModelError("the adapter's class_ids must be one or more positive integers")
        if not 0 < self.served_fraction <= 1:
            raise ModelError("the adapter's served_fraction must be over 0 and at most 1")

    @cached_property
    def class_ids(self) -> tuple[int, ...]:
        try:
            return tuple(load(self.data)[_CLASS_IDS_KEY].astype(int).ravel().tolist())
        except (SafetensorError, KeyError) as error:
            raise ModelError(f"the adapter's weights cannot be read: {error}") from error

    @cached_property
    def served_fraction(self) -> float:
        """How much of the trained change to the base weights these weights have."""
        return float(load(self.data).get(_SERVED_FRACTION_KEY, np.ones(1)).sum())

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(self.data).hexdigest()

    @classmethod
    def from_tensors(
        cls, tensors: Mapping[str, FloatArray], class_ids: Sequence[int], served_fraction: float = 1
    ) -> "Adapter":
        """Matrices are stored in half precision."""
        stored = {
            name: np.ascontiguousarray(tensor, np.float16 if tensor.ndim > 1 else np.float32)
            for name, tensor in tensors.items()
        }
        stored[_SERVED_FRACTION_KEY] = np.array([served_fraction], np.float32)
        return cls(save(stored | {_CLASS_IDS_KEY: np.array(class_ids, np.int64)}))

    def load_tensors(self) -> dict[str, FloatArray]:
        """Return the network's tensors in single precision."""
        return {
            name: tensor.astype(np.float32)
            for name, tensor in load(self.data).items()
            if name not in (_CLASS_IDS_KEY, _SERVED_FRACTION_KEY)
        }
