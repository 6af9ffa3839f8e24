"""Directories, sidecars, areas, tiles, VRTs, URLs and STAC items, through `hsgdet detect`."""

import json
from datetime import date
from pathlib import Path

import geopandas
import pytest
import shapely
from typer.testing import CliRunner

import hsgdet
from hsgdet.service.cli.app import app
from tests.support.doubles import (
    BLUE,
    GREEN,
    BlockRuntime,
    encode_image,
    make_image,
    open_block_service,
)
from tests.support.http_server import run_http_server
from tests.support.rasters import (
    UTM,
    convert_tiff,
    cut_tiles,
    encode_tiff,
    make_stac_item,
    make_vrt,
)

BASE_TIFF = encode_tiff(make_image(), **UTM)
EDGE_BLOCKS = [(100, 40, 140, 60), (110, 110, 150, 150), (20, 120, 50, 160), (200, 200, 220, 220)]


@pytest.fixture(autouse=True)
def directory(tmp_path, monkeypatch, files):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(
        "hsgdet.service.inference.loading.open_runtime", lambda *_, **__: BlockRuntime(files)
    )


def write_files(directory, contents):
    Path(directory).mkdir(parents=True, exist_ok=True)
    for name, content in contents.items():
        Path(directory, name).write_bytes(content)


def run_detect(*arguments, out="out.json", exit_code=0):
    result = CliRunner().invoke(app, ["detect", *arguments, "-o", out], catch_exceptions=False)
    assert result.exit_code == exit_code, result.stderr
    return json.loads(Path(out).read_bytes()), result.stderr


def list_footprints(results):
    return sorted(d["footprint"] for result in results for d in result["detections"])


def test_every_file_of_a_directory_is_searched_or_named():
    images = {
        "a.gtiff": BASE_TIFF,
        "b.JFIF": encode_image(make_image(), "JPEG", quality=95),
        "c.ntf": convert_tiff(BASE_TIFF, "NITF"),
        "d.img": convert_tiff(BASE_TIFF, "HFA"),
        "e.gpkg": convert_tiff(BASE_TIFF, "GPKG", tile_format="PNG"),
        "no-extension": BASE_TIFF,
    }
    others = {"notes.txt": b"BMX track", ".hidden.tif": BASE_TIFF, "a.vrt": make_vrt("a.gtiff")}
    write_files("in", images | others | {"a.prj": b"unused", "z.ecw": b"proprietary"})
    geopandas.GeoSeries([shapely.box(0, 0, 1, 1)], crs=4326).to_file("in/layer.gpkg")
    reply, stderr = run_detect("in", exit_code=1)
    counts = {result["filename"]: len(result["detections"]) for result in reply["results"]}
    assert counts == {f"in/{name}": 1 for name in images}
    assert all(f"not searched: in/{name}" in stderr for name in (*others, "layer.gpkg"))
    assert "error: in/z.ecw" in stderr and "a.prj" not in stderr


def test_tiles_give_the_objects_of_the_merged_scene_in_per_file_pixels():
    pixels = make_image(blocks=EDGE_BLOCKS)
    write_files("tiles", tiles := cut_tiles(pixels, 128))
    write_files("merged", {"a.tif": encode_tiff(pixels, **UTM)})
    paths = [f"tiles/{name}" for name in reversed(tiles)]
    reply, stderr = run_detect("merged", *paths)
    merged, *results = reply["results"]
    assert list_footprints(results) == list_footprints([merged]) and len(merged["detections"]) == 4
    assert [(r["filename"], r["width"]) for r in results] == [(path, 128) for path in paths]
    assert [sorted(d["box"] for d in r["detections"]) for r in results] == [
        [[0, 0, 22, 22], [72, 72, 92, 92]],
        [[20, 0, 50, 32]],
        [],
        [[100, 40, 128, 60]],
    ]
    assert "one mosaic" in stderr and "different images of the same ground" in stderr
    assert len(list_footprints(run_detect("tiles", "--no-mosaic")[0]["results"])) == 9


def test_vrt_url_and_stac_inputs_give_the_same_objects():
    pixels = make_image(blocks=EDGE_BLOCKS)
    tiles = cut_tiles(pixels, 128)
    bands = {f"{c}.tif": encode_tiff(pixels[..., [i]], **UTM) for i, c in enumerate("rgb")}
    band_names = [{"common_name": name} for name in ("blue", "green", "red")]
    features = [make_stac_item(visual=name, thumbnail="a.png") for name in tiles]
    documents = {
        "tiles.json": {"type": "FeatureCollection", "features": features},
        "bands.json": make_stac_item(red="r.tif", green="g.tif", blue="b.tif", nir="r.tif"),
        "bgr.json": make_stac_item(analytic={"href": "bgr.tif", "eo:bands": band_names}),
    }
    contents = tiles | bands | {name: json.dumps(d).encode() for name, d in documents.items()}
    contents["a.tif"] = encode_tiff(pixels, **UTM)
    contents["bgr.tif"] = encode_tiff(pixels[..., ::-1], **UTM)
    write_files("in", contents | {"a.vrt": make_vrt("a.tif")})
    with run_http_server() as server:
        server.routes |= {f"/{name}": content for name, content in contents.items()}
        reply, _ = run_detect("in/a.tif", "in/a.vrt", "in/bgr.json", f"{server.url}/bands.json")
        expected = list_footprints(reply["results"][:1])
        assert [list_footprints([result]) for result in reply["results"]] == [expected] * 4
        assert {d["label"] for r in reply["results"] for d in r["detections"]} == {"airplane"}
        reply, stderr = run_detect(
            f"{server.url}/tiles.json", f"{server.url}/x?key=secret", exit_code=1
        )
    assert list_footprints(reply["results"]) == expected
    assert "/x: HTTP status 404" in stderr and "secret" not in stderr


def test_collection_stores_each_date_once(files):
    write_files("in", tiles := cut_tiles(make_image(blocks=EDGE_BLOCKS), 128))
    features = [make_stac_item(visual=name) for name in tiles]
    Path("in/items.json").write_text(
        json.dumps({"type": "FeatureCollection", "features": features})
    )
    reply, _ = run_detect("in/items.json", "--collection=site")
    ids = {d["id"] for result in reply["results"] for d in result["detections"]}
    with hsgdet.Detector(collection="site") as detector:
        assert {d.id for d in detector.detect("in/items.json").detections} == ids
        detector.detect([f"in/{name}" for name in tiles], datetime=date(2022, 1, 2))
    with open_block_service(files) as (client, _):
        counts = client.get("/detections/counts?collection=site&group_by=date").json()["counts"]
    assert [(row["date"], row["count"]) for row in counts] == [("2021-06-05", 4), ("2022-01-02", 4)]


def test_coco_results_take_their_ids_from_the_ground_truth():
    pixels = make_image()
    pixels[100:120, 20:60], pixels[200:220, 20:60] = GREEN, BLUE
    write_files("val", dict.fromkeys(["a.png", "b.png", "c.png"], encode_image(pixels)))
    names = {70: "val/b.png", 80: "train/b.png", 0: "a.jpg"}
    ground_truth = {
        "images": [{"id": image_id, "file_name": name} for image_id, name in names.items()],
        "categories": [{"id": 0, "name": "Air-Plane"}, {"id": 5, "name": "kiln"}],
    }
    Path("truth.json").write_text(json.dumps(ground_truth))
    results, stderr = run_detect("val", "--coco-ids=truth.json", out="out.coco.json")
    assert [(result["image_id"], result["category_id"]) for result in results] == [(0, 0), (70, 0)]
    assert "not searched: val/c.png" in stderr and "not classes: kiln" in stderr
