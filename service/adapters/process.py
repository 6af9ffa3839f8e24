"""Start the child process that trains the adapter."""

from hsgdet.model.artifact import ModelFiles
from hsgdet.service.child_process import ChildProcess
from hsgdet.service.settings import Settings


def create_training_process(
    settings: Settings, files: ModelFiles, thread_count: int | None, **config: object
) -> ChildProcess:
    """Return an `AdapterTrainer`'s process. `config` overrides `AdapterConfig`'s defaults."""
    overrides = {
        "data_dir": str(settings.data_dir),
        "database_url": settings.database_url and settings.database_url.get_secret_value(),
        "redis_url": settings.redis_url and settings.redis_url.get_secret_value(),
        "model": str(files.directory),
        "threads": thread_count,
        "cluster_similarity": settings.cluster_similarity,
    }
    factory = "hsgdet.service.adapters.trainer:AdapterTrainer"
    return ChildProcess("training", factory, overrides, files.fingerprint, config)
