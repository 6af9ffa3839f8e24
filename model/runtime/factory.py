"""Open a runtime for a model, backend and device."""

import logging
from collections.abc import Sequence
from pathlib import Path

from hsgdet.model.artifact import ModelFiles
from hsgdet.model.runtime.devices import count_cuda_devices
from hsgdet.model.runtime.interface import SERVING_OUTPUTS, Backend, Device, Precision, Runtime
from hsgdet.model.runtime.onnx_runtime import OnnxRuntime

log = logging.getLogger(__name__)


def open_runtime(
    files: ModelFiles,
    backend: Backend | None,
    device: Device,
    cache: Path,
    threads: int | None = None,
    output_names: Sequence[str] = SERVING_OUTPUTS,
    precision: Precision = "float32",
) -> Runtime:
    """With no `backend`, use PyTorch on a GPU that it supports, and otherwise ONNX Runtime.

    Raises:
        DeviceError: `device` is "cuda" and no GPU is usable.
    """
    runtime: Runtime
    if backend == "torch" or (backend is None and _can_use_torch_cuda(device)):
        from hsgdet.model.runtime.torch_runtime import TorchRuntime  # lazy: PyTorch is large

        runtime = TorchRuntime(files, device, threads, output_names, precision)
    else:
        runtime = OnnxRuntime(files, device, cache, threads, output_names, precision)
    log.info("model %s runs on %s through %s", files.model_id, runtime.device, runtime.backend)
    return runtime


def _can_use_torch_cuda(device: Device) -> bool:
    """A CPU build of PyTorch, as on Windows, cannot use a GPU that the driver reports."""
    if device == "cpu" or not count_cuda_devices():
        return False
    import torch

    return torch.cuda.is_available()
