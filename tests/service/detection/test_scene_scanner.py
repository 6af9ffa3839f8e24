from contextlib import closing

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hsgdet.model.boxes import as_boxes, boxes_to_polygons, compute_pairwise_iou, suppress_overlaps
from hsgdet.model.imagery.options import ReadOptions
from hsgdet.model.imagery.source import ImageSource
from hsgdet.model.predictions import Predictions
from hsgdet.service.detection.merge import merge_predictions
from hsgdet.service.detection.scene_scanner import SceneScanner
from hsgdet.service.detection.slice_detector import SliceDetector
from hsgdet.service.detection.tiling import MAX_SLICE_SIDE, SLICE_OVERLAP, plan_slices
from hsgdet.service.inference.batcher import Batcher
from tests.support.doubles import BLUE, GREEN, BlockRuntime, make_image
from tests.support.rasters import encode_tiff


@pytest.fixture(scope="module")
def detector(files):
    with closing(Batcher(BlockRuntime(files), 4, 0)) as batcher:
        yield SliceDetector(batcher, files.config)


@pytest.fixture(scope="module")
def detect(detector):
    def boxes(pixels, **options):
        with ImageSource(None, encode_tiff(pixels)).open(ReadOptions(**options), 10**9) as scene:
            return SceneScanner(detector, scene).collect_predictions().boxes

    return boxes


def assert_boxes_match(boxes, blocks, min_iou=0.99):
    assert len(boxes) == len(blocks)
    assert compute_pairwise_iou(as_boxes(blocks), boxes).max(axis=1).min() > min_iou


@given(
    width=st.integers(1, 9000), height=st.integers(1, 9000), x=st.floats(0, 1), y=st.floats(0, 1)
)
def test_box_up_to_the_overlap_is_contained_in_some_slice(width, height, x, y):
    slices = plan_slices(width, height)
    assert all(
        max(s.width, s.height) <= MAX_SLICE_SIDE and s.left % 32 == s.top % 32 == 0 for s in slices
    )
    left, top = int(x * max(width - SLICE_OVERLAP, 0)), int(y * max(height - SLICE_OVERLAP, 0))
    right, bottom = min(left + SLICE_OVERLAP, width), min(top + SLICE_OVERLAP, height)
    assert any(
        a <= left and b <= top and c >= right and d >= bottom
        for a, b, c, d in (s.bounds for s in slices)
    )


@pytest.mark.parametrize("start", range(520, 740, 30))
def test_block_at_the_corner_of_four_slices_is_detected_once(detect, start):
    block = [(start, start, start + 60, start + 40)]
    assert_boxes_match(detect(make_image(1300, 1300, block)), block)


@pytest.mark.parametrize(
    "block", [(400, 100, 900, 200), (300, 100, 700, 180), (100, 100, 1150, 200)]
)
def test_block_longer_than_the_overlap_is_detected_uncut(detect, block):
    assert_boxes_match(detect(make_image(1300, 400, [block])), [block], 0.93)


def test_adjacent_and_nested_objects_are_kept(detect):
    blocks = [(560, 20, 600, 40), (602, 20, 640, 40), (500, 100, 700, 300)]
    pixels = make_image(1300, 400, blocks)
    pixels[150:170, 590:620] = GREEN
    assert_boxes_match(detect(pixels), [*blocks, (590, 150, 620, 170)], 0.93)


@pytest.mark.parametrize("width", [1100, 1500])
def test_objects_in_image_corners_are_detected(detect, width):
    blocks = [(x, y, x + 30, y + 30) for x in (0, width - 30) for y in (0, 670)]
    assert_boxes_match(detect(make_image(width, 700, blocks)), blocks)


def test_extreme_aspect_ratios_are_processed(detect):
    assert len(detect(make_image(1, 1, []))) == 0
    assert_boxes_match(detect(make_image(4000, 30, [(3000, 5, 3040, 25)])), [(3000, 5, 3040, 25)])


def test_detection_count_can_exceed_the_query_count(detect):
    blocks = [(x, y, x + 12, y + 12) for x in range(6, 756, 25) for y in range(6, 756, 25)]
    assert_boxes_match(detect(make_image(768, 768, blocks)), blocks)


def test_a_fragment_never_becomes_an_unknown(detect):
    block = [(560, 100, 660, 140)]  # the second slice starts at 608
    assert_boxes_match(detect(make_image(1300, 400, block, BLUE)), block)


@pytest.mark.parametrize("gsd", [0.02, 0.5, 3.5])
def test_boxes_are_in_source_pixels_at_any_working_scale(detect, gsd):
    assert_boxes_match(
        detect(make_image(900, 700, [(500, 300, 700, 400)]), gsd=gsd), [(500, 300, 700, 400)], 0.9
    )


def test_scan_resumed_after_any_row_yields_the_remainder(detector):
    blocks = [(x, y, x + 50, y + 70) for x in (100, 600) for y in range(10, 4900, 110)]
    with ImageSource(
        None, encode_tiff(make_image(700, 5000, [*blocks, (250, 900, 400, 1400)]))
    ).open(ReadOptions(), 10**9) as scene:
        scanner = SceneScanner(detector, scene)

        def boxes(steps):
            return sorted(
                box
                for s in steps
                if s.final_predictions is not None
                for box in s.final_predictions.boxes.tolist()
            )

        whole = list(scanner.iter_steps())
        assert len(boxes(whole)) == len(blocks) + 1
        for done, step in enumerate(whole, 1):
            if step.final_predictions is not None:
                assert boxes([*whole[:done], *scanner.iter_steps(done)]) == boxes(whole)


@given(seed=st.integers(0, 10**6))
def test_merge_equals_standard_nms_for_equal_sized_boxes(seed):
    rng = np.random.default_rng(seed)
    corners, scores = rng.uniform(0, 200, (80, 2)), rng.random(80)
    boxes, flags = np.hstack([corners, corners + 40]), np.ones(80, bool)
    polygons, nodes, cut_sides = (
        boxes_to_polygons(boxes),
        np.zeros(80, int),
        np.zeros((80, 4), bool),
    )
    merged = merge_predictions(
        Predictions(polygons, scores, scores, nodes, flags, np.zeros((80, 1)), cut_sides, 0 * nodes)
    )
    np.testing.assert_array_equal(merged.boxes, boxes[suppress_overlaps(boxes, scores, 0.45)])


@pytest.mark.parametrize(("spacing", "pass_count"), [(84, 6), (36, 19)])
def test_crowded_quarters_are_subdivided_without_a_pass(files, spacing, pass_count):
    """With 400 blocks, one quarter's pass shows that the other three are crowded too."""

    config = files.config.model_copy(update={"queries": 100})

    class SamplingRuntime(BlockRuntime):
        def _compute_outputs(self, pixels):
            """Like the network, spread the queries over the whole slice."""
            outputs = super()._compute_outputs(pixels)
            rows = np.random.default_rng(0).permutation(len(outputs.boxes))[: config.queries]
            return outputs._make(None if column is None else column[rows] for column in outputs)

    starts = range(2, 720, spacing)
    blocks = [(x, y, x + 6, y + 6) for x in starts for y in starts]
    runtime = SamplingRuntime(files)
    source = ImageSource(None, encode_tiff(make_image(720, 720, blocks)))
    with closing(Batcher(runtime, 1, 0)) as batcher, source.open(ReadOptions(), 10**6) as scene:
        scanner = SceneScanner(SliceDetector(batcher, config), scene)
        assert sorted(scanner.collect_predictions().boxes.tolist()) == list(map(list, blocks))
    assert sum(runtime.batch_sizes) == pass_count


def test_slices_of_one_shape_share_a_bounded_batch(files):
    runtime = BlockRuntime(files)
    with closing(Batcher(runtime, 3, 0.5)) as batcher:
        sides = [256, 256, 320, 256, 256]
        futures = [
            batcher.submit(make_image(side, side, [(i, 0, 20, 20)])) for i, side in enumerate(sides)
        ]
        assert [future.result().boxes[0, 0] for future in futures] == [0, 1, 2, 3, 4]
    assert runtime.batch_sizes == [3, 1, 1]


def test_a_slice_that_fails_does_not_fail_its_batch(files):
    class Choosy(BlockRuntime):
        def run(self, batch):
            if not batch.any(axis=(1, 2, 3)).all():
                raise ValueError("all black")
            return super().run(batch)

    with closing(Batcher(Choosy(files), 2, 5)) as batcher:
        bad, good = batcher.submit(np.zeros_like(make_image())), batcher.submit(make_image())
        assert isinstance(bad.exception(), ValueError)
        assert good.result().boxes[0].tolist() == [100, 40, 140, 60]
