"""Request options for reading an image, detecting and filtering."""

from pydantic import BaseModel, Field

from hsgdet.model.imagery.options import ReadOptions
from hsgdet.service.catalog.options import StorageOptions
from hsgdet.service.schemas import Status

DEFAULT_MIN_SCORE = 0.35
MAX_SQL_INTEGER = 2**31 - 1
"""The upper bound of versions, class ids and offsets: a 32-bit SQL integer."""


class FilterOptions(BaseModel):
    label: list[str] = Field([], description="Return only these classes and their descendants")
    status: list[Status] = Field([], description="Return only detections of these statuses")


class DetectOptions(StorageOptions, FilterOptions, ReadOptions):
    learn: bool = Field(True, description="false leaves the buffer and the vocabulary untouched")
    min_score: float = Field(DEFAULT_MIN_SCORE, ge=0, le=1)
    vocabulary_version: int | None = Field(None, ge=1, le=MAX_SQL_INTEGER)
