from collections import Counter
from pathlib import Path

import cv2
import numpy as np
import pytest
from typer.testing import CliRunner

from hsgdet.model.corpus.chips import plan_chips
from hsgdet.model.corpus.datasets import DATASETS
from hsgdet.model.corpus.writer import is_development_scene
from hsgdet.model.data.datasets import load_split
from hsgdet.model.data.images import Label, LabelledImage
from hsgdet.service.cli.app import app
from tests.support.doubles import RED, encode_image, make_image


def write_file(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)


def write_dota_scene(directory, name, objects):
    pixels, lines = make_image(2400, 1700, []), ["gsd:0.3"]
    for kind, rectangle in objects:
        corners = cv2.boxPoints(rectangle)
        cv2.fillConvexPoly(pixels, corners.round().astype("i4"), RED)
        lines.append(" ".join([*map(str, corners.ravel()), kind, "0"]))
    write_file(directory / "images" / "train" / f"{name}.png", encode_image(pixels))
    write_file(directory / "labels" / "train_original" / f"{name}.txt", "\n".join(lines))


def test_dota_chips_are_scaled_to_object_size(tmp_path):
    objects = [
        ("large-vehicle", ((300, 200), (60, 20), 30)),
        ("harbor", ((1600, 1100), (700, 90), 10)),
    ]
    write_dota_scene(tmp_path / "dota", "P0001", objects)
    result = CliRunner().invoke(app, ["corpus", f"dota={tmp_path / 'dota'}", "-o", str(tmp_path)])
    assert "train: 2 chips" in result.stdout
    lengths = {}
    for chip in load_split(tmp_path, "train"):
        assert "harbor" in chip.labelled_classes
        assert "vehicle" not in chip.labelled_classes  # the scene's cars may be unlabelled
        for name, corners in zip(chip.labels, chip.polygons, strict=True):
            pixels = chip.read_pixels()
            mask = cv2.fillConvexPoly(np.zeros(pixels.shape[:2], "u1"), corners.astype("i4"), 1)
            assert (pixels[mask > 0, 0] > 150).mean() > 0.85
            lengths[name] = max(lengths.get(name, 0), *cv2.minAreaRect(corners)[1])
    assert lengths == pytest.approx({"vehicle": 60, "harbor": 350}, abs=1)


def test_chip_budget_covers_rare_classes_first(tmp_path):
    write_file(path := tmp_path / "a.png", encode_image(make_image()))
    names = ["vehicle"] * 200 + ["helicopter"] * 4
    images = [
        LabelledImage.from_labels(path, [Label(name, (9, 9, 30, 30))], names) for name in names
    ]
    chips = plan_chips(images, 10, np.random.default_rng(0))
    assert Counter(names[chip.image_index] for chip in chips)["helicopter"] == 4


def test_xview_maps_classes_and_drops_unmapped_labels_and_slivers(tmp_path):
    rows = ["5 .5 .5 .1 .1", "18 .2 .2 .1 .1", "53 .7 .7 .3 .3", "5 .005 .5 .01 .1"]
    write_file(tmp_path / "img_1_0_0.txt", "\n".join(rows))
    write_file(tmp_path / "img_1_0_0.jpg", cv2.imencode(".jpg", make_image())[1].tobytes())
    [image] = DATASETS["xview"].load(tmp_path)
    assert image.labels == ("vehicle", "train")
    assert "train" not in image.labelled_classes


def test_untrained_dataset_labels_are_lexicon_words(files):
    kinds = {name for dataset in DATASETS.values() for name in dataset.other_kinds}
    assert kinds and kinds <= files.lexicon.word_indices.keys()


def test_xview_chips_of_one_scene_are_in_one_split():
    splits = [
        {is_development_scene(Path(f"img_{scene}_{x}_0.jpg")) for x in range(0, 3200, 320)}
        for scene in range(100)
    ]
    assert Counter(map(frozenset, splits)).keys() == {frozenset([True]), frozenset([False])}


def test_excluded_images_produce_no_chips(tmp_path, data):
    arguments = [f"cars={data / 'kit_cars'}", f"--exclude=cars={data / 'kit_cars' / 'train.json'}"]
    result = CliRunner().invoke(app, ["corpus", *arguments, "-o", str(tmp_path)])
    assert "train: 0 chips" in result.stdout
