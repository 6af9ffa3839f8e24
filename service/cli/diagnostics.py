"""Read-only checks of the service's dependencies, each with a suggested fix."""

import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Literal, NamedTuple

from hsgdet.graph_store.buffer import connect_redis, find_durability_risk
from hsgdet.graph_store.errors import TRANSIENT_STORE_ERRORS, DatabaseError, StoreError
from hsgdet.graph_store.vocabulary.store import VocabularyStore
from hsgdet.graph_store.worker_status import read_worker_status
from hsgdet.model.artifact import ModelFiles
from hsgdet.model.clip.files import find_clip_directory
from hsgdet.model.errors import ModelError
from hsgdet.model.runtime.interface import DeviceError
from hsgdet.service.inference.loading import load_runtime
from hsgdet.service.settings import Settings
from hsgdet.service.stores import get_database_url, get_embedded_database_path

Level = Literal["ok", "note", "fault"]
CheckResult = tuple[Level, str]
_MIN_FREE_BYTES = 10**9


class Diagnostic(NamedTuple):
    subject: str
    level: Level
    text: str


def run_diagnostics(settings: Settings) -> Iterator[Diagnostic]:
    directories = {
        "HSGDET_DATA_DIR": settings.data_dir,
        "HSGDET_CACHE_DIR": settings.cache_dir,
        "TMPDIR": Path(tempfile.gettempdir()),
    }
    checks: list[tuple[str, Callable[[Settings], CheckResult]]] = [
        ("weights", _check_weights),
        ("device", _check_device),
        ("CLIP", _check_clip),
        ("large CLIP", _check_large_clip),
        ("database", _check_database),
        ("schema", _check_schema),
        ("buffer", _check_buffer),
        ("worker", _check_worker),
        *(
            ("disk", partial(_check_disk, name, directory))
            for name, directory in directories.items()
        ),
    ]
    for subject, check in checks:
        try:
            yield Diagnostic(subject, *check(settings))
        except (DeviceError, ModelError, OSError, StoreError) as error:
            yield Diagnostic(subject, "fault", str(error))
        except (*TRANSIENT_STORE_ERRORS, DatabaseError) as error:
            cause = str(getattr(error, "orig", error)).partition("\n")[0]
            fix = "restore a backup" if settings.is_embedded else "start it, or check its URL"
            yield Diagnostic(subject, "fault", f"{cause}; {fix}")


def _load_verified_model(settings: Settings) -> ModelFiles:
    files = ModelFiles.find(settings.model)
    files.load_tensor("image_mean")
    return files


def _check_weights(settings: Settings) -> CheckResult:
    files = _load_verified_model(settings)
    return "ok", f"{files.model_id}, {len(files.config.taxonomy.classes)} classes"


def _check_device(settings: Settings) -> CheckResult:
    files = _load_verified_model(settings)
    runtime = load_runtime(settings, files)
    return "ok", f"the network runs on {runtime.device} through {runtime.backend}"


def _check_clip(_: Settings) -> CheckResult:
    if directory := find_clip_directory(download=False):
        return "ok", str(directory)
    return "note", "the worker will download it (600 MB); offline, set HSGDET_CLIP_DIR"


def _check_large_clip(settings: Settings) -> CheckResult:
    if not settings.large_clip:
        return "ok", "HSGDET_LARGE_CLIP is false"
    if ModelFiles.find(settings.model).lexicon.large_text_embeddings is None:
        return "note", "it is unused until `hsgdet lexicon --model` rebuilds this model's lexicon"
    try:
        directory = find_clip_directory("large", download=False)
    except ModelError as error:
        return "note", f"new classes are named less accurately without it: {error}"
    return ("ok", str(directory)) if directory else ("note", "the worker will download it (1.7 GB)")


def _is_store_missing(settings: Settings) -> bool:
    return settings.is_embedded and not get_embedded_database_path(settings).exists()


def _open_unmigrated_store(settings: Settings) -> closing[VocabularyStore]:
    return closing(VocabularyStore.open(get_database_url(settings), migrate=False))


def _check_database(settings: Settings) -> CheckResult:
    if _is_store_missing(settings):
        return "note", f"none yet in {settings.data_dir}; hsgdet serve creates one"
    with _open_unmigrated_store(settings) as store:
        if fault := store.find_fault():
            return "fault", fault
    path = get_embedded_database_path(settings)
    return "ok", f"SQLite, {path}" if settings.is_embedded else "Postgres"


def _check_schema(settings: Settings) -> CheckResult:
    if _is_store_missing(settings):
        return "ok", "none yet"
    with _open_unmigrated_store(settings) as store:
        schema, pending_count = store.read_schema_status()
    if pending_count:
        return "note", f"{schema or 'none yet'}; the next start migrates it"
    return "ok", str(schema)


def _check_buffer(settings: Settings) -> CheckResult:
    if not settings.redis_url:
        return "ok", "in the database"
    risk = find_durability_risk(connect_redis(settings.redis_url.get_secret_value()))
    return ("note", f"in the database, because {risk}") if risk else ("ok", "Redis")


def _check_worker(settings: Settings) -> CheckResult:
    start_command = "hsgdet serve" if settings.is_embedded else "hsgdet worker"
    not_running: CheckResult = "note", f"none is running; {start_command} starts one"
    if _is_store_missing(settings) or _check_schema(settings)[0] != "ok":
        return not_running
    with _open_unmigrated_store(settings) as store:
        status, fingerprint = read_worker_status(store), store.load_latest().fingerprint
    if not status.is_running:
        return not_running
    if status.cause:
        return "fault", f"nothing is being learned: {status.cause}"
    if progress := status.reembedding:
        return "note", f"re-embedding: {progress.done} of {progress.total} sightings"
    if fingerprint != ModelFiles.find(settings.model).fingerprint:
        return "note", "the store has other weights' embeddings; use one HSGDET_MODEL"
    return "ok", "running"


def _check_disk(setting: str, directory: Path, _: Settings) -> CheckResult:
    directory = directory.resolve()
    existing_path = next(path for path in (directory, *directory.parents) if path.exists())
    if not (existing_path.is_dir() and os.access(existing_path, os.W_OK)):
        # Without a cache, each start exports the model again.
        level: Level = "note" if setting == "HSGDET_CACHE_DIR" else "fault"
        return level, f"{existing_path} is not a writable directory; fix it, or change {setting}"
    free = shutil.disk_usage(existing_path).free
    free_space = f"{free / 1e9:.1f} GB free for {directory}"
    if free < _MIN_FREE_BYTES:
        return "fault", f"only {free_space}; free some, or change {setting}"
    return "ok", free_space
