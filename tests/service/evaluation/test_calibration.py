import json
import shutil
from contextlib import closing
from unittest.mock import Mock

import numpy as np
import pytest
from typer.testing import CliRunner

from hsgdet.model.artifact import ModelFiles
from hsgdet.model.data.images import DataError, Label, LabelledImage
from hsgdet.model.imagery.options import ReadOptions
from hsgdet.model.imagery.source import ImageSource
from hsgdet.model.postprocess import decode_predictions
from hsgdet.model.thresholds import Thresholds
from hsgdet.service.cli.app import app
from hsgdet.service.detection.scene_slices import plan_scene_slices
from hsgdet.service.evaluation.calibration import calibrate_thresholds, choose_value
from hsgdet.service.evaluation.shared_scan import scan_with_decoders
from hsgdet.service.inference.batcher import Batcher
from hsgdet.service.options import DEFAULT_MIN_SCORE
from tests.support.doubles import KINDS, RED, BlockRuntime, encode_image, make_image

AIRPLANES = [(x, 20, x + 20, 40) for x in range(10, 200, 30)]
FALSE_POSITIVES = [(x, 100, x + 12, 112) for x in range(10, 200, 30)]
LIGHTHOUSES = [(x, 160, x + 20, 180) for x in range(20, 200, 60)]


class MiscalibratedRuntime(BlockRuntime):
    """Scores small red blocks 0.6 and large ones 0.9, and boxes blue ones far too tightly."""

    def run(self, batch):
        batch_outputs = super().run(batch)
        for outputs in batch_outputs:
            outputs.class_scores[outputs.boxes[:, 2] - outputs.boxes[:, 0] < 15] *= 2 / 3
            rows = outputs.class_scores.max(axis=1) == 0
            centres = outputs.polygons[rows].mean(axis=1, keepdims=True)
            offsets = outputs.polygons[rows] - centres
            growth = self.files.config.thresholds.unknown_growth
            outputs.polygons[rows] = centres + offsets * growth * 0.61
        return batch_outputs


@pytest.fixture
def images(tmp_path):
    pixels = make_image(224, 224, AIRPLANES + FALSE_POSITIVES, RED)
    for x1, y1, x2, y2 in LIGHTHOUSES:
        pixels[y1:y2, x1:x2] = KINDS["lighthouse"]
    (path := tmp_path / "tile.png").write_bytes(encode_image(pixels))
    labels = [Label("airplane", box) for box in AIRPLANES]
    labels += [Label("lighthouse", box) for box in LIGHTHOUSES]
    return [LabelledImage.from_labels(path, labels, ["airplane", "lighthouse"])] * 5


def test_calibration_corrects_the_score_scale_and_the_size_of_unknown_boxes(files, images):
    runtime = MiscalibratedRuntime(files)
    with closing(Batcher(runtime, 1, 0)) as batcher:
        thresholds = calibrate_thresholds(files, batcher, images, 10**6)
        with pytest.raises(DataError, match="no class has 15"):
            calibrate_thresholds(files, batcher, images[:1], 10**6)
    assert thresholds.unknown_growth == 1.2
    [outputs] = runtime.run(images[0].read_pixels()[None])
    predictions = decode_predictions(outputs, files.config.taxonomy, thresholds)
    returned = predictions.boxes[predictions.is_known & (predictions.scores >= DEFAULT_MIN_SCORE)]
    np.testing.assert_allclose(sorted(returned.tolist()), AIRPLANES, atol=0.1)


class OverconfidentRuntime(BlockRuntime):
    """Gives blue blocks a class score that only an `unknown_threshold` over 0.65 rejects."""

    def run(self, batch):
        batch_outputs = super().run(batch)
        leaves = self.files.config.taxonomy.leaves
        for outputs in batch_outputs:
            unknown = outputs.objectness * (1 - outputs.confidence[:, leaves].max(axis=1))
            rows = (outputs.class_scores.max(axis=1) == 0) & (unknown > 0)
            outputs.class_scores[rows, -1] = 0.1
            outputs.objectness[rows] *= 0.1 * 0.35 / 0.65 / unknown[rows]
        return batch_outputs


def test_unknown_threshold_is_not_clipped_by_its_candidates(files, images, monkeypatch):
    monkeypatch.setattr("hsgdet.service.evaluation.calibration._MIN_OBJECTS", len(LIGHTHOUSES))
    with closing(Batcher(OverconfidentRuntime(files), 1, 0)) as batcher:
        assert calibrate_thresholds(files, batcher, images[:1], 10**6).unknown_threshold == 0.7


def test_decoders_share_one_read_and_one_forward_pass_per_slice(files):
    """The scene has more slices than either cache holds."""
    runtime, source = (
        BlockRuntime(files),
        ImageSource(None, encode_image(make_image(30_000, 32, []))),
    )
    with source.open(ReadOptions(), 10**6) as scene, closing(Batcher(runtime, 1, 0)) as batcher:
        scene.raster.read = Mock(wraps=scene.raster.read)
        scan_with_decoders(scene, batcher, files.config, [decode_predictions] * 2)
        slice_count = len(plan_scene_slices(scene))
    assert scene.raster.read.call_count == sum(runtime.batch_sizes) == slice_count > 32


def test_the_command_stores_thresholds_and_keeps_the_fingerprint(files, tmp_path, monkeypatch):
    fitted = Thresholds(unknown_growth=1.25, known_logit_offset=-0.5)
    monkeypatch.setattr(
        "hsgdet.service.evaluation.calibration.calibrate_thresholds", lambda *_: fitted
    )
    monkeypatch.setattr(
        "hsgdet.service.inference.loading.open_runtime", lambda *_: BlockRuntime(files)
    )
    directory = shutil.copytree(files.directory, tmp_path / "model")
    document = {"images": [], "annotations": [], "categories": []}
    (tmp_path / "dev.json").write_text(json.dumps(document))
    result = CliRunner().invoke(app, ["calibrate", f"{tmp_path}=dev", "--model", str(directory)])
    assert result.exit_code == 0, result.exception
    assert "-> 1.250" in result.stdout
    assert ModelFiles.find(directory).config.thresholds == fitted
    assert ModelFiles.find(directory).fingerprint == files.fingerprint


@pytest.mark.parametrize(("best_objective", "expected"), [(0.979, 0.75), (0.983, 0.5), (0.99, 0)])
def test_threshold_moves_only_as_far_as_a_clear_gain_requires(best_objective, expected):
    assert choose_value({0: best_objective, 0.5: 0.979, 0.75: 0.976}, 0.75) == expected
