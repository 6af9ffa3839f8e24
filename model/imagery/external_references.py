"""Reject untrusted files that reference another file or a URL."""

import re
import sqlite3
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

from rasterio import DatasetReader

from hsgdet.model.imagery.errors import ImageError, NotAnImageError
from hsgdet.model.imagery.file_content import iter_overlapping_chunks, open_content

_MAX_CRS_BYTES = 2**17
_GEOTIFF_CRS = re.compile(rb"ESRI PE String[^\0]*")
_LOWER_CASE_WKT = re.compile(rb"(?:cs|crs)\s*[\[(][^\0]*")
_FILE_KEYWORDS = re.compile(rb"EXTENSION|PARAMETERFILE|MODEL|PROJ[4 -]", re.IGNORECASE)
_PATH = re.compile(rb"\\|(?<!\w )/|/(?! \w)")  # not the slash of "WGS 84 / UTM zone 33N"
_RTREE_TABLE = re.compile(r"""CREATE VIRTUAL TABLE ("[^"]+"|\w+) USING rtree\s*\(""", re.IGNORECASE)


def reject_external_files(content: bytes | Path, driver: str | None) -> None:
    """Check the file before GDAL opens it, which already makes PROJ open a datum grid file."""
    if driver == "GPKG":
        _check_geopackage(content)
        return
    with open_content(content) as file:
        for chunk in iter_overlapping_chunks(file, _MAX_CRS_BYTES):
            crs_texts = _GEOTIFF_CRS.findall(chunk)
            if driver == "HFA":
                if b"externalrasterdms" in (lower_case := chunk.lower()):
                    raise ImageError(
                        "the IMG file keeps its pixels in an .ige file; convert it to GeoTIFF"
                    )
                crs_texts += _LOWER_CASE_WKT.findall(lower_case)
            for text in crs_texts:
                _check_crs_text(text)


def reject_external_overviews(dataset: DatasetReader) -> None:
    """Reject an OVERVIEW_FILE tag, since GDAL would serve downsampled reads from that file."""
    if dataset.get_tag_item("OVERVIEW_FILE", "OVERVIEWS") is not None:
        raise ImageError("the image names another file for its overviews; save it without them")


def _check_crs_text(text: bytes) -> None:
    if _FILE_KEYWORDS.search(text) and _PATH.search(text):
        raise ImageError("the image's CRS names a file; save it with an EPSG code")


def _check_geopackage(content: bytes | Path) -> None:
    """Use SQL, because SQLite splits long text across pages. A view can call GDAL's functions."""
    try:
        with closing(_connect_read_only(content)) as connection:
            for kind, name, root_page, sql in connection.execute(
                "SELECT lower(type), name, rootpage, sql FROM sqlite_master"
            ).fetchall():
                if _is_computed(kind, root_page, str(sql or "")):
                    raise ImageError(
                        f"the GeoPackage has a view or virtual table, {name!r}; "
                        "export the raster alone"
                    )
            for text in _iter_crs_texts(connection):
                _check_crs_text(text)
    except (sqlite3.Error, UnicodeError) as error:
        raise NotAnImageError("the file is not a GeoPackage, or is cut short") from error


def _is_computed(kind: str, root_page: object, sql: str) -> bool:
    if kind == "trigger" and re.match(r"CREATE\s+TRIGGER\b", sql, re.IGNORECASE):
        return False  # a read fires no trigger
    is_stored = root_page and (not sql or re.match(r"CREATE (TABLE|(UNIQUE )?INDEX)\b", sql))
    return not (is_stored or _RTREE_TABLE.match(sql))


def _connect_read_only(content: bytes | Path) -> sqlite3.Connection:
    if isinstance(content, Path):
        return sqlite3.connect(f"{content.resolve().as_uri()}?immutable=1", uri=True)
    connection = sqlite3.connect(":memory:")
    # Bytes 18 and 19 select write-ahead logging, which an in-memory database does not support.
    connection.deserialize(content[:18] + b"\1\1" + content[20:])
    return connection


def _iter_crs_texts(connection: sqlite3.Connection) -> Iterator[bytes]:
    cursor = connection.execute("SELECT * FROM gpkg_spatial_ref_sys")
    for row in cursor:
        for (column, *_), value in zip(cursor.description, row, strict=True):
            if column.lower().startswith("definition"):
                text = value if isinstance(value, bytes) else str(value).encode()
                if b"=" in text and not _LOWER_CASE_WKT.search(text.lower()):
                    raise ImageError("the GeoPackage's CRS is not WKT; save it with an EPSG code")
                yield text
