"""Read the georeference that a local image keeps in files beside it, in any letter case."""

from functools import lru_cache
from pathlib import Path
from tempfile import TemporaryDirectory
from xml.etree import ElementTree

import rasterio
from pyproj import CRS
from pyproj.exceptions import CRSError

from hsgdet.model.imagery.errors import ImageError

_ONE_CELL_GRID = "ncols 1\nnrows 1\nxllcorner 0\nyllcorner 0\ncellsize 1\n0\n"


def list_sidecar_names(image: Path) -> list[str]:
    """Return the lower-case names of the files that may describe `image`."""
    name, stem = image.name.lower(), image.stem.lower()
    return [
        *(name + extension for extension in (".aux.xml", ".ovr", ".msk")),
        *(stem + extension for extension in (".prj", ".rrd", ".ige")),
        *(stem + extension for extension in _list_world_file_extensions(image)),
    ]


def read_sidecar_transform(image: Path) -> rasterio.Affine | None:
    """Read the transform of an `.aux.xml` or a world file that GDAL did not find."""
    try:
        if text := _read_aux_element(image, "GeoTransform"):
            return rasterio.Affine.from_gdal(*map(float, text.split(",")))
        for extension in _list_world_file_extensions(image):
            if path := _find_sibling(image, image.stem + extension):
                a, d, b, e, x, y = map(float, path.read_text("utf-8-sig").replace(",", ".").split())
                # A world file locates the centre of the first pixel.
                return rasterio.Affine(a, b, x - (a + b) / 2, d, e, y - (d + e) / 2)
    except (ValueError, TypeError) as error:
        raise ImageError("its world file or .aux.xml does not hold six numbers") from error
    return None


def read_sidecar_crs(image: Path) -> CRS | None:
    """Read the CRS of an `.aux.xml` that GDAL did not find, or of a `.prj`."""
    text = _read_aux_element(image, "SRS")
    if not text and (path := _find_sibling(image, image.stem + ".prj")):
        text = path.read_text("utf-8-sig", errors="replace").strip()
    try:
        return CRS(text) if text else None
    except CRSError:
        return _parse_arcinfo_crs(str(text))


def _parse_arcinfo_crs(text: str) -> CRS:
    """rasterio reaches GDAL's parser of this keyword format only through an ASCII grid."""
    with TemporaryDirectory(prefix="hsgdet-") as directory:
        Path(directory, "grid.prj").write_text(text, "utf-8")
        Path(directory, "grid.asc").write_text(_ONE_CELL_GRID)
        with rasterio.DatasetReader(Path(directory, "grid.asc"), driver="AAIGrid") as grid:
            if not grid.crs:
                raise ImageError("its .prj file is not a CRS in WKT or ArcInfo format")
            return CRS(grid.crs.to_wkt())


def _list_world_file_extensions(image: Path) -> list[str]:
    suffix = image.suffix.lower()
    return [f"{suffix[:2]}{suffix[-1:]}w", f"{suffix}w", ".wld"] if suffix else [".wld"]


def _read_aux_element(image: Path, tag: str) -> str | None:
    path = _find_sibling(image, image.name + ".aux.xml")
    try:
        return ElementTree.parse(path).findtext(tag) if path else None
    except ElementTree.ParseError as error:
        raise ImageError(f"its .aux.xml file is not XML: {error}") from error


def _find_sibling(image: Path, name: str) -> Path | None:
    if (path := image.with_name(name)).is_file():
        return path
    return _index_directory(image.parent.absolute(), image.parent.stat().st_mtime_ns).get(
        name.lower()
    )


@lru_cache(maxsize=16)
def _index_directory(directory: Path, modified_ns: int) -> dict[str, Path]:
    """`modified_ns` invalidates the cache."""
    return {path.name.lower(): path for path in directory.glob("*")}
