"""The table of formats."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, Literal

from hsgdet.service.output.annotated_image import write_annotated_image
from hsgdet.service.output.json_formats import write_coco, write_geojson, write_json
from hsgdet.service.output.report import Report
from hsgdet.service.output.tables import write_csv, write_geopackage, write_geoparquet

FormatName = Literal["json", "geojson", "csv", "coco", "png", "gpkg", "parquet"]


@dataclass(frozen=True)
class OutputFormat:
    extension: str
    media_type: str
    write: Callable[[Report, BinaryIO], None]
    needs_georeference: bool = False
    is_single_image: bool = False


FORMATS: dict[FormatName, OutputFormat] = {
    "coco": OutputFormat(".coco.json", "application/json", write_coco),
    "json": OutputFormat(".json", "application/json", write_json),
    "geojson": OutputFormat(
        ".geojson", "application/geo+json", write_geojson, needs_georeference=True
    ),
    "gpkg": OutputFormat(
        ".gpkg", "application/geopackage+sqlite3", write_geopackage, needs_georeference=True
    ),
    "parquet": OutputFormat(
        ".parquet", "application/vnd.apache.parquet", write_geoparquet, needs_georeference=True
    ),
    "csv": OutputFormat(".csv", "text/csv; charset=utf-8", write_csv),
    "png": OutputFormat(".png", "image/png", write_annotated_image, is_single_image=True),
}


def find_format(path: Path) -> OutputFormat | None:
    return next((f for f in FORMATS.values() if path.name.lower().endswith(f.extension)), None)
