"""PyTorch: eager on the CPU, and in half precision with CUDA graphs on a GPU."""

import copy
import threading
from collections.abc import Sequence

import torch

from hsgdet.model.adapter.weights import Adapter
from hsgdet.model.arrays import ImageArray
from hsgdet.model.artifact import ModelFiles
from hsgdet.model.network.adapter import AdaptedDetector, AdapterNetwork
from hsgdet.model.network.hsgdet import HSGDet
from hsgdet.model.runtime.interface import (
    ADAPTER_OUTPUTS,
    SERVING_OUTPUTS,
    Backend,
    Device,
    DeviceError,
    Precision,
    RawOutputs,
    select_outputs,
    split_batch,
)
from hsgdet.model.runtime.stream_executor import CudaStreamExecutor

_GPU_STREAM_COUNT = 2


def resolve_torch_device(requested: Device) -> Device:
    if requested == "cuda" and not torch.cuda.is_available():
        raise DeviceError(
            "CUDA was requested, but PyTorch found no usable GPU; check the NVIDIA driver with "
            "nvidia-smi, or set HSGDET_DEVICE=cpu"
        )
    return "cuda" if requested != "cpu" and torch.cuda.is_available() else "cpu"


class TorchRuntime:
    backend: Backend = "torch"

    def __init__(
        self,
        files: ModelFiles,
        device: Device,
        threads: int | None = None,
        output_names: Sequence[str] = SERVING_OUTPUTS,
        precision: Precision = "float32",
    ) -> None:
        self._output_names = output_names
        self._precision = precision
        if threads:
            torch.set_num_threads(threads)
        self.device = resolve_torch_device(device)
        self.concurrency = _GPU_STREAM_COUNT if self.device == "cuda" else 1
        self._network = HSGDet.load(files)
        self._network.to(self.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self._network.prune_queries = self.device == "cpu"  # a CUDA graph needs fixed shapes
        self._module: torch.nn.Module = self._network
        self._thread_local = threading.local()

    @torch.inference_mode()
    def run(self, batch: ImageArray) -> list[RawOutputs]:
        if self.device == "cpu":
            arrays = [output.numpy() for output in self._module(torch.from_numpy(batch))]
            return split_batch(select_outputs(arrays, self._output_names))
        if not hasattr(self._thread_local, "executor"):
            self._thread_local.executor = CudaStreamExecutor(
                self._module, self._output_names, self._precision
            )
        return self._thread_local.executor.run(batch)

    def with_adapter(self, adapter: Adapter) -> "TorchRuntime":
        adapted = copy.copy(self)
        adapter_network = AdapterNetwork.from_adapter(self._network, adapter)
        adapted._module = AdaptedDetector(self._network, adapter_network)
        adapted._output_names = [*self._output_names, *ADAPTER_OUTPUTS]
        adapted._thread_local = threading.local()
        return adapted
