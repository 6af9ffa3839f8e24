"""`hsgdet serve --workers` around the block detector, with no discovery worker."""

import os
import sys
from contextlib import contextmanager, nullcontext
from pathlib import Path
from unittest.mock import patch

from hsgdet.service.serving.inference_process import InferenceProcess
from tests.support.processes import run_server, wait_until

PAUSE_FILE_NAME = "pause-inference"
"""While this file is in the data directory, an inference process does not finish starting."""
REPOSITORY_ENV = {"PYTHONPATH": os.pathsep.join([str(Path(__file__).parents[2]), *sys.path])}
"""Lets a child process import a factory from `tests` or `benchmarks`."""


def create_inference_process(*arguments):
    from tests.support.doubles import BlockRuntime

    pause_file = Path(os.environ["HSGDET_DATA_DIR"], PAUSE_FILE_NAME)
    wait_until(lambda: not pause_file.exists(), 600, "the test to allow a start")
    with patch("hsgdet.service.inference.loading.open_runtime", lambda f, *_: BlockRuntime(f)):
        return InferenceProcess(*arguments)


def serve_with_factory(inference_factory):
    from hsgdet.service.cli.app import main

    with (
        patch("hsgdet.service.serving.main_process.INFERENCE_FACTORY", inference_factory),
        patch("hsgdet.service.serving.supervisor.RESTART_SECONDS", 0.1),
        patch("hsgdet.service.worker.supervisor.WorkerSupervisor", nullcontext),
    ):
        main()


@contextmanager
def run_block_server(env, worker_count):
    script = f"import {__name__} as w; w.serve_with_factory('{__name__}:create_inference_process')"
    command = [sys.executable, "-c", script, "serve", f"--workers={worker_count}"]
    with run_server(env | REPOSITORY_ENV, command) as server:
        yield server
