import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from pyproj import CRS
from typer.testing import CliRunner

from hsgdet.graph_store.vocabulary.seeding import seed_vocabulary
from hsgdet.service.cli.app import app
from hsgdet.service.settings import Settings
from hsgdet.service.stores import open_store
from tests.support.doubles import BLUE, BlockRuntime, FixedClipEmbedder, encode_image, make_image
from tests.support.rasters import UTM, encode_tiff


@pytest.fixture(autouse=True)
def directory(tmp_path, monkeypatch, files):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(
        "hsgdet.service.inference.loading.open_runtime", lambda *_: BlockRuntime(files)
    )
    Path("in").mkdir()
    Path("in/a.TIF").write_bytes(
        encode_tiff(make_image(blocks=[(100, 40, 140, 60), (10, 200, 30, 220)]), **UTM)
    )


def run_hsgdet(*arguments):
    return CliRunner().invoke(app, arguments, catch_exceptions=False)


def read_results():
    return json.loads(Path("out.json").read_bytes())["results"]


def test_invalid_file_sets_exit_code_and_other_files_continue():
    Path("in/0-bad.png").write_text("text")
    Path("in/._a.TIF").write_text("left by macOS")
    result = run_hsgdet("detect", "in", "in/a.TIF", "missing.png", "-o", "out.json")
    assert (result.exit_code, result.stdout.split()) == (1, ["2", "airplane"])
    assert "0-bad.png: the file is not" in result.stderr and "missing.png" in result.stderr
    assert [r["filename"] for r in read_results()] == ["in/a.TIF"]
    assert sorted(path.name for path in Path().iterdir()) == ["in", "out.json"]


@pytest.mark.parametrize("name", ["out.gpkg", "out.geojson"])
def test_ogrinfo_reads_the_layer(name, monkeypatch):
    if not shutil.which("ogrinfo"):
        pytest.skip("needs ogrinfo (Debian's gdal-bin)")
    monkeypatch.setattr("hsgdet.service.output.report._ROWS_PER_CHUNK", 1)
    for _ in range(2):  # a second run replaces the layer
        assert run_hsgdet("detect", "in", "-o", name).exit_code == 0
    info = subprocess.run(
        ["ogrinfo", "-so", "-al", name], capture_output=True, text=True, check=True
    )
    assert not info.stderr
    assert "Feature Count: 2" in info.stdout and 'ID["EPSG",4326]' in info.stdout
    extent = re.search(r"Extent: \((.*), (.*)\) - \((.*), (.*)\)", info.stdout).groups()
    assert list(map(float, extent)) == pytest.approx(
        [15.000056, 36.143726, 15.000778, 36.144538], abs=2e-6
    )


def test_no_detections_gives_an_empty_layer():
    assert run_hsgdet("detect", "in", "-o", "out.gpkg", "--min-score=1").exit_code == 0
    assert Path("out.gpkg").read_bytes().startswith(b"SQLite")


def test_a_world_file_is_used_and_needs_a_crs():
    Path("a.png").write_bytes(encode_image(make_image()))
    Path("a.pgw").write_bytes(b"0.5\r\n0\r\n0\r\n-0.5\r\n500000.25\r\n3999999.75\r\n")
    assert "no place on the map" in run_hsgdet("detect", "a.png", "-o", "out.geojson").stderr
    run_hsgdet("detect", "a.png", "-o", "out.json")
    [detection] = read_results()[0]["detections"]
    assert (detection["map_centre"], detection["centre"]) == ([500_060, 3_999_975], None)
    run_hsgdet("detect", "a.png", "-o", "out.json", "--crs=EPSG:32633")
    stated = read_results()
    assert stated[0]["detections"][0]["centre"] == pytest.approx([15.0006669, 36.1444927], abs=1e-7)
    Path("a.prj").write_text(CRS(32633).to_wkt("WKT1_ESRI"))
    run_hsgdet("detect", "a.png", "-o", "out.json")
    assert read_results() == stated


def test_area_limits_detection():
    ring = [
        [15.0005, 36.144],
        [15.001, 36.144],
        [15.001, 36.145],
        [15.0005, 36.145],
        [15.0005, 36.144],
    ]
    feature = {
        "type": "Feature",
        "properties": {},
        "geometry": {"type": "Polygon", "coordinates": [ring]},
    }
    Path("area.geojson").write_text(
        json.dumps({"type": "FeatureCollection", "features": [feature]}), "utf-8-sig"
    )
    for area in ("area.geojson", "15.0005,36.144,15.001,36.145"):
        run_hsgdet("detect", "in", "-o", "out.json", f"--area={area}")
        assert [d["box"] for d in read_results()[0]["detections"]] == [[100, 40, 140, 60]]
    result = run_hsgdet("detect", "in", "-o", "out.json", "--area=36.144,15.0005,36.145,15.001")
    assert result.exit_code == 2
    assert "36.144,15.0005,36.145,15.001" in result.stderr and "15,36.14" in result.stderr


def test_an_input_is_never_overwritten():
    Path("a.png").write_bytes(encode_image(make_image()))
    assert run_hsgdet("detect", "a.png", "-o", "./a.png").exit_code == 2
    assert Path("a.png").read_bytes() == encode_image(make_image())


def test_learn_flag_creates_a_class_that_later_runs_detect(files, monkeypatch):
    monkeypatch.setattr(
        "hsgdet.service.worker.clip_embedder.ClipCropEmbedder",
        lambda _: FixedClipEmbedder(files, "lighthouse"),
    )
    Path("in/a.TIF").write_bytes(
        encode_tiff(
            make_image(blocks=[(x, 40, x + 20, 60) for x in range(10, 240, 40)], colour=BLUE)
        )
    )
    Path("data").mkdir()
    arguments = ("detect", "in", "-o", "out.json", "--data-dir=data")
    assert run_hsgdet(*arguments).stdout.split() == ["6", "unknown"]
    assert run_hsgdet(*arguments, "--learn").stdout.split() == ["6", "unknown"]
    assert run_hsgdet(*arguments).stdout.split() == ["6", "lighthouse"]


def test_inspect_prints_read_parameters():
    Path("b.tif").write_bytes(
        encode_tiff(
            make_image(1500, 256)[..., [1, 2, 1, 1, 0, 1, 1, 1]].astype("u2"), **UTM, nodata=0
        )
    )
    lines = dict(
        line.split(maxsplit=1) for line in run_hsgdet("inspect", "b.tif").stdout.splitlines()
    )
    assert "5,3,2 was used" in lines.pop("warning")
    assert lines == {
        "size": "1500 x 256 px",
        "bands": "5,3,2",
        "stretch": "0 to 138",
        "mask": "nodata",
        "crs": "EPSG:32633",
        "resolution": "0.5002 x 0.5002 m",
        "scale": "1 x 1",
        "acquired": "unknown",
        "slices": "3",
    }


def test_different_taxonomy_leaves_the_store_unchanged(files):
    store = open_store(Settings())
    seed_vocabulary(store, {"object": None, "kiln": "object"}, files.fingerprint)
    result = run_hsgdet("detect", "in", "-o", "out.json")
    assert (result.stdout.split(), "another model" in result.stderr) == (["2", "airplane"], True)
    assert [c.name for c in store.load_latest().live_classes] == ["object", "kiln"]
