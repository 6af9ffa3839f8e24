"""Open runtimes and compare their outputs."""

import numpy as np

from hsgdet.model.boxes import compute_pairwise_iou
from hsgdet.model.runtime.factory import open_runtime
from hsgdet.model.runtime.interface import ALL_OUTPUTS
from hsgdet.service.settings import Settings


def open_test_runtime(files, backend, device):
    return open_runtime(files, backend, device, Settings().cache_dir, output_names=ALL_OUTPUTS)


def assert_same_outputs(actual, expected, tolerance):
    """Near ties may change order, so the top queries are matched by proposal IoU."""
    rows = np.argsort(-expected.objectness)[:20]
    matched_rows = compute_pairwise_iou(
        expected.proposal_boxes[rows], actual.proposal_boxes
    ).argmax(axis=1)
    for name in ALL_OUTPUTS:
        np.testing.assert_allclose(
            getattr(actual, name)[matched_rows],
            getattr(expected, name)[rows],
            atol=tolerance * (100 if name.endswith(("boxes", "polygons")) else 1),
            err_msg=name,
        )
