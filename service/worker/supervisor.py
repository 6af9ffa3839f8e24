"""The embedded worker: a child process that is restarted if it dies, and ends with its parent."""

import logging
import subprocess
import sys

from hsgdet.service.background import BackgroundThread
from hsgdet.service.settings import Settings

_RESTART_SECONDS = 2
log = logging.getLogger(__name__)


class WorkerSupervisor(BackgroundThread):
    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self._command = [sys.executable, "-P", "-m", "hsgdet", "worker", "--end-with-stdin"]
        self._command += [f"--data-dir={settings.data_dir}", f"--model={settings.model}"]

    def _run_loop(self) -> None:
        while not self._stopping.is_set():
            # Leaving the block closes the child's stdin, as this process's death would.
            with subprocess.Popen(self._command, stdin=subprocess.PIPE) as child:
                while child.poll() is None and not self._stopping.wait(0.2):
                    pass
            if not self._stopping.wait(_RESTART_SECONDS):
                log.warning("the worker exited with status %s; restarting it", child.returncode)
