"""On a CPU, the API process runs the shipped model without loading PyTorch or FAISS."""

import subprocess
import sys

from hsgdet.model.runtime.onnx_runtime import OnnxRuntime
from hsgdet.service.settings import Settings
from tests.support.doubles import encode_image, make_tile

SCRIPT = """
import sys

from fastapi.testclient import TestClient

import hsgdet.service.cli.app
import hsgdet.service.worker.supervisor
from hsgdet.service.api.app import create_app
from hsgdet.service.detection.pipeline import open_pipeline
from hsgdet.service.settings import Settings

with (
    open_pipeline(Settings(data_dir=sys.argv[1], device="cpu", threads=1)) as pipeline,
    TestClient(create_app(pipeline), base_url="http://localhost") as client,
):
    image = sys.stdin.buffer.read()
    client.post("/vocabulary", json={"name": "silo"}).raise_for_status()
    client.post("/vocabulary/teach?name=shed&box=100,40,140,60", content=image).raise_for_status()
    client.post("/detect", content=image).raise_for_status()
    for path in ("/vocabulary", "/stats", "/metrics", "/openapi.json"):
        client.get(path).raise_for_status()
print(*sys.modules)
"""


def test_api_process_does_not_import_pytorch(tmp_path, files):
    command, image = [sys.executable, "-c", SCRIPT, tmp_path], encode_image(make_tile(0))
    OnnxRuntime(files, "cpu", Settings().cache_dir, 1, precision="auto")  # fills the export cache
    modules = subprocess.check_output(command, input=image).decode().split()
    assert "onnxruntime" in modules
    assert not {"faiss", "onnx", "open_clip", "timm", "torch", "transformers"} & set(modules)
