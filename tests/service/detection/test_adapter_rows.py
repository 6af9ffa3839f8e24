from dataclasses import replace

import pytest

from hsgdet.model.adapter.weights import Adapter
from hsgdet.model.imagery.source import ImageSource
from hsgdet.service.detection.pipeline import open_pipeline
from hsgdet.service.detection.scene_detector import DetectionTask
from hsgdet.service.options import DetectOptions
from hsgdet.service.settings import Settings
from tests.support.doubles import (
    ADAPTER_SCORE,
    BLUE,
    GREEN,
    RED,
    BlockRuntime,
    encode_image,
    make_image,
)

SILO_ID = 1000


@pytest.fixture
def pipeline(files, tmp_path):
    with open_pipeline(Settings(data_dir=tmp_path), BlockRuntime(files)) as pipeline:
        yield pipeline


@pytest.fixture
def vocabulary(pipeline):
    current = pipeline.vocabulary_cache.current
    silo = replace(current.classes[current.root_id], id=SILO_ID, name="silo", word=None)
    return current.with_changes([replace(silo, parent_id=current.root_id, origin="user")])


def detect_blocks(pipeline, vocabulary, adapted_class_id):
    """Return the sorted (label, status, score) of an airplane, a ship and an unknown object."""
    pixels = make_image(blocks=[(20, 20, 60, 40)], colour=RED)
    pixels[100:120, 20:60], pixels[180:200, 20:60] = GREEN, BLUE
    adapter = adapted_class_id and Adapter.from_tensors({}, [adapted_class_id])
    task = DetectionTask(DetectOptions(), vocabulary, 10**9, adapter=adapter)
    steps = pipeline.run(ImageSource(None, encode_image(pixels)), task)
    return sorted((d.label, d.status, d.score) for step in steps for d in step.detections)


def test_added_class_replaces_the_unknown_and_keeps_trained_classes(pipeline, vocabulary):
    airplane, ship, unknown = detect_blocks(pipeline, vocabulary, None)
    assert unknown[0] == "unknown"
    expected = [airplane, ship, ("silo", "discovered", ADAPTER_SCORE)]
    assert detect_blocks(pipeline, vocabulary, SILO_ID) == expected


def test_adapted_trained_class_replaces_only_that_class(pipeline, vocabulary):
    airplane, _, _ = detect_blocks(pipeline, vocabulary, None)
    expected = [airplane, ("ship", "known", ADAPTER_SCORE)]
    assert detect_blocks(pipeline, vocabulary, vocabulary.seed_ids["ship"]) == expected


def test_rows_of_a_rejected_or_missing_class_are_ignored(pipeline, vocabulary):
    expected = detect_blocks(pipeline, vocabulary, None)
    assert detect_blocks(pipeline, vocabulary, SILO_ID + 1) == expected
    rejected = vocabulary.with_changes([replace(vocabulary.classes[SILO_ID], state="rejected")])
    assert detect_blocks(pipeline, rejected, SILO_ID) == expected
