"""Options for reading an image file."""

from typing import Annotated

from pydantic import BaseModel, Field


class ReadOptions(BaseModel, extra="forbid"):
    bands: Annotated[str, Field(pattern=r"^[0-9]{1,3}(,[0-9]{1,3},[0-9]{1,3})?$")] | None = Field(
        None, description="Red, green and blue, as in 3,2,1; or one band"
    )
    gsd: float | None = Field(
        None, ge=1e-4, le=1e5, description="Metres a pixel, where the file does not say"
    )

    @property
    def band_numbers(self) -> tuple[int, ...] | None:
        return tuple(map(int, self.bands.split(","))) if self.bands else None
