import json
import os
import re
import shutil
import subprocess
import threading
from urllib.parse import quote

import numpy as np
import pytest
import uvicorn

from tests.support.catalog import MAY, encode_scene, make_scene
from tests.support.doubles import GREEN, RED, encode_image
from tests.support.processes import find_free_port, wait_until


@pytest.fixture
def service_url(embedded_catalog):
    """Serve the test client's application on loopback."""
    if not shutil.which("ogrinfo"):
        pytest.skip("needs GDAL's command line tools")
    port = find_free_port()
    config = uvicorn.Config(embedded_catalog.client.app, port=port, lifespan="off", log_config=None)
    thread = threading.Thread(target=(server := uvicorn.Server(config)).run)
    thread.start()
    wait_until(lambda: server.started, 30, "the server")
    yield f"http://127.0.0.1:{port}"
    server.should_exit = True
    thread.join()


def run_gdal(*command):
    env = os.environ | {"NO_PROXY": "127.0.0.1", "no_proxy": "127.0.0.1"}
    result = subprocess.run(command, capture_output=True, text=True, env=env, check=True)
    assert "ERROR" not in result.stderr
    return result.stdout


def test_gdal_reads_the_count_extent_and_filtered_features(embedded_catalog, service_url):
    blocks = [(10 + 30 * x, 10 + 40 * y, GREEN if x else RED) for x in range(5) for y in range(5)]
    [result] = embedded_catalog.store(encode_scene(make_scene(blocks)), datetime=MAY)
    corners = np.array([detection["footprint"] for detection in result["detections"]])
    extent = [*corners.min(axis=(0, 1)), *corners.max(axis=(0, 1))]

    for url in (service_url, f"{service_url}/collections/site"):
        summary = run_gdal("ogrinfo", "-so", f"OAPIF:{url}", "site")
        assert "Feature Count: 25" in summary and "datetime: DateTime" in summary
        numbers = re.findall(r"\d+\.\d+", re.search("Extent: .*", summary)[0])
        assert list(map(float, numbers)) == pytest.approx(extent, abs=1e-6)

    def read_ids(*options):
        command = ["ogr2ogr", "-f", "GeoJSON", "/vsistdout/", f"OAPIF:{service_url}", "site"]
        features = json.loads(run_gdal(*command, *options))["features"]
        return sorted(feature["properties"]["id"] for feature in features)

    assert read_ids() == sorted(detection["id"] for detection in result["detections"])
    airplanes = sorted(d["id"] for d in result["detections"] if d["label"] == "airplane")
    assert read_ids("-where", "label = 'airplane'") == airplanes
    assert read_ids("-spat", *map(str, (*extent[:2], extent[0] + 1e-4, extent[3]))) == airplanes


def test_links_lead_from_the_landing_page_to_every_feature(embedded_catalog):
    client, name = embedded_catalog.client, "Île d'Yeu #1? 50%"
    embedded_catalog.store(encode_image(make_scene([(9, 9), (9, 99)])), collection=name)

    def follow(document, rel):
        [link] = (link for link in document["links"] if link["rel"] == rel)
        return client.get(link["href"]).raise_for_status().json()

    assert client.get("/").headers["content-type"].startswith("text/html")
    landing = client.get("/", headers={"Accept": "application/json"}).json()
    assert follow(landing, "self") == landing and "paths" in follow(landing, "service-desc")
    assert len(follow(landing, "conformance")["conformsTo"]) == 2
    [collection] = follow(landing, "data")["collections"]
    assert collection["id"] == name and follow(collection, "self") == collection
    features = follow(collection, "items")["features"]
    assert [feature["geometry"] for feature in features] == [None, None]
    first = client.get(f"/collections/{quote(name)}/items?limit=1").json()
    assert (first["numberMatched"], first["numberReturned"]) == (2, 1)
    assert first["features"] + follow(first, "next")["features"] == features
    item = client.get(f"/collections/{quote(name)}/items/{features[0]['id']}").json()
    assert follow(item, "self")["properties"] == features[0]["properties"]
