"""The request and response models of review."""

from typing import Annotated, Literal, Self

import numpy as np
import shapely
from pydantic import BaseModel, ConfigDict, Field, StrictBool, model_validator

from hsgdet.model.arrays import FloatArray
from hsgdet.model.boxes import boxes_to_polygons
from hsgdet.service.catalog.schemas import CatalogReply, StoredDetection
from hsgdet.service.options import MAX_SQL_INTEGER

_Coordinate = Annotated[float, Field(ge=-1e7, le=1e7, allow_inf_nan=False)]
_Point = tuple[_Coordinate, _Coordinate]
_Box = tuple[_Coordinate, _Coordinate, _Coordinate, _Coordinate]
Label = Annotated[str, Field(min_length=1, max_length=1000)]
_ImageId = Annotated[int, Field(ge=1, le=MAX_SQL_INTEGER)]


class _BoxRequest(BaseModel):
    model_config = ConfigDict(extra="forbid")

    box: _Box | None = Field(None, description="x1, y1, x2, y2, in the image's pixels")

    @model_validator(mode="after")
    def _check_box(self) -> Self:
        if self.box and not (self.box[0] < self.box[2] and self.box[1] < self.box[3]):
            raise ValueError("box must be x1, y1, x2, y2, with x1 < x2 and y1 < y2")
        return self


class _OutlineRequest(_BoxRequest):
    polygon: tuple[_Point, _Point, _Point, _Point] | None = Field(
        None, description="Four corners in order, in the image's pixels"
    )

    @model_validator(mode="after")
    def _check_polygon(self) -> Self:
        if self.polygon and self.box:
            raise ValueError("give box or polygon, not both")
        if self.polygon and not shapely.Polygon(self.polygon).is_valid:
            raise ValueError("polygon has no area, or its edges cross; give the corners in order")
        return self

    def to_polygon(self) -> FloatArray | None:
        if self.box:
            return boxes_to_polygons(np.array([self.box]))[0]
        return np.array(self.polygon) if self.polygon else None


class ReviewRequest(_OutlineRequest):
    label: Label | None = Field(None, description="Default: the detection's own")
    accepted: StrictBool = Field(True, description="Whether the object is of that class")

    @model_validator(mode="after")
    def _check_rejection(self) -> Self:
        if not self.accepted and (self.box or self.polygon):
            raise ValueError("box and polygon correct an accepted object; omit them to reject")
        return self


class NewObject(_OutlineRequest):
    image_id: _ImageId
    label: Label

    @model_validator(mode="after")
    def _require_outline(self) -> Self:
        if not (self.box or self.polygon):
            raise ValueError("give the object's box or polygon")
        return self


class NewLabelledArea(_BoxRequest):
    image_id: _ImageId
    label: Label
    unreviewed: Literal["accept", "reject"] | None = Field(
        None, description="The decision on the area's unreviewed detections of the class"
    )


class MemberBox(_BoxRequest):
    member: int = Field(ge=0, lt=2**63)
    box: _Box = Field(description="x1, y1, x2, y2, in the pixels of /crops/{member}/context")


class LabelledAreaReply(BaseModel):
    id: int
    image_id: int
    label: str
    box: tuple[int, int, int, int]
    footprint: list[tuple[float, float]] | None = Field(description="The box's corners in WGS 84")
    created_at: str | None


class LabelledAreaList(BaseModel):
    areas: list[LabelledAreaReply]


class QueuedDetection(StoredDetection):
    reason: Literal["random", "uncertain"]


class PrecisionEstimate(BaseModel):
    """The fraction of the model's selected detections, before any review, that are correct."""

    estimate: float | None = Field(description="Null until 5 random detections are answered")
    lower: float
    upper: float
    confidence: float
    sample_size: int = Field(description="The answers that form a random sample")
    reviewed_count: int
    detection_count: int


class ReviewQueue(CatalogReply):
    detections: list[QueuedDetection]
    precision: PrecisionEstimate
