"""An open image, in display orientation."""

from datetime import datetime

import numpy as np

from hsgdet.model.image_ops import resize_image
from hsgdet.model.imagery.georeference import Georeference
from hsgdet.model.imagery.orientation import Bounds, Orientation
from hsgdet.model.imagery.raster import Patch, Raster
from hsgdet.model.imagery.scale import choose_scale
from hsgdet.model.imagery.scene_geometry import SceneGeometry


class Scene(SceneGeometry):
    def __init__(
        self,
        raster: Raster,
        stored_size: tuple[int, int],
        orientation: Orientation,
        georeference: Georeference | None,
        stated_gsd: float | None,
        acquired_at: datetime | None = None,
    ) -> None:
        width, height = stored_size[::-1] if orientation.swap else stored_size
        super().__init__(width, height, georeference, stated_gsd)
        self.acquired_at = acquired_at
        """When the image was taken, in UTC; None if its metadata does not say."""
        self.raster = raster
        self._orientation = orientation
        self._full_patch: Patch | None = None
        self.warnings: list[str] = []
        self.warning_codes: list[str] = []
        if raster.bands.warning:
            self.add_warning("bands_assumed", raster.bands.warning)

        if georeference and not self.is_georeferenced:
            self.add_warning(
                "crs_missing", "the file has map coordinates, but no CRS that puts them on Earth"
            )
        if stated_gsd and self.gsd and not np.isclose(stated_gsd, max(self.gsd), rtol=0.1):
            self.add_warning(
                "gsd_ignored", f"gsd was ignored: the file's own is {max(self.gsd):.3g} m"
            )
        self.scale, warnings = choose_scale(self.gsd)
        for warning in warnings:
            self.add_warning("resolution_out_of_range", warning)

    def add_warning(self, code: str, text: str) -> None:
        self.warning_codes.append(code)
        self.warnings.append(text)

    def read(self, bounds: Bounds, width: int, height: int) -> Patch:
        """Read `bounds`, resampled to `width` x `height`."""
        left, top, right, bottom = integer_bounds = tuple(map(int, bounds))
        is_native = integer_bounds == bounds and (right - left, bottom - top) == (width, height)
        if is_native and self._full_patch:
            window = np.s_[top:bottom, left:right]
            return Patch(self._full_patch.pixels[window], self._full_patch.valid[window])
        is_full_extent = bounds == (0, 0, self.width, self.height)
        if is_full_extent and self._full_patch and self._full_patch.valid.all():
            return Patch(
                resize_image(self._full_patch.pixels, width, height), np.ones((height, width), bool)
            )
        patch = self._decode(bounds, width, height)
        # Cache it for crops and the coarse pass, or GDAL would decode a JPEG again for each.
        if is_native and is_full_extent:
            self._full_patch = patch
        return patch

    def _decode(self, bounds: Bounds, width: int, height: int) -> Patch:
        stored = self._orientation.to_stored_bounds(bounds, self.width, self.height)
        patch = self.raster.read(
            stored, *((height, width) if self._orientation.swap else (width, height))
        )
        return Patch(
            np.ascontiguousarray(self._orientation.to_display(patch.pixels)),
            np.ascontiguousarray(self._orientation.to_display(patch.valid)),
        )
