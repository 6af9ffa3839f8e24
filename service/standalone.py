"""Store access and discovery without a server, for `hsgdet detect` and `Detector`."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from hsgdet.model.artifact import ModelFiles
from hsgdet.service.detection.pipeline import Pipeline
from hsgdet.service.settings import Settings
from hsgdet.service.stores import get_embedded_database_path, has_different_taxonomy

if TYPE_CHECKING:
    from hsgdet.service.worker.loop import Worker


def can_read_store(settings: Settings, warn: Callable[[str], object]) -> bool:
    """Whether the store can be opened without creating it or changing its trained classes."""
    if settings.is_embedded and not get_embedded_database_path(settings).exists():
        return False
    if is_different := has_different_taxonomy(settings, ModelFiles.find(settings.model)):
        warn("the store has another model's classes, so its added ones are left out")
    return not is_different


def create_worker(pipeline: Pipeline) -> "Worker":
    """Create a discovery worker on the store and buffer of `pipeline`.

    FAISS runs in child processes, which exit when the worker is garbage-collected.
    """
    # Deferred: detection alone needs none of the worker's modules.
    from hsgdet.service.worker.clip_embedder import ClipCropEmbedder, create_large_embedder
    from hsgdet.service.worker.loop import Worker
    from hsgdet.service.worker.neighbour_process import create_index_in_child

    return Worker(
        pipeline.settings,
        pipeline.files,
        pipeline.store,
        pipeline.buffer,
        ClipCropEmbedder(pipeline.settings),
        large_embedder=create_large_embedder(pipeline.settings),
        create_index=create_index_in_child,
    )
