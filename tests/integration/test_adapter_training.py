"""From teaching to `/detect`, with the real network, training thread and child process."""

import pytest
from fastapi.testclient import TestClient

from hsgdet.service.adapters import scheduling
from hsgdet.service.adapters.process import create_training_process
from hsgdet.service.api.app import create_app
from hsgdet.service.detection.pipeline import open_pipeline
from hsgdet.service.settings import Settings
from tests.support.adapter_samples import make_disc_sample
from tests.support.doubles import encode_image
from tests.support.processes import wait_until

STEP_COUNT = 8


def test_taught_object_is_detected_by_a_trained_adapter(files, tmp_path, monkeypatch):
    monkeypatch.setattr(scheduling, "DEBOUNCE_SECONDS", 0)
    settings = Settings(
        data_dir=tmp_path, adapter_training=True, runtime="torch", device="cpu", threads=1
    )
    image = encode_image(make_disc_sample([(60, 70)], side=160).pixels)
    with (
        open_pipeline(settings) as pipeline,
        TestClient(create_app(pipeline), base_url="http://localhost") as client,
        scheduling.TrainingThread(
            pipeline.store,
            files.fingerprint,
            lambda: create_training_process(settings, files, 1, step_count=STEP_COUNT),
        ),
    ):

        def detect_discs(**options):
            parameters = {"learn": False, "label": "disc"} | options
            response = client.post("/detect", content=image, params=parameters)
            return response.raise_for_status().json()["results"][0]["detections"]

        reply = client.post("/vocabulary/teach?name=disc&box=46,56,75,85", content=image).json()
        wait_until(lambda: not client.get("/stats").json()["training"]["pending"], 600, "training")
        training = client.get(f"/vocabulary/{reply['class']['id']}").json()["training"]
        assert (training["state"], training["undetected"]) == ("trained", [])
        detections = detect_discs()
        assert detections[0]["box"] == pytest.approx([46, 56, 75, 85], abs=7)
        assert detections != detect_discs(vocabulary_version=reply["version"])
