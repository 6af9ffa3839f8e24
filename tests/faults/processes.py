"""The real commands in separate processes, with `BlockRuntime` unless HSGDET_MODEL is set.

They are forked from a fork server with the modules preloaded, so a restart is fast.
"""

import multiprocessing
import os
import signal
import tempfile
import time
from contextlib import nullcontext, suppress
from pathlib import Path

from hsgdet.graph_store.buffer import RedisBuffer, SqlBuffer
from hsgdet.graph_store.jobs import queue
from hsgdet.graph_store.vocabulary.store import VocabularyStore
from hsgdet.service.cli.app import app
from hsgdet.service.inference import loading
from hsgdet.service.jobs import runner
from hsgdet.service.worker import loop, supervisor
from tests.support.doubles import BlockRuntime, embed_as_network

_FORK_CONTEXT = multiprocessing.get_context("forkserver")
_FORK_CONTEXT.set_forkserver_preload([__name__])


class ServiceProcess:
    """If `breakpoint_file` exists, the process stops between a commit and its acknowledgement."""

    user = None

    def __init__(self, command, env, directory, name, slice_seconds=0):
        self.breakpoint_file, self.log_path = (
            directory / f"{name}.breakpoint",
            directory / f"{name}.log",
        )
        self.process = None
        self._arguments = command, env, self.breakpoint_file, self.log_path, slice_seconds

    def is_alive(self):
        return self.process is not None and self.process.is_alive()

    def ensure_running(self):
        if not self.is_alive():
            self.process = _FORK_CONTEXT.Process(target=_run_command, args=self._arguments)
            self.process.start()

    def list_processes(self):
        return [self.process] if self.is_alive() else []

    def kill(self):
        if self.is_alive():
            self.process.kill()
            self.process.join()


def _run_command(command, env, breakpoint_file, log_path, slice_seconds):
    class DelayedRuntime(BlockRuntime):
        def run(self, batch):
            time.sleep(slice_seconds)
            return super().run(batch)

    for name in [name for name in os.environ if name.startswith("HSGDET_")]:
        del os.environ[name]
    os.environ.update(env)
    tempfile.tempdir = str(log_path.with_name("temporary"))
    Path(tempfile.tempdir).mkdir(exist_ok=True)
    os.dup2(os.open(log_path, os.O_WRONLY | os.O_APPEND | os.O_CREAT), 2)
    if "HSGDET_MODEL" not in env:
        loading.open_runtime = lambda files, *_: DelayedRuntime(files)
    loop.ClipCropEmbedder = lambda _: embed_as_network
    loop.create_large_embedder = lambda _: None
    # The tests start the worker themselves, so that they can kill it by its process id.
    supervisor.WorkerSupervisor = lambda _: nullcontext()
    loop.RETRY_SECONDS = runner.RETRY_SECONDS = runner.RENEWAL_SECONDS = 0.3
    queue.LEASE_SECONDS = 2
    os.nice = lambda _: None  # the worker must reach its breakpoint under load
    if command == "serve":
        commit = VocabularyStore.commit
        VocabularyStore.commit = lambda *a, **k: (
            commit(*a, **k),
            _stop_at_breakpoint(breakpoint_file),
        )[0]
    for buffer_class in (SqlBuffer, RedisBuffer):
        buffer_class.acknowledge = lambda *a, original=buffer_class.acknowledge: (
            _stop_at_breakpoint(breakpoint_file),
            original(*a),
        )
    app([command])


def _stop_at_breakpoint(breakpoint_file: Path):
    with suppress(FileNotFoundError):
        breakpoint_file.unlink()
        os.kill(os.getpid(), signal.SIGSTOP)
