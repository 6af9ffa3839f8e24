"""ViT-L/14 verifies each name that would create or rename a class."""

import logging

import numpy as np
import psutil
import pytest

from hsgdet.model.class_naming import ClassNamer
from hsgdet.model.data.datasets import load_split
from hsgdet.model.embeddings import l2_normalize
from hsgdet.service.settings import Settings
from hsgdet.service.worker.clip_embedder import LargeClipEmbedder
from hsgdet.service.worker.loop import Worker
from hsgdet.service.worker.name_verification import NameVerifier
from tests.support.doubles import FixedClipEmbedder, embed_as_network
from tests.support.sightings import make_labelled_sighting

pytestmark = pytest.mark.parametrize("store_env", ["embedded_env"], indirect=True)


class FixedLargeEmbedder:
    """Returns the embedding of `word`, or with None a vector that matches no word."""

    def __init__(self, files, word):
        self.word, self.sample_sizes, self._lexicon = word, [], files.lexicon

    def __call__(self, sightings):
        self.sample_sizes.append(len(sightings))
        embeddings = self._lexicon.large_text_embeddings
        if self.word is None:
            return np.linalg.svd(embeddings)[2][-1]
        row = self._lexicon.word_indices[self.word]
        return l2_normalize(embeddings[row] - embeddings.mean(axis=0))


def learn_tiles(service, seeds, kind, large_embedder, clip_embedder=embed_as_network):
    service.post_tiles(seeds, kind)
    pipeline = service.pipeline
    arguments = pipeline.settings, pipeline.files, pipeline.store, pipeline.buffer, clip_embedder
    Worker(*arguments, large_embedder=large_embedder).process_batch()
    return service.get_added_classes()


@pytest.mark.parametrize(
    ("word", "expected"),
    [("water tower", {"water tower": 5}), ("storage tank", {}), ("bare soil", {})],
    ids=["another word", "a trained class", "background"],
)
def test_large_model_overrides_the_name_of_a_new_class(service, files, word, expected):
    assert learn_tiles(service, range(5), "lighthouse", FixedLargeEmbedder(files, word)) == expected


def test_base_name_stands_if_the_large_model_is_undecided_or_unavailable(service, files):
    learn_tiles(service, range(5), "lighthouse", FixedLargeEmbedder(files, None))
    classes = learn_tiles(service, range(10, 15), "silo", lambda _: None)
    assert classes == {"lighthouse": 5, "silo": 5}


def test_clusters_with_one_verified_name_form_one_class_that_keeps_it(service, files):
    embedder = FixedLargeEmbedder(files, "water tower")
    learn_tiles(service, range(5), "lighthouse", embedder)
    assert learn_tiles(service, range(10, 15), "silo", embedder) == {"water tower": 10}
    assert embedder.sample_sizes == [2, 4, 2, 4, 8]


@pytest.mark.parametrize(
    ("word", "expected", "sample_size"),
    [("building", {"building": 5}, 2), ("bare soil", {}, 2), ("silo", {"silo": 5}, 4)],
    ids=["a broad name that both models allow", "no class", "a specific name"],
)
def test_only_a_specific_name_needs_four_crops(service, files, word, expected, sample_size):
    embedder = FixedLargeEmbedder(files, word)
    base = FixedClipEmbedder(files, "house")
    assert learn_tiles(service, range(5), "lighthouse", embedder, base) == expected
    assert max(embedder.sample_sizes) == sample_size


def test_synonym_is_a_word_that_nearly_ties_and_is_not_broad(store_env, files):
    embedding = sum(FixedLargeEmbedder(files, word)([]) for word in ("oil well", "pumpjack"))
    namer = ClassNamer.from_model(files, "large")
    verifier = NameVerifier(lambda _: embedding, namer, None, [], "object")
    assert [verifier.is_synonym(w) for w in ("oil well", "pumpjack", "silo")] == [True, True, False]
    embedding = FixedLargeEmbedder(files, "greenhouse")([])
    assert verifier.is_synonym("greenhouse") and not verifier.is_synonym("building")


def test_class_is_renamed_from_all_of_its_clusters(service, files):
    base = FixedClipEmbedder(files, "silo")
    embedder = FixedLargeEmbedder(files, "water tower")
    learn_tiles(service, range(5), "lighthouse", embedder, base)
    class_id, answers = (
        service.get_class_id("water tower"),
        {2: "water tower", 4: "water tower", 8: "silo"},
    )

    def embed_by_sample_size(sightings):
        return FixedLargeEmbedder(files, answers[len(sightings)])(sightings)

    assert learn_tiles(service, range(10, 15), "silo", embed_by_sample_size, base) == {"silo": 10}
    assert service.get_class_id("silo") == class_id


def test_missing_files_are_logged_once_and_start_no_process(service, monkeypatch, tmp_path, caplog):
    monkeypatch.setenv("HSGDET_CLIP_DIR", str(tmp_path))
    embedder, children = LargeClipEmbedder(Settings()), psutil.Process().children()
    with caplog.at_level(logging.WARNING):
        learn_tiles(service, range(5), "lighthouse", embedder)
        classes = learn_tiles(service, range(10, 15), "silo", embedder)
    assert classes == {"lighthouse": 5, "silo": 5}
    [message] = caplog.messages
    assert "large/open_clip_model.safetensors" in message
    assert set(psutil.Process().children()) <= set(children)


def test_quantized_large_model_names_turbines(store_env, data, files):
    images = [image for image in load_split(data / "wind_turbines", "train") if image.labels]
    sightings = [make_labelled_sighting(image, image.boxes[0]) for image in images[:40:10]]
    embedding = LargeClipEmbedder(Settings(device="cpu"))(sightings)
    namer = ClassNamer.from_model(files, "large", allows_sites=False)
    assert namer.predict_name(embedding).name == "wind turbine"
