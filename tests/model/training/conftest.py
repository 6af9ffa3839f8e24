import functools

import pytest

from hsgdet.model.clip.encoder import load_clip

load_clip_once = functools.cache(load_clip)


@pytest.fixture(scope="module", autouse=True)
def shorten_training_runs():
    """Loading CLIP and fitting the appearance head would take longer than these runs' steps."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("hsgdet.model.clip.encoder.load_clip", load_clip_once)
        patch.setattr("hsgdet.model.training.train._APPEARANCE_BATCHES", 1)
        yield
