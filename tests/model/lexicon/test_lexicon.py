from pathlib import Path

import numpy as np
import pytest

from hsgdet.model.lexicon.build import (
    DEFAULT_ATTRIBUTE_LIST,
    DEFAULT_WORD_LIST,
    read_attributes,
    read_words,
)
from hsgdet.model.lexicon.wordnet import WordNet
from hsgdet.model.taxonomy import Taxonomy


def test_shipped_lexicon_matches_the_default_lists(files):
    directory = Path("/usr/share/wordnet")
    if not directory.is_dir():
        pytest.skip("needs WordNet (Debian's wordnet-base)")
    assert read_words(WordNet(directory), DEFAULT_WORD_LIST) == files.lexicon.words
    assert read_attributes(DEFAULT_ATTRIBUTE_LIST) == files.lexicon.attributes


def test_lexicon_is_a_tree_of_at_least_300_object_words(files):
    words = files.lexicon.words
    assert sum(not word.is_ground for word in words) >= 300
    prefixes = {word.path[:depth] for word in words for depth in range(1, len(word.path) + 1)}
    assert len({path[-1] for path in prefixes}) == len(prefixes)


def test_centring_separates_similar_text_embeddings(files):
    def compute_similar_pair_fraction(vectors):
        return (np.triu(vectors @ vectors.T, 1) > 0.7).sum() / (len(vectors) ** 2 / 2)

    assert compute_similar_pair_fraction(files.lexicon.text_embeddings) > 0.8
    assert compute_similar_pair_fraction(files.lexicon.centred_embeddings) < 0.01


def test_chains_collapse_and_every_class_is_a_leaf():
    taxonomy = Taxonomy.from_paths(
        [
            ("object", "craft", "vessel", "ship"),
            ("object", "craft", "vessel", "ship", "tanker"),
            ("object", "way", "road"),
        ]
    )
    assert taxonomy == Taxonomy(("object", "road", "vessel", "ship", "tanker"), (None, 0, 0, 2, 2))
    assert taxonomy.classes == ["road", "ship", "tanker"]
