from pathlib import Path

import numpy as np
import pytest

from hsgdet.model.data.images import Label, LabelledImage
from hsgdet.model.metrics import ScoredBoxes
from hsgdet.service.evaluation.discovery import ClassScore, score_discovery


@pytest.mark.parametrize(("label", "name"), [("silo", "silo"), ("football field", "soccer field")])
def test_class_from_an_unlabelled_stream_counts_by_its_name_or_a_hypernym(files, label, name):
    image = LabelledImage.from_labels(Path("a"), [Label(label, (0, 0, 9, 9))], [label])
    discovered = ClassScore(id=1, name=name, path=["object", name], support=5, is_named=True)
    predictions = ScoredBoxes(image.boxes, np.ones(1), [name])
    scores = score_discovery([discovered], 1, [image], [predictions], [label], files.lexicon)
    assert scores.hidden[label].is_named_rightly and scores.map50 == 1
