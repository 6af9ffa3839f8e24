"""CSV, GeoPackage and GeoParquet: a row for each detection, with the same columns."""

import codecs
import csv
import json
import shutil
from functools import partial
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import BinaryIO

import numpy as np
import shapely

from hsgdet.service.output.json_formats import detections_to_geometries
from hsgdet.service.output.report import Report
from hsgdet.service.schemas import Detection

_TEXT_COLUMNS = ("filename", "status", "label", "subclass", "path")
_FLOAT_COLUMNS = (
    "score",
    "x1",
    "y1",
    "x2",
    "y2",
    "width_m",
    "height_m",
    "area_m2",
    "longitude",
    "latitude",
    "map_x",
    "map_y",
)
_COLUMNS: dict[str, type] = (
    dict.fromkeys(_TEXT_COLUMNS, object)
    | {"class_id": int, "confirmed": bool}
    | dict.fromkeys(_FLOAT_COLUMNS, float)
    # `width_m` is the envelope's extent across the image, so the short side has another name.
    | dict.fromkeys(("length_m", "oriented_width_m", "orientation_deg"), float)
    | {"polygon": object}
)
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "\n")


def _get_columns(report: Report) -> dict[str, type]:
    return {**_COLUMNS, **report.extra_columns}


def _build_row(report: Report, filename: str | None, d: Detection) -> list[object]:
    missing_pair = (None, None)
    text = [filename, d.status, d.label, d.subclass, " > ".join(d.path)]
    geographic = [
        *(d.size_m or missing_pair),
        d.area_m2,
        *(d.centre or missing_pair),
        *(d.map_centre or missing_pair),
    ]
    ring = ", ".join(f"{x} {y}" for x, y in (*d.polygon, d.polygon[0]))
    oriented = [d.length_m, d.width_m, d.orientation_deg, f"POLYGON (({ring}))"]
    extra = [getattr(d, name) for name in report.extra_columns]
    return [*text, d.class_id, d.confirmed, d.score, *d.box, *geographic, *oriented, *extra]


def write_csv(report: Report, file: BinaryIO) -> None:
    def escape_formula(cell: object) -> object:
        """Prefix text that a spreadsheet would evaluate as a formula."""
        is_formula = isinstance(cell, str) and cell.lstrip(" ").startswith(_FORMULA_STARTS)
        return f"'{cell}" if is_formula else cell

    writer = csv.writer(codecs.getwriter("utf-8")(file))
    writer.writerow(_get_columns(report))
    writer.writerows(map(escape_formula, _build_row(report, *row)) for row in report.iter_rows())


def write_geopackage(report: Report, file: BinaryIO) -> None:
    with TemporaryDirectory() as directory:  # GDAL appends only to a file with a name
        _write_layer(report, path := Path(directory, "detections.gpkg"))
        with path.open("rb") as written:
            shutil.copyfileobj(written, file)


def write_geoparquet(report: Report, file: BinaryIO) -> None:
    """GeoParquet 1.1 with WKB geometries. With no `crs` member, it is longitude and latitude."""
    import pyarrow as pa
    from pyarrow.parquet import ParquetWriter

    types = {object: pa.string(), int: pa.int64(), bool: pa.bool_(), float: pa.float64()}
    geometry = {"encoding": "WKB", "geometry_types": [], "orientation": "counterclockwise"}
    metadata = {"version": "1.1.0", "primary_column": "geometry", "columns": {"geometry": geometry}}
    fields = [(name, types[dtype]) for name, dtype in _get_columns(report).items()]
    schema = pa.schema([*fields, ("geometry", pa.binary())], {"geo": json.dumps(metadata)})
    with ParquetWriter(file, schema, compression="zstd") as writer:
        for filenames, detections in report.iter_chunks():
            columns = zip(*map(partial(_build_row, report), filenames, detections), strict=True)
            shapes = shapely.to_wkb(detections_to_geometries(detections))
            writer.write_table(pa.table([*columns, shapes], schema=schema))


def _write_layer(report: Report, path: Path) -> None:
    from pyogrio.raw import write  # deferred: it loads a second GDAL

    chunks, dtypes = report.iter_chunks(), _get_columns(report)
    first_chunk = next(chunks, ((), ()))  # with no detections, the layer is still created
    for chunk_index, (filenames, detections) in enumerate(chain([first_chunk], chunks)):
        rows = list(map(partial(_build_row, report), filenames, detections))
        columns = np.array(rows, dtype=object).reshape(-1, len(dtypes)).T
        missing = columns == None  # noqa: E711 (elementwise)
        write(
            str(path),
            shapely.to_wkb(detections_to_geometries(detections)),
            [
                column.astype(dtype)
                for column, dtype in zip(
                    np.where(missing, 0, columns), dtypes.values(), strict=True
                )
            ],
            list(dtypes),
            field_mask=list(missing),
            layer="detections",
            driver="GPKG",
            geometry_type="MultiPolygon",
            promote_to_multi=True,
            crs="EPSG:4326",
            append=chunk_index > 0,
            dataset_options={"VERSION": "1.3"},  # GDAL before 3.7 warns of 1.4
        )
