"""Lazily opened dependencies of the commands that use a store."""

from functools import cached_property
from typing import Self

from hsgdet.graph_store.vocabulary.store import VocabularyStore
from hsgdet.graph_store.vocabulary.tree import NotFoundError, get_class
from hsgdet.model.adapter.weights import Adapter
from hsgdet.model.artifact import ModelFiles
from hsgdet.model.runtime.factory import open_runtime
from hsgdet.service.adapters.status import TrainingStatus, TrainingStatusReader
from hsgdet.service.settings import Settings
from hsgdet.service.sightings.embedder import build_lazy_embedder
from hsgdet.service.stores import open_store, seed_store


class CliContext:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.files = ModelFiles.find(settings.model)
        self.embed = build_lazy_embedder(self.files, settings.cache_dir)
        self._may_create = False

    def allow_store_creation(self) -> Self:
        """Let `store` create the database if it does not exist."""
        self._may_create = True
        return self

    @cached_property
    def store(self) -> VocabularyStore:
        """Open the store. Only an empty one is seeded, since its server may run other weights."""
        store = open_store(self.settings, create=self._may_create)
        if not store.read_head().version:
            seed_store(store, self.files)
        return store

    def read_training_status(self) -> TrainingStatus:
        vocabulary, is_enabled = self.store.load_latest(), self.settings.adapter_training
        reader = TrainingStatusReader(self.store, vocabulary.fingerprint, is_enabled=is_enabled)
        return reader.read_status(vocabulary)

    def check_adapter(self, adapter: Adapter) -> None:
        """Raise ModelError if `adapter` does not fit the network."""
        open_runtime(self.files, "onnx", "cpu", self.settings.cache_dir).with_adapter(adapter)

    def resolve_class_id(self, id_or_name: str) -> int:
        vocabulary = self.store.load_latest()
        if id_or_name.isdecimal():
            return get_class(vocabulary, int(id_or_name)).id
        if node := vocabulary.find_by_name(id_or_name):
            return node.id
        raise NotFoundError(f"no class is called '{id_or_name}'")
