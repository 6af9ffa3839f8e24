import os

import pytest

from hsgdet.model.runtime import devices
from hsgdet.service.serving import sizing
from hsgdet.service.settings import Settings


@pytest.mark.parametrize(
    ("core_count", "gpu_count", "options", "expected"),
    [
        (2, 0, {}, (1, 1)),
        (32, 0, {}, (4, 1)),
        (2, 1, {}, (1, 1)),
        (16, 1, {}, (12, 1)),
        (4, 2, {}, (2, 2)),
        (8, 2, {"device": "cpu"}, (1, 1)),
        (16, 2, {"workers": 3}, (3, 2)),
    ],
)
def test_process_counts_follow_the_machine(monkeypatch, core_count, gpu_count, options, expected):
    monkeypatch.setattr(sizing, "count_cpu_cores", lambda: core_count)
    monkeypatch.setattr(sizing, "count_cuda_devices", lambda: gpu_count)
    assert sizing.count_processes(Settings(**options), is_remote=False) == expected


@pytest.mark.parametrize(("quota", "expected"), [("250000 100000", 3), ("max 100000", 64)])
def test_core_count_respects_a_container_quota(monkeypatch, tmp_path, quota, expected):
    (path := tmp_path / "cpu.max").write_text(quota)
    monkeypatch.setattr(devices, "_CPU_QUOTA_PATH", path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    assert devices.count_cpu_cores() == expected


def test_device_index_is_relative_to_the_visible_devices(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,GPU-5f")
    devices.select_cuda_device(1)
    assert os.environ["CUDA_VISIBLE_DEVICES"] == "GPU-5f"
