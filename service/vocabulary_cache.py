"""An API process's cached vocabulary and adapter, refreshed by polling the store."""

import logging
import math
import threading
import time
from collections.abc import Callable
from functools import lru_cache

from hsgdet.graph_store.adapters.publishing import withdraw_erased_adapter
from hsgdet.graph_store.adapters.weights import MAX_RETAINED_ADAPTERS, has_adapter, read_adapter
from hsgdet.graph_store.vocabulary.history import read_change
from hsgdet.graph_store.vocabulary.snapshot import Vocabulary
from hsgdet.graph_store.vocabulary.store import StoreHead, VocabularyStore
from hsgdet.model.adapter.weights import Adapter
from hsgdet.model.artifact import ModelFiles
from hsgdet.service.adapters.status import TrainingStatusReader
from hsgdet.service.background import BackgroundThread
from hsgdet.service.stores import seed_store

_POLL_SECONDS = 0.2
_VERSION_CACHE_SIZE = 4
_ADAPTER_CACHE_SIZE = 2
_STALE_AFTER_SECONDS = 10
log = logging.getLogger(__name__)


class OutdatedVersionError(LookupError):
    pass


class VocabularyCache(BackgroundThread):
    """Polls the store's head, since a notification could be lost.

    Args:
        warm_adapter: called with a new adapter before its version is served.
    """

    def __init__(
        self,
        store: VocabularyStore,
        files: ModelFiles,
        warm_adapter: Callable[[Adapter], object] = lambda _: None,
        *,
        is_training_enabled: bool = True,
    ) -> None:
        super().__init__()
        self._store = store
        self._files = files
        self._warm_adapter = warm_adapter
        self._adapter: Adapter | None = None
        self._load_earlier_adapter = lru_cache(_ADAPTER_CACHE_SIZE)(self._read_adapter)
        self._status_reader = TrainingStatusReader(
            store, files.fingerprint, is_enabled=is_training_enabled
        )
        self.current = Vocabulary(generation=-1)
        self._load_head(store.read_head())
        self._load_cached = lru_cache(_VERSION_CACHE_SIZE)(store.load_version)
        self._lock = threading.Lock()
        self._fresh_until = time.monotonic() + _STALE_AFTER_SECONDS

    @property
    def is_fresh(self) -> bool:
        """False after a refresh fails, or if none has completed in `_STALE_AFTER_SECONDS`."""
        return time.monotonic() < self._fresh_until

    def refresh(self) -> Vocabulary:
        with self._lock:
            if (head := self._store.read_head()).generation != self.head.generation:
                seed_store(self._store, self._files)  # a restore can change the taxonomy
                self._load_cached.cache_clear()
                head = self._store.read_head()
            self._load_head(head)
            self._fresh_until = time.monotonic() + _STALE_AFTER_SECONDS
            return self.current

    def load_adapter(self, vocabulary: Vocabulary) -> Adapter | None:
        """Return the adapter that `vocabulary` runs. The current one needs no query."""
        if (digest := self._get_adapter_digest(vocabulary)) is None:
            return None
        adapter = self._adapter
        return (
            adapter if adapter and adapter.digest == digest else self._load_earlier_adapter(digest)
        )

    def load_version(
        self, version: int, fingerprint: str | None = None, *, needs_adapter: bool = True
    ) -> Vocabulary:
        """Load `version` for serving.

        Raises:
            OutdatedVersionError: it was purged, its adapter is no longer stored, or it does not
                match the model of `fingerprint`.
        """
        latest = self.refresh()
        vocabulary = latest if version == latest.version else self._load_cached(version)
        if purge := read_change(self._store, version).purged_by:
            raise OutdatedVersionError(
                f"vocabulary version {version} held imagery that was purged; "
                f"use version {purge} or later"
            )
        # An upgrade's versions keep the earlier fingerprint, whichever classes they hold.
        has_taxonomy = set(vocabulary.trained_words) == set(self._files.config.taxonomy.names)
        if fingerprint and not (vocabulary.fingerprint == fingerprint and has_taxonomy):
            raise OutdatedVersionError(
                f"vocabulary version {version} was made with other weights; "
                "serve those, or use a later version"
            )
        digest = self._get_adapter_digest(vocabulary)
        if needs_adapter and digest and not has_adapter(self._store, digest):
            raise OutdatedVersionError(
                f"the adapter of vocabulary version {version} was erased with its imagery, or is "
                f"older than the {MAX_RETAINED_ADAPTERS} that are kept; use a later version"
            )
        return vocabulary

    def _load_head(self, head: StoreHead) -> None:
        """A class stops being pending only once its adapter is served."""
        vocabulary = self._store.load_vocabulary(head, since=self.current)
        if withdraw_erased_adapter(self._store, vocabulary):
            return self._load_head(self._store.read_head())
        status, digest = (
            self._status_reader.read_status(vocabulary),
            self._get_adapter_digest(vocabulary),
        )
        if digest != (self._adapter and self._adapter.digest):
            if adapter := self._read_adapter(digest):
                self._warm_new_adapter(adapter)
            self._adapter = adapter
            self._load_earlier_adapter.cache_clear()
        self.current, self.head, self.training = vocabulary, head, status

    def _warm_new_adapter(self, adapter: Adapter) -> None:
        """The first one needs an ONNX export, during which the previous version stays fresh."""
        self._fresh_until = math.inf
        try:
            self._warm_adapter(adapter)
        except Exception:  # a request loads it again, and reports the error
            log.exception("could not load adapter %s", adapter.digest)

    def _get_adapter_digest(self, vocabulary: Vocabulary) -> str | None:
        is_compatible = vocabulary.fingerprint == self._files.fingerprint
        return vocabulary.adapter_digest if is_compatible else None

    def _read_adapter(self, digest: str | None) -> Adapter | None:
        stored = read_adapter(self._store, digest)
        return Adapter(stored.weights) if stored else None

    def _run_loop(self) -> None:
        while not self._stopping.wait(_POLL_SECONDS):
            try:
                self.refresh()
            except Exception as error:  # the polling thread must survive any error
                if self._fresh_until:
                    version = self.current.version
                    log.warning("serving version %d until the store recovers: %s", version, error)
                self._fresh_until = 0
