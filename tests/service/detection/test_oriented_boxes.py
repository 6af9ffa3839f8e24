"""Rotated blocks through the routes."""

import csv
import io
import json

import numpy as np
import pyogrio.raw
import pytest
import shapely
from hypothesis import example, given, settings
from hypothesis import strategies as st
from PIL import Image
from pyproj import Geod
from rasterio import Affine

from hsgdet.graph_store.sightings.sighting import BufferEntry
from hsgdet.model.boxes import polygons_to_boxes
from hsgdet.model.polygons import find_overlaps
from tests.support.doubles import (
    BLUE,
    RED,
    RotatedBlockRuntime,
    draw_polygons,
    encode_image,
    make_image,
    make_rectangle,
    open_block_service,
)
from tests.support.rasters import UTM, encode_tiff

BLOCK = make_rectangle(128, 128, 120, 30, 30)
PIXELS = draw_polygons(make_image(blocks=[]), [BLOCK])
GEOTIFF = encode_tiff(PIXELS, **UTM)


class ScaleLimitedRuntime(RotatedBlockRuntime):
    """Misses blocks of under 4,000 pixels, and so all of the coarse pass's."""

    def _compute_outputs(self, pixels):
        is_visible = (pixels[..., 0] > 200).sum() >= 4000
        return super()._compute_outputs(pixels if is_visible else np.zeros_like(pixels))


class CoarseOnlyRuntime(RotatedBlockRuntime):
    """Misses everything in inputs of over 320 px."""

    def _compute_outputs(self, pixels):
        return super()._compute_outputs(
            pixels if max(pixels.shape) <= 320 else np.zeros_like(pixels)
        )


@pytest.fixture(scope="module")
def client(files, tmp_path_factory):
    data_dir = tmp_path_factory.mktemp("data")
    with open_block_service(files, RotatedBlockRuntime(files), data_dir=data_dir) as (client, _):
        yield client


def post_image(client, content, **options):
    options = {"learn": False} | options
    return client.post("/detect", content=content, params=options).raise_for_status()


def detect_objects(client, content, **options):
    return post_image(client, content, **options).json()["results"][0]["detections"]


def assert_polygons_match(detections, expected, min_iou=0.85):
    pairs = find_overlaps(np.array(expected), np.array([d["polygon"] for d in detections]))
    assert len(detections) == len(expected) == (pairs.iou > min_iou).sum()


def test_detection_has_polygon_sides_and_orientation(client):
    [detection] = detect_objects(client, encode_image(PIXELS), gsd=0.5)
    assert_polygons_match([detection], [BLOCK], 0.97)
    assert [detection["length_m"], detection["width_m"]] == pytest.approx([60, 15], abs=0.3)
    assert detection["area_m2"] == pytest.approx(900, rel=0.03)
    assert detection["orientation_deg"] == pytest.approx(30, abs=0.5)
    [unscaled] = detect_objects(client, encode_image(PIXELS))
    assert (unscaled["length_m"], unscaled["width_m"], unscaled["area_m2"]) == (None, None, None)
    assert unscaled["orientation_deg"] == detection["orientation_deg"]


@pytest.mark.parametrize(
    ("block", "expected"),
    [((10, 10, 30, 90), 0), ((10, 10, 90, 30), 90), ((10, 10, 50, 52), None)],
)
def test_orientation_is_under_180_and_null_for_a_square(client, block, expected):
    [detection] = detect_objects(client, encode_image(make_image(blocks=[block])))
    assert detection["orientation_deg"] == expected


@pytest.mark.parametrize(
    ("crs", "transform", "expected"),
    [
        (32633, UTM["transform"], 30),
        (32633, Affine(0.5, 0, 500_000, 0, 0.5, 4_000_000), 150),
        (32633, Affine(0.4330127, 0.25, 500_000, 0.25, -0.4330127, 4_000_000), 0),
        (32633, Affine(0.5, 0, 700_000, 0, -0.5, 7_770_000), 34.93),
        (32760, Affine(0.5, 0, 819_451.55 - 64, 0, -0.5, 8_117_998.19 + 64), 29.12),
    ],
    ids=["north up", "south up", "rotated", "grid convergence", "antimeridian"],
)
def test_orientation_on_a_map_is_from_true_north(client, crs, transform, expected):
    [detection] = detect_objects(
        client, encode_tiff(PIXELS, crs=f"EPSG:{crs}", transform=transform)
    )
    assert (detection["orientation_deg"] - expected + 90) % 180 == pytest.approx(90, abs=0.5)
    assert [detection["length_m"], detection["width_m"]] == pytest.approx([60, 15], abs=0.3)
    area, _ = Geod(ellps="WGS84").polygon_area_perimeter(*np.array(detection["footprint"]).T)
    assert abs(area) == pytest.approx(detection["area_m2"], rel=1e-3)


def test_anisotropic_pixels_give_the_ground_rectangle(client):
    stretched = BLOCK * (2, 1)
    transform = Affine(0.25, 0, 500_000, 0, -0.5, 4_000_000)
    pixels = draw_polygons(make_image(512, 256, []), [stretched])
    [detection] = detect_objects(client, encode_tiff(pixels, crs="EPSG:32633", transform=transform))
    assert_polygons_match([detection], [stretched], 0.93)
    measures = [detection[name] for name in ("length_m", "width_m", "orientation_deg")]
    assert measures == pytest.approx([60, 15, 30], abs=0.7)


@settings(max_examples=20)
@given(
    x=st.floats(0, 200),
    y=st.floats(0, 150),
    angle=st.floats(0, 180),
    colour=st.sampled_from([RED, BLUE]),
)
def test_box_is_the_envelope_and_both_are_inside_the_image(client, x, y, angle, colour):
    pixels = draw_polygons(make_image(200, 150, []), [make_rectangle(x, y, 90, 24, angle)], colour)
    [detection] = detect_objects(client, encode_image(pixels))
    polygon = np.array(detection["polygon"])
    assert detection["box"] == polygons_to_boxes(polygon).tolist()
    assert ((polygon >= 0) & (polygon <= (200, 150))).all()


@settings(max_examples=15)
@example(x=795, angle=167, length=450, image_width=1500)  # a triangular fragment
@given(
    x=st.integers(500, 800), angle=st.integers(0, 179), length=st.sampled_from([70, 200, 450]),
    image_width=st.sampled_from([1280, 1300, 1500]),
)  # fmt: skip
def test_a_rotated_block_is_one_detection_on_any_slice_grid(client, x, angle, length, image_width):
    block = make_rectangle(x, 250, length, length / 4, angle)
    pixels = draw_polygons(make_image(image_width, 500, []), [block])
    assert_polygons_match(detect_objects(client, encode_tiff(pixels)), [block])


def test_dense_diagonal_blocks_are_counted_by_subdividing_the_slice(client, files):
    blocks = [
        make_rectangle(x, y, 30, 6, 45) for x in range(20, 1260, 14) for y in range(20, 440, 34)
    ]
    assert len(blocks) > files.config.queries
    pixels = draw_polygons(make_image(1280, 460, []), blocks)
    assert_polygons_match(detect_objects(client, encode_tiff(pixels)), blocks, 0.7)


@pytest.mark.parametrize(
    ("runtime_class", "size", "block"),
    [
        (CoarseOnlyRuntime, (900, 600), make_rectangle(450, 300, 400, 60, 45)),
        (ScaleLimitedRuntime, (1400, 600), make_rectangle(700, 300, 450, 50, 65)),
        (ScaleLimitedRuntime, (600, 1400), make_rectangle(300, 700, 450, 50, 160)),
    ],
    ids=["coarse pass only", "fragments across columns", "fragments across rows"],
)
def test_a_large_block_that_one_pass_misses_is_one_detection(
    files, tmp_path, runtime_class, size, block
):
    with open_block_service(files, runtime_class(files), data_dir=tmp_path) as (client, _):
        detections = detect_objects(
            client, encode_tiff(draw_polygons(make_image(*size, []), [block]))
        )
    assert_polygons_match(detections, [block])


def test_diagonal_unknown_beside_a_nodata_border_is_kept(client):
    block = make_rectangle(140, 140, 120, 20, 45)
    pixels = draw_polygons(make_image(blocks=[]), [block], BLUE)
    pixels[np.indices((256, 256)).sum(axis=0) < 260] = 0
    assert_polygons_match(detect_objects(client, encode_tiff(pixels, nodata=0)), [block])


def test_adjacent_diagonal_unknowns_are_sighted_and_taught_as_polygons(files, tmp_path):
    blocks = [make_rectangle(90 + 14 * i, 90 + 14 * i, 120, 14, 45) for i in range(4)]
    content = encode_image(draw_polygons(make_image(blocks=[]), blocks, BLUE))
    with open_block_service(files, RotatedBlockRuntime(files), data_dir=tmp_path) as (
        client,
        pipeline,
    ):
        unknowns = detect_objects(client, content, learn=True)
        entries = map(BufferEntry.model_validate_json, pipeline.buffer.read(99).values())
        boxes = sorted(entry.sighting.box for entry in entries)
        np.testing.assert_allclose(boxes, sorted(d["box"] for d in unknowns), atol=0.06)
        teach_options = {"name": "pier", "box": ",".join(map(str, unknowns[0]["box"]))}
        client.post("/vocabulary/teach", params=teach_options, content=content).raise_for_status()
        pipeline.vocabulary_cache.refresh()
        assert_polygons_match(detect_objects(client, content, label="pier"), blocks)


def test_csv_appends_columns_and_keeps_the_envelope_size(client):
    [detection] = detect_objects(client, GEOTIFF)
    [row] = csv.DictReader(io.StringIO(post_image(client, GEOTIFF, format="csv").text))
    assert list(row)[-5:] == ["map_y", "length_m", "oriented_width_m", "orientation_deg", "polygon"]
    assert [float(row["width_m"]), float(row["height_m"])] == detection["size_m"]
    assert float(row["oriented_width_m"]) == detection["width_m"]
    assert shapely.from_wkt(row["polygon"]) == shapely.Polygon(detection["polygon"])


def test_coco_and_map_formats_hold_the_polygon(client, tmp_path):
    [detection] = detect_objects(client, GEOTIFF)
    [result] = post_image(client, GEOTIFF, format="coco").json()
    assert result["segmentation"] == [np.ravel(detection["polygon"]).tolist()]
    footprint = shapely.Polygon(detection["footprint"])
    [feature] = post_image(client, GEOTIFF, format="geojson").json()["features"]
    assert shapely.from_geojson(json.dumps(feature["geometry"])).equals(footprint)
    assert feature["properties"]["polygon"] == detection["polygon"]
    (path := tmp_path / "out.gpkg").write_bytes(post_image(client, GEOTIFF, format="gpkg").content)
    layer, _, [geometry], columns = pyogrio.raw.read(path)
    assert shapely.from_wkb(geometry).equals(footprint)
    assert columns[list(layer["fields"]).index("orientation_deg")] == detection["orientation_deg"]


def test_png_output_outlines_the_polygon(client):
    drawn = np.asarray(Image.open(io.BytesIO(post_image(client, GEOTIFF, format="png").content)))
    y, x = np.nonzero((drawn[90:] == (0, 230, 118)).all(axis=2))  # below the caption
    assert len(x) > 200
    assert shapely.distance(shapely.LinearRing(BLOCK), shapely.points(x, y + 90)).max() < 3
