"""Synthetic clouds, through the shipped weights and CLIP, make no class."""

from datetime import UTC, datetime

import cv2
import numpy as np
import pytest

from hsgdet.graph_store.sightings.sighting import Sighting
from hsgdet.model.class_naming import ClassNamer
from hsgdet.model.data.images import load_image_directory
from hsgdet.model.imagery.source import ImageSource
from hsgdet.service.detection.pipeline import open_pipeline
from hsgdet.service.detection.scene_detector import DetectionTask
from hsgdet.service.options import DetectOptions
from hsgdet.service.settings import Settings
from hsgdet.service.worker.clip_embedder import ClipCropEmbedder
from hsgdet.service.worker.clouds import is_cloud_cluster
from hsgdet.service.worker.loop import Worker
from tests.support.doubles import encode_image, get_word_vector

TILE_SIZE = 256
SEA_TILE_COUNT, LAND_TILE_COUNT = 4, 2
SEA_COLOUR = (20, 50, 75)


def generate_fractal_noise(rng):
    """Return (TILE_SIZE, TILE_SIZE, 1) noise with standard deviation 1."""
    size = TILE_SIZE, TILE_SIZE
    noise = sum(
        cv2.resize(rng.normal(size=(cells, cells)), size, interpolation=cv2.INTER_CUBIC) / cells
        for cells in (8, 16, 32, 64)
    )
    return noise[..., None] / noise.std()


def add_clouds(surface, rng):
    opacity = np.clip(1.5 * (generate_fractal_noise(rng) - 1), 0, 1)
    return (surface + opacity * (250.0 - surface)).astype(np.uint8)


def test_clouds_over_sea_and_land_make_no_class(data, tmp_path):
    rng = np.random.default_rng(0)
    backgrounds = load_image_directory(data / "background" / "train")
    seas = [SEA_COLOUR + 3 * generate_fractal_noise(rng) for _ in range(SEA_TILE_COUNT)]
    lands = [image.read_pixels() for image in backgrounds[:: len(backgrounds) // LAND_TILE_COUNT]]
    with open_pipeline(Settings(data_dir=tmp_path, runtime="torch")) as pipeline:
        settings, files = pipeline.settings, pipeline.files
        task = DetectionTask(
            DetectOptions(), pipeline.vocabulary_cache.current, settings.max_pixels
        )
        for surface in (*seas, *lands):
            for step in pipeline.run(
                ImageSource(None, encode_image(add_clouds(surface, rng))), task
            ):
                pipeline.publisher.try_publish(step.sightings)
        worker = Worker(
            settings, files, pipeline.store, pipeline.buffer, ClipCropEmbedder(settings)
        )
        while worker.process_batch():
            pass
        classes = pipeline.store.load_latest().listed_classes
    assert [node.name for node in classes if node.origin != "seed"] == []


@pytest.mark.parametrize(
    ("colour", "blur_sigma", "words", "expected"),
    [
        ((250, 250, 250), 3, ["island", "cloud"], True),
        ((250, 250, 250), 0.5, ["island", "cloud"], False),
        ((250, 230, 190), 3, ["island", "cloud"], False),
        ((120, 120, 120), 3, ["island", "cloud"], False),
        ((250, 250, 250), 3, ["radar dome"], False),
    ],
)
def test_cloud_is_white_soft_and_plausible_to_clip(files, colour, blur_sigma, words, expected):
    pixels = cv2.circle(np.full((96, 96, 3), SEA_COLOUR, np.uint8), (48, 48), 20, colour, -1)
    box = 28, 28, 68, 68
    sighting = Sighting(
        source="0" * 64,
        box=box,
        score=1,
        parent_id=1,
        embedding=b"",
        window=encode_image(cv2.GaussianBlur(pixels, (0, 0), blur_sigma)),
        window_box=box,
        window_scale=1,
        seen_at=datetime.now(UTC),
    )
    clip_mean, namer = (
        sum(get_word_vector(files, word) for word in words),
        ClassNamer(files.lexicon, []),
    )
    assert (
        is_cloud_cluster([sighting], clip_mean, namer, files.config.thresholds.discovery)
        == expected
    )
