import gc
import json
import subprocess
import sys
import threading
from importlib.metadata import version
from pathlib import Path

import cv2
import httpx
import numpy as np
import pystac
import pytest
from fastapi.testclient import TestClient
from typer.testing import CliRunner

import hsgdet
from hsgdet.service.cli.app import app
from tests.support.doubles import (
    BlockRuntime,
    embed_as_network,
    encode_image,
    make_image,
    make_tile,
    open_block_service,
)
from tests.support.http_server import run_http_server
from tests.support.rasters import UTM, cut_tiles, encode_tiff, make_stac_item, make_vrt

TILE = make_tile(0)


@pytest.fixture(autouse=True)
def use_block_runtime(tmp_path, monkeypatch, files):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(
        "hsgdet.service.inference.loading.open_runtime", lambda *_: BlockRuntime(files)
    )


@pytest.fixture
def detector():
    with hsgdet.Detector() as detector:
        yield detector


@pytest.fixture
def client(files, tmp_path, monkeypatch):
    with open_block_service(files, data_dir=tmp_path / "server", api_key="key") as (http, _):
        create_real_client = httpx.Client

        def create_client(timeout, **options):
            """Only the client of the service has a base URL; another fetches images."""
            if "base_url" in options:
                return TestClient(http.app, **options)
            return create_real_client(timeout=timeout, **options)

        monkeypatch.setattr("httpx.Client", create_client)
        with hsgdet.Client("http://localhost", api_key="key") as client:
            yield client


def list_labels(result):
    return [detection.label for detection in result.detections]


def test_detector_and_client_agree_on_every_input_type(detector, client):
    Path("tile.png").write_bytes(content := encode_image(TILE))
    expected = detector.detect("tile.png").model_dump()
    assert sorted(d["label"] for d in expected["detections"]) == ["airplane", "unknown"]
    for backend in (detector, client):
        assert backend.detect(Path("tile.png")).model_dump() == expected
        for image in (content, bytearray(content), TILE):
            assert backend.detect(image).model_dump() == expected | {"filename": None}
    assert not Path("hsgdet-data").exists()


def test_detector_and_client_take_a_vrt_a_url_and_a_stac_item(detector, client):
    Path("a.tif").write_bytes(content := encode_tiff(TILE, **UTM))
    Path("a.vrt").write_bytes(make_vrt("a.tif"))
    Path("item.json").write_text(json.dumps(make_stac_item(visual="a.tif")))
    expected = detector.detect("a.tif").detections
    with run_http_server() as server:
        server.routes["/a.tif"] = content
        for image in ("a.vrt", f"{server.url}/a.tif", pystac.Item.from_file("item.json")):
            assert detector.detect(image).detections == client.detect(image).detections == expected


def test_collection_needs_a_store(detector, client):
    assert client.detect(TILE, collection="site", datetime="2021-06-05").image_id
    with pytest.raises(ValueError, match="constructor"):
        detector.detect(TILE, collection="site")


def test_detector_searches_tiles_as_one_mosaic(detector):
    tiles = list(cut_tiles(make_image(), 128).values())
    expected = detector.detect(encode_tiff(make_image(), **UTM)).detections
    assert detector.detect(tiles).detections == expected
    footprints = [[d.footprint for d in result.detections] for result in detector.detect_all(tiles)]
    assert footprints == [[expected[0].footprint], [], [], []]
    with pytest.raises(hsgdet.ImageError, match="2 separate scenes"):
        detector.detect([TILE, TILE])


@pytest.mark.parametrize("dtype", ["float16", "float64", ">u2", "int64"])
def test_arrays_of_other_dtypes_are_read_as_rgb(detector, dtype):
    result = detector.detect(make_image().astype(dtype))
    assert (list_labels(result), result.warnings) == (["airplane"], [])


@pytest.mark.parametrize(
    ("image", "error_type", "message"),
    [
        (TILE.transpose(2, 0, 1), hsgdet.ImageError, "channels come first"),
        (TILE > 0, hsgdet.ImageError, "dtype bool"),
        (b"text", hsgdet.ImageError, "JPEG"),
        ("missing.png", FileNotFoundError, "missing.png"),
        (3, TypeError, "not int"),
    ],
)
def test_invalid_image_raises(detector, image, error_type, message):
    with pytest.raises(error_type, match=message):
        detector.detect(image)


def test_call_options_override_constructor_options(client):
    with hsgdet.Detector(label="airplane") as detector:
        assert list_labels(detector.detect(TILE)) == ["airplane"]
        for backend in (detector, client):
            assert list_labels(backend.detect(TILE, label=None, status="unknown")) == ["unknown"]
            assert list_labels(backend.detect(TILE, label=["craft"], bands=(2, 1, 3))) == ["ship"]
            with pytest.raises(ValueError, match="min_scor"):
                backend.detect(TILE, min_scor=0.5)


def test_client_raises_with_status_and_detail(client):
    with pytest.raises(hsgdet.ServiceError, match="HTTP 422: label 'dragon'"):
        client.detect(TILE, label="dragon")
    with pytest.raises(hsgdet.ServiceError) as raised:
        hsgdet.Client("http://localhost").detect(TILE)
    assert raised.value.status_code == 401


def test_geodataframe_is_in_degrees_only_if_georeferenced(detector):
    geotiff = encode_tiff(make_image(), **UTM)
    frame = detector.detect(geotiff).to_geodataframe()
    assert frame.label.tolist() == ["airplane"]
    expected_bounds = [500_050, 3_999_970, 500_070, 3_999_980]
    np.testing.assert_allclose(frame.to_crs(UTM["crs"]).total_bounds, expected_bounds, 0, 0.01)
    empty = detector.detect(geotiff, min_score=1).to_geodataframe()
    assert (len(empty), empty.crs, list(empty)) == (0, "EPSG:4326", list(frame))
    in_pixels = detector.detect(make_image()).to_geodataframe()
    assert (in_pixels.crs, in_pixels.total_bounds.tolist()) == (None, [100, 40, 140, 60])


def test_learning_adds_a_class_that_a_new_detector_reads(detector, monkeypatch):
    monkeypatch.setattr(
        "hsgdet.service.worker.clip_embedder.ClipCropEmbedder", lambda _: embed_as_network
    )
    with pytest.raises(ValueError, match="learn=True"):
        detector.detect(TILE, learn=True)
    with pytest.raises(FileNotFoundError, match="data_dir"):
        hsgdet.Detector(data_dir="store")
    with hsgdet.Detector(data_dir="store", learn=True) as learner:
        results = [learner.detect(make_tile(seed)) for seed in range(6)]
    assert "unknown" in list_labels(results[0]) and "lighthouse" in list_labels(results[-1])
    with hsgdet.Detector(data_dir="store") as reader:
        assert "lighthouse" in list_labels(reader.detect(TILE))


def test_detector_leaves_no_thread_or_thread_limit():
    threads, opencv_thread_count = set(threading.enumerate()), cv2.getNumThreads()
    detector = hsgdet.Detector()
    detector.detect(TILE)
    assert cv2.getNumThreads() == opencv_thread_count
    del detector
    gc.collect()
    assert set(threading.enumerate()) <= threads


def test_closed_detector_raises(detector):
    detector.close()
    with pytest.raises(RuntimeError, match="closed"):
        detector.detect(TILE)


def test_client_imports_no_inference_library():
    script = "import sys; from hsgdet import Client; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "httpx" in modules
    assert not {"geopandas", "onnxruntime", "rasterio", "sqlalchemy", "torch"} & set(modules)


def test_version_flag_prints_the_package_version():
    result = CliRunner().invoke(app, ["--version"])
    assert (result.exit_code, result.stdout) == (0, f"hsgdet {version('hsgdet')}\n")
    assert hsgdet.__version__ == version("hsgdet")
