import json

import geopandas
import numpy as np
import pytest
import rasterio.shutil
import shapely
from rasterio import Affine

from hsgdet.model.data.datasets import load_split
from hsgdet.model.data.images import DataError
from tests.support.doubles import encode_image, make_image
from tests.support.label_sets import load_whole_split, write_files
from tests.support.rasters import UTM, encode_tiff

PIXELS = make_image(256, 256)
BLOCK = shapely.box(100, 40, 140, 60)
ROTATED = shapely.Polygon([(33, 101), (65, 125), (47, 149), (15, 125)])


def encode_tile(column=0):
    transform = UTM["transform"] @ Affine.translation(256 * column, 0)
    return encode_tiff(PIXELS, crs=UTM["crs"], transform=transform)


def write_layer(path, polygons, crs="EPSG:4326", transform=UTM["transform"], layer=None, **fields):
    """Write `polygons`, which are in pixels of the image with `transform`."""
    geometry = geopandas.GeoSeries(polygons, crs=UTM["crs"])
    geometry = geometry.affine_transform(transform.to_shapely()).to_crs(crs)
    geopandas.GeoDataFrame(fields, geometry=geometry).to_file(path, layer=layer)


@pytest.mark.parametrize(
    ("name", "crs"),
    [
        ("labels.geojson", "EPSG:4326"),
        ("labels.geojson", "EPSG:32633"),
        ("train.json", "EPSG:4326"),
        ("labels.gpkg", "EPSG:3035"),  # northing before easting
        ("labels.shp", "EPSG:3857"),
    ],
)
@pytest.mark.parametrize("angle", [0, 30])
def test_polygons_in_any_crs_become_pixel_boxes(tmp_path, name, crs, angle):
    transform = UTM["transform"] @ Affine.rotation(angle)
    write_files(tmp_path, {"a.tif": encode_tiff(PIXELS, crs=UTM["crs"], transform=transform)})
    disc = shapely.Point(200, 200).buffer(10)
    fields = {"Class": ["ship", "ship", "tank"], "name": ["x", "y", "z"]}
    write_layer(tmp_path / name, [BLOCK, ROTATED, disc], crs, transform, **fields)
    [image] = load_split(tmp_path, "train")
    assert image.labels == ("ship", "ship", "tank")
    for corners, expected in zip(image.polygons, [BLOCK, ROTATED, disc.envelope], strict=True):
        assert shapely.Polygon(corners).hausdorff_distance(expected) < 0.01


def test_world_file_georeferences_an_image(tmp_path):
    files = {"a.png": encode_image(PIXELS), "a.pgw": "0.5\n0\n0\n-0.5\n500000.25\n3999999.75\n"}
    write_files(tmp_path, files | {"a.prj": geopandas.GeoSeries(crs=UTM["crs"]).crs.to_wkt()})
    write_layer(tmp_path / "ships.geojson", [BLOCK], label=["ship"])
    np.testing.assert_allclose(load_split(tmp_path, "train")[0].boxes, [BLOCK.bounds], atol=0.01)


def test_raster_geopackage_is_an_image_and_not_a_layer(tmp_path):
    write_files(tmp_path, {"a.tif": encode_tile()})
    rasterio.shutil.copy(tmp_path / "a.tif", tmp_path / "b.gpkg", driver="GPKG")
    write_layer(tmp_path / "labels.gpkg", [BLOCK], label=["ship"])
    assert [image.labels for image in load_split(tmp_path, "train")] == [("ship",)] * 2


def test_one_layer_labels_the_tiles_within_its_extent(tmp_path):
    write_files(tmp_path, {f"{column}.tif": encode_tile(column) for column in range(5)})
    polygons = [shapely.box(250, 40, 270, 60), shapely.box(800, 40, 820, 60)]
    write_layer(tmp_path / "labels.gpkg", polygons, layer="ship")
    images = load_whole_split(tmp_path, "val")
    assert [image.boxes.round().tolist() for image in images] == [
        [[250, 40, 256, 60]], [[0, 40, 14, 60]], [], [[32, 40, 52, 60]]
    ]  # fmt: skip
    assert {image.labelled_classes for image in images} == {frozenset(["ship"])}


@pytest.mark.parametrize("splits_are_layers", [False, True])
def test_splits_come_from_directories_or_layer_names(tmp_path, splits_are_layers):
    names = ["a.tif", "b.tif"] if splits_are_layers else ["train/a.tif", "val/b.tif"]
    write_files(tmp_path, {name: encode_tile(column) for column, name in enumerate(names)})
    layers = ["train", "val"] if splits_are_layers else ["west", "east"]
    write_layer(tmp_path / "labels.gpkg", [BLOCK], layer=layers[0], label=["ship"])
    polygon = shapely.box(300, 40, 320, 60)
    write_layer(tmp_path / "labels.gpkg", [polygon], layer=layers[1], label=["tank"])
    [train], [val] = load_split(tmp_path, "train"), load_split(tmp_path, "val")
    assert (train.labels, val.labels) == (("ship",), ("tank",))


def test_layer_with_the_stem_of_an_image_labels_only_that_image(tmp_path):
    for stem in "ab":
        write_files(tmp_path, {f"{stem}.tif": encode_tile()})
        write_layer(tmp_path / f"{stem}.geojson", [BLOCK], label=[stem])
    assert [image.labels for image in load_split(tmp_path, "train")] == [("a",), ("b",)]


def test_image_in_two_splits_is_rejected(tmp_path):
    write_files(tmp_path, {"a.tif": encode_tile()})
    for split, polygon in (("train", BLOCK), ("val", ROTATED)):
        write_layer(tmp_path / f"{split}.geojson", [polygon], label=["ship"])
    with pytest.raises(DataError, match="has labels of the splits train and val"):
        load_split(tmp_path, "val")


def make_geojson(geometry=None, **properties):
    valid = shapely.geometry.mapping(shapely.box(15.0005, 36.1444, 15.0007, 36.1445))
    features = [
        {"type": "Feature", "geometry": geometry or valid, "properties": properties}
        for geometry, properties in ((valid, {"label": "ship"}), (geometry, properties))
    ]
    return json.dumps({"type": "FeatureCollection", "features": features}, indent=1)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (make_geojson(label="ship")[:100], r"a\.geojson, line \d+, column \d+: it is truncated"),
        ('{"a": 1}', "is not a GeoJSON FeatureCollection"),
        (make_geojson().replace('"Feature"', '"feature"', 1), "feature 1: its 'type' must be"),
        (make_geojson().replace("15.0005", "Infinity", 1), "feature 1: .* invalid geometry"),
        (make_geojson(), "feature 2: it has no 'label'"),
        (make_geojson({"type": "Point", "coordinates": [15, 36]}), "feature 2: .* not a Point"),
        (make_geojson({"type": "Polygon", "coordinates": [1]}), "feature 2: .* invalid geometry"),
        (make_geojson(x="y").replace("label", "z"), "name the class field 'label'; .*: [xz], [xz]"),
        (make_geojson(label="ship").replace("15.000", "51.000"), r"spans 51\.0005.* spans 500000"),
    ],
    ids=lambda value: "" if value.startswith("{") else value,
)
def test_invalid_layer_names_the_file_the_feature_and_the_cause(tmp_path, content, message):
    with pytest.raises(DataError, match=message):
        load_split(write_files(tmp_path, {"a.tif": encode_tile(), "a.geojson": content}), "train")


def test_image_without_georeference_is_rejected(tmp_path):
    write_files(tmp_path, {"a.png": encode_image(PIXELS), "a.geojson": make_geojson(label="ship")})
    with pytest.raises(DataError, match=r"a\.png has no georeference"):
        load_split(tmp_path, "train")
