"""The shipped weights give the same objects however a real image is stored or sliced."""

from contextlib import closing

import numpy as np
import pytest

from hsgdet.model.boxes import compute_pairwise_iou
from hsgdet.model.image_ops import PADDING_VALUE
from hsgdet.model.imagery.decoding import decode_image
from hsgdet.model.imagery.options import ReadOptions
from hsgdet.model.imagery.source import ImageSource
from hsgdet.model.postprocess import build_output_decoder
from hsgdet.model.runtime.torch_runtime import TorchRuntime
from hsgdet.service.detection.scene_scanner import SceneScanner
from hsgdet.service.detection.slice_detector import SliceDetector
from hsgdet.service.inference.batcher import Batcher
from hsgdet.service.settings import Settings
from tests.support.rasters import encode_tiff


@pytest.fixture(scope="module")
def detect(files):
    decoder = build_output_decoder(files, Settings().unknown_score, Settings().attributes)
    with closing(Batcher(TorchRuntime(files, "cpu"), 1, 0)) as batcher:
        detector = SliceDetector(batcher, files.config, decoder)

        def detect_known(pixels):
            with ImageSource(None, encode_tiff(pixels)).open(ReadOptions(), 10**8) as scene:
                predictions = SceneScanner(detector, scene, 0.15).collect_predictions()
            return predictions[predictions.is_known]

        yield detect_known


def assert_same_objects(first, second):
    """Scores vary a little, so each object of at least 0.45 may match a weaker one."""
    for source, target in ((first, second), (second, first)):
        boxes = source.boxes[source.scores >= 0.45]
        assert len(boxes) and compute_pairwise_iou(boxes, target.boxes).max(axis=1).min() > 0.5


def count_overlapping_pairs(predictions):
    boxes = predictions.boxes[predictions.scores >= 0.4]
    return np.count_nonzero(np.triu(compute_pairwise_iou(boxes, boxes), 1) > 0.4)


def test_untagged_fill_and_a_cloud_hide_no_object(detect, data):
    pixels = decode_image(data / "nwpu" / "images" / "345.jpg")[:480, :640]
    values = np.pad(
        pixels.astype("u2") * 8 + 200, [(0, 0), (0, 200), (0, 0)], constant_values=65535
    )
    values[:55, :55] = 10_000
    assert_same_objects(detect(pixels), detect(values))


def test_harbors_do_not_depend_on_the_slice_grid(detect, data, files):
    pixels = decode_image(data / "nwpu" / "images" / "267.jpg")
    harbors = []
    for width in (1280, 1400):
        padding = [(0, 0), (0, width - pixels.shape[1]), (0, 0)]
        predictions = detect(np.pad(pixels, padding, constant_values=PADDING_VALUE))
        harbors.append(
            predictions[predictions.nodes == files.config.taxonomy.names.index("harbor")]
        )
    assert_same_objects(*harbors)
    unsliced_count, sliced_count = map(count_overlapping_pairs, harbors)
    assert sliced_count <= unsliced_count  # the network also boxes parts of long piers
