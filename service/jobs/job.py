"""The response models of `/jobs`, and their mapping to stored records."""

from datetime import datetime
from typing import Self

from pydantic import BaseModel, Field, computed_field

from hsgdet.graph_store.jobs.records import OPEN_STATUSES, JobRecord, JobStatus
from hsgdet.service.options import DetectOptions
from hsgdet.service.schemas import Detection, ImageSummary, Reading


class SearchProgress(BaseModel):
    """The images of a search of kept imagery, by outcome."""

    image_count: int
    searched_count: int = 0
    unchanged_count: int = Field(0, description="This adapter, or a later one, had searched them")
    not_kept_count: int = Field(0, description="Skipped: all or part of the imagery is missing")
    other_weights_count: int = Field(0, description="Skipped: other weights made their detections")
    skipped_image_ids: list[int] = Field([], description="The first 1,000")
    image_fraction: float = Field(0, description="How much of the current image is done")

    def compute_fraction(self) -> float:
        skipped_count = self.not_kept_count + self.other_weights_count
        done = self.searched_count + self.unchanged_count + skipped_count + self.image_fraction
        return done / self.image_count if self.image_count else 1


class JobDetails(BaseModel):
    """The JSON in a record's `details`."""

    options: DetectOptions
    filenames: list[str | None] = Field(description="The uploaded files; several form a mosaic")
    image: ImageSummary
    is_on_map: bool
    counts: dict[str, int] = Field({}, description="Detections so far, by label")
    search: SearchProgress | None = Field(None, description="Set if it searches kept imagery")

    @classmethod
    def from_record(cls, record: JobRecord) -> Self:
        return cls.model_validate_json(record.details)


class Job(JobDetails):
    id: str
    status: JobStatus = "queued"
    error: str | None = None
    model: str
    device: str | None = Field(description="Only a server on this device runs the job")
    vocabulary_version: int
    created_at: datetime
    expires_at: datetime | None = Field(None, description="Set when the job ends")

    @classmethod
    def from_record(cls, record: JobRecord) -> Self:
        return cls(**vars(record), **vars(JobDetails.from_record(record)))

    @computed_field  # type: ignore[prop-decorator]
    @property
    def progress(self) -> float:
        if self.search:
            return self.search.compute_fraction()
        return self.image.windows.done / max(self.image.reading.slices, 1)

    @property
    def is_open(self) -> bool:
        return self.status in OPEN_STATUSES


class DetectionPage(BaseModel):
    total: int = Field(description="Grows while the job is running")
    next_offset: int | None
    detections: list[Detection]


def build_unread_details(options: DetectOptions, filenames: list[str | None]) -> JobDetails:
    """Describe a job whose scene could not be opened, as an image of 0 x 0 pixels."""
    reading = Reading(
        bands=[], stretch=None, mask="none", crs=None, gsd=None, scale=(1, 1), slices=0
    )
    image = ImageSummary(filename=filenames[0], width=0, height=0, warnings=[], reading=reading)
    return JobDetails(options=options, filenames=filenames, image=image, is_on_map=False)
