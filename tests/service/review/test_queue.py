"""GET /review."""

import numpy as np
import pytest

from hsgdet.graph_store.catalog.sampling import compute_random_ranks
from hsgdet.service.review.precision import estimate_precision
from tests.support.catalog import encode_scene, make_scene
from tests.support.doubles import BlockRuntime, open_block_service
from tests.support.review import ReviewHarness

GRID = [(x, y) for x in range(10, 230, 30) for y in range(10, 230, 45)]


class GradedRuntime(BlockRuntime):
    """A block's score rises from left to right, through the default `min_score`."""

    def _compute_outputs(self, pixels):
        outputs = super()._compute_outputs(pixels)
        factors = outputs.boxes[:, 0] / 256 + 0.05
        outputs.objectness[:] *= factors
        outputs.class_scores[:] *= factors[:, None]
        return outputs


def test_queue_alternates_and_estimates_from_its_random_answers_alone(store_env, files):
    with open_block_service(files, GradedRuntime(files)) as opened:
        catalog = ReviewHarness(*opened)
        catalog.store(encode_scene(make_scene(GRID)))
        found = catalog.list_detections(label="airplane")
        weak = [d for d in catalog.list_detections(min_score=0) if d["status"] == "known"]

        def get_queue(**options):
            return catalog.query("/review", collection="site", label="airplane", **options)

        queue = get_queue(limit=4)
        assert [d["reason"] for d in queue["detections"]] == ["random", "uncertain"] * 2
        distances = [abs(d["score"] - 0.35) for d in weak]
        assert abs(queue["detections"][1]["score"] - 0.35) == min(distances)

        # Rejections outside the queue, of the detections that come last in the random order.
        found.sort(key=lambda d: compute_random_ranks(d["id"]))
        for detection in found[-6:]:
            catalog.review(detection, accepted=False)
        precision = get_queue()["precision"]
        assert (precision["estimate"], precision["sample_size"]) == (None, 0)
        assert precision["detection_count"] == len(found) > 12
        assert precision["upper"] == pytest.approx(1 - 6 / len(found), abs=1e-4)

        random = [d for d in get_queue(limit=10)["detections"] if d["reason"] == "random"]
        assert [d["id"] for d in random] == [d["id"] for d in found[:5]]
        for index, detection in enumerate(random):
            catalog.review(detection, label="airplane" if index < 3 else "ship")
        queue = get_queue(limit=100)
        assert (queue["precision"]["estimate"], queue["precision"]["sample_size"]) == (0.6, 5)
        assert queue["precision"]["detection_count"] == len(found)
        assert [d["review"] for d in queue["detections"]] == [None] * (len(weak) - 11)


def test_interval_covers_the_precision_of_structured_ids_and_collapses_in_a_census():
    rng, estimates, covered_count = np.random.default_rng(0), [], 0
    is_correct = np.arange(1000) % 250 < 175  # depends on the position in the block
    for first_block in rng.integers(1, 40_000, 300):
        ids = (first_block + np.arange(1000) // 250) * 1024 + np.arange(1000) % 250 * 4
        sample = is_correct[compute_random_ranks(ids).argsort()[:30]].tolist()
        precision = estimate_precision(sample + [False] * 50, [True] * 30 + [False] * 50, 1000)
        estimates.append(precision.estimate)
        covered_count += precision.lower <= 0.7 <= precision.upper
    assert np.mean(estimates) == pytest.approx(0.7, abs=0.015)
    assert covered_count >= 0.92 * 300
    census = estimate_precision([True, False], [True, True], 2)
    assert (census.lower, census.estimate, census.upper) == (0.5, 0.5, 0.5)
    assert estimate_precision([], [], 0).estimate is None
