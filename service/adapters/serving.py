"""Prepare an adapter for serving."""

import numpy as np

from hsgdet.model.adapter.weights import Adapter
from hsgdet.service.inference.batcher import SliceRunner

_BLANK_SLICE_SHAPE = (256, 256, 3)


def warm_adapter(batcher: SliceRunner, adapter: Adapter) -> None:
    """Load `adapter`, so that no request waits for that. Raises ModelError if it does not fit."""
    batcher.submit(np.zeros(_BLANK_SLICE_SHAPE, np.uint8), adapter).result()
