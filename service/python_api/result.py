"""The result for one image, and its conversion to a GeoDataFrame."""

from typing import TYPE_CHECKING

from hsgdet.service.schemas import Detection, ImageResult

if TYPE_CHECKING:
    from geopandas import GeoDataFrame

_COLUMNS = [name for name in Detection.model_fields if name != "footprint"]
_COLUMN_DTYPES = {"class_id": "Int64", "confirmed": "bool"} | dict.fromkeys(
    ["score", "length_m", "width_m", "orientation_deg", "area_m2"], "float64"
)


class DetectionResult(ImageResult):
    """One item of the `results` of `POST /detect`, with the response's model and version."""

    model: str
    vocabulary_version: int

    @property
    def is_georeferenced(self) -> bool:
        """Whether detections have longitudes and latitudes."""
        if self.detections:
            return self.detections[0].footprint is not None
        return self.reading.crs is not None and "crs_missing" not in self.warning_codes

    def to_geodataframe(self) -> "GeoDataFrame":
        """Return one row per detection, with the properties of the GeoJSON format as columns.

        The geometry is `footprint` in EPSG:4326 if the image is georeferenced. Otherwise it is
        `polygon` in pixels, and the frame has no CRS.
        """
        import geopandas
        import pandas
        import shapely

        from hsgdet.service.output.json_formats import detections_to_geometries

        table = pandas.DataFrame([d.model_dump() for d in self.detections], columns=_COLUMNS)
        table.insert(0, "filename", self.filename)
        geometries = (
            detections_to_geometries(self.detections)
            if self.is_georeferenced
            else [shapely.Polygon(d.polygon) for d in self.detections]
        )
        geometry = geopandas.GeoSeries(
            geometries, crs="EPSG:4326" if self.is_georeferenced else None
        )
        return geopandas.GeoDataFrame(table.astype(_COLUMN_DTYPES), geometry=geometry)
