import json
import shutil
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from hsgdet.model.data.datasets import load_split
from hsgdet.model.data.provenance import record_training_images
from hsgdet.service.cli.app import app
from tests.support.doubles import (
    BlockRuntime,
    RotatedBlockRuntime,
    draw_polygons,
    embed_as_network,
    encode_image,
    make_image,
    make_rectangle,
    make_tile,
    open_block_service,
)
from tests.support.label_sets import write_files
from tests.support.processes import Server
from tests.support.scoring import measure_known_classes

UNKNOWN, AIRPLANE = "100 40 140 40 140 60 100 60", "20 200 60 200 60 220 20 220 plane"


@pytest.fixture
def run_evaluation(tmp_path, monkeypatch, files):
    """Runs `hsgdet eval` on tiles given as (block class, ground-truth label)."""
    monkeypatch.setattr(
        "hsgdet.service.inference.loading.open_runtime", lambda *_: BlockRuntime(files)
    )
    monkeypatch.setattr(
        "hsgdet.service.worker.clip_embedder.ClipCropEmbedder", lambda _: embed_as_network
    )
    monkeypatch.chdir(tmp_path)

    def run(*options, **splits):
        for number, (split, objects) in enumerate(splits.items()):
            (directory := tmp_path / "set" / split).mkdir(parents=True)
            for seed, (block_class, label) in enumerate(objects, 100 * number):
                (directory / f"{seed}.png").write_bytes(encode_image(make_tile(seed, block_class)))
                (directory / f"{seed}.txt").write_text(f"{UNKNOWN} {label}\n{AIRPLANE}\n")
        result = CliRunner().invoke(app, ["eval", "set", "--rename=plane=airplane", *options])
        assert result.exit_code == 0, result.exception
        return json.loads((tmp_path / "eval.json").read_text()), result.stdout

    return run


def test_discovery_is_scored_against_held_out_labels(run_evaluation, tmp_path):
    train = [("silo", "Silo")] * 6 + [("lighthouse", "<dam>")] * 3 + [("lighthouse", "pond")] * 2
    val = [("silo", "silo"), ("lighthouse", "pond"), ("lighthouse", "<dam>"), ("pond", "tent")]
    report, stdout = run_evaluation("--discover=train", train=train, val=val)

    assert report["decoder"]["map50"] == 1
    assert report["open_world"]["unknown_recall"] == {"20": 1, "100": 1}
    classes = [
        (c["name"], c["kind"], c["purity"], c["is_sound"]) for c in report["discovery"]["classes"]
    ]
    assert classes == [("silo", "silo", 1, True), ("lighthouse", "<dam>", 0.6, False)]
    hidden = report["discovery"]["hidden"]
    # The pond ties with the dam, and comes first.
    assert {name: (h["ap50"], h["is_named_rightly"]) for name, h in hidden.items()} == {
        "silo": (1, True), "<dam>": (0.5, False), "pond": (0, False), "tent": (0, False)
    }  # fmt: skip
    assert "as 'lighthouse'" in stdout
    sheet = (tmp_path / "eval-classes.html").read_text()
    assert sheet.count("<img") == 11 and "&lt;dam&gt;" in sheet and "<dam>" not in sheet
    assert (tmp_path / "eval-classes.html").stat().st_mode & 0o077 == 0
    assert not (tmp_path / "hsgdet-data").exists()


def test_scored_images_cannot_be_streamed(run_evaluation):
    with pytest.raises(AssertionError, match="both streamed and scored"):
        run_evaluation("--discover=val", val=[("silo", "silo")])


def test_every_subsamples_scored_and_streamed_images(run_evaluation):
    objects = [("silo", "silo")] * 4
    report, _ = run_evaluation("--discover=train", "--every=2", train=objects * 2, val=objects)
    assert (report["images"], report["discovery"]["streamed"]) == (2, 4)


def test_set_without_splits_is_scored_except_for_training_images(run_evaluation, tmp_path, files):
    report, _ = run_evaluation(batch_one=[("silo", "silo")] * 10)
    assert report["images"] == 10

    base, model = tmp_path / "base", shutil.copytree(files.directory, tmp_path / "model")
    record_training_images(base, [image.path for image in load_split(tmp_path / "set", "train")])
    record_training_images(model, [], inherited=[base])
    (tmp_path / "set/batch_one").rename(tmp_path / "set/batch_two")
    assert run_evaluation(f"--model={model}")[0]["images"] == 2

    record_training_images(model, (tmp_path / "set").rglob("*.png"))
    with pytest.raises(AssertionError, match="was trained on all 10 images"):
        run_evaluation(f"--model={model}")


_EVALUATION_PROGRAM = """
import sys
from hsgdet.service.inference import loading
from hsgdet.service.cli.app import app
from hsgdet.service.worker import clip_embedder
from tests.support import doubles

loading.open_runtime = lambda files, *_: doubles.BlockRuntime(files)
clip_embedder.ClipCropEmbedder = lambda _: doubles.embed_as_network
app(sys.argv[1:], standalone_mode=False)
assert "faiss" not in sys.modules
"""


def test_discovery_keeps_faiss_out_of_the_process_of_the_runtime(tmp_path, pytestconfig):
    for seed in range(7):
        stem = f"{'train' if seed else 'val'}/{seed}"
        image = encode_image(make_tile(seed, "silo"))
        write_files(tmp_path, {f"{stem}.png": image, f"{stem}.txt": f"{UNKNOWN} silo"})
    arguments = ["eval", tmp_path, "--discover=train", "-o", tmp_path / "eval.json"]
    command = [sys.executable, "-c", _EVALUATION_PROGRAM, *arguments]
    subprocess.run(command, check=True, cwd=pytestconfig.rootpath)
    assert len(json.loads((tmp_path / "eval.json").read_text())["discovery"]["classes"]) == 1


@pytest.fixture
def rotated_set(tmp_path):
    """One scene of three slices, with two diagonal airplanes and a label on background."""
    blocks = [make_rectangle(x, 150, 80, 12, 45) for x in (100, 1200, 400)]
    (directory := tmp_path / "set" / "val").mkdir(parents=True)
    (directory / "0.png").write_bytes(
        encode_image(draw_polygons(make_image(1300, 300, []), blocks[:2]))
    )
    lines = (" ".join([*map(str, block.ravel()), "airplane"]) for block in blocks)
    (directory / "0.txt").write_text("\n".join(lines))
    return directory.parent


@pytest.mark.parametrize(
    ("runtime_class", "expected"), [(RotatedBlockRuntime, 2 / 3), (BlockRuntime, 0)]
)
def test_oriented_ap_needs_one_forward_pass_per_slice(
    run_evaluation, rotated_set, monkeypatch, files, runtime_class, expected
):
    runtime = runtime_class(files)
    monkeypatch.setattr("hsgdet.service.inference.loading.open_runtime", lambda *_: runtime)
    report, stdout = run_evaluation()
    assert [report["decoder"][key] for key in ("map50", "voc07_map50")] == pytest.approx(
        [2 / 3, 7 / 11]
    )
    assert report["decoder"]["oriented"]["map50"] == pytest.approx(expected)
    assert "oriented" in stdout
    assert sum(runtime.batch_sizes) == 1 + 3  # the warm-up, then the slices


def test_http_benchmark_scores_and_saves_one_request_per_image(rotated_set, files, tmp_path):
    images, saved = load_split(rotated_set, "val"), tmp_path / "detections.jsonl"
    with open_block_service(files, RotatedBlockRuntime(files), data_dir=tmp_path) as (
        client,
        pipeline,
    ):
        report = measure_known_classes(Server(None, client), images, saved)
        assert pipeline.process_metrics.image_count == 1
    assert report["all_scores"]["oriented"]["map50"] == pytest.approx(2 / 3)
    assert report["default_min_score"]["classes"]["airplane"] == pytest.approx(
        {"objects": 3, "precision": 1, "recall": 2 / 3, "count_ratio": 2 / 3}
    )
    assert len(json.loads(saved.read_text())["detections"]) == 2
