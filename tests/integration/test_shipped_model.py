"""The shipped weights, on real images."""

import io
import random
from collections import Counter
from statistics import fmean

import cv2
import numpy as np
import pytest
from PIL import Image

from hsgdet.model.artifact import ModelFiles
from hsgdet.model.boxes import as_boxes, compute_box_sizes, compute_iou, compute_pairwise_iou
from hsgdet.model.data.datasets import load_split
from hsgdet.model.data.images import load_image_directory
from hsgdet.model.image_ops import pad_to_multiple
from hsgdet.model.postprocess import decode_predictions
from hsgdet.model.runtime.torch_runtime import TorchRuntime
from hsgdet.service.settings import Settings
from tests.support.doubles import encode_image
from tests.support.processes import run_server
from tests.support.rasters import IMAGE_ENCODERS, encode_tiff
from tests.support.scoring import measure_known_classes

CONFIDENT_SCORE = 0.6
MIN_MAP50 = 0.75
SCORED_IMAGE_COUNT = 20
MIN_OBJECTS_PER_CLASS = 5


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with run_server({"HSGDET_DATA_DIR": str(tmp_path_factory.mktemp("data"))}) as server:
        yield server


@pytest.fixture(scope="module")
def airport(data):
    return next(i for i in load_split(data / "nwpu", "val") if i.labels.count("airplane") >= 8)


def detect_known(server, content, scale=1, **options):
    detections = [
        d for d in server.detect(content, learn=False, **options) if d["status"] == "known"
    ]
    return [(d["label"], d["score"], as_boxes(d["box"]) / scale) for d in detections]


@pytest.fixture(scope="module")
def baseline(server, airport):
    return detect_known(server, airport.path.read_bytes())


def assert_same_objects(baseline, detections):
    """Each confident detection has a match in the other list. Lower scores may be filtered."""
    assert any(score >= CONFIDENT_SCORE for _, score, _ in baseline), "no confident detection"
    for source, target in ((baseline, detections), (detections, baseline)):
        for label, score, box in source:
            overlaps = [
                compute_pairwise_iou(box, other).item()
                for name, _, other in target
                if name == label
            ]
            assert score < CONFIDENT_SCORE or max(overlaps, default=0) > 0.5, (label, score, box)


def test_map50_on_nwpu_reaches_the_floor(server, data):
    images = load_split(data / "nwpu", "val", sparse=["vehicle", "ship"])
    subset = random.Random(0).sample(images, SCORED_IMAGE_COUNT)
    ap50 = measure_known_classes(server, subset)["all_scores"]["ap50"]
    # In a rarer class, one missed object would move the mean by several points.
    counts = Counter(label for image in subset for label in image.labels)
    scored = {name: ap for name, ap in ap50.items() if counts[name] >= MIN_OBJECTS_PER_CLASS}
    assert fmean(scored.values()) >= MIN_MAP50, scored


def test_every_airplane_is_detected(airport, baseline):
    confident = as_boxes(
        [box for label, score, box in baseline if label == "airplane" and score >= CONFIDENT_SCORE]
    )
    ground_truth = airport.boxes[[label == "airplane" for label in airport.labels]]
    assert (
        len(confident) == len(ground_truth)
        and compute_pairwise_iou(ground_truth, confident).max(axis=1).min() > 0.5
    )


@pytest.mark.parametrize("encoding", IMAGE_ENCODERS)
def test_every_encoding_gives_the_same_objects(server, airport, baseline, encoding):
    content = IMAGE_ENCODERS[encoding](airport.read_pixels())
    if "palette" in encoding:  # quantization changes the pixels, so compare with them in RGB
        baseline = detect_known(
            server, encode_image(Image.open(io.BytesIO(content)).convert("RGB"))
        )
    assert_same_objects(baseline, detect_known(server, content))


def test_one_band_gives_the_same_objects(server, airport, baseline):
    grey = cv2.cvtColor(airport.read_pixels(), cv2.COLOR_RGB2GRAY)
    for content in (encode_image(grey), encode_tiff(grey[..., None].astype("u2") * 8)):
        assert_same_objects(baseline, detect_known(server, content))


@pytest.mark.parametrize("scale", [0.25, 4])
def test_rescaled_image_with_gsd_gives_the_same_airplanes(server, airport, baseline, scale):
    """Only airplanes are compared, since upscaling makes more cars detectable."""
    interpolation = cv2.INTER_AREA if scale < 1 else cv2.INTER_CUBIC
    pixels = cv2.resize(
        airport.read_pixels(), None, fx=scale, fy=scale, interpolation=interpolation
    )
    detections = detect_known(server, encode_tiff(pixels), scale, gsd=0.5 / scale)
    assert_same_objects(
        *([d for d in group if d[0] == "airplane"] for group in (baseline, detections))
    )


@pytest.mark.parametrize("nodata", [0, None])
def test_nodata_border_has_no_detections(server, data, nodata):
    pixels = load_image_directory(data / "background" / "val")[0].read_pixels()
    pixels[np.add(*np.indices(pixels.shape[:2])) < 150] = 0
    detections = server.detect(encode_tiff(pixels, nodata=nodata), learn=False)
    assert [d for d in detections if d["box"][0] + d["box"][1] < 160] == []


def test_blank_and_background_tiles_create_no_class(server, data):
    learned_before = server.get("/stats")["worker"]["learned"]
    for level in (0, 128, 255):
        server.detect(encode_image(np.full((256, 256, 3), level, np.uint8)))
    for tile in sorted((data / "background" / "val").iterdir()):
        server.detect(tile.read_bytes())
    server.wait_until_drained()
    # Fewer sightings than `cluster_size` could not form a class, whatever the worker does.
    assert server.get("/stats")["worker"]["learned"] - learned_before >= Settings().cluster_size
    assert {c["name"] for c in server.get("/vocabulary?origin=discovered")["classes"]} <= {"tree"}


def test_large_unknown_object_is_detected_as_one_box(server, data):
    """Turbines are enlarged to 350 px, which only the coarse pass detects whole."""
    ious = []
    for image in [i for i in load_split(data / "wind_turbines", "train") if i.labels][::15]:
        box = image.boxes[0]
        scale = 350 / compute_box_sizes(box).max()
        shift = 384 - scale * (box[:2] + box[2:]) / 2
        matrix = np.column_stack([np.eye(2) * scale, shift])
        pixels = cv2.warpAffine(image.read_pixels(), matrix, (768, 768))
        detections = server.detect(
            encode_image(pixels), learn=False, status="unknown", min_score=0.2
        )
        boxes = as_boxes([d["box"] for d in detections])
        ious.append(compute_iou(boxes, box * scale + np.tile(shift, 2)).max(initial=0))
    assert np.count_nonzero(np.array(ious) > 0.5) >= 2, ious


def test_clip_model_detects_most_airplanes(airport):
    files = ModelFiles.find("clip")
    pixels = pad_to_multiple(airport.read_pixels(), files.config.side_multiple)
    [raw_outputs] = TorchRuntime(files, "cpu").run(pixels[None])
    detections = decode_predictions(raw_outputs, files.config.taxonomy)
    airplanes = detections[
        (detections.nodes == files.config.taxonomy.names.index("airplane"))
        & (detections.scores > 0.35)
    ]
    ground_truth = airport.boxes[[label == "airplane" for label in airport.labels]]
    assert (compute_pairwise_iou(ground_truth, airplanes.boxes).max(axis=1) > 0.5).mean() > 0.5
