"""A short run of faults with the shipped network, on real imagery."""

import os
import random

from PIL import Image

from tests.faults.injection import build_faults
from tests.support.doubles import encode_image
from tests.support.processes import wait_until


def test_acknowledged_work_survives_kills(open_deployment, data):
    cache_dir = os.environ["HSGDET_CACHE_DIR"]
    deployment = open_deployment("embedded", HSGDET_MODEL="default", HSGDET_CACHE_DIR=cache_dir)
    client, faults, rng = deployment.clients[0], build_faults(deployment), random.Random(0)
    paths = sorted((data / "wind_turbines" / "images").iterdir())[:12]
    images = [Image.open(path).convert("RGB") for path in paths]
    tiles = [encode_image(image, compress_level=1) for image in images[:3]]
    column = Image.new("RGB", (256, sum(image.height for image in images[3:])))
    for index, image in enumerate(images[3:]):
        column.paste(image, (0, index * image.height))
    scene = encode_image(column, compress_level=1)

    def post_detect(content, **options):
        response = client.post("/detect", content=content, params=options).raise_for_status()
        return response.json()["results"][0]["detections"]

    def read_stored_counts():
        deployment.wait_until_drained()
        return {source["source"]: source["sightings"] for source in deployment.get("/sources")}

    job_url = client.post("/jobs", content=scene).raise_for_status().headers["location"]
    wait_until(lambda: deployment.get(job_url)["progress"], 60, "the job's first row")
    for tile, name in zip(
        tiles, ["kill the API", "kill the worker", "abandon an upload"], strict=True
    ):
        post_detect(tile)
        faults[name](rng)
        deployment.restart_processes()
    wait_until(lambda: deployment.get(job_url)["expires_at"], 60, "the job")

    [result] = deployment.get(f"{job_url}/download")["results"]
    stored_counts = read_stored_counts()
    assert sum(stored_counts.values()) == deployment.get("/stats")["worker"]["learned"] > 0
    # Sending everything again, with no fault, must find the same objects and store nothing new.
    expected = post_detect(scene, vocabulary_version=deployment.get(job_url)["vocabulary_version"])
    assert sorted(d["box"] for d in result["detections"]) == sorted(d["box"] for d in expected)
    for tile in tiles:
        post_detect(tile)
    assert read_stored_counts() == stored_counts
