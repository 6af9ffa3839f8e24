"""Train without a worker, for the command line and `Detector`."""

from collections.abc import Callable
from contextlib import closing, suppress

from hsgdet.graph_store.adapters.publishing import ObsoleteTrainingError
from hsgdet.graph_store.errors import StoreError
from hsgdet.graph_store.vocabulary.store import VocabularyStore
from hsgdet.model.artifact import ModelFiles
from hsgdet.service.adapters.process import create_training_process
from hsgdet.service.adapters.status import TrainingState, TrainingStatusReader
from hsgdet.service.adapters.training import record_failure
from hsgdet.service.settings import Settings


def train_in_foreground(
    settings: Settings,
    files: ModelFiles,
    store: VocabularyStore,
    report: Callable[[str], object],
    *,
    retry_failed: bool = False,
) -> set[TrainingState]:
    """Train the pending classes, or wait for a worker that is doing so. A failure is recorded.

    Returns their resulting states: none if there are none, or if `settings` cannot train them.
    """
    reader, vocabulary = TrainingStatusReader(store, files.fingerprint), store.load_latest()
    if not settings.adapter_training or vocabulary.fingerprint != files.fingerprint:
        return set()
    states = ("pending", "failed") if retry_failed else ("pending",)
    status = reader.read_status(vocabulary)
    names = {i: vocabulary.classes[i].name for i, c in status.classes.items() if c.state in states}
    if not names:
        return set()
    report(f"training the adapter, which takes about a minute: {', '.join(names.values())}")
    with closing(create_training_process(settings, files, settings.threads)) as process:
        while vocabulary.fingerprint == files.fingerprint and (
            retry_failed or status.pending_inputs.keys() & names
        ):
            with suppress(ObsoleteTrainingError):
                try:
                    process.call("train_classes", retry_failed)
                except (ObsoleteTrainingError, StoreError):
                    raise
                except Exception as error:
                    record_failure(store, vocabulary, status.pending_inputs, error)
                retry_failed = False
            status = reader.read_status(vocabulary := store.load_latest(vocabulary))
    results = {id_: result for id_, result in status.classes.items() if id_ in names}
    for id_, result in results.items():
        detail = result.detail or f"{result.undetected_count} of its examples are not detected"
        report(f"{names[id_]}: {result.state}; {detail}")
    return {result.state for result in results.values()}
