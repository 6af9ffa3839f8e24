import csv
import io
import json
import math
from collections import Counter

import geopandas
import numpy as np
import pytest
import shapely
from rasterio import Affine

from tests.support.catalog import JUNE, MAY, CatalogHarness, encode_scene, make_scene
from tests.support.doubles import (
    BLUE,
    GREEN,
    RED,
    RotatedBlockRuntime,
    draw_polygons,
    encode_image,
    make_rectangle,
    open_block_service,
)

TILE_AREA_M2 = (256 * 0.5 / 0.9996) ** 2
ANTIMERIDIAN = {"crs": "EPSG:4326", "transform": Affine(5e-6, 0, 180 - 300 * 5e-6, 0, -5e-6, 10)}


def store_two_dates(catalog):
    """May has two adjacent tiles, and June one. A third image has no place and no date."""
    west, east = make_scene([(30, 30), (120, 60, GREEN)]), make_scene([(30, 30), (90, 90, BLUE)])
    east[200:230, 100:160] = RED
    catalog.store(encode_scene(west), encode_scene(east, 256), datetime=f"{MAY}T10:00:00Z")
    catalog.store(encode_scene(make_scene([], seed=1)), datetime=JUNE)
    catalog.store(encode_image(west), collection="photos")


def test_filters_select_the_same_detections_and_counts(catalog):
    store_two_dates(catalog)
    for options, expected in [
        ({}, {"airplane": 4, "ship": 2, "unknown": 1}),
        ({"collection": "photos"}, {"airplane": 1, "ship": 1}),
        ({"label": "Craft"}, {"airplane": 4, "ship": 2}),
        ({"label": ["ship", "unknown"]}, {"ship": 2, "unknown": 1}),
        ({"label": "ship", "status": "unknown"}, {}),
        ({"status": "unknown"}, {"unknown": 1}),
        ({"min_score": 0.9, "status": "known"}, {"airplane": 4, "ship": 2}),
        ({"min_score": 0.901, "status": "known"}, {}),
        ({"min_length_m": 20}, {"airplane": 1}),
        ({"max_length_m": 20, "label": "airplane"}, {"airplane": 2}),
        ({"datetime": MAY, "label": "ship"}, {"ship": 1}),
        ({"datetime": f"../{MAY}", "label": "ship"}, {"ship": 1}),
        ({"datetime": f"{MAY}T12:00:00+02:00", "label": "ship"}, {"ship": 1}),
        ({"datetime": f"{MAY}T10:00:01Z/.."}, {}),
        ({"bbox": "-180,-90,180,90", "label": "ship"}, {"ship": 1}),
    ]:
        assert catalog.count_labels(**options) == expected, options
        assert Counter(d["label"] for d in catalog.list_detections(**options)) == expected, options


@pytest.mark.parametrize("max_uncached_count", [0, 5000])
def test_counts_report_the_area_searched(catalog, monkeypatch, max_uncached_count):
    monkeypatch.setattr(
        "hsgdet.service.catalog.counts._MAX_UNCACHED_IMAGE_COUNT", max_uncached_count
    )
    store_two_dates(catalog)
    reply = catalog.query("/detections/counts", collection="site", group_by="date")
    assert reply["counts"] == [
        {"date": MAY, "count": 5, "searched_area_m2": pytest.approx(2 * TILE_AREA_M2, 1e-4)},
        {"date": JUNE, "count": 0, "searched_area_m2": pytest.approx(TILE_AREA_M2, 1e-4)},
    ]
    assert reply["searched_area_m2"] == pytest.approx(2 * TILE_AREA_M2, 1e-4)
    reply = catalog.query("/detections/counts", group_by=["image", "label"], label="ship")
    assert [(c["label"], c["count"]) for c in reply["counts"]] == [
        ("ship", 1), (None, 0), (None, 0), ("ship", 1),
    ]  # fmt: skip
    assert reply["searched_area_m2"] is None

    [ship] = catalog.list_detections(collection="site", label="ship")
    polygons = {"pier": shapely.Polygon(ship["footprint"]), "elsewhere": shapely.box(0, 0, 1, 1)}
    features = [
        {"type": "Feature", "properties": {"name": name}, "geometry": polygon.__geo_interface__}
        for name, polygon in polygons.items()
    ]
    reply = catalog.post_json("/detections/counts", type="FeatureCollection", features=features)
    assert reply["counts"] == [
        {
            "polygon": "pier",
            "label": "ship",
            "count": 1,
            "searched_area_m2": pytest.approx(50, 0.01),
        },
        {"polygon": "elsewhere", "label": None, "count": 0, "searched_area_m2": 0},
    ]
    disjoint = f"/detections/counts?polygon={shapely.box(2, 2, 3, 3).wkt}"
    reply = catalog.post_json(disjoint, type="FeatureCollection", features=features)
    assert (reply["total"], reply["image_count"], reply["searched_area_m2"]) == (0, 0, 0)


def test_nodata_is_not_counted_as_searched(embedded_catalog):
    scene = make_scene([])
    scene[:, 128:] = 0
    embedded_catalog.store(encode_scene(scene, nodata=0))
    area = embedded_catalog.query("/detections/counts")["searched_area_m2"]
    assert area == pytest.approx(TILE_AREA_M2 / 2, 1e-3)


def test_spatial_filters_agree_with_shapely_across_the_antimeridian(store_env, files):
    rng, scene = np.random.default_rng(0), make_scene([], 600, 400)
    centres = [(x, y) for x in range(20, 600, 20) for y in range(20, 400, 20)]
    draw_polygons(scene, [make_rectangle(x, y, 16, 4, rng.uniform(0, 180)) for x, y in centres])
    with open_block_service(files, RotatedBlockRuntime(files)) as opened:
        catalog = CatalogHarness(*opened)
        [result] = catalog.store(encode_scene(scene, grid=ANTIMERIDIAN))
        ids = np.array([d["id"] for d in result["detections"]])
        corners = np.array([d["footprint"] for d in result["detections"]]) % 360
        assert len(ids) > 500
        west, _, east, _ = catalog.query("/collections/site")["extent"]["spatial"]["bbox"][0]
        assert (west, east + 360) == pytest.approx(
            (corners[..., 0].min(), corners[..., 0].max()), abs=1e-7
        )
        for _ in range(8):
            bounds = np.sort(rng.uniform((179.998, 9.9975), (180.002, 10.0005), (2, 2)), axis=0)
            box, wrapped = shapely.box(*bounds.ravel()), (bounds + 180) % 360 - 180
            triangle = shapely.Polygon(box.exterior.coords[:3])
            for options, is_expected in (
                (
                    {"bbox": ",".join(map(str, wrapped.ravel()))},
                    shapely.intersects(box, shapely.polygons(corners)),
                ),
                ({"polygon": triangle.wkt}, shapely.contains_xy(triangle, corners.mean(axis=1))),
            ):
                assert [d["id"] for d in catalog.list_detections(**options)] == sorted(
                    ids[is_expected]
                )
                assert catalog.query("/detections/counts", **options)["total"] == is_expected.sum()


def test_pages_hold_each_detection_once_while_others_are_stored(catalog):
    images = [encode_image(make_scene([(9, 9), (9, 30)], 64, 64, seed)) for seed in range(21)]
    expected = [d["id"] for result in catalog.store(*images[:20]) for d in result["detections"]]
    page = catalog.query("/detections", limit=7, label="airplane")
    expected += [d["id"] for d in catalog.store(images[20])[0]["detections"]]
    pages = [page]
    while page["next"]:
        pages.append(page := catalog.get(page["next"]))
    assert [d["id"] for page in pages for d in page["detections"]] == sorted(expected)
    assert len(pages) == math.ceil(len(expected) / 7)
    assert len(catalog.list_detections(limit=10**9)) == len(expected)


@pytest.mark.filterwarnings("ignore:.*non conformant file extension")
def test_downloads_hold_the_selected_detections(embedded_catalog):
    store_two_dates(embedded_catalog)
    ids = [d["id"] for d in embedded_catalog.list_detections(label="airplane")]

    def download(format_):
        response = embedded_catalog.client.get(f"/detections?label=airplane&format={format_}")
        return io.BytesIO(response.raise_for_status().content)

    for frame in (
        geopandas.read_file(download("geojson")),
        geopandas.read_file(download("gpkg")),
        geopandas.read_parquet(download("parquet")),
    ):
        assert frame["id"].tolist() == ids
        assert frame.geometry.isna().tolist() == [False] * 3 + [True]
    assert [int(row["id"]) for row in csv.DictReader(io.TextIOWrapper(download("csv")))] == ids
    assert len(json.load(download("coco"))) == len(ids)


def test_invalid_query_is_rejected_with_its_cause(embedded_catalog):
    store_two_dates(embedded_catalog)
    for query, status, cause in [
        ("collection=missing", 404, "no collection"),
        ("label=dragon", 422, "dragon"),
        (f"cursor={2**41}", 422, "cursor"),
        ("bbox=1,2,3", 422, "bbox"),
        ("bbox=0,nan,1,1", 422, "bbox"),
        ("bbox=500000,4000000,500100,4000100", 422, "WGS 84"),
        ("polygon=POINT(1 1)", 422, "Polygon"),
        ("polygon=POLYGON((0 0,1e9 0,1 1,0 0))", 422, "WGS 84"),
        (f"datetime={JUNE}/{MAY}", 422, "ends before"),
        ("format=csv&limit=5", 422, "omit limit"),
        ("format=gpkg&collection=photos", 422, "GeoTIFF"),
    ]:
        response = embedded_catalog.client.get(f"/detections?{query}")
        assert response.status_code == status and cause in response.json()["detail"], query
