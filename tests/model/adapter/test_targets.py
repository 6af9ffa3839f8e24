from dataclasses import replace

import numpy as np
import pytest
import torch

from hsgdet.model.adapter.calibration import (
    fit_appearance_weights,
    fit_exemplars,
)
from hsgdet.model.adapter.loss import build_cell_targets, compute_adapter_loss
from hsgdet.model.adapter.mining import add_mined_objects
from hsgdet.model.adapter.mosaics import NEGATIVE, NO_LOSS, UNLABELLED, MosaicSampler
from hsgdet.model.adapter.networks import Detections
from hsgdet.model.adapter.patches import Role, build_patches, compute_long_sides
from hsgdet.model.adapter.samples import Annotation, CompleteArea
from hsgdet.model.adapter.validation import Comparison, hide_annotations, select_held_back_views
from hsgdet.model.adapter.windows import Window, plan_object_windows
from hsgdet.model.boxes import as_boxes, boxes_to_polygons
from hsgdet.model.network.adapter import AdapterNetwork
from hsgdet.model.network.proposals import DenseHead, DenseOutput
from hsgdet.model.network.pyramid import Pyramid
from tests.support.adapter_samples import DISC_ID, make_disc_sample

OTHER_ID = 7
CENTRES = [(40, 50), (130, 40), (210, 90), (60, 190), (170, 200)]


def build_test_patches(*samples):
    return build_patches(samples, [DISC_ID, OTHER_ID])[0]


def draw_mosaics(patches, count=8):
    sampler = MosaicSampler(patches, [], np.ones(2), np.ones(16), 320)
    rng = np.random.default_rng(0)
    return [sampler.draw_mosaic(rng) for _ in range(count)]


def get_median_side(mosaics):
    return np.median(compute_long_sides(np.concatenate([m.objects["polygon"] for m in mosaics])))


def test_mosaic_boxes_lie_on_their_objects():
    is_orange = []
    for mosaic in draw_mosaics(build_test_patches(make_disc_sample(CENTRES))):
        x, y = mosaic.objects["polygon"].mean(axis=1).astype(int).T
        red, green, _ = mosaic.pixels[y, x].T
        is_orange += (red > green).tolist()
    # The augmentation turns a few cut-outs grey.
    assert len(is_orange) > 30 and np.mean(is_orange) > 0.9


def test_complete_area_gives_negatives_for_its_class_only():
    sample = make_disc_sample(CENTRES[:1])
    sample = replace(sample, complete_areas=[CompleteArea(DISC_ID, (-4, -4, 260, 260))])
    states = np.stack([mosaic.states for mosaic in draw_mosaics(build_test_patches(sample))])
    assert (states[:, 0] == UNLABELLED).mean() < 0.01
    assert (states[:, 1] == UNLABELLED).mean() > 0.7


def test_large_object_is_trained_at_the_scale_of_the_coarse_slices():
    sample = make_disc_sample([(400, 400)], radius=210, side=800)
    assert get_median_side(draw_mosaics(build_test_patches(sample))) == pytest.approx(140, rel=0.25)
    reduced = replace(make_disc_sample([(128, 128)], radius=25), scale=0.5)
    assert get_median_side(draw_mosaics(build_test_patches(reduced))) == pytest.approx(
        100, rel=0.25
    )


def test_object_is_pasted_at_the_resolution_of_its_background():
    example = replace(make_disc_sample([(32, 32)], side=64), gsd=1)
    background = replace(make_disc_sample([], side=1024), gsd=0.5)
    assert get_median_side(draw_mosaics(build_test_patches(example, background))) > 42


@pytest.mark.parametrize(("is_upright", "has_gradient"), [(False, False), (True, True)])
def test_upright_boxes_teach_no_orientation_to_an_oriented_class(is_upright, has_gradient):
    [mosaic] = draw_mosaics(build_test_patches(make_disc_sample(CENTRES)), 1)
    targets = build_cell_targets(mosaic, np.zeros(2, bool))
    cell_count = len(targets.channels)
    shapes = torch.ones(1, cell_count, 4, requires_grad=True)
    boxes = torch.tensor([0.0, 0, 9, 9]).expand(1, cell_count, 4)
    dense = DenseOutput(boxes, torch.zeros(1, cell_count, 3), shapes, torch.zeros(1, cell_count))
    compute_adapter_loss(dense, [targets], [], torch.tensor([is_upright] * 2)).backward()
    assert shapes.grad.any() == has_gradient


def test_rejection_is_a_negative_for_its_class_only():
    sample = make_disc_sample(CENTRES, is_rejected=True)
    [mosaic] = draw_mosaics(build_test_patches(sample), 1)
    targets = build_cell_targets(mosaic, np.zeros(2, bool))
    assert (targets.channels == -1).all()
    assert ((targets.states[:, 0] == NEGATIVE) & (targets.states[:, 1] == UNLABELLED)).any()
    assert not ((targets.states[:, 0] == UNLABELLED) & (targets.states[:, 1] == NEGATIVE)).any()


def test_only_a_rotated_polygon_is_oriented():
    diamond = Annotation("diamond", DISC_ID, np.array([(50, 10), (90, 50), (70, 70), (30, 30)]))
    sample = make_disc_sample(CENTRES[:1])
    [patch] = build_test_patches(replace(sample, annotations=[*sample.annotations, diamond]))
    assert patch.objects["is_oriented"].tolist() == [False, True]


def test_held_back_object_gives_no_loss_in_any_sample():
    patches = build_test_patches(make_disc_sample(CENTRES), make_disc_sample(CENTRES))
    [key] = {view.key for view in select_held_back_views(patches, 32)[0]}
    mosaics = draw_mosaics(hide_annotations(patches, [key]))
    assert not any(key in mosaic.objects["key"] for mosaic in mosaics)
    assert any((mosaic.states == NO_LOSS).any() for mosaic in mosaics)
    assert not select_held_back_views(
        build_test_patches(make_disc_sample(CENTRES, is_new=False)), 32
    )


@pytest.mark.parametrize(
    ("comparison", "expected"),
    [((1, 0.25, 1), True), ((1, 0.5, 0.75), False), ((8, 0.5, 0.75), True), ((8, 1, 0), False)],
)
def test_adapter_is_worse_only_beyond_the_standard_error(comparison, expected):
    assert Comparison(*comparison).is_worse == expected


def test_mined_roles_follow_score_appearance_and_complete_areas():
    sample = replace(
        make_disc_sample([(20, 20)]), complete_areas=[CompleteArea(DISC_ID, (200, 0, 256, 256))]
    )
    boxes = as_boxes([(x, 6, x + 28, 34) for x in (6, 60, 100, 140, 210)])
    scores, embeddings = np.array([0.9, 0.8, 0.25, 0.2, 0.19]), np.eye(256)[[0, 0, 0, 1, 0]]
    weights = fit_appearance_weights(embeddings[:1])[None]
    found = Detections(boxes_to_polygons(boxes), scores, np.zeros(5, int), embeddings)
    window, flags = Window(0, np.eye(2, 3), (256, 256)), np.ones(2, bool)
    [patch] = add_mined_objects(
        build_test_patches(sample), [window], [found], weights, ~flags, flags
    )
    expected = [Role.POSITIVE, Role.PSEUDO, Role.IGNORED, Role.DISTRACTOR, Role.DISTRACTOR]
    assert patch.objects["role"].tolist() == expected


def test_exemplars_fix_the_annotations_and_leave_other_objects_and_classes():
    [patch] = build_test_patches(make_disc_sample(CENTRES[:4]))
    patch.objects["role"][2] = Role.REJECTED
    embeddings = 0.8 * np.eye(256)[0] + 0.6 * np.eye(256)[[1, 2, 3, 4, 1]]
    scores, channels = np.array([0.2, 0.7, 0.6, 0, 0.2]), np.array([0, 0, 0, 0, 1])
    matches = Detections(patch.objects["polygon"], scores[:4], channels[:4], embeddings[:4])
    adapter = AdapterNetwork(Pyramid([1] * 4, 1), DenseHead(1, 2, is_oriented=False))
    adapter.exemplars.copy_(torch.from_numpy(fit_exemplars(patch.objects, matches, 0.35)))
    terms = adapter.compute_appearance_terms(
        torch.tensor(embeddings[None]).float(), torch.tensor(channels[None])
    )
    corrected = (torch.tensor(scores).logit() + terms[0]).sigmoid()
    assert corrected.tolist() == pytest.approx([0.57, 0.7, 0.28, 0, 0.2], abs=0.01)


def test_checked_windows_fit_the_pixel_limit_and_prefer_new_annotations():
    samples = [make_disc_sample(CENTRES, seed, is_new=seed == 5) for seed in range(6)]
    windows, located = plan_object_windows(build_test_patches(*samples), 32, 320**2)
    assert [window.patch_index for window in windows] == [5]
    assert len(located) == len(CENTRES)
