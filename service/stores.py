"""Open the database and the buffer that the settings specify."""

from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from hsgdet.graph_store.buffer import Buffer, DurableBuffer, RedisBuffer, SqlBuffer, connect_redis
from hsgdet.graph_store.database import DatabaseUrl, build_sqlite_url
from hsgdet.graph_store.errors import TRANSIENT_STORE_ERRORS, StoreError
from hsgdet.graph_store.vocabulary.seeding import seed_vocabulary
from hsgdet.graph_store.vocabulary.store import VocabularyStore
from hsgdet.graph_store.weights_lock import WeightsLock
from hsgdet.model.artifact import ModelFiles
from hsgdet.service.settings import Settings


def get_embedded_database_path(settings: Settings) -> Path:
    return settings.data_dir.resolve() / "hsgdet.sqlite"


def get_database_url(settings: Settings) -> DatabaseUrl:
    url = settings.database_url
    return url.get_secret_value() if url else build_sqlite_url(get_embedded_database_path(settings))


def open_store(settings: Settings, *, create: bool = True) -> VocabularyStore:
    """Open and migrate the store. With `create=False`, a missing SQLite file is an error."""
    if settings.is_embedded and not get_embedded_database_path(settings).exists():
        if not create:
            raise StoreError(
                f"there is no store in {settings.data_dir}; specify one with --data-dir"
            )
        # The file stores users' imagery, and an existing directory may be world-readable.
        settings.data_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
        get_embedded_database_path(settings).touch(0o600)
    return VocabularyStore.open(get_database_url(settings))


def open_buffer(settings: Settings, store: VocabularyStore) -> Buffer:
    if not settings.redis_url:
        return SqlBuffer(store)
    client = connect_redis(settings.redis_url.get_secret_value())
    buffer = DurableBuffer(RedisBuffer(client, store.read_head().id), SqlBuffer(store))
    with suppress(*TRANSIENT_STORE_ERRORS):
        buffer.check_redis()  # log a risk at startup
    return buffer


@contextmanager
def lock_weights(settings: Settings) -> Iterator[WeightsLock]:
    """Exclude servers and workers with other weights from the store. Raises OtherWeightsError."""
    fingerprint = ModelFiles.find(settings.model).fingerprint
    with (
        closing(open_store(settings)) as store,
        (lock := WeightsLock(store, fingerprint)).acquire(),
    ):
        yield lock


def seed_store(store: VocabularyStore, files: ModelFiles) -> None:
    names, parents = files.config.taxonomy.names, files.config.taxonomy.parents
    parent_of = {
        name: None if p is None else names[p] for name, p in zip(names, parents, strict=True)
    }
    seed_vocabulary(store, parent_of, files.fingerprint, files.lexicon.word_indices)


def has_different_taxonomy(settings: Settings, files: ModelFiles) -> bool:
    """Whether opening the store with this model would change its trained classes."""
    store = open_store(settings)
    seeds = set(store.load_latest().trained_words)
    store.close()
    return bool(seeds) and seeds != set(files.config.taxonomy.names)


def open_stores(settings: Settings, files: ModelFiles) -> tuple[VocabularyStore, Buffer]:
    """Open the store and its buffer, and seed the vocabulary from `files`."""
    store = open_store(settings)
    seed_store(store, files)
    return store, open_buffer(settings, store)
