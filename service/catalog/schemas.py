"""The response models of the catalog."""

from typing import Literal

from pydantic import BaseModel, Field

from hsgdet.service.schemas import Detection, ImageSummary

ChangeKind = Literal["appeared", "disappeared", "unchanged"]


class ReviewSummary(BaseModel):
    label: str = Field(description="The accepted class or, with none, the last rejected one")
    accepted: bool
    rejected_labels: list[str]
    box_corrected: bool
    added: bool = Field(description="Whether a user added the object")
    reviewed_at: str | None


class StoredDetection(Detection):
    id: int
    image_id: int
    collection: str
    datetime: str | None = Field(description="When the image was taken, in RFC 3339")
    model: str = Field(description="The weights that detected it")
    review: ReviewSummary | None = None

    @property
    def accepted(self) -> bool:
        return bool(self.review and self.review.accepted)


STORED_COLUMNS: dict[str, type] = {
    "id": int,
    "image_id": int,
    "collection": object,
    "datetime": object,
    "model": object,
    "accepted": bool,
}
"""The fields of `StoredDetection` that tables append."""
CHANGE_COLUMNS = {**STORED_COLUMNS, "change": object, "before_id": int, "after_id": int}


class SimilarDetection(StoredDetection):
    similarity: float = Field(description="The cosine of the appearance embeddings")


class ChangedDetection(StoredDetection):
    change: ChangeKind
    before_id: int | None = Field(description="The object's detection in `before`, of any score")
    after_id: int | None = Field(description="The object's detection in `after`, of any score")


class CatalogReply(BaseModel):
    vocabulary_version: int
    relabelling_pending: int = Field(
        description="Stored detections whose labels predate the vocabulary's last change"
    )


class StoredDetectionPage(CatalogReply):
    detections: list[StoredDetection]
    next: str | None = Field(description="The URL of the next page")


class SimilarReply(CatalogReply):
    detections: list[SimilarDetection]


class Count(BaseModel):
    """It has the fields that the counts are grouped by."""

    polygon: str | int | None = Field(None, description="The feature's id, name or index")
    date: str | None = None
    image_id: int | None = None
    filename: str | None = None
    label: str | None = None
    count: int
    searched_area_m2: float | None = Field(None, description="Unless grouped by label alone")


class CountsReply(CatalogReply):
    counts: list[Count]
    total: int
    image_count: int = Field(description="The images whose envelopes meet the selection")
    searched_area_m2: float | None = Field(
        description="The ground that they cover in the selection; null if a resolution is unknown"
    )


class ChangesReply(CatalogReply):
    appeared: list[ChangedDetection]
    disappeared: list[ChangedDetection]
    unchanged: list[ChangedDetection]
    compared_area_m2: float = Field(description="The ground that was searched on both dates")


class CatalogImage(ImageSummary):
    image_id: int
    datetime: str | None
    model: str
    searched_area_m2: float | None


class ImagePage(BaseModel):
    images: list[CatalogImage]
    next: str | None = Field(description="The URL of the next page")
