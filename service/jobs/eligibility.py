"""Decide which open jobs a server may run, and which jobs no server will ever run."""

from dataclasses import dataclass
from datetime import timedelta

from hsgdet.graph_store.jobs.records import JobRecord
from hsgdet.graph_store.vocabulary.snapshot import Vocabulary
from hsgdet.service.jobs.job import JobDetails
from hsgdet.service.jobs.scenes import SceneStore
from hsgdet.service.settings import Settings

RESTORED_MESSAGE = (
    "the store was restored from a backup that lacks this job's vocabulary version; "
    "submit the scene again"
)
SERVER_TIMEOUT = timedelta(seconds=10)
"""A job that no server has marked as serviceable for this long has no running server."""


@dataclass(frozen=True)
class JobEligibility:
    settings: Settings
    scenes: SceneStore
    fingerprint: str
    device: str

    def can_run(self, job: JobRecord) -> bool:
        return self._has_weights(job) and job.device in (None, self.device) and self._has_input(job)

    def find_failure(
        self, job: JobRecord, vocabulary: Vocabulary, unserviceable_for: timedelta
    ) -> str | None:
        """Return the reason to fail a job that this server cannot run, or None to let it wait."""
        if job.generation < vocabulary.generation:
            return RESTORED_MESSAGE
        if unserviceable_for < SERVER_TIMEOUT:
            return None
        has_scene = self._has_input(job)
        if has_scene and not self._has_weights(job) and vocabulary.fingerprint == self.fingerprint:
            return "the server's weights changed; submit the scene again"
        if self.settings.is_embedded and not has_scene:
            return "the scene is not in the data directory; submit it again"
        if unserviceable_for > timedelta(hours=self.settings.job_hours):
            return (
                f"for {self.settings.job_hours:g} hours no server has had this job's scene, "
                "model and device; submit the scene again"
            )
        return None

    def _has_input(self, job: JobRecord) -> bool:
        """A search of kept imagery needs only the database."""
        if self.scenes.get_directory(job.id).has_scene():
            return True
        return not job.scene_bytes and JobDetails.from_record(job).search is not None

    def _has_weights(self, job: JobRecord) -> bool:
        """Compare the hash in the model id, since its directory's name can differ by host."""
        return self.fingerprint.startswith(job.model.rpartition("@")[2])
