from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.numpy import load, save
from torch.special import expit, logit

from hsgdet.model.adapter import training
from hsgdet.model.adapter.config import AdapterConfig
from hsgdet.model.adapter.networks import FrozenNetwork, build_base_adapter
from hsgdet.model.adapter.patches import Role
from hsgdet.model.adapter.samples import AdaptedClass
from hsgdet.model.adapter.training import TrainingStoppedError, train_adapter
from hsgdet.model.adapter.validation import Comparison
from hsgdet.model.adapter.weights import Adapter
from hsgdet.model.boxes import boxes_to_polygons, compute_iou, polygons_to_boxes
from hsgdet.model.data.datasets import load_split
from hsgdet.model.image_ops import pad_to_multiple
from hsgdet.model.network.adapter import AdapterNetwork
from hsgdet.model.network.hsgdet import HSGDet
from tests.support.adapter_samples import DISC_ID, make_annotation, make_disc_sample

CENTRES = [(40, 50), (130, 40), (210, 90), (60, 190), (170, 200)]
DISCS = AdaptedClass(DISC_ID)
ONE_STEP = AdapterConfig(step_count=1)


@pytest.fixture(scope="module")
def network(files):
    return HSGDet.load(files)


def detect_objects(network, adapter, pixels):
    base = FrozenNetwork(network, "cpu")
    loaded = AdapterNetwork.from_adapter(network, adapter)
    return base.detect_objects(loaded, base.compute_features(pixels))


def test_five_examples_detect_the_class_in_another_image_and_survive_a_further_class(network):
    progress, sample = [], make_disc_sample(CENTRES)
    config = AdapterConfig(step_count=24, replay_count=1)
    adapter, [report] = train_adapter(
        network, [DISCS], [sample], report_progress=progress.append, config=config
    )
    assert (report.is_published, report.baseline) == (True, "prototypes")
    assert (report.held_back_count, report.missed_keys) == (1, ())
    assert progress == sorted(progress) and progress[-1] == 1

    other = make_disc_sample([(100, 120)], seed=1)
    found = detect_objects(network, adapter, other.pixels)
    assert found.find_match(other.annotations[0].polygon, 0).scores[0] >= config.min_score
    assert (found.scores >= config.min_score).sum() == 1
    # The examples are upright boxes, so the detection is one too.
    best = found.polygons[:1]
    assert np.allclose(best, boxes_to_polygons(polygons_to_boxes(best)), atol=0.1)

    samples = [make_disc_sample(CENTRES, is_new=False), make_disc_sample([], seed=2)]
    samples[1] = replace(samples[1], annotations=[make_annotation("new", (9, 9, 99, 99), 7)])
    classes = [AdaptedClass(7), DISCS]
    continued, reports = train_adapter(network, classes, samples, adapter, config=ONE_STEP)
    assert continued.class_ids == (7, DISC_ID)
    assert [report.missed_keys for report in reports] == [("new",), ()]
    assert reports[1].baseline == "adapter"


def test_equal_seeds_give_equal_adapters_and_leave_the_base_network_unchanged(network):
    state = {name: tensor.clone() for name, tensor in network.state_dict().items()}
    first, second, other = (
        train_adapter(
            network, [DISCS], [make_disc_sample(CENTRES[:1])], config=replace(ONE_STEP, seed=seed)
        ).adapter
        for seed in (0, 0, 1)
    )
    assert first == second != other
    assert state.keys() == network.state_dict().keys()
    assert all(torch.equal(state[name], tensor) for name, tensor in network.state_dict().items())


def test_corrected_trained_class_keeps_the_base_networks_detections(network, data):
    image = next(i for i in load_split(data / "nwpu", "train") if "airplane" in i.labels)
    left, top = (image.boxes[0, :2] - 64).clip(0).astype(int)
    pixels = pad_to_multiple(image.read_pixels()[top : top + 256, left : left + 256], 32)
    classes = [DISCS, AdaptedClass(3, "airplane")]
    samples = [make_disc_sample(CENTRES[:1], class_id=3, is_rejected=True)]
    adapter, [_, report] = train_adapter(network, classes, samples, config=ONE_STEP)
    assert (adapter.class_ids, report.baseline) == ((3,), "network")

    outputs = FrozenNetwork(network, "cpu").compute_outputs(pixels)
    scores = outputs.class_scores[:, network.config.taxonomy.classes.index("airplane")]
    found = detect_objects(network, adapter, pixels)
    assert scores.max() > 0.5
    offset = network.config.thresholds.known_logit_offset
    served = float(expit(logit(torch.tensor(scores.max())) + offset))
    assert found.scores[0] == pytest.approx(served, abs=0.04)
    # The query can start from an adjacent cell, so the box is not identical.
    assert compute_iou(polygons_to_boxes(found.polygons[0]), outputs.boxes[scores.argmax()]) > 0.85


def test_only_an_added_class_gets_pseudo_labels(network, monkeypatch):
    calls = []

    def record_call(patches, *_, has_teacher, is_fitted):
        calls.append((has_teacher.tolist(), is_fitted.tolist()))
        return patches

    monkeypatch.setattr(training, "add_mined_objects", record_call)
    samples = [make_disc_sample(CENTRES[:1], class_id=class_id) for class_id in (DISC_ID, 3)]
    train_adapter(network, [DISCS, AdaptedClass(3, "ship")], samples, config=ONE_STEP)
    assert calls[:2] == [([False, True], [False, False]), ([False, True], [True, True])]


def test_further_runs_do_not_shrink_the_weights_again(network):
    samples, config = [make_disc_sample(CENTRES[:2])], AdapterConfig(step_count=2)
    first = train_adapter(network, [DISCS], samples, config=config).adapter
    second = train_adapter(network, [DISCS], samples, first, config=replace(config, rate=0)).adapter
    assert first.served_fraction == second.served_fraction == pytest.approx(0.65)
    base = build_base_adapter(network, [DISCS]).to_adapter([DISC_ID])
    before, after, origin = (
        adapter.load_tensors()["pyramid.top_down.0.0.weight"] for adapter in (first, second, base)
    )
    assert np.abs(after - before).mean() < 0.05 * np.abs(before - origin).mean()


def test_adapter_stored_without_a_served_fraction_has_the_whole_change(network):
    adapter = build_base_adapter(network, [DISCS]).to_adapter([DISC_ID], 0.7)
    tensors = load(adapter.data)
    del tensors["served_fraction"]
    earlier = Adapter(save(tensors))
    assert earlier.served_fraction == 1
    assert earlier.load_tensors().keys() == adapter.load_tensors().keys()


def test_rejected_box_on_a_member_is_not_trained_on_as_background(network, monkeypatch):
    roles = []

    def record_roles(patches, *_, **__):
        roles.append(patches[1].objects["role"].tolist())
        return patches

    monkeypatch.setattr(training, "add_mined_objects", record_roles)
    reviewed = make_disc_sample([(128, 128)], seed=1, is_rejected=True)
    background = make_annotation("background", (10, 10, 50, 50), DISC_ID, is_rejected=True)
    reviewed = replace(reviewed, annotations=[*reviewed.annotations, background])
    train_adapter(network, [DISCS], [make_disc_sample(CENTRES[:2]), reviewed], config=ONE_STEP)
    assert roles[0] == [Role.IGNORED, Role.REJECTED]


def test_class_that_scores_worse_is_not_published(network, monkeypatch):
    monkeypatch.setattr(training, "compare_detectors", lambda *_: Comparison(1, 0.0, 1.0))
    samples = [make_disc_sample(CENTRES), make_disc_sample(CENTRES[:1], seed=1, class_id=7)]
    classes = [DISCS, AdaptedClass(7)]
    adapter, reports = train_adapter(network, classes, samples, config=ONE_STEP)
    assert adapter.class_ids == (7,)
    assert [report.is_published for report in reports] == [False, True]

    samples = [make_disc_sample(CENTRES, class_id=7)]
    assert train_adapter(network, classes[1:], samples, adapter, config=ONE_STEP).adapter is None


@pytest.mark.parametrize("samples", [[], [make_disc_sample(CENTRES, is_rejected=True)]])
def test_added_class_without_a_positive_is_not_published(network, samples):
    adapter, [report] = train_adapter(network, [DISCS], samples)
    assert adapter is None and not report.is_published


def test_should_stop_ends_the_training(network):
    progress = []
    with pytest.raises(TrainingStoppedError):
        train_adapter(
            network,
            [DISCS],
            [make_disc_sample(CENTRES[:1])],
            should_stop=lambda: bool(progress),
            report_progress=progress.append,
        )
    assert len(progress) == 1
