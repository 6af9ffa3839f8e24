"""Decide when the worker trains the adapter, and retry or record a failure."""

import logging
import math
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing, contextmanager, suppress

from hsgdet.graph_store.adapters.publishing import ObsoleteTrainingError, withdraw_erased_adapter
from hsgdet.graph_store.errors import StoreError
from hsgdet.graph_store.vocabulary.snapshot import Vocabulary
from hsgdet.graph_store.vocabulary.store import VocabularyStore
from hsgdet.model.artifact import ModelFiles
from hsgdet.model.errors import ModelError
from hsgdet.model.runtime.export_cache import open_onnx_export
from hsgdet.service.adapters.process import create_training_process
from hsgdet.service.adapters.status import TrainingStatus, TrainingStatusReader
from hsgdet.service.adapters.training import record_failure
from hsgdet.service.background import BackgroundThread
from hsgdet.service.child_process import ChildProcess
from hsgdet.service.settings import Settings
from hsgdet.service.stores import open_store

POLL_SECONDS = 0.5
DEBOUNCE_SECONDS = 2.0
MAX_DELAY_SECONDS = 30.0
"""After a class becomes pending, new inputs delay or restart its training for this long."""
RETRY_SECONDS = 5.0
TIMEOUT_SECONDS = 3600.0
MAX_ATTEMPTS = 3
log = logging.getLogger(__name__)


class TrainingThread(BackgroundThread):
    """Holds no state that a crash could lose: what is pending follows from the store."""

    def __init__(
        self, store: VocabularyStore, fingerprint: str, create_process: Callable[[], ChildProcess]
    ) -> None:
        super().__init__()
        self._store, self._fingerprint, self._create_process = store, fingerprint, create_process
        self._status_reader = TrainingStatusReader(store, fingerprint)
        self._vocabulary, self._status = Vocabulary(), TrainingStatus()
        self._pending_since = self._changed_at = math.inf
        self._failure_count = 0
        self._is_new_worker = True

    def _run_loop(self) -> None:
        while not self._stopping.wait(POLL_SECONDS):
            try:
                self._train_if_due()
            except Exception as error:  # the thread must survive any error
                log.warning("training is delayed; retrying in %s s: %r", RETRY_SECONDS, error)
                self._stopping.wait(RETRY_SECONDS)

    def _train_if_due(self) -> None:
        self._poll_store()
        if self._vocabulary.fingerprint != self._fingerprint:
            return  # the store is not yet seeded or re-embedded
        # An operator who has fixed the cause of a failure restarts the worker.
        retry_failed = self._is_new_worker and self._status.count_classes("failed") > 0
        due_at = min(self._changed_at + DEBOUNCE_SECONDS, self._pending_since + MAX_DELAY_SECONDS)
        self._is_new_worker = retry_failed
        if not retry_failed and time.monotonic() < due_at:
            return
        vocabulary, inputs = self._vocabulary, self._status.pending_inputs
        try:
            if not self._run_process(retry_failed):
                return
        except ObsoleteTrainingError as error:
            log.info("discarded a trained adapter: %s", error)
        except StoreError:
            raise
        except Exception as error:
            self._failure_count += 1
            log.exception("training failed, in attempt %d of %d", self._failure_count, MAX_ATTEMPTS)
            if self._failure_count < MAX_ATTEMPTS:
                self._stopping.wait(RETRY_SECONDS)
                return
            with suppress(ObsoleteTrainingError):
                record_failure(self._store, vocabulary, inputs, error)
        self._failure_count, self._is_new_worker, self._pending_since = 0, False, math.inf

    def _poll_store(self) -> bool:
        """Return whether the pending classes or their inputs have changed."""
        self._vocabulary = self._store.load_latest(self._vocabulary)
        if self._vocabulary.fingerprint != self._fingerprint:
            return False
        if withdraw_erased_adapter(self._store, self._vocabulary):
            self._vocabulary = self._store.load_latest(self._vocabulary)
        old, self._status = self._status, self._status_reader.read_status(self._vocabulary)
        is_changed, now = old.pending_digests != self._status.pending_digests, time.monotonic()
        if not self._status.pending_inputs:
            self._pending_since = self._changed_at = math.inf
        else:
            self._pending_since = min(self._pending_since, now)
            self._changed_at = now if is_changed else self._changed_at
        return is_changed

    def _run_process(self, retry_failed: bool) -> bool:
        """Return False if the training was cancelled. The process exits, to free its memory."""
        log.info("training the adapter for classes %s", sorted(self._status.pending_inputs))
        started_at, record = time.monotonic(), self._vocabulary.training
        restart_until = self._pending_since + MAX_DELAY_SECONDS
        with (
            ThreadPoolExecutor(1, "training") as executor,
            closing(self._create_process()) as process,
        ):
            future = executor.submit(process.call, "train_classes", retry_failed)
            try:
                while not wait([future], POLL_SECONDS).done:
                    if (now := time.monotonic()) > started_at + TIMEOUT_SECONDS:
                        raise TimeoutError(f"training took over {TIMEOUT_SECONDS:g} s")
                    is_outdated = now < restart_until and self._poll_store()
                    if self._stopping.is_set() or (
                        is_outdated and self._vocabulary.training == record
                    ):
                        return False
            finally:
                while not future.done():  # `close` does nothing until the child has started
                    process.close()
                    wait([future], POLL_SECONDS)
            future.result()
        log.info("trained the adapter in %.0f s", time.monotonic() - started_at)
        return True


@contextmanager
def run_training_thread(settings: Settings) -> Iterator[None]:
    """Train in the background, with one intra-op thread.

    On Linux, niceness belongs to a thread, and is inherited. Training therefore keeps its normal
    priority if the caller lowers its own only inside this block.
    """
    if not settings.adapter_training:
        yield
        return
    files = ModelFiles.find(settings.model)
    export = threading.Thread(target=_export_adapted_network, args=[settings, files], daemon=True)

    def create_process() -> ChildProcess:
        if export.ident is None and settings.runtime != "torch":
            export.start()
        return create_training_process(settings, files, 1)

    with (
        closing(open_store(settings)) as store,
        TrainingThread(store, files.fingerprint, create_process),
    ):
        yield


def _export_adapted_network(settings: Settings, files: ModelFiles) -> None:
    """A server with the same `cache_dir` can then load the first adapter with no export."""
    with suppress(ModelError, OSError), open_onnx_export(files, settings.cache_dir, "adapted"):
        pass
