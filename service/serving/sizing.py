"""Choose how many processes a server runs."""

import sys

from hsgdet.model.runtime.devices import count_cpu_cores, count_cuda_devices
from hsgdet.service.settings import Settings

# On a CPU, a tile costs the network about ten times what it costs an HTTP process.
_CPU_CORES_PER_WORKER = 8
# A GPU's inference process takes about two cores, and the main process and the worker share one.
_CORES_PER_GPU, _RESERVED_CORES = 2, 1
_MAX_DEFAULT_WORKERS = 12


def count_processes(settings: Settings, *, is_remote: bool) -> tuple[int, int]:
    """Return the number of HTTP processes, and the number of devices that they would use.

    Args:
        is_remote: whether the network runs on other machines, which count as one device.
    """
    if is_remote or sys.platform == "win32":
        return settings.workers or 1, 1
    gpu_count = 0 if settings.device == "cpu" else count_cuda_devices()
    core_count = count_cpu_cores()
    if gpu_count:
        default_count = core_count - _CORES_PER_GPU * gpu_count - _RESERVED_CORES
        default_count = max(default_count, min(gpu_count, 2))  # one process uses only one GPU
    else:
        default_count = max(core_count // _CPU_CORES_PER_WORKER, 1)
    return settings.workers or min(default_count, _MAX_DEFAULT_WORKERS), gpu_count or 1
