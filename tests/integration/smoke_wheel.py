"""The built wheel, at the lowest versions of its direct dependencies, outside the checkout.

`make smoke` runs this file. `make test` does not collect it, because it downloads packages.
"""

import io
import os
import re
import subprocess
import sysconfig
import tempfile
import venv
from importlib.metadata import distributions
from pathlib import Path

import pytest
from PIL import Image
from uv import find_uv_bin

from hsgdet.model.data.datasets import load_split
from tests.support.processes import run_server, wait_until
from tests.support.rasters import UTM, encode_tiff

REPOSITORY = Path(__file__).parents[2]
LINKED_DISTRIBUTIONS = re.compile(r"torch|torchvision|triton|(nvidia|cuda)[-_].*")
"""Several GB, so they are linked from the running environment instead of downloaded."""


def run_uv(*arguments):
    subprocess.run([find_uv_bin(), "--quiet", *arguments], check=True)


def link_distributions(site_packages):
    sources = {
        path.parts[0]: distribution.locate_file(path.parts[0])
        for distribution in distributions()
        if LINKED_DISTRIBUTIONS.fullmatch(distribution.name)
        for path in distribution.files
        if path.parts[0] not in ("..", "__pycache__")
    }
    for name, source in sources.items():
        (site_packages / name).symlink_to(source)


@pytest.fixture(scope="module")
def environment():
    """A virtual environment with the wheel. Every version is pinned, so nothing is resolved."""
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        pins = (REPOSITORY / "requirements" / "lowest.txt").read_text().splitlines()
        pins = [pin for pin in pins if not LINKED_DISTRIBUTIONS.fullmatch(pin.split("==")[0])]
        (requirements := directory / "requirements.txt").write_text("\n".join(pins))
        venv.create(root := directory / "venv", symlinks=True)
        run_uv("build", "--wheel", "--out-dir", directory, REPOSITORY)
        [wheel] = directory.glob("*.whl")
        run_uv("pip", "install", "--python", root, "--no-deps", "-r", requirements, wheel)
        # Last, so that the installer cannot write through a link.
        link_distributions(Path(sysconfig.get_path("purelib", "venv", {"base": root})))
        yield root


@pytest.fixture(autouse=True)
def enter_directory_with_model_module(tmp_path, monkeypatch):
    (tmp_path / "model.py").write_text("raise ImportError('imported the local model.py')")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", os.curdir)  # a console script does not search it by default


def test_wheel_installs_one_top_level_package(environment):
    program = (
        "import hsgdet.model; from importlib.metadata import files;"
        "print(hsgdet.model.__file__, *{path.parts[0] for path in files('hsgdet')}, sep='\\n')"
    )
    output = subprocess.check_output([environment / "bin" / "python", "-c", program], text=True)
    module_path, *entries = output.splitlines()
    assert Path(module_path).is_relative_to(environment)
    assert {entry for entry in entries if not entry.endswith(".dist-info")} == {"..", "hsgdet"}


def check_catalog(server, content):
    """Use each part of the catalog, since each relies on other dependencies."""
    for date in ("2024-05-01", "2024-06-01"):
        [first, *_] = server.detect(content, collection="site", datetime=date)
    counts = server.get("/detections/counts?collection=site&label=airplane&group_by=date")["counts"]
    assert len(counts) == 2 and counts[0]["count"] == counts[1]["count"] >= 5
    changes = server.get("/collections/site/changes?before=2024-05-01&after=2024-06-01")
    assert changes["unchanged"] and not changes["appeared"]
    assert server.get(f"/detections/{first['id']}/similar")["detections"]
    assert server.get("/collections/site/items?bbox=-180,-90,180,90")["features"]
    review = {"label": first["label"], "accepted": True}
    server.client.put(f"/detections/{first['id']}/review", json=review).raise_for_status()
    server.client.get(f"/detections/{first['id']}/crop").raise_for_status()
    assert server.client.get("/detections?format=parquet").content.startswith(b"PAR1")


def test_wheel_serves_detections_and_runs_a_job(environment, data, embedded_env):
    image = next(i for i in load_split(data / "nwpu", "val") if i.labels.count("airplane") >= 8)
    content = encode_tiff(image.read_pixels(), **UTM)
    with run_server(embedded_env, [environment / "bin" / "hsgdet", "serve"]) as server:
        client = server.client
        for path in ("/", "/openapi.json", "/metrics", "/vocabulary", "/vocabulary/export"):
            assert client.get(path).status_code == 200, path
        detections = server.detect(content, learn=False)
        assert sum(detection["label"] == "airplane" for detection in detections) >= 5
        png = client.post("/detect?learn=false&format=png", files={"file": content})
        assert Image.open(io.BytesIO(png.raise_for_status().content)).format == "PNG"
        client.patch("/vocabulary/2", json={"name": "renamed"}).raise_for_status()

        url = client.post("/jobs?learn=false", content=content).headers["location"]
        wait_until(lambda: server.get(url)["expires_at"], 120, "the job to end")
        features = server.get(f"{url}/download?format=geojson")["features"]
        assert sum(feature["properties"]["label"] == "airplane" for feature in features) >= 5
        geopackage = client.get(f"{url}/download?format=gpkg").raise_for_status()
        assert geopackage.content.startswith(b"SQLite format 3")
        check_catalog(server, content)
        server.wait_for_worker()
