"""Sidecar files and areas of interest."""

import geopandas
import numpy as np
import pytest
import shapely
from pyproj import CRS
from rasterio import Affine

from hsgdet.model.imagery.area import parse_area
from hsgdet.model.imagery.decoding import open_scene
from hsgdet.model.imagery.errors import AreaError, ImageError
from hsgdet.model.imagery.georeference import Georeference
from hsgdet.model.imagery.scene_geometry import SceneGeometry
from hsgdet.model.imagery.sidecars import read_sidecar_transform
from tests.support.doubles import encode_image, make_image
from tests.support.rasters import UTM, encode_tiff

BLOCK_CENTRE = [15.0006669, 36.1444927]
WORLD_FILE = "0.5\n0\n0\n-0.5\n500000.25\n3999999.75\n"
ESRI_WKT = CRS(32633).to_wkt("WKT1_ESRI")
ARCINFO_PRJ = "Projection UTM\nZone 33\nDatum WGS84\nSpheroid WGS84\nUnits METERS\nParameters\n"
AUX_XML = (
    f"<PAMDataset><SRS>{ESRI_WKT}</SRS>"
    "<GeoTransform>500000, 0.5, 0, 4000000, 0, -0.5</GeoTransform></PAMDataset>"
)
SCENE = SceneGeometry(256, 256, Georeference(UTM["transform"], CRS(UTM["crs"])), None)
UTM_AREA = geopandas.GeoSeries([shapely.box(500_040, 3_999_960, 500_080, 3_999_990)], crs=32633)


def locate_block(directory, name, sidecars):
    is_tiff = name.endswith(".tif")
    content = encode_tiff(make_image(), **UTM) if is_tiff else encode_image(make_image())
    (directory / name).write_bytes(content)
    for sidecar_name, text in sidecars.items():
        (directory / sidecar_name).write_text(text)
    with open_scene(directory / name) as scene:
        return scene.to_lon_lat(np.array([120.0, 50.0]))


@pytest.mark.parametrize(
    ("name", "sidecars"),
    [
        ("a.tif", {"a.prj": ARCINFO_PRJ.replace("33", "34")}),
        ("a.tif", {"a.prj": "not a CRS"}),
        ("A.PNG", {"A.PGW": WORLD_FILE, "A.PRJ": ESRI_WKT}),
        ("a.png", {"A.Pgw": WORLD_FILE, "A.Prj": ARCINFO_PRJ}),
        ("a.png", {"A.PNG.AUX.XML": AUX_XML}),
    ],
)
def test_own_crs_takes_precedence_and_sidecars_match_in_any_case(tmp_path, name, sidecars):
    assert locate_block(tmp_path, name, sidecars) == pytest.approx(BLOCK_CENTRE, abs=1e-7)


def test_rotated_world_file_is_read_as_gdal_reads_it(tmp_path):
    (path := tmp_path / "a.png").write_bytes(encode_image(make_image()))
    (tmp_path / "a.pgw").write_text("0.4\n0.3\n0.2\n-0.5\n500000\n4000000\n")
    with open_scene(path) as scene:
        assert read_sidecar_transform(path).almost_equals(scene.georeference.transform)


def test_invalid_prj_is_an_error_if_it_is_needed(tmp_path):
    with pytest.raises(ImageError, match=r"a\.png: its \.prj"):
        locate_block(tmp_path, "a.png", {"a.pgw": WORLD_FILE, "a.prj": "not a CRS"})


@pytest.mark.filterwarnings("ignore:'crs' was not provided")
@pytest.mark.parametrize(
    ("name", "frame"),
    [
        ("a.shp", UTM_AREA),
        ("a.shp.zip", UTM_AREA.to_crs(3857)),
        ("a.gpkg", UTM_AREA),
        ("a.kml", UTM_AREA.to_crs(4326)),
        ("a.geojson", UTM_AREA),
        ("no-crs.geojson", geopandas.GeoSeries(list(UTM_AREA))),
        ("no-crs.shp", geopandas.GeoSeries(list(UTM_AREA))),
        ("500040,3999960,500080,3999990", None),
    ],
)
def test_area_is_the_same_in_any_format_and_crs(tmp_path, monkeypatch, name, frame):
    monkeypatch.chdir(tmp_path)
    if frame is not None:
        frame.to_file(name)
    area, expected = parse_area(name).project_onto([SCENE]), UTM_AREA.to_crs(4326)[0]
    assert (area ^ expected).area < 1e-4 * expected.area


def test_projected_area_is_split_at_the_antimeridian():
    georeference = Georeference(Affine(0.5, 0, 819_391.55, 0, -0.5, 8_118_023.19), CRS(32760))
    area = parse_area("819400,8117950,819500,8118020").project_onto(
        [SceneGeometry(256, 256, georeference, None)]
    )
    assert len(area.geoms) == 2 and area.area < 1e-5


@pytest.mark.parametrize("bounds", ["36.1,15,36.2,15.1", "30,120,31,121", "0,0,9000,9000"])
def test_area_that_intersects_no_image_gives_both_extents(bounds):
    with pytest.raises(AreaError, match=rf"{bounds} and the images are at 15,36\.14"):
        parse_area(bounds).project_onto([SCENE])


def test_area_without_polygons_is_rejected(tmp_path):
    (path := tmp_path / "a.geojson").write_text('{"type": "Point", "coordinates": [15, 36]}')
    with pytest.raises(AreaError, match="no polygon"):
        parse_area(str(path))
    path.write_text("text")
    with pytest.raises(AreaError, match="not a readable"):
        parse_area(str(path))
