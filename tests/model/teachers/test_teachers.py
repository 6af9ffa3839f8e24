import cv2
import numpy as np
import pytest

from hsgdet.model.boxes import as_boxes, boxes_to_polygons, compute_pairwise_iou
from hsgdet.model.data.images import LabelledImage
from hsgdet.model.teachers.base_model import load_base_model_targets
from hsgdet.model.teachers.blobs import BlobTeacher
from hsgdet.model.teachers.cache import TeacherTargets, load_teacher_targets
from hsgdet.model.teachers.interface import Proposals
from hsgdet.model.teachers.mosaics import propose_in_mosaic
from hsgdet.model.teachers.mser import MserTeacher
from hsgdet.model.teachers.pseudo_boxes import merge_proposals, select_pseudo_boxes
from hsgdet.model.teachers.sam import SamTeacher
from hsgdet.model.training.examples import ExampleBuilder
from tests.support.doubles import RED, encode_image, make_image


def test_mosaic_proposals_are_in_source_image_coordinates():
    blocks = [(100, 40, 140, 60), (20, 150, 80, 180), (200, 100, 230, 160)]
    images = [make_image(side, 256, [b]) for side, b in zip((256, 200, 400), blocks, strict=True)]
    proposals = propose_in_mosaic(MserTeacher("cpu"), images)
    np.testing.assert_allclose(
        [image_proposals.boxes[0] for image_proposals in proposals], blocks, atol=3
    )


def test_blob_teacher_boxes_isolated_regions_and_ignores_edges_and_texture():
    pixels = np.full((768, 768, 3), (150, 170, 110), np.uint8)
    pixels[:, 500:] = (
        np.random.default_rng(0).integers(0, 140, (192, 67, 1)).repeat(4, 0).repeat(4, 1)
    )
    pixels[400:700, 60:420] = 210  # a roof
    cv2.circle(pixels, (200, 150), 30, (30, 60, 30), -1)
    pixels[500:516, 200:222] = 90
    proposals = BlobTeacher("cpu").propose(pixels)
    boxes = proposals.boxes[BlobTeacher.estimate_confidence(proposals.scores) > 0.25]
    expected = [[170, 120, 231, 181], [200, 500, 222, 516]]
    np.testing.assert_allclose(sorted(boxes.tolist()), expected, atol=4)


def test_blob_teacher_proposes_nothing_on_a_blank_image():
    assert BlobTeacher("cpu").propose(np.zeros((768, 768, 3), np.uint8)).boxes.shape == (0, 4)


def test_unembedded_proposals_become_pseudo_boxes_without_regions(tmp_path, files):
    def make_proposals(*boxes):
        count = len(boxes)
        return Proposals(boxes_to_polygons(as_boxes(boxes)), np.ones(count), np.zeros(count, bool))

    embedded = make_proposals([0, 0, 40, 40])
    embeddings = files.lexicon.centred_embeddings[[files.lexicon.word_indices["house"]]]
    added = make_proposals([8, 2, 48, 42], [100, 100, 120, 120])
    targets = TeacherTargets(embedded, embedded.boxes, embeddings)
    targets = targets.append_unembedded(added._replace(scores=np.array([0.5, 0.5])))
    builder = ExampleBuilder(["ship"], (), np.zeros(512, "f"), files.lexicon)
    example = builder.build(LabelledImage(tmp_path), targets)
    assert example.polygons[:, 0].tolist() == [[0, 0], [100, 100]]
    assert example.regions[:, 0].tolist() == [[0, 0]] and len(example.embeddings) == 1


def test_sam_box_is_oriented_for_a_rectangle_and_upright_for_a_disc(monkeypatch):
    monkeypatch.setitem(SamTeacher.settings, "grid_side", 1)
    monkeypatch.setitem(SamTeacher.settings, "points_per_sigma", 3)
    pixels = cv2.GaussianBlur(make_image(768, 768, []), (0, 0), 3)
    corners = cv2.boxPoints(((200, 200), (90, 36), 30))
    cv2.fillConvexPoly(pixels, corners.round().astype("i4"), RED)
    cv2.circle(pixels, (500, 560), 24, (255, 255, 255), -1)
    proposals = SamTeacher("cpu").propose(pixels).select_rows(slice(2))
    disc, block = (proposals.select_rows(proposals.is_oriented == flag) for flag in (False, True))
    np.testing.assert_allclose(disc.boxes, [[476, 536, 524, 584]], atol=4)
    assert np.linalg.norm(block.polygons[0, :, None] - corners, axis=2).min(axis=0).max() < 6
    assert SamTeacher.estimate_confidence(proposals.scores).min() > 0.8


def test_changed_teacher_settings_invalidate_the_cache(tmp_path, monkeypatch):
    (path := tmp_path / "block.png").write_bytes(encode_image(make_image()))

    def count_proposals():
        [targets] = load_teacher_targets([LabelledImage(path)], ["mser"], tmp_path, "cpu")
        return len(targets.proposals.scores)

    assert count_proposals() > 0
    monkeypatch.setitem(MserTeacher.settings, "candidate_count", 0)
    assert count_proposals() == 0


def test_base_model_proposes_objects_except_on_background_images(tmp_path, files):
    (path := tmp_path / "block.png").write_bytes(encode_image(make_image()))
    images = [LabelledImage(path), LabelledImage(path, is_background=True)]
    targets, background = load_base_model_targets(images, files, tmp_path, "cpu")
    assert compute_pairwise_iou(targets.regions[:1], as_boxes([100, 40, 140, 60])).item() > 0.5
    assert targets.proposals.scores[0] > 0.4
    assert not background.proposals.scores.any()


def test_overlapping_proposals_merge_with_higher_confidence():
    def make_proposals(box):
        return Proposals(boxes_to_polygons(as_boxes(box)), np.array([0.5]), np.array([False]))

    merged = merge_proposals([make_proposals([0, 0, 20, 20]), make_proposals([1, 0, 21, 20])])
    assert merged.scores.tolist() == pytest.approx([0.75])


def test_pseudo_boxes_keep_small_nested_objects_and_drop_parts_and_labels():
    boxes = as_boxes([[0, 0, 100, 100], [0, 0, 40, 100], [60, 60, 75, 75], [200, 0, 240, 40]])
    confidence, labelled = np.array([0.9, 0.8, 0.7, 0.9]), as_boxes([202, 0, 240, 42])
    assert select_pseudo_boxes(boxes, confidence, labelled).tolist() == [0, 2]
