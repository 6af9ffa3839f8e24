"""Match predictions to added classes, by appearance embedding or by text embedding."""

from typing import NamedTuple

import numpy as np

from hsgdet.graph_store.vectors import round_to_stored_precision
from hsgdet.graph_store.vocabulary.snapshot import Prototype, Vocabulary
from hsgdet.model.arrays import BoolArray, FloatArray, IntArray
from hsgdet.model.artifact import ModelFiles
from hsgdet.model.embeddings import (
    APPEARANCE_WIDTH,
    centre_embeddings,
    get_appearance_embedding,
    get_semantic_embedding,
)
from hsgdet.model.polygons import scale_polygons
from hsgdet.model.predictions import Predictions
from hsgdet.service.options import DEFAULT_MIN_SCORE

_MIN_CONFIDENT_SCORE = 0.7
_MAX_TENTATIVE_SCORE = 0.3  # under the default min_score
_SAME_WORD_COSINE = 0.99


class Matches(NamedTuple):
    """Each array has an element for each match."""

    rows: IntArray
    class_ids: IntArray
    scores: FloatArray
    polygons: FloatArray
    is_confident: BoolArray
    """Where false, the match has a low score and the original prediction is also returned."""


class PrototypeMatcher:
    """Embeddings are rounded to the stored precision, so that stored ones match identically."""

    def __init__(self, vocabulary: Vocabulary, files: ModelFiles, similarity: float) -> None:
        self._vocabulary = vocabulary
        self._lexicon = files.lexicon
        self._names = files.config.taxonomy.names
        self._thresholds = files.config.thresholds.matching
        self._similarity = similarity
        self._has_appearance_prototypes = bool(
            vocabulary.live_prototypes and vocabulary.fingerprint == files.fingerprint
        )

    def find_matches(
        self, predictions: Predictions, rows: IntArray, gsd: float | None = None
    ) -> Matches:
        """Return at most one match for each of `rows`.

        An appearance match with a positive margin takes precedence over a text match.
        """
        rows = rows[predictions.objectness[rows] >= self._thresholds.min_objectness]
        prototypes, margins = self._match_by_appearance(predictions.embeddings, rows)
        text_prototypes, text_margins = self._match_by_name(predictions.embeddings, rows)
        is_by_name = margins <= np.minimum(text_margins, 0)
        prototypes = np.where(is_by_name, text_prototypes, prototypes)
        margins = np.where(is_by_name, text_margins, margins)
        is_match = margins > -1
        is_match[is_match] = [self._has_live_class(p) for p in prototypes[is_match]]
        rows, prototypes, margins = rows[is_match], prototypes[is_match], margins[is_match]
        scale_factors = [
            prototype.box_fit.compute_scale_factor(box, gsd)
            for prototype, box in zip(prototypes, predictions.boxes[rows].tolist(), strict=True)
        ]
        return Matches(
            rows,
            np.array([prototype.class_id for prototype in prototypes], int),
            self._compute_scores(predictions.objectness[rows], predictions.scores[rows], margins),
            scale_polygons(predictions.polygons[rows], np.reshape(scale_factors, (-1, 1, 1))),
            margins > 0,
        )

    def find_subclasses(self, predictions: Predictions, rows: IntArray) -> IntArray:
        """For each of `rows`, the id of the matching added class under its trained class, or 0."""
        vocabulary, class_ids = self._vocabulary, np.zeros(len(rows), int)
        for node in np.unique(nodes := predictions.nodes[rows]):
            word = self._names[node]
            if prototypes := vocabulary.prototypes_by_trained_ancestor.get(
                vocabulary.seed_ids[word]
            ):
                embeddings = round_to_stored_precision(predictions.embeddings[rows[nodes == node]])
                by_appearance = self._find_subclasses_by_appearance(prototypes, embeddings)
                by_name = self._find_subclasses_by_name(prototypes, embeddings, word)
                class_ids[nodes == node] = np.where(by_appearance, by_appearance, by_name)
        return class_ids

    def _has_live_class(self, prototype: Prototype) -> bool:
        return bool(prototype.class_id and self._vocabulary.classes[prototype.class_id].is_live)

    def _compute_scores(
        self, objectness: FloatArray, own_scores: FloatArray, margins: FloatArray
    ) -> FloatArray:
        weights = np.minimum(1, objectness / self._thresholds.full_objectness)
        confident = _MIN_CONFIDENT_SCORE + (1 - _MIN_CONFIDENT_SCORE) * np.minimum(1, margins)
        # A confident match never moves an object under the default min_score.
        floors = np.minimum(own_scores.astype(float), DEFAULT_MIN_SCORE)
        return np.where(
            margins > 0,
            np.maximum(weights * confident, floors),
            weights * _MAX_TENTATIVE_SCORE * (1 + margins),
        )

    def _match_by_appearance(
        self, embeddings: FloatArray, rows: IntArray
    ) -> tuple[np.ndarray, FloatArray]:
        """Each row's prototype and margin. The margin is 0 at τ and 1 at a cosine of 1."""
        if not (self._has_appearance_prototypes and len(rows)):
            return np.full(len(rows), None), np.full(len(rows), -np.inf)
        appearance = round_to_stored_precision(embeddings[rows, -APPEARANCE_WIDTH:])
        nearest = self._vocabulary.find_nearest_prototypes(get_appearance_embedding(appearance))
        prototypes, cosines = zip(*nearest, strict=True)
        margins = np.array(cosines) - self._similarity
        margins /= np.where(margins > 0, 1 - self._similarity, self._thresholds.tentative_margin)
        return np.fromiter(prototypes, object), margins

    def _match_by_name(
        self, embeddings: FloatArray, rows: IntArray
    ) -> tuple[np.ndarray, FloatArray]:
        """Each row's prototype and margin: text similarity, less a penalty for competing words."""
        prototypes, raw_embeddings = self._vocabulary.live_text_prototypes
        if not (prototypes and len(rows)):
            return np.full(len(rows), None), np.full(len(rows), -np.inf)
        thresholds = self._thresholds
        mean, words = self._lexicon.text_mean, self._lexicon.centred_embeddings
        semantic = round_to_stored_precision(get_semantic_embedding(embeddings)[rows])
        # Centring is applied after the product, to avoid copying all text embeddings.
        lengths = np.sqrt(1 - 2 * raw_embeddings @ mean + mean @ mean)
        cosines = (semantic @ raw_embeddings.T - (semantic @ mean)[:, None]) / lengths
        best, inverse = np.unique(cosines.argmax(axis=1), return_inverse=True)
        texts = centre_embeddings(raw_embeddings[best], mean)
        is_competitor = (texts @ words.T < thresholds.synonym_cosine)[inverse]
        competitor_cosines = np.where(is_competitor, semantic @ words.T, 0).max(axis=1)
        margins = (semantic * texts[inverse]).sum(axis=1).astype(float)
        margins -= thresholds.competitor_weight * competitor_cosines
        margins -= thresholds.confident_text_margin
        margins /= thresholds.full_text_margin - thresholds.confident_text_margin
        return np.fromiter((prototypes[index] for index in best), object)[inverse], margins

    def _find_subclasses_by_appearance(
        self, prototypes: list[Prototype], embeddings: FloatArray
    ) -> IntArray:
        prototypes = [p for p in prototypes if p.vector is not None]
        if not (prototypes and self._has_appearance_prototypes):
            return np.zeros(len(embeddings), int)
        cosines = get_appearance_embedding(embeddings) @ np.array([p.vector for p in prototypes]).T
        min_cosine = self._similarity + self._thresholds.subclass_appearance_margin
        class_ids = np.array([p.class_id for p in prototypes])[cosines.argmax(axis=1)]
        return np.where(cosines.max(axis=1) > min_cosine, class_ids, 0)

    def _find_subclasses_by_name(
        self, prototypes: list[Prototype], embeddings: FloatArray, trained_word: str
    ) -> IntArray:
        class_ids = np.zeros(len(embeddings), int)
        if not (prototypes := [p for p in prototypes if p.text_vector is not None]):
            return class_ids
        texts = centre_embeddings(
            np.array([p.text_vector for p in prototypes]), self._lexicon.text_mean
        )
        semantic = get_semantic_embedding(embeddings)
        for index in np.unique(best := (semantic @ texts.T).argmax(axis=1)):
            is_narrower = self._mark_narrower(semantic[best == index], texts[index], trained_word)
            class_ids[best == index] = is_narrower * (prototypes[index].class_id or 0)
        return class_ids

    def _mark_narrower(
        self, semantic_embeddings: FloatArray, text: FloatArray, trained_word: str
    ) -> BoolArray:
        """Mark rows where `text` outscores other subclasses, and is near the trained class."""
        lexicon, thresholds = self._lexicon, self._thresholds
        similarities = lexicon.centred_embeddings @ text
        cosines = semantic_embeddings @ lexicon.centred_embeddings.T
        same_word = (
            lexicon.words[similarities.argmax()] if similarities.max() > _SAME_WORD_COSINE else None
        )
        is_descendant = lexicon.get_descendant_mask(same_word.name if same_word else "")
        is_competitor = lexicon.get_descendant_mask(trained_word) & ~is_descendant
        ancestors = [*(same_word.path if same_word else ()), trained_word]
        is_competitor[
            [lexicon.word_indices[name] for name in ancestors if name in lexicon.word_indices]
        ] = False
        best_cosines = np.maximum(
            semantic_embeddings @ text, cosines[:, is_descendant].max(axis=1, initial=-1)
        )
        trained_index = lexicon.word_indices.get(trained_word)
        trained_cosines = 0 if trained_index is None else cosines[:, trained_index]
        penalty = thresholds.trained_word_penalty if is_competitor.any() else 0
        competitor_cosines = cosines[:, is_competitor].max(
            axis=1, initial=thresholds.confident_text_margin
        )
        return best_cosines > np.maximum(competitor_cosines, trained_cosines - penalty)
