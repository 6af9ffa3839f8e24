import csv
import io

import numpy as np
import pytest
import shapely
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from pyproj import CRS, Geod, Transformer
from rasterio import Affine

from hsgdet.model.imagery.georeference import Georeference
from tests.support.doubles import BLUE, encode_image, make_image, open_block_service
from tests.support.rasters import UTM, encode_tiff

BASE = encode_tiff(make_image(), **UTM)


@pytest.fixture(scope="module")
def client(files, tmp_path_factory):
    with open_block_service(files, data_dir=tmp_path_factory.mktemp("data")) as (client, _):
        yield client


def request_result(client, content, **options):
    return (
        client.post("/detect", content=content, params=options)
        .raise_for_status()
        .json()["results"][0]
    )


def request_feature(client, content):
    [feature] = (
        client.post("/detect?format=geojson", content=content).raise_for_status().json()["features"]
    )
    return shapely.geometry.shape(feature["geometry"]), feature["properties"]


def test_detection_has_ground_size_and_coordinates(client):
    result = request_result(client, BASE)
    [detection] = result["detections"]
    assert (result["reading"]["crs"], result["reading"]["gsd"]) == ("EPSG:32633", [0.5002, 0.5002])
    assert detection["map_centre"] == [500_060, 3_999_975]
    assert detection["centre"] == pytest.approx([15.0006669, 36.1444927], abs=1e-7)
    assert detection["size_m"] == pytest.approx([20, 10], abs=0.02)


def test_a_rotated_file_keeps_its_rotation(client):
    transform = Affine(0.4330127, 0.25, 500_000, 0.25, -0.4330127, 4_000_000)
    shape, properties = request_feature(
        client, encode_tiff(make_image(), crs="EPSG:32633", transform=transform)
    )
    assert properties["map_centre"] == pytest.approx([500_064.46, 4_000_008.35], abs=0.01)
    to_degrees = Transformer.from_crs(32633, 4326, always_xy=True).transform
    corners = [
        to_degrees(*(transform @ corner)) for corner in [(100, 40), (140, 40), (140, 60), (100, 60)]
    ]
    assert shape.hausdorff_distance(shapely.Polygon(corners)) < 1e-7


@pytest.mark.parametrize(
    ("crs", "transform"),
    [
        ("EPSG:32633", UTM["transform"]),
        ("EPSG:32633", Affine(0.5, 0, 500_000, 0, 0.5, 4_000_000)),
        ("EPSG:4326", Affine(0.5 / 55_800, 0, 15, 0, -0.5 / 111_412, 60)),
        ("EPSG:3857", Affine(1, 0, 1_669_792, 0, -1, 8_399_738)),
        ("EPSG:2263", Affine(1.64042, 0, 990_000, 0, -1.64042, 200_000)),
    ],
    ids=["utm", "south up", "degrees", "mercator", "feet"],
)
def test_sizes_are_ground_metres_and_rings_run_anticlockwise(client, crs, transform):
    shape, properties = request_feature(
        client, encode_tiff(make_image(), crs=crs, transform=transform)
    )
    signed_area, _ = Geod(ellps="WGS84").geometry_area_perimeter(shape)
    assert [signed_area, properties["area_m2"]] == pytest.approx([200, 200], rel=0.01)


def test_anisotropic_pixels_are_resampled_to_square(client):
    transform = Affine(0.5 / 111_412, 0, 15, 0, -0.5 / 111_412, 60)
    result = request_result(client, encode_tiff(make_image(), crs="EPSG:4326", transform=transform))
    assert result["reading"]["scale"] == pytest.approx([0.5, 1], abs=0.01)
    assert result["detections"][0]["box"] == pytest.approx([100, 40, 140, 60], abs=2)


def test_a_feature_is_split_at_the_antimeridian(client):
    transform = Affine(0.5, 0, 819_451.55 - 60, 0, -0.5, 8_117_998.19 + 25)
    shape, _ = request_feature(
        client, encode_tiff(make_image(), crs="EPSG:32760", transform=transform)
    )
    assert sorted(round(part.centroid.x) for part in shape.geoms) == [-180, 180]
    assert all(part.exterior.is_ccw for part in shape.geoms)
    assert Geod(ellps="WGS84").geometry_area_perimeter(shape)[0] == pytest.approx(200, rel=0.01)


@pytest.mark.parametrize(
    "georeference",
    [{}, {"transform": UTM["transform"]}, {"crs": "EPSG:4326"}, UTM | {"crs": "EPSG:4326"}],
)
def test_map_formats_require_a_valid_georeference(client, georeference):
    content = encode_tiff(make_image(), **georeference)
    assert request_result(client, content)["detections"][0]["centre"] is None
    response = client.post("/detect?format=geojson", content=content)
    assert response.status_code == 422
    assert "no place on the map" in response.json()["detail"]


def test_gsd_option_applies_only_without_file_resolution(client):
    assert request_result(client, encode_image(make_image()), gsd=2)["detections"][0]["size_m"] == [
        80,
        40,
    ]
    assert (
        "outside the trained range"
        in request_result(client, encode_image(make_image()), gsd=10)["warnings"][0]
    )
    assert "gsd was ignored" in request_result(client, BASE, gsd=2)["warnings"][0]


def test_object_adjacent_to_nodata_is_kept(client):
    pixels = make_image()
    pixels[:, :100] = 0
    assert [
        d["box"] for d in request_result(client, encode_tiff(pixels, nodata=0))["detections"]
    ] == [[100, 40, 140, 60]]


def test_csv_escapes_formulas(client):
    parts = [("file", ("=SUM(1,2) 池.tif", BASE))]
    [row] = csv.DictReader(io.StringIO(client.post("/detect?format=csv", files=parts).text))
    assert (row["filename"], row["label"], row["x1"], row["map_x"]) == (
        "'=SUM(1,2) 池.tif",
        "airplane",
        "100.0",
        "500060.0",
    )


def test_coco_results_have_width_and_height(client):
    parts = [("file", ("a", BASE)), ("file", ("b", encode_image(make_image(colour=BLUE))))]
    known, unknown = client.post("/detect?format=coco", files=parts).json()
    assert (known["image_id"], known["bbox"], known["category_name"]) == (
        1,
        [100, 40, 40, 20],
        "airplane",
    )
    assert (unknown["image_id"], unknown["category_id"]) == (2, 0)


def test_png_output_has_the_box_drawn(client):
    drawn = np.asarray(
        Image.open(io.BytesIO(client.post("/detect?format=png", content=BASE).content))
    )
    assert drawn[60, 120].tolist() == [0, 230, 118]
    np.testing.assert_array_equal(drawn[70:], make_image()[70:])
    assert client.post("/detect?format=png", files=[("file", ("a", BASE))] * 2).status_code == 422


@given(
    zone=st.integers(1, 60),
    east=st.floats(300_000, 700_000),
    north=st.floats(100_000, 8_000_000),
    degrees=st.floats(0, 360),
    gsd=st.floats(0.05, 5),
)
def test_rotated_transform_gives_ground_sizes_and_round_trips(zone, east, north, degrees, gsd):
    transform = Affine.translation(east, north) * Affine.rotation(degrees) * Affine.scale(gsd, -gsd)
    georeference = Georeference(transform, CRS.from_epsg(32600 + zone))
    [sizes] = georeference.measure_box_sizes(np.array([[100, 40, 140, 60]]))
    assert sizes == pytest.approx([40 * gsd, 20 * gsd], rel=1e-3)
    back = Transformer.from_crs(4326, 32600 + zone, always_xy=True).transform
    assert ~transform * back(*georeference.to_lon_lat(np.array([7.0, 9.0]))) == pytest.approx(
        (7, 9), abs=1e-3
    )


@pytest.mark.parametrize(
    ("content", "options", "expected"),
    [
        (BASE, {"gsd": 2}, ["gsd_ignored"]),
        (encode_tiff(make_image(), transform=UTM["transform"]), {}, ["crs_missing"]),
        (
            encode_tiff(make_image().astype("u2")),
            {"gsd": 10},
            ["bands_assumed", "resolution_out_of_range"],
        ),
    ],
    ids=["gsd", "crs", "bands and resolution"],
)
def test_each_warning_has_a_code(client, content, options, expected):
    result = request_result(client, content, **options)
    assert result["warning_codes"] == expected
    assert len(result["warnings"]) == len(expected)
