import numpy as np
import pytest

from hsgdet.graph_store.vectors import unpack_vector
from hsgdet.graph_store.vocabulary.tree import EditError
from hsgdet.service.sightings import embedder
from tests.support.doubles import (
    KINDS,
    BlockRuntime,
    encode_image,
    get_word_vector,
    make_image,
)
from tests.support.sightings import make_sighting


@pytest.fixture
def embed(files, monkeypatch, tmp_path):
    monkeypatch.setattr(embedder, "open_runtime", lambda *_: BlockRuntime(files))
    return embedder.build_lazy_embedder(files, tmp_path)


@pytest.mark.parametrize("window_scale", [1, 0.2])
def test_embedding_is_that_of_the_object_in_the_box(embed, files, window_scale):
    box = (110, 110, 260, 260)
    pixels = make_image(384, 384, [box], KINDS["pond"])
    pixels[16:64, 16:64] = KINDS["lighthouse"]
    window = encode_image(pixels, "JPEG", quality=100, subsampling=0)
    sighting = embed(
        make_sighting(
            box=box, window=window, window_box=box, window_scale=window_scale, found_size=1
        )
    )
    assert unpack_vector(sighting.embedding)[:512] @ get_word_vector(files, "pond") > 0.99
    assert sighting.found_size == pytest.approx(150, rel=0.05)


def test_blank_crop_is_refused(embed):
    window = encode_image(np.zeros((64, 64, 3), np.uint8), "JPEG")
    with pytest.raises(EditError, match="blank"):
        embed(make_sighting(window=window))
