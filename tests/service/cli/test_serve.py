import os
import subprocess
from contextlib import suppress

import psutil

from hsgdet.service.settings import Settings
from hsgdet.service.stores import lock_weights
from tests.support.processes import HSGDET, find_free_port, run_process, wait_until


def list_exporters(process):
    with suppress(psutil.NoSuchProcess):  # a short-lived child, such as ldconfig
        children = psutil.Process(process.pid).children()
        return [child for child in children if "hsgdet.model.runtime.export" in child.cmdline()]


def test_sigterm_during_the_export_leaves_no_process_or_file(embedded_env, tmp_path):
    (temporary_directory := tmp_path / "tmp").mkdir()
    env = embedded_env | {
        "HSGDET_CACHE_DIR": str(tmp_path / "cache"),
        "HSGDET_PORT": str(find_free_port()),
        "TMPDIR": str(temporary_directory),
    }
    with run_process([HSGDET, "serve"], env) as process:
        wait_until(lambda: list_exporters(process), 120, "the export to start")
        [exporter] = list_exporters(process)
        process.terminate()
        assert process.wait(60) == 0
    assert not exporter.is_running()
    assert not [*temporary_directory.glob("hsgdet-*"), *tmp_path.rglob("*.onnx*")]


def test_server_with_other_weights_is_refused(embedded_env):
    env = os.environ | embedded_env | {"HSGDET_PORT": str(find_free_port())}
    with lock_weights(Settings(data_dir=env["HSGDET_DATA_DIR"], model="clip")):
        result = subprocess.run([HSGDET, "serve"], env=env, capture_output=True, timeout=120)
    assert result.returncode == 1 and b"other weights" in result.stderr
