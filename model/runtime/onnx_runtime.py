"""ONNX Runtime, on CPU or CUDA."""

import copy
import ctypes.util
import functools
import platform
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import onnxruntime

from hsgdet.model.adapter.weights import Adapter
from hsgdet.model.arrays import ImageArray
from hsgdet.model.artifact import ModelFiles
from hsgdet.model.runtime.activation_ranges import ActivationRanges
from hsgdet.model.runtime.devices import count_cpu_cores
from hsgdet.model.runtime.export_cache import open_onnx_export
from hsgdet.model.runtime.interface import (
    ADAPTER_OUTPUTS,
    SERVING_OUTPUTS,
    Backend,
    Device,
    DeviceError,
    Precision,
    RawOutputs,
    split_batch,
)

_CUDA = "CUDAExecutionProvider"
# The default benchmarks every algorithm at each new shape, which stalls for seconds.
_CUDA_OPTIONS = {"cudnn_conv_algo_search": "HEURISTIC"}
_MAX_CPU_BATCH_ELEMENTS = 768 * 768 * 3
_MAX_CPU_STREAMS = 4  # each holds the activations of a slice
_INT8_MACHINES = ("x86_64", "AMD64")


class OnnxRuntime:
    """On 2 to `_MAX_CPU_STREAMS` cores, each core runs its own slice once all have work.

    That needs no synchronization inside operators. A slice that leaves cores idle uses them all.
    """

    backend: Backend = "onnx"

    def __init__(
        self,
        files: ModelFiles,
        device: Device,
        cache: Path,
        threads: int | None = None,
        output_names: Sequence[str] = SERVING_OUTPUTS,
        precision: Precision = "float32",
    ) -> None:
        self._files = files
        self._cache = cache
        self._output_names = list(output_names)
        self._providers = select_providers(device)
        self._active_runs: list[None] = []  # `append` and `pop` need no lock
        self._thread_counts = [threads or 0]
        self._ranges = None
        self.concurrency = 2
        if _CUDA not in self._providers:
            core_count = threads or count_cpu_cores()
            self.concurrency = core_count if core_count <= _MAX_CPU_STREAMS else 1
            if self.concurrency > 1:
                self._thread_counts = [core_count, 1]
            if precision == "auto" and platform.machine() in _INT8_MACHINES:
                self._ranges = ActivationRanges.load(files)
        self._sessions = self._create_sessions()
        # A provider that fails to load only logs a warning, so check the active providers.
        self._providers = self._sessions[0].get_providers()
        self.device: Device = "cuda" if _CUDA in self._providers else "cpu"
        if device == "cuda" and self.device != "cuda":
            raise DeviceError(
                "CUDA was requested, but ONNX Runtime found no usable GPU; check the NVIDIA "
                "driver with nvidia-smi, or set HSGDET_DEVICE=cpu"
            )

    def run(self, batch: ImageArray) -> list[RawOutputs]:
        # On a CPU, batching speeds up only small slices, and memory grows with the largest batch.
        batch_size = (
            len(batch) if self.device == "cuda" else _MAX_CPU_BATCH_ELEMENTS // batch[0].size or 1
        )
        sub_batches = (
            batch[start : start + batch_size] for start in range(0, len(batch), batch_size)
        )
        return [outputs for pixels in sub_batches for outputs in self._run_session(pixels)]

    def with_adapter(self, adapter: Adapter) -> "OnnxRuntime":
        adapted = copy.copy(self)
        adapted._sessions = self._create_sessions(adapter)
        adapted._output_names = [*self._output_names, *ADAPTER_OUTPUTS]
        return adapted

    def _create_sessions(
        self, adapter: Adapter | None = None
    ) -> list[onnxruntime.InferenceSession]:
        graph = self._load_graph(adapter)
        providers = [(name, _CUDA_OPTIONS if name == _CUDA else {}) for name in self._providers]
        create_session = functools.partial(onnxruntime.InferenceSession, graph, providers=providers)
        options = list(map(_build_session_options, self._thread_counts))
        with ThreadPoolExecutor() as executor:  # each optimizes the graph for half a second
            return list(executor.map(create_session, options))

    def _load_graph(self, adapter: Adapter | None) -> bytes:
        if adapter is None:
            with open_onnx_export(self._files, self._cache, "base", self._ranges) as export:
                return export.read_bytes()
        from hsgdet.model.runtime.adapter_graph import build_adapted_graph  # lazy: imports `onnx`

        with open_onnx_export(self._files, self._cache, "adapted") as export:
            return build_adapted_graph(export, adapter, self._ranges)

    def _run_session(self, batch: ImageArray) -> list[RawOutputs]:
        self._active_runs.append(None)
        try:
            session = self._sessions[-1 if len(self._active_runs) >= self.concurrency else 0]
            arrays = session.run(self._output_names, {"pixels": batch})
        finally:
            self._active_runs.pop()
        return split_batch(dict(zip(self._output_names, arrays, strict=True)))


def _build_session_options(thread_count: int) -> onnxruntime.SessionOptions:
    _register_shared_arena()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = thread_count
    # Slice shapes vary, and a memory pattern would be cached for each shape.
    options.enable_mem_pattern = False
    # Threads that spin between runs would compete with image decoding for CPU.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    options.add_session_config_entry("session.use_env_allocators", "1")
    return options


@functools.cache
def _register_shared_arena() -> None:
    """Otherwise each session, and so each adapter, would keep its own peak of activations."""
    memory = onnxruntime.OrtMemoryInfo(
        "Cpu", onnxruntime.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, onnxruntime.OrtMemType.DEFAULT
    )
    onnxruntime.create_and_register_allocator(memory, onnxruntime.OrtArenaCfg({}))


def select_providers(device: Device) -> list[str]:
    """Return the execution providers to request for `device`, by descending priority."""
    if device == "cpu" or not _has_cuda_driver():
        return ["CPUExecutionProvider"]
    onnxruntime.preload_dlls()
    return [_CUDA, "CPUExecutionProvider"]


def _has_cuda_driver() -> bool:
    driver = ctypes.util.find_library("nvcuda" if sys.platform == "win32" else "cuda")
    return driver is not None and _CUDA in onnxruntime.get_available_providers()
