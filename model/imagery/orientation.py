"""EXIF orientation, which GDAL leaves unapplied and viewers apply."""

from collections.abc import Mapping
from typing import NamedTuple

from numpy.typing import NDArray
from PIL import ExifTags

from hsgdet.model.arrays import Scalar

Bounds = tuple[float, float, float, float]


class Orientation(NamedTuple):
    """To display a stored image: swap its axes, then step along its rows and columns."""

    swap: bool = False
    rows: int = 1
    columns: int = 1

    def to_display(self, array: NDArray[Scalar]) -> NDArray[Scalar]:
        return (array.swapaxes(0, 1) if self.swap else array)[:: self.rows, :: self.columns]

    def to_stored_bounds(self, bounds: Bounds, width: int, height: int) -> Bounds:
        """Map `bounds` in the displayed `width` x `height` image to stored coordinates."""
        left, top, right, bottom = bounds
        if self.columns < 0:
            left, right = width - right, width - left
        if self.rows < 0:
            top, bottom = height - bottom, height - top
        return (top, left, bottom, right) if self.swap else (left, top, right, bottom)


_BY_TAG: dict[object, tuple[bool, int, int]] = {
    2: (False, 1, -1), 3: (False, -1, -1), 4: (False, -1, 1),
    5: (True, 1, 1), 6: (True, 1, -1), 7: (True, -1, -1), 8: (True, -1, 1),
}  # fmt: skip


def get_orientation(exif: Mapping[int, object]) -> Orientation:
    return Orientation(*_BY_TAG.get(exif.get(ExifTags.Base.Orientation), ()))
