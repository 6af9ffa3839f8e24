"""Export to ONNX. It runs as a subprocess, so that the serving process never imports PyTorch."""

import os
import sys
import threading
import time
import warnings
from contextlib import suppress
from pathlib import Path

import torch

from hsgdet.model.artifact import ModelFiles
from hsgdet.model.network.adapter import AdaptedDetector, AdapterNetwork
from hsgdet.model.network.hsgdet import HSGDet
from hsgdet.model.runtime.interface import ADAPTER_OUTPUTS, ALL_OUTPUTS

_OPSET = 18
_PARENT_POLL_SECONDS = 0.2


def export_onnx(network: HSGDet, path: Path, *, is_adapted: bool = False) -> None:
    """Export `network` to `path` with dynamic batch size, height and width.

    With `is_adapted`, the graph has a placeholder adapter, for `build_adapted_graph` to replace.
    """
    module = _add_placeholder_adapter(network) if is_adapted else network
    output_names = [*ALL_OUTPUTS, *(ADAPTER_OUTPUTS if is_adapted else ())]
    axes = {name: {0: "batch"} for name in output_names}
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        torch.onnx.export(
            module.eval(),
            (torch.zeros(2, 256, 512, 3, dtype=torch.uint8),),
            path,
            input_names=["pixels"],
            output_names=output_names,
            dynamic_axes=axes | {"pixels": {0: "batch", 1: "height", 2: "width"}},
            opset_version=_OPSET,
            dynamo=False,  # tracing is several times faster, and the first startup blocks on it
        )


def _add_placeholder_adapter(network: HSGDet) -> AdaptedDetector:
    adapter = AdapterNetwork.from_base(network, class_count=2).fold_batch_norms()
    for parameter in adapter.parameters():  # the exporter merges equal initializers
        torch.nn.init.normal_(parameter, std=0.01)
    return AdaptedDetector(network, adapter)


def _exit_with_parent(parent_pid: int, temporary_directory: Path) -> None:
    while os.getppid() == parent_pid:
        time.sleep(_PARENT_POLL_SECONDS)
    with suppress(OSError):
        temporary_directory.rmdir()
    os._exit(1)


if __name__ == "__main__":
    directory, output_path, variant, parent = sys.argv[1:]
    if os.name == "posix":  # on Windows, the parent id is the launcher's and never changes
        arguments = int(parent), Path(output_path).parent
        threading.Thread(target=_exit_with_parent, args=arguments, daemon=True).start()
    base = HSGDet.load(ModelFiles.find(directory))
    export_onnx(base, Path(output_path), is_adapted=variant == "adapted")
