"""The scene files of jobs: one directory for each job, under `DATA_DIR/jobs`."""

import os
import re
import shutil
import time
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from hsgdet.graph_store.jobs.records import (
    OPEN_STATUSES,
    has_job,
    mark_scene_evicted,
    read_kept_scenes,
    sum_scene_bytes,
)
from hsgdet.graph_store.vocabulary.store import VocabularyStore
from hsgdet.model.atomic_files import sync_directory
from hsgdet.model.imagery.source import ImageSource
from hsgdet.service.settings import Settings

JOB_ID_PATTERN = re.compile("[0-9a-f]{32}")
_MIN_ORPHAN_SECONDS = 60


class JobDirectory:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.job_id = path.name
        self.format_1_record_path = path / "job.json"

    def get_scene_path(self, index: int = 0) -> Path:
        return self.path / (f"scene-{index}" if index else "scene")

    def has_scene(self) -> bool:
        return self.get_scene_path().is_file()

    def list_sources(self, filenames: Sequence[str | None]) -> list[ImageSource]:
        return [ImageSource(name, self.get_scene_path(i)) for i, name in enumerate(filenames)]

    def create_lock(self) -> FileLock:
        """Held while the directory has no record in the database: during an upload or import."""
        return FileLock(self.path / "lock", blocking=False, thread_local=False)

    def remove(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)


class SceneStore:
    """The scenes in one data directory. Other servers of the store may have other directories."""

    def __init__(self, settings: Settings, store: VocabularyStore) -> None:
        self._root = settings.data_dir.resolve() / "jobs"
        self._max_bytes = settings.max_job_bytes
        self._retention_seconds = settings.job_hours * 3600
        self._store = store
        self._marker_name = f"store-{store.read_head().id}"

    def get_directory(self, job_id: str) -> JobDirectory:
        return JobDirectory(self._root / job_id)

    def list_job_ids(self) -> set[str]:
        with suppress(FileNotFoundError), os.scandir(self._root) as entries:
            return {e.name for e in entries if JOB_ID_PATTERN.fullmatch(e.name) and e.is_dir()}
        return set()

    @contextmanager
    def create_directory(self) -> Iterator[JobDirectory]:
        """Yield a new, locked directory, which is removed if the block raises."""
        directory = self.get_directory(uuid.uuid4().hex)
        self._root.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        directory.path.mkdir(mode=0o700, parents=True)
        try:
            with directory.create_lock():
                (directory.path / self._marker_name).touch()
                sync_directory(self._root)
                yield directory
        except BaseException:
            directory.remove()
            raise

    def evict_scenes(self, required_bytes: int = 0) -> bool:
        """Remove finished jobs' scenes, oldest first, until `required_bytes` more fit the limit.

        Returns:
            Whether they fit. If open jobs' scenes leave no room for them, nothing is removed.
        """
        target_bytes = self._max_bytes - required_bytes
        if sum_scene_bytes(self._store) <= target_bytes:
            return True
        local_ids = self.list_job_ids()
        scenes = [s for s in read_kept_scenes(self._store) if s.job_id in local_ids]
        open_bytes = sum(s.byte_count for s in scenes if s.status in OPEN_STATUSES)
        if required_bytes and open_bytes > target_bytes:
            return False
        excess_bytes = sum(scene.byte_count for scene in scenes) - target_bytes
        for scene in scenes:
            if excess_bytes > 0 and scene.status not in OPEN_STATUSES:
                self.get_directory(scene.job_id).remove()
                mark_scene_evicted(self._store, scene.job_id)
                excess_bytes -= scene.byte_count
        return True

    def list_unrecorded_directories(self) -> list[JobDirectory]:
        """Return the directories that have no job in the database."""
        if job_ids := self.list_job_ids():
            job_ids -= {scene.job_id for scene in read_kept_scenes(self._store)}
        return [self.get_directory(job_id) for job_id in sorted(job_ids)]

    def remove_orphans(self) -> None:
        """Remove interrupted uploads, and the scenes of jobs that another server deleted.

        A scene of another store is kept for `job_hours`, since a restore may bring its job.
        """
        now = time.time()
        for directory in self.list_unrecorded_directories():
            with suppress(Timeout, FileNotFoundError):
                is_foreign = (
                    directory.has_scene() and not (directory.path / self._marker_name).exists()
                )
                min_age = self._retention_seconds if is_foreign else _MIN_ORPHAN_SECONDS
                is_old = now - directory.path.stat().st_mtime > min_age
                if is_old and not directory.format_1_record_path.exists():
                    with directory.create_lock():
                        # An upload may have ended, and released the lock, since the listing.
                        if not has_job(self._store, directory.job_id):
                            directory.remove()
