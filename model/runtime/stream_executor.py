"""A per-thread CUDA stream, with CUDA graphs and static buffers for recurring input shapes."""

import threading
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch
from cachetools import LRUCache
from torch import Tensor, nn

from hsgdet.model.arrays import ImageArray
from hsgdet.model.runtime.interface import (
    Precision,
    RawOutputs,
    build_raw_outputs,
    get_score_name,
    select_outputs,
)

# Batch sizes round up to a power of two. A tile's two slices at up to 16 a batch make 10 shapes.
_MAX_CAPTURED_SHAPES = 32
_MAX_COUNTED_SHAPES = 256
_RUNS_BEFORE_CAPTURE = 2
_CAPTURE_LOCK = threading.Lock()  # PyTorch allows one capture at a time
_Forward = Callable[[Tensor], Mapping[str, Tensor]]


class CudaStreamExecutor:
    """Overlaps copies with other executors' compute. On a CPU it runs the same steps eagerly."""

    def __init__(
        self, network: nn.Module, output_names: Sequence[str], precision: Precision = "auto"
    ) -> None:
        self._device = device = next(network.parameters()).device
        self._streams = torch.get_device_module(device)
        self._stream = self._streams.Stream()
        self._stream.wait_stream(self._streams.current_stream())  # the weights' upload
        self._run_counts = LRUCache[tuple[int, ...], int](_MAX_COUNTED_SHAPES)
        self.captured_graphs = LRUCache[tuple[int, ...], _CapturedGraph](_MAX_CAPTURED_SHAPES)
        self._last_graph: _CapturedGraph | None = None

        def forward(pixels: Tensor) -> Mapping[str, Tensor]:
            is_half = precision != "float32"
            with torch.autocast(device.type, torch.float16, is_half, cache_enabled=False):
                return select_outputs(network(pixels), output_names)

        self._forward = forward

    @torch.inference_mode()
    def run(self, batch: ImageArray) -> list[RawOutputs]:
        shape = (1 << (len(batch) - 1).bit_length(), *batch.shape[1:])
        self._run_counts[shape] = run_count = self._run_counts.get(shape, 0) + 1
        with self._streams.stream(self._stream):
            if run_count > _RUNS_BEFORE_CAPTURE and shape not in self.captured_graphs:
                self._last_graph = _CapturedGraph(
                    self._forward, shape, self._device, self._last_graph
                )
                self.captured_graphs[shape], self._run_counts[shape] = self._last_graph, 0
            if shape in self.captured_graphs:
                outputs = self.captured_graphs[shape].run(batch)
            else:
                outputs = self._forward(torch.from_numpy(batch).to(self._device))
            return self._copy_kept_rows(outputs, len(batch))

    def _copy_kept_rows(self, outputs: Mapping[str, Tensor], image_count: int) -> list[RawOutputs]:
        """Gather the unpruned rows on the device, and copy only those to the host."""
        indices = {
            name: outputs[name][:image_count].nonzero(as_tuple=True)
            for name in set(map(get_score_name, outputs))
        }
        copies = {
            name: tensor[indices[get_score_name(name)]].float().to("cpu", non_blocking=True)
            for name, tensor in outputs.items()
        }
        if self._device.type == "cuda":
            self._stream.synchronize()
        boundaries = {
            name: image_indices.cpu().numpy().searchsorted(np.arange(1, image_count))
            for name, (image_indices, _) in indices.items()
        }
        return build_raw_outputs(
            {
                name: np.split(tensor.numpy(), boundaries[get_score_name(name)])
                for name, tensor in copies.items()
            }
        )


class _CapturedGraph:
    """Pinned and device buffers, bound to a CUDA graph of the whole network.

    It shares the memory pool of `sibling`, so its outputs are valid only until any graph of the
    same executor is replayed.
    """

    def __init__(
        self,
        forward: _Forward,
        shape: tuple[int, ...],
        device: torch.device,
        sibling: "_CapturedGraph | None",
    ) -> None:
        self._forward = forward
        self._staged = torch.zeros(shape, dtype=torch.uint8, pin_memory=device.type == "cuda")
        self._pixels = torch.zeros(shape, dtype=torch.uint8, device=device)
        self._graph: torch.cuda.CUDAGraph | None = None
        if device.type == "cuda":
            forward(self._pixels)  # cuDNN must select its kernels before the capture
            pool = sibling._graph.pool() if sibling and sibling._graph else None
            self._graph, stream = torch.cuda.CUDAGraph(), torch.cuda.current_stream()
            capture = torch.cuda.graph(self._graph, pool, stream, capture_error_mode="thread_local")
            with _CAPTURE_LOCK, capture:
                self._outputs = forward(self._pixels)

    def run(self, batch: ImageArray) -> Mapping[str, Tensor]:
        """Output rows past `len(batch)` come from stale inputs, and must be ignored."""
        self._staged.numpy()[: len(batch)] = batch
        self._pixels.copy_(self._staged, non_blocking=True)
        if self._graph is None:
            return self._forward(self._pixels)
        self._graph.replay()
        return self._outputs
