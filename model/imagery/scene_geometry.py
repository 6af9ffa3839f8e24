"""A scene's size and position on the ground, which need no open file."""

from hsgdet.model.arrays import FloatArray
from hsgdet.model.boxes import as_boxes, compute_box_sizes
from hsgdet.model.imagery.georeference import Georeference
from hsgdet.model.polygons import compute_side_vectors


class SceneGeometry:
    def __init__(
        self, width: int, height: int, georeference: Georeference | None, stated_gsd: float | None
    ) -> None:
        self.width, self.height = width, height
        self.georeference = georeference
        self.is_georeferenced = False
        self.gsd = (stated_gsd, stated_gsd) if stated_gsd else None
        if georeference:
            x, y = width // 2, height // 2
            [measured] = georeference.measure_box_sizes(as_boxes([x, y, x + 1, y + 1]))
            if (measured > 0).all():
                self.is_georeferenced = True
                self.gsd = float(measured[0]), float(measured[1])

    def measure_box_sizes(self, boxes: FloatArray) -> FloatArray | None:
        if self.georeference and self.is_georeferenced:
            return self.georeference.measure_box_sizes(boxes)
        return compute_box_sizes(boxes) * self.gsd if self.gsd else None

    def measure_side_vectors(self, polygons: FloatArray) -> FloatArray:
        """(n, 2, 2) side vectors: east and north on a map, and otherwise right and up.

        They are in metres, or in pixels if `gsd` is None.
        """
        if self.georeference and self.is_georeferenced:
            return self.georeference.measure_side_vectors(polygons)
        return compute_side_vectors(polygons) * (self.gsd or 1) * (1, -1)

    def to_lon_lat(self, points: FloatArray) -> FloatArray | None:
        return (
            self.georeference.to_lon_lat(points)
            if self.georeference and self.is_georeferenced
            else None
        )
