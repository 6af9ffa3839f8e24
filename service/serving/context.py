"""What the main process passes to each of its children."""

import logging
from typing import Any, NamedTuple

from hsgdet.model.artifact import ModelFiles
from hsgdet.model.errors import ModelError
from hsgdet.service.ipc.shared_memory import SharedMemory
from hsgdet.service.settings import Settings


class ChildContext(NamedTuple):
    overrides: dict[str, Any]
    """The settings that the command line can change. The others come from the environment."""
    fingerprint: str
    process_count: int
    process_index: int
    table_descriptors: dict[str, int]

    def initialize_process(self) -> tuple[Settings, ModelFiles, SharedMemory]:
        """Raises ModelError if the weights are no longer those of the main process."""
        logging.getLogger("hsgdet").setLevel(logging.INFO)
        settings = Settings.from_overrides(**self.overrides)
        if (files := ModelFiles.find(settings.model)).fingerprint != self.fingerprint:
            raise ModelError("the model's files changed on disk; restart the server")
        memory = SharedMemory(self.process_count, self.process_index, self.table_descriptors)
        return settings, files, memory
