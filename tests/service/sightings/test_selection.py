import numpy as np
import pytest

from hsgdet.model.boxes import as_boxes, boxes_to_polygons
from hsgdet.model.embeddings import EMBEDDING_WIDTH
from hsgdet.model.imagery.options import ReadOptions
from hsgdet.model.imagery.source import ImageSource
from hsgdet.model.predictions import Predictions
from hsgdet.service.sightings.selection import select_sightings
from tests.support.doubles import encode_image, make_image

OUTER, HALF, SMALL = [20, 20, 220, 220], [20, 20, 120, 220], [150, 150, 180, 180]


@pytest.mark.parametrize("store_env", ["embedded_env"], indirect=True)
@pytest.mark.parametrize(("is_outer_known", "expected"), [(False, [OUTER, SMALL]), (True, [])])
def test_only_a_small_object_inside_an_unknown_one_is_not_a_part(
    service, files, is_outer_known, expected
):
    scores = np.array([0.9, 0.8, 0.7])
    predictions = Predictions(
        boxes_to_polygons(as_boxes([OUTER, HALF, SMALL])),
        scores,
        scores,
        np.zeros(3, int),
        np.array([is_outer_known, False, False]),
        np.ones((3, EMBEDDING_WIDTH), "f"),
        np.zeros((3, 4), bool),
        np.zeros(3, int),
    )
    source = ImageSource(None, encode_image(make_image()))
    vocabulary = service.pipeline.vocabulary_cache.current
    with source.open(ReadOptions(), 10**6) as scene:
        sightings = list(select_sightings(scene, source, predictions, vocabulary, files, 64))
    assert [list(sighting.box) for sighting in sightings] == expected
