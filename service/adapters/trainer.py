"""The part of training that runs in a child process, since it needs PyTorch.

It also reads the inputs and commits the result: the worker's own threads can be starved of CPU.
"""

from collections.abc import Sequence
from contextlib import closing
from typing import Any

from hsgdet.graph_store.errors import TRANSIENT_STORE_ERRORS, StoreError
from hsgdet.model.adapter.config import AdapterConfig
from hsgdet.model.adapter.samples import AdaptedClass, TrainingSample
from hsgdet.model.adapter.weights import Adapter
from hsgdet.model.artifact import ModelFiles
from hsgdet.model.errors import ModelError
from hsgdet.service.adapters.training import TrainerResult, train_pending_classes
from hsgdet.service.child_process import prefer_for_oom_kill
from hsgdet.service.inference.loading import limit_library_threads
from hsgdet.service.options import DEFAULT_MIN_SCORE
from hsgdet.service.settings import Settings
from hsgdet.service.stores import open_store


class AdapterTrainer:
    """Trains the pending classes of the store that the settings name.

    Args:
        settings: values that override the environment's.
        fingerprint: that of the weights which the parent loaded.
        config: values that override `AdapterConfig`'s defaults.
    """

    def __init__(self, settings: dict[str, Any], fingerprint: str, config: dict[str, Any]) -> None:
        prefer_for_oom_kill()
        self._settings = Settings(**settings)
        self._files = ModelFiles.find(self._settings.model)
        if self._files.fingerprint != fingerprint:
            raise ModelError("the model's files changed on disk; restart the worker")
        self._config = AdapterConfig(
            min_score=DEFAULT_MIN_SCORE,
            prototype_similarity=self._settings.cluster_similarity,
            **config,
        )

    def train_classes(self, retry_failed: bool) -> None:
        """Raises ObsoleteTrainingError, and StoreError during an outage."""
        try:
            with closing(open_store(self._settings)) as store, limit_library_threads():
                fingerprint = self._files.fingerprint
                train_pending_classes(store, fingerprint, self._train, retry_failed=retry_failed)
        except TRANSIENT_STORE_ERRORS as error:  # its class would not reach the parent
            raise StoreError(f"the store is unavailable: {error}") from error

    def _train(
        self,
        classes: Sequence[AdaptedClass],
        samples: Sequence[TrainingSample],
        previous: Adapter | None,
    ) -> TrainerResult:
        import torch

        from hsgdet.model.adapter.training import train_adapter
        from hsgdet.model.network.hsgdet import HSGDet

        if self._settings.threads:
            torch.set_num_threads(self._settings.threads)
        network = HSGDet.load(self._files)
        return train_adapter(network, classes, samples, previous, config=self._config)
