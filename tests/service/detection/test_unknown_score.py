"""`HSGDET_UNKNOWN_SCORE` and `HSGDET_ATTRIBUTES`, from the environment to the response."""

from dataclasses import replace

import numpy as np
import pytest

from hsgdet.model.attributes import compute_hauf_scores
from tests.support.doubles import encode_image, get_word_vector, make_tile, open_block_service

OBJECTNESS = 0.9


@pytest.mark.parametrize("attribute_choice", ["vsas", "all"])
def test_setting_selects_the_unknown_score_and_keeps_the_known_score(
    files, tmp_path, monkeypatch, attribute_choice
):
    thresholds = files.config.thresholds.model_copy(update={"hauf_weight": 1, "unknown_gain": 1})
    update = {"thresholds": thresholds, "attributes": tuple(files.lexicon.attributes[:20])}
    files = replace(files, config=files.config.model_copy(update=update))
    attributes = files.lexicon.attribute_embeddings[: 20 if attribute_choice == "vsas" else None]
    [hauf] = compute_hauf_scores(get_word_vector(files, "silo")[None], attributes, np.zeros((1, 1)))
    expected = {
        "objectness": OBJECTNESS,
        "hauf": 2 * hauf,
        "hauf-objectness": np.tanh(5 * hauf * OBJECTNESS),
    }
    assert np.diff(sorted(expected.values())).min() > 0.005

    monkeypatch.setenv("HSGDET_ATTRIBUTES", attribute_choice)
    scores = {}
    for setting in expected:
        monkeypatch.setenv("HSGDET_UNKNOWN_SCORE", setting)
        with open_block_service(files, data_dir=tmp_path) as (client, _):
            response = client.post(
                "/detect?min_score=0", content=encode_image(make_tile(0, "silo"))
            )
        scores[setting] = {
            d["status"]: d["score"] for d in response.json()["results"][0]["detections"]
        }
    assert {name: s["unknown"] for name, s in scores.items()} == pytest.approx(expected, abs=1e-3)
    assert len({s["known"] for s in scores.values()}) == 1
