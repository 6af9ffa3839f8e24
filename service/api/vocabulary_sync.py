"""Keep a server's processes from serving an older vocabulary than any of them has served."""

from contextlib import suppress

import numpy as np
from anyio import move_on_after, to_thread
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from hsgdet.graph_store.errors import TRANSIENT_STORE_ERRORS
from hsgdet.service.ipc.shared_memory import SharedMemory
from hsgdet.service.vocabulary_cache import VocabularyCache

_VERSION_BITS = 40
_REFRESH_TIMEOUT_SECONDS = 5


class VocabularySyncMiddleware:
    """Publishes this process's version with each response, and catches up before each request.

    A client's next request therefore sees its edit, whichever process accepts the connection.
    """

    def __init__(self, app: ASGIApp, cache: VocabularyCache, memory: SharedMemory) -> None:
        self._app = app
        self._cache = cache
        self._served_versions = memory.open_table("served_versions", np.int64)
        self._process_index = memory.process_index
        self._refreshed_for_version = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def publish_and_send(message: Message) -> None:
            self._served_versions[self._process_index] = self._get_cached_version()
            await send(message)

        version = int(self._served_versions.max())
        # One attempt for each version, so that an outage does not delay every request.
        if version > self._get_cached_version() and version != self._refreshed_for_version:
            with move_on_after(_REFRESH_TIMEOUT_SECONDS), suppress(*TRANSIENT_STORE_ERRORS):
                await to_thread.run_sync(self._cache.refresh, abandon_on_cancel=True)
            self._refreshed_for_version = version
        await self._app(scope, receive, publish_and_send)

    def _get_cached_version(self) -> int:
        """A restore can lower the version, and always raises the generation."""
        vocabulary = self._cache.current
        return vocabulary.generation << _VERSION_BITS | vocabulary.version
