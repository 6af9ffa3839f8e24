"""`hsgdet train --from` on data that has none of the base model's classes."""

import json
import re

import pytest
from typer.testing import CliRunner

from hsgdet.model.artifact import ModelFiles
from hsgdet.model.data.datasets import load_split
from hsgdet.model.network.hsgdet import HSGDet
from hsgdet.model.taxonomy import Taxonomy
from hsgdet.model.training.retention import build_class_precedence
from hsgdet.model.training.validation import compute_class_scores
from hsgdet.service.cli.app import app


@pytest.fixture(scope="module")
def fine_tuned(data, tmp_path_factory):
    """The command's output and the model. Turbines resemble airplanes from above."""
    directory = tmp_path_factory.mktemp("turbines")
    images = [i for i in load_split(data / "wind_turbines", "train") if i.labels][:8]
    annotations = [
        {"image_id": index, "category_id": 1, "bbox": [x1, y1, x2 - x1, y2 - y1]}
        for index, image in enumerate(images)
        for x1, y1, x2, y2 in image.boxes.tolist()
    ]
    for image in images:
        (directory / image.path.name).write_bytes(image.path.read_bytes())
    document = {
        "images": [{"id": index, "file_name": i.path.name} for index, i in enumerate(images)],
        "categories": [{"id": 1, "name": "wind turbine"}],
        "annotations": annotations,
    }
    (directory / "train.json").write_text(json.dumps(document))
    options = "--from=default --teacher=base --steps=15 --batch-size=1 --min-boxes=1 --device=cpu"
    options += " --rate=2"  # so that 15 steps, all of warm-up, are enough to cause forgetting
    output_directory = tmp_path_factory.mktemp("model")
    result = CliRunner().invoke(
        app, ["train", str(directory), "-o", str(output_directory), *options.split()]
    )
    assert result.exit_code == 0, result.output
    return result.stdout, ModelFiles.find(output_directory)


def test_old_classes_are_retained(fine_tuned, files, data):
    nwpu = load_split(data / "nwpu", "train")
    names = ("airplane", "vehicle", "storage tank")
    images = [next(image for image in nwpu if name in image.labels) for name in names]
    before, after = (compute_class_scores(HSGDet.load(f), images) for f in (files, fine_tuned[1]))
    for name in names:
        assert before.detection_counts[name] >= 3
        assert after.detection_counts[name] >= 0.8 * before.detection_counts[name]


def test_every_class_is_reported_before_and_after(fine_tuned):
    output, files = fine_tuned
    for name in files.config.taxonomy.classes:
        assert re.search(rf"^{name}( +[-\d.]+){{4}}$", output, re.MULTILINE)
    before, after = re.search(r"^wind turbine +(\S+) +(\S+)", output, re.MULTILINE).groups()
    assert before == "-" and float(after) > 10


def test_precedence_lasts_until_both_classes_are_trained_together(files):
    taxonomy = Taxonomy.from_paths(map(files.lexicon.get_path, ["airplane", "ship", "glider"]))
    base = files.config.model_copy(
        update={"taxonomy": taxonomy, "class_precedence": {"glider": ("airplane", "ship")}}
    )
    precedence = build_class_precedence(base, [*taxonomy.classes, "dam"], ["ship", "glider"])
    assert precedence == {"glider": ("ship",), "dam": ("ship", "glider")}
