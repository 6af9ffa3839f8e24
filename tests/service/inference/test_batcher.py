from contextlib import closing
from unittest.mock import Mock

import pytest

from hsgdet.service.inference.batcher import Batcher


@pytest.mark.parametrize(
    ("device", "concurrency", "expected"),
    [("cuda", 2, [16, 16, 4]), ("cpu", 1, [4, 4, 1]), ("cpu", 2, [4, 1, 1])],
)
def test_default_batch_size_follows_the_device_and_the_slice(device, concurrency, expected):
    with closing(Batcher(Mock(device=device, concurrency=concurrency), None, 0)) as batcher:
        assert [batcher._compute_capacity(3 * side**2) for side in (256, 768, 1280)] == expected
