"""The response models of detection."""

from typing import Literal, NamedTuple, Self

from pydantic import BaseModel, Field, model_validator

Point = tuple[float, float]
Status = Literal["known", "discovered", "unknown"]


class Detection(BaseModel):
    box: tuple[float, float, float, float] = Field(
        description="x1, y1, x2, y2 in displayed pixels: the envelope of `polygon`"
    )
    polygon: tuple[Point, Point, Point, Point] = Field(description="The oriented box's corners")
    score: float
    status: Status
    class_id: int | None
    label: str
    path: list[str] = Field(description="From the root to the class, or to its likely ancestor")
    subclass: str | None = None
    confirmed: bool = Field(description="Whether the class is trained, or confirmed by a user")
    size_m: Point | None = Field(None, description="Width and height of `box`, in ground metres")
    length_m: float | None = Field(None, description="The polygon's long side, in ground metres")
    width_m: float | None = Field(None, description="The polygon's short side, in ground metres")
    orientation_deg: float | None = Field(
        None,
        description="The long side's direction, in [0, 180), clockwise from true north on a map "
        "and otherwise from the top of the image; null for a round or square object",
    )
    area_m2: float | None = Field(None, description="The polygon's area, in square metres")
    map_centre: Point | None = Field(None, description="x and y in the file's own coordinates")
    centre: Point | None = Field(None, description="Longitude and latitude, WGS 84")
    footprint: list[Point] | None = Field(None, description="The polygon's corners in WGS 84")
    id: int | None = Field(None, description="Set if the detection is stored in a collection")


class Reading(BaseModel):
    """The parameters with which an image is decoded and sliced."""

    bands: list[int] = Field(description="Red, green and blue; or one grey or palette band")
    stretch: Point | None = Field(description="The pixel values mapped to 0 and 255")
    mask: str
    crs: str | None
    gsd: Point | None = Field(description="Ground metres per pixel, in x and y")
    scale: Point = Field(description="Resampling factor before inference, in x and y")
    slices: int


class WindowCounts(BaseModel):
    searched: int = 0
    skipped: int = Field(0, description="Empty, or outside the area of interest")
    failed: int = Field(0, description="Could not be read")

    @property
    def done(self) -> int:
        return self.searched + self.skipped + self.failed


class CodedWarning(NamedTuple):
    """A warning. `code` is stable across releases, and `text` is not."""

    code: str
    text: str


class ImageSummary(BaseModel):
    filename: str | None
    width: int
    height: int
    warnings: list[str]
    warning_codes: list[str] = Field(
        [], description="A stable code for each item of `warnings`, in the same order"
    )
    reading: Reading
    windows: WindowCounts = WindowCounts()
    image_id: int | None = Field(None, description="Set if the image is stored in a collection")

    @model_validator(mode="after")
    def _pad_warning_codes(self) -> Self:
        """Job records and responses of releases up to 0.3 have warnings without codes."""
        self.warning_codes += ["unspecified"] * (len(self.warnings) - len(self.warning_codes))
        return self

    def add_warning(self, warning: CodedWarning | None) -> None:
        if warning and warning.text not in self.warnings:
            self.warnings.append(warning.text)
            self.warning_codes.append(warning.code)


class ImageResult(ImageSummary):
    detections: list[Detection]


class DetectReply(BaseModel):
    model: str
    vocabulary_version: int
    results: list[ImageResult]
