"""Name a cluster of crops from the lexicon, or reject it as a class."""

from collections.abc import Collection
from dataclasses import dataclass
from itertools import compress

import numpy as np

from hsgdet.model.arrays import BoolArray, FloatArray
from hsgdet.model.artifact import ModelFiles
from hsgdet.model.clip.files import ClipSize
from hsgdet.model.embeddings import compute_softmax, l2_normalize
from hsgdet.model.lexicon.lexicon import Lexicon
from hsgdet.model.taxonomy import ROOT, NamePath
from hsgdet.model.thresholds import NamingThresholds

_DEFAULT_THRESHOLDS = NamingThresholds()


@dataclass(frozen=True)
class NamingResult:
    makes_class: bool
    """False for background, and for objects of a trained class."""
    name: str | None = None
    path: NamePath = (ROOT,)
    """The path to `name` or, if that is None, to the deepest confident ancestor."""
    is_broad: bool = False
    """Whether the name has many hyponyms in the lexicon, as "building" does."""

    @property
    def category(self) -> str:
        """The top-level category, for an unnamed cluster; deeper nodes are unreliable."""
        return self.path[:2][-1]

    def agrees_with(self, other: "NamingResult") -> bool:
        """Whether one path is a prefix of the other. An unnamed path is cut at its category."""
        own_path, other_path = (v.path if v.name else v.path[:2] for v in (self, other))
        return all(a == b for a, b in zip(own_path, other_path, strict=False))


class ClassNamer:
    def __init__(
        self,
        lexicon: Lexicon,
        trained_classes: Collection[str],
        thresholds: NamingThresholds = _DEFAULT_THRESHOLDS,
        *,
        image_mean: FloatArray | None = None,
        allows_sites: bool = True,
    ) -> None:
        """Without `allows_sites`, no word for a site is predicted, as suits small objects.

        Subtracting `image_mean` from the crops' embeddings favours words that are unlike a typical
        crop, such as "crater". Each word's cosine therefore has an offset that restores part of it.
        """
        self._offsets: FloatArray | float = 0
        if image_mean is not None:
            self._offsets = thresholds.mean_weight * lexicon.centred_embeddings @ image_mean
        self._thresholds = thresholds
        self._lexicon = lexicon
        self._trained = trained_classes
        words = lexicon.words
        self._is_candidate = np.array([allows_sites or not word.is_site for word in words])
        self._is_novel_object = np.array(
            [not (w.is_ground or w.name in trained_classes) for w in words]
        )
        # For a hyponym of a trained class, that class's word index; otherwise -1.
        trained_ancestors = (
            [name for name in w.path[:-1] if name in trained_classes] for w in words
        )
        self._trained_ancestor_indices = np.array(
            [lexicon.word_indices.get(n[-1], -1) if n else -1 for n in trained_ancestors]
        )
        self._paths = sorted({w.path[:depth] for w in words for depth in range(1, len(w.path) + 1)})
        self._descendant_masks = np.array(
            [lexicon.get_descendant_mask(path[-1]) for path in self._paths]
        )
        # A word whose hypernym is also a word needs a higher probability.
        self._min_probabilities = {
            path: self._thresholds.min_hyponym_probability
            if lexicon.word_indices.keys() & path[:-1]
            else self._thresholds.min_name_probability
            for path in self._paths
        }
        # A broad word such as "building" has a lower cosine threshold.
        self.broad_words = broad_words = lexicon.broad_words
        # Its hyponyms are easily confused, so they need a higher cosine, or fall back to it.
        self._min_cosines = {
            w.path: thresholds.broad_cosine
            if w.name in broad_words
            else thresholds.broad_hyponym_cosine
            if broad_words.intersection(w.path)
            else thresholds.min_name_cosine
            for w in compress(words, self._is_candidate)
        }

    @classmethod
    def from_model(
        cls,
        files: ModelFiles,
        size: ClipSize = "base",
        *,
        allows_sites: bool = True,
        excludes_trained: bool = True,
    ) -> "ClassNamer":
        """Build the namer for the embeddings of the CLIP model of `size`."""
        thresholds, is_large = files.config.thresholds, size == "large"
        return cls(
            files.lexicon.with_large_embeddings() if is_large else files.lexicon,
            files.config.taxonomy.classes if excludes_trained else (),
            thresholds.large_naming if is_large else thresholds.naming,
            image_mean=None if is_large else files.load_tensor("image_mean"),
            allows_sites=allows_sites,
        )

    def predict_name(self, clip_vector: FloatArray, voted_parent: str = ROOT) -> NamingResult:
        """Predict a name from `clip_vector`, the mean of a cluster's centred CLIP embeddings.

        Each node sums the probabilities of its descendant words, and the deepest node over its
        threshold is chosen: a cluster split between "cottage" and "farmhouse" is a "house".
        """
        prior = [
            word.prior * (self._thresholds.parent_prior if voted_parent in word.path else 1)
            for word in self._lexicon.words
        ]
        cosines = np.where(self._is_candidate, self._compute_cosines(clip_vector), -1)
        probabilities = compute_softmax(self._thresholds.logit_scale * cosines) * prior
        is_hyponym = (
            cosines > cosines[self._trained_ancestor_indices] + self._thresholds.hyponym_margin
        )
        is_new = self._is_novel_object & ((self._trained_ancestor_indices < 0) | is_hyponym)
        probabilities *= is_new / probabilities.sum()
        if probabilities.sum() < 1 - self._thresholds.no_class_probability:
            return NamingResult(makes_class=False)
        path_probabilities = dict(
            zip(self._paths, self._descendant_masks @ probabilities, strict=True)
        )
        confident_paths = (
            path
            for path, probability in path_probabilities.items()
            if probability >= self._min_probabilities[path]
        )
        path = max(confident_paths, key=lambda path: (len(path), path_probabilities[path]))
        # Near synonyms on different branches split the probability, so use the top word.
        is_unnamed = path not in self._min_cosines or path[-1] in self._trained
        if (
            is_unnamed
            and cosines[top := probabilities.argmax()] >= self._thresholds.confident_name_cosine
        ):
            path = self._lexicon.words[top].path
        # The softmax has a maximum even if no word fits, so also require a minimum cosine.
        for depth in range(len(path), 1, -1):
            if path[depth - 1] in self._trained:
                return NamingResult(makes_class=False)
            if cosines.max() >= self._min_cosines.get(path[:depth], np.inf):
                name = path[depth - 1]
                return NamingResult(True, name, path[:depth], name in self.broad_words)
        if not is_new[cosines.argmax()]:
            return NamingResult(makes_class=False)  # unnamed, and the nearest word is not novel
        while len(path) > 1 and (
            path in self._min_cosines
            or path_probabilities[path] < self._thresholds.min_category_probability
        ):
            path = path[:-1]
        return NamingResult(True, None, path)

    def has_confident_name(self, clip_vector: FloatArray) -> bool:
        name = self.predict_name(clip_vector).name
        return (
            name is not None
            and self._compute_cosines(clip_vector)[self._lexicon.word_indices[name]]
            >= self._thresholds.confident_name_cosine
        )

    def count_name_votes(self, clip_embeddings: FloatArray) -> int:
        """Count the crops whose own best word is the name of their mean, or a hyponym of it."""
        name = self.predict_name(clip_embeddings.mean(axis=0)).name
        best_words = self._compute_cosines(clip_embeddings).argmax(axis=1)
        return int(self._lexicon.get_descendant_mask(name)[best_words].sum()) if name else 0

    def matches_novel_word(self, clip_vector: FloatArray) -> bool:
        """Whether a word that is neither background nor trained is a plausible name."""
        cosines = self._compute_cosines(clip_vector)
        thresholds = self._thresholds
        min_cosine = max(thresholds.min_name_cosine, cosines.max() - thresholds.outlier_margin)
        return bool((cosines[self._is_novel_object] >= min_cosine).any())

    def mark_inliers(self, clip_embeddings: FloatArray) -> BoolArray:
        """Mark the largest subset that is consistent with one word, without its outliers."""
        if not len(clip_embeddings):
            return np.zeros(0, dtype=bool)
        cosines = self._compute_cosines(clip_embeddings)
        best = cosines.max(axis=1, keepdims=True)
        # A crop whose best cosine is under `min_name_cosine` is consistent with every word.
        is_consistent = (cosines > best - self._thresholds.outlier_margin) | (
            best < self._thresholds.min_name_cosine
        )
        is_member = is_consistent[:, (is_consistent.sum(axis=0) + cosines.mean(axis=0)).argmax()]
        similarities = (
            clip_embeddings * l2_normalize(clip_embeddings[is_member].sum(axis=0) - clip_embeddings)
        ).sum(axis=1)
        return is_member & (
            similarities
            > max(
                self._thresholds.outlier_cosine,
                self._thresholds.outlier_median_fraction * np.median(similarities[is_member]),
            )
        )

    def compute_shortfall(self, clip_vector: FloatArray, word: str) -> float:
        """Return the best cosine of any word minus the best of `word` and its hyponyms."""
        cosines = self._compute_cosines(clip_vector)
        if word not in self._lexicon.word_indices:
            return 0
        return float(cosines.max() - cosines[self._lexicon.get_descendant_mask(word)].max())

    def rank_words(self, clip_vector: FloatArray, count: int) -> list[tuple[str, float]]:
        """Return the `count` most probable words and their probabilities, in descending order."""
        cosines = self._compute_cosines(clip_vector)
        probabilities = compute_softmax(self._thresholds.logit_scale * cosines)
        return [
            (self._lexicon.words[i].name, float(probabilities[i]))
            for i in np.argsort(-probabilities)[:count]
        ]

    def _compute_cosines(self, clip_vectors: FloatArray) -> FloatArray:
        """Return the cosine to each word, plus that word's offset, (..., words)."""
        return l2_normalize(clip_vectors) @ self._lexicon.centred_embeddings.T + self._offsets
