import copy
import json
from collections import Counter
from unittest.mock import patch

import cv2
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file
from typer.testing import CliRunner

from hsgdet.model.config import ModelConfig
from hsgdet.model.data.datasets import load_split
from hsgdet.model.data.images import DataError, Label, LabelledImage
from hsgdet.model.data.provenance import drop_training_images
from hsgdet.model.network.hsgdet import HSGDet
from hsgdet.model.taxonomy import Taxonomy
from hsgdet.model.teachers.cache import TEACHERS
from hsgdet.model.training import train as training
from hsgdet.model.training.assignment import assign_cells
from hsgdet.model.training.batch import OTHER_CLASS, fit_rectangles
from hsgdet.model.training.box_loss import split_rectangles
from hsgdet.model.training.config import TrainingConfig
from hsgdet.model.training.dense_loss import compute_dense_losses
from hsgdet.model.training.examples import ExampleBuilder, find_round_classes
from hsgdet.model.training.imprint import imprint_new_classes
from hsgdet.model.training.sampler import CropSampler
from hsgdet.model.training.schedule import Schedule, StepPlan
from hsgdet.model.training.stem import distil_stem
from hsgdet.model.training.step import Trainer, compute_losses
from hsgdet.model.training.weight_transfer import transfer_weights
from hsgdet.service.cli.app import app
from tests.support.doubles import RED, encode_image, make_image


def make_corners(x, y, length, width, degrees):
    return cv2.boxPoints(((x, y), (length, width), degrees))


@pytest.fixture(scope="module")
def box_set(tmp_path_factory):
    directory, images, annotations = tmp_path_factory.mktemp("set"), [], []
    for index, (x, y) in enumerate([(60, 150), (120, 60), (170, 190)]):
        pixels, corners = make_image(blocks=[], seed=index), make_corners(x, y, 70, 26, 35 * index)
        cv2.fillConvexPoly(pixels, (corners - 0.5).round().astype("i4"), RED)
        (directory / f"{index}.png").write_bytes(encode_image(pixels))
        images.append({"id": index, "file_name": f"{index}.png"})
        box, ring = cv2.boundingRect(corners), corners.ravel().tolist()
        annotations.append(
            {"image_id": index, "category_id": 1, "bbox": box, "segmentation": [ring]}
        )
    categories = [{"id": 1, "name": "red block"}, {"id": 2, "name": "car"}]
    document = {"images": images, "annotations": annotations, "categories": categories}
    (directory / "train.json").write_text(json.dumps(document), encoding="utf-8-sig")
    return directory


@pytest.fixture(scope="module")
def sampler(box_set, files):
    classes = ["red block", *files.config.taxonomy.classes[1:]]
    builder = ExampleBuilder(classes, (), np.zeros(512, "f"), files.lexicon)
    examples = [builder.build(image, None) for image in load_split(box_set, "train")]
    return CropSampler(examples, files.config.taxonomy, masked_fraction=0.3)


@pytest.fixture(scope="module")
def no_synthetic_objects():
    return patch("hsgdet.model.training.sampler._SYNTHETIC_RATES", (0, 0))


def test_a_sparse_class_is_labelled_only_where_it_has_a_box(box_set):
    assert load_split(box_set, "train")[0].labelled_classes == {"red block", "car"}
    assert load_split(box_set, "train", ["car", "red block"])[0].labelled_classes == {"red block"}
    with pytest.raises(DataError, match=r"val\.json"):
        load_split(box_set, "val")


@given(seed=st.integers(0, 10**6))
def test_augmentation_keeps_oriented_boxes_aligned_with_pixels(sampler, no_synthetic_objects, seed):
    with (
        no_synthetic_objects,
        patch("hsgdet.model.training.crops.apply_photometric_augmentation", lambda p, _: p),
    ):
        batch = sampler.draw_batch(np.random.default_rng(seed), 256, 1)
    corners = split_rectangles(batch.rectangles[0, 0]).compute_corners().numpy()
    expected = cv2.fillConvexPoly(np.zeros((256, 256), "u1"), corners.round().astype("i4"), 1) > 0
    is_red = batch.pixels[0, ..., 0].numpy() > 170
    if batch.confidence[0, 0]:
        assert (expected & is_red).sum() / (expected | is_red).sum() > 0.8
    else:
        assert is_red.sum() < 0.8 * batch.rectangles[0, 0, 2:4].prod() or not expected.any()


@given(seed=st.integers(0, 10**6))
def test_mosaic_has_each_crops_box_on_its_pixels(sampler, no_synthetic_objects, seed):
    with (
        no_synthetic_objects,
        patch("hsgdet.model.training.sampler._MOSAIC_PROBABILITY", 1),
        patch("hsgdet.model.training.crops.apply_photometric_augmentation", lambda p, _: p),
    ):
        batch = sampler.draw_batch(np.random.default_rng(seed), 512, 1)
    x, y = batch.rectangles[0, batch.confidence[0] > 0, :2].long().T
    assert len(set(zip((x // 256).tolist(), (y // 256).tolist(), strict=True))) == len(x) > 1
    assert (batch.pixels[0, y, x, 0] > 170).all()


def test_mosaic_joins_only_images_with_the_same_labelled_classes(
    box_set, files, no_synthetic_objects
):
    classes = files.config.taxonomy.classes
    builder = ExampleBuilder(classes, (), np.zeros(512, "f"), files.lexicon)
    examples = [
        builder.build(
            LabelledImage.from_labels(image.path, [Label(n, (99, 99, 150, 150))], [n]), None
        )
        for image, n in zip(load_split(box_set, "train"), classes, strict=False)
    ]
    with no_synthetic_objects:
        batch = CropSampler(examples, files.config.taxonomy).draw_batch(
            np.random.default_rng(0), 512, 12
        )
    is_target = batch.confidence > 0
    assert is_target.sum(dim=1).max() == 4
    assert batch.labelled.gather(1, batch.classes.clamp(min=0))[is_target].all()


@given(degrees=st.floats(0, 180), x=st.floats(100, 116))
def test_adjacent_and_nested_targets_are_all_assigned_cells(degrees, x):
    normal = np.array([-np.sin(np.radians(degrees)), np.cos(np.radians(degrees))])
    boats = [make_corners(*((x, 100) + 13 * index * normal), 44, 12, degrees) for index in range(5)]
    nested = [make_corners(x + 200, 300, side, side / 2, degrees) for side in (380, 240)]
    rectangles = fit_rectangles(np.array(boats + nested))
    cells = assign_cells(rectangles, np.zeros(7, bool), np.zeros((0, 4, 2)), 512)
    assert set(cells.tolist()) == {-1, *range(7)}


def test_class_with_only_upright_polygons_is_round(box_set):
    def make_label(name, degrees):
        return Label(name, (0, 0, 9, 9), False, tuple(make_corners(5, 5, 8, 8, degrees).ravel()))

    labels = [make_label("tank", 0), make_label("tank", 90)]
    labels += [make_label("plane", 0), make_label("plane", 30)]
    assert find_round_classes([LabelledImage.from_labels(box_set, labels, [])]) == {"tank"}


def test_untrained_label_supervises_only_its_box_and_text_embedding(box_set, files):
    labels = [Label("hangar", (0, 0, 9, 9)), Label("ship", (20, 20, 29, 29))]
    image = LabelledImage.from_labels(box_set, labels, ["ship"])
    assert make_training_config(box_set).select_classes([image]) == ["ship"]
    example = ExampleBuilder(["ship"], (), np.zeros(512), files.lexicon).build(image, None)
    assert example.classes.tolist() == [OTHER_CLASS, 0]
    name_embedding = files.lexicon.centred_embeddings[[files.lexicon.word_indices["hangar"]]]
    np.testing.assert_allclose(example.embeddings, name_embedding, atol=1e-3)


def test_an_unlabelled_class_gets_no_negative_loss_outside_labels(sampler, files):
    batch = sampler.draw_batch(np.random.default_rng(0), 256, 2)
    dense = HSGDet.load(files).compute_outputs(batch.pixels, 8).dense
    [gradient] = torch.autograd.grad(
        compute_dense_losses(dense, batch)["dense_class"], dense.logits
    )
    background = gradient[batch.cell_targets < 0]
    assert background[:, 1].abs().sum() > 0
    assert background[:, 2:].abs().sum() == 0


def test_dense_class_does_not_outweigh_a_rare_one(sampler):
    batch = sampler.draw_batch(np.random.default_rng(0), 256, 1)
    classes = torch.tensor([[1, OTHER_CLASS, *[0] * 100, *[1] * 26]])
    batch = batch._replace(classes=classes, confidence=(torch.arange(128) < 102).float()[None])
    [class_weights], [row_weights] = batch.compute_density_weights()
    assert class_weights[1:].eq(1).all() and row_weights[:2].eq(1).all()
    assert row_weights[2:102].eq(class_weights[0]).all()
    assert 3 < row_weights[2:102].sum() < 15


def test_training_overfits_a_rotated_block(sampler, no_synthetic_objects, files):
    torch.manual_seed(0)
    network = HSGDet(ModelConfig(taxonomy=files.config.taxonomy, stem="patch", layers=1))
    with no_synthetic_objects:
        batch = sampler.draw_batch(np.random.default_rng(3), 192, 2)
    trainer = Trainer(network)
    for step in range(70):
        trainer.take_step(batch, StepPlan(192, 2, 16, min(1, (70 - step) / 40), step > 55))
    *_, polygons, class_scores = network.eval()(batch.pixels)
    expected = split_rectangles(batch.rectangles[:, 0]).compute_corners().numpy()
    for predicted, scores, corners in zip(polygons.detach(), class_scores, expected, strict=True):
        intersection, _ = cv2.intersectConvexConvex(
            predicted[scores[:, 0].argmax()].numpy(), corners
        )
        areas = cv2.contourArea(predicted[scores[:, 0].argmax()].numpy()) + cv2.contourArea(corners)
        assert intersection / (areas - intersection) > 0.7


def test_stem_distillation_halves_the_feature_error(sampler, files):
    torch.manual_seed(0)
    teacher, student = (
        HSGDet(ModelConfig(taxonomy=files.config.taxonomy, stem=stem), pretrained=True).encoder
        for stem in ("backbone", "patch")
    )
    pixels = sampler.draw_batch(np.random.default_rng(0), 192, 1).pixels

    def compute_error():
        return (student.train()(pixels)[0] - teacher.eval()(pixels)[0]).square().mean().item()

    before = compute_error()
    distil_stem(student, teacher, [pixels] * 60, 60)
    assert compute_error() < before / 2


def test_resumed_run_has_the_same_weights(box_set, tmp_path, monkeypatch):
    def run_hsgdet(*arguments):
        return CliRunner().invoke(app, [*map(str, arguments), "--device=cpu"])

    def run_training(name, *options, steps=4):
        common = f"--steps={steps}", "--min-boxes=1", "--batch-size=2", "--validate=train"
        return run_hsgdet("train", box_set, "-o", tmp_path / name, *common, *options)

    monkeypatch.setitem(training._CHECKPOINT_INTERVALS, "cpu", 2)
    assert run_training("uninterrupted").exit_code == 0
    last_record = json.loads(
        (tmp_path / "uninterrupted" / "losses.jsonl").read_text().splitlines()[-1]
    )
    assert set(last_record["ap50"]) == {"red block"}
    # Later runs must read the teacher targets from the cache.
    monkeypatch.delattr("hsgdet.model.teachers.cache.ClipModel")
    monkeypatch.delattr(TEACHERS["owl"], "propose")
    plan_step = Schedule.plan_step
    with monkeypatch.context() as patch:
        patch.setattr(
            Schedule, "plan_step", lambda self, step: plan_step(self, step) if step < 3 else 1 / 0
        )
        assert isinstance(run_training("stopped").exception, ZeroDivisionError)
    assert "other data or options" in str(run_training("stopped", steps=5).exception)
    assert run_training("stopped", "--workers=1").exit_code == 0
    uninterrupted, resumed = (
        load_file(tmp_path / name / "checkpoint.safetensors")
        for name in ("uninterrupted", "stopped")
    )
    torch.testing.assert_close(resumed, uninterrupted)
    torch.testing.assert_close(
        *(
            load_file(tmp_path / name / "weights.safetensors")
            for name in ("stopped", "uninterrupted")
        )
    )

    more = ("--from", tmp_path / "uninterrupted", "--new-decoder", "--without=dhga", "--steps=9")
    more += ("--batch-size=2", "--until=1")
    assert run_hsgdet("train", box_set, "-o", tmp_path / "more", *more).exit_code == 0
    assert json.loads((tmp_path / "more" / "losses.jsonl").read_text())["step"] == 1
    before, after = (
        load_file(tmp_path / n / "weights.safetensors") for n in ("uninterrupted", "more")
    )
    assert {key.partition(".")[0] for key in before if not before[key].equal(after[key])} == {
        "graph", "decoder", "cr2t"
    }  # fmt: skip

    report, model = tmp_path / "eval.json", tmp_path / "uninterrupted"
    with pytest.raises(DataError, match="was trained on all 3 images"):
        drop_training_images(load_split(box_set, "train"), model)
    monkeypatch.setenv("HSGDET_RUNTIME", "torch")  # an ONNX export takes 20 s
    result = run_hsgdet("eval", box_set, "--split=train", "--model", model, "-o", report)
    assert "red block" in result.stdout
    assert set(json.loads(report.read_text())["dense_head"]["ap50"]) == {"red block"}


def make_training_config(box_set, **options):
    defaults = {"unlabelled": [], "background": [], "sparse_classes": [], "encoder": "light"}
    return TrainingConfig(**defaults | options, box_sets=[box_set], min_boxes=1, steps=1, seed=0)


def test_hidden_class_labels_and_directories_are_excluded(box_set, tmp_path):
    for name in ("RedBlocks", "forest"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "a.png").write_bytes(encode_image(make_image()))
    *labelled, other = make_training_config(
        box_set, unlabelled=[tmp_path], hidden_classes=["red-block"]
    ).load_images([])
    assert [(i.labels, i.labelled_classes) for i in labelled] == [((), {"car"})] * 3
    assert other.path.parent.name == "forest"
    with pytest.raises(DataError, match="cannot hide shp"):
        make_training_config(box_set, hidden_classes=["shp"]).load_images([])


def test_replay_keeps_all_new_class_images_and_samples_old_classes(box_set):
    names = ["ship"] * 4 + ["car"] * 5 + ["tank"] * 5
    images = [
        LabelledImage.from_labels(box_set, [Label(name, (0, 0, 9, 9))], names) for name in names
    ]
    kept = make_training_config(box_set, replay=2).select_replay_images(images, ["car", "tank"])
    assert Counter(image.labels[0] for image in kept) == {"ship": 4, "car": 2, "tank": 2}


@torch.no_grad()
def test_weight_transfer_preserves_old_class_outputs(files):
    old, classes = HSGDet.load(files), files.config.taxonomy.classes
    taxonomy = Taxonomy.from_paths(map(files.lexicon.get_path, [*classes, "dam", "glider"]))
    new = HSGDet(files.config.model_copy(update={"taxonomy": taxonomy})).eval()
    transfer_weights(new, old, trunk_only=False)
    pixels = torch.from_numpy(make_image())[None]
    columns = [0, *(1 + taxonomy.classes.index(name) for name in classes)]
    torch.testing.assert_close(
        new.compute_outputs(pixels, 8).dense.logits[..., columns],
        old.compute_outputs(pixels, 8).dense.logits,
    )
    ships = (n.graph.keys[n.config.taxonomy.names.index("ship")] for n in (new, old))
    torch.testing.assert_close(*ships)


@pytest.mark.parametrize(
    ("component", "unused"),
    [
        ("dhga", "graph.keys"),
        ("scene", "decoder.layers.0.scene_attention.output.weight"),
        ("cr2t", "cr2t.fuse.0.weight"),
        ("cr2t-parent", "cr2t.parent.weight"),
    ],
)
def test_ablated_component_gets_no_gradient(sampler, files, component, unused):
    def compute_gradient(without):
        network = HSGDet(files.config.model_copy(update={"without": without}))
        batch = sampler.draw_batch(np.random.default_rng(0), 256, 1)
        sum(compute_losses(network, batch, 8).values()).backward()
        return network.get_parameter(unused).grad

    assert compute_gradient(()) is not None
    assert compute_gradient((component,)) is None


def test_imprinting_fits_only_the_new_classes_rows(sampler, files):
    network, (new, *old) = HSGDet.load(files), files.config.taxonomy.classes
    before = copy.deepcopy(network.get_stored_state())
    imprint_new_classes(
        network, old, lambda _: [sampler.draw_batch(np.random.default_rng(0), 256, 2)]
    )
    changed = {
        k: v != before[k] for k, v in network.get_stored_state().items() if (v != before[k]).any()
    }
    assert changed.keys() == {"dense_head.predict.weight", "dense_head.predict.bias"}
    row = 4 + 1 + files.config.taxonomy.classes.index(new)
    for differs in changed.values():
        assert differs.nonzero()[:, 0].unique().tolist() == [row]
