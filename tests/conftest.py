import gc
import os
from pathlib import Path

import pytest
from hypothesis import settings

from hsgdet.model.artifact import ModelFiles

pytest_plugins = ["tests.support.servers", "tests.support.service"]
settings.register_profile("seeded", derandomize=True, max_examples=50, deadline=None, database=None)
settings.load_profile("seeded")

SHARED_DATA = Path(__file__).parents[2] / "shared" / "data"


def pytest_addoption(parser):
    parser.addoption("--faults", type=int, default=15, help="faults to inject on each store")
    parser.addoption("--fault-seed", type=int, default=0)
    parser.addoption("--update-snapshots", action="store_true", help="rewrite the snapshot files")


def pytest_collection_finish():
    gc.freeze()  # otherwise each full collection traverses every imported module's objects


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and os.environ.get("CI") and not item.get_closest_marker("gpu"):
        report.outcome, report.longrepr = "failed", f"CI must not skip: {report.longrepr[2]}"
    return report


@pytest.fixture(scope="session", autouse=True)
def isolate_settings(tmp_path_factory):
    """Unset `HSGDET_*` variables, so that no test uses the developer's stores or cache."""
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.startswith("HSGDET_") and name != "HSGDET_CLIP_DIR":
                patch.delenv(name)
        run_directory = tmp_path_factory.getbasetemp()
        if "PYTEST_XDIST_WORKER" in os.environ:
            run_directory = run_directory.parent  # the workers share one ONNX export
        patch.setenv("HSGDET_CACHE_DIR", str(run_directory / "cache"))
        patch.setenv("HSGDET_ADAPTER_TRAINING", "false")  # it would take a minute of CPU
        patch.setenv("HSGDET_LARGE_CLIP", "false")  # it would take seconds for each class
        yield


@pytest.fixture(scope="session")
def data():
    if not SHARED_DATA.is_dir():
        pytest.skip("needs real imagery in ../shared/data")
    return SHARED_DATA


@pytest.fixture(scope="session")
def files():
    return ModelFiles.find("default")
