"""Count this process's CPU cores and CUDA devices, without loading a framework."""

import ctypes
import math
import os
import sys
from contextlib import suppress
from pathlib import Path

_CPU_QUOTA_PATH = Path("/sys/fs/cgroup/cpu.max")
_VISIBLE_DEVICES = "CUDA_VISIBLE_DEVICES"


def count_cpu_cores() -> int:
    """Count the logical cores within the affinity mask and a container's CPU quota."""
    has_affinity = hasattr(os, "sched_getaffinity")
    core_count = len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1
    with suppress(OSError, ValueError):  # the quota is "max" where there is none
        quota, period = map(int, _CPU_QUOTA_PATH.read_text().split())
        return min(core_count, math.ceil(quota / period))
    return core_count


def count_cuda_devices() -> int:
    """Ask the NVIDIA driver, which applies CUDA_VISIBLE_DEVICES. It creates no CUDA context."""
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return 0
    count = ctypes.c_int()
    has_failed = driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))
    return 0 if has_failed else count.value


def select_cuda_device(index: int) -> None:
    """Hide every visible device but the `index`th. Call it before CUDA is initialized."""
    visible = os.environ.get(_VISIBLE_DEVICES)
    os.environ[_VISIBLE_DEVICES] = visible.split(",")[index] if visible else str(index)
