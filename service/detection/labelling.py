"""Label predictions with the classes of one vocabulary version, for `/detect` and the catalog."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import cached_property
from typing import get_args

import numpy as np

from hsgdet.graph_store.vocabulary.snapshot import Vocabulary
from hsgdet.model.arrays import BoolArray, FloatArray, IntArray
from hsgdet.model.artifact import ModelFiles
from hsgdet.model.boxes import polygons_to_boxes
from hsgdet.model.polygons import clip_polygons, find_overlaps
from hsgdet.model.predictions import Predictions
from hsgdet.service.detection.matching import Matches, PrototypeMatcher
from hsgdet.service.detection.merge import suppress_nested_polygons
from hsgdet.service.options import DEFAULT_MIN_SCORE
from hsgdet.service.schemas import Detection, Status

SCORE_DIGITS = 4
POLYGON_DIGITS = 1
_SAME_OBJECT_IOU = 0.35
STATUSES: tuple[Status, ...] = get_args(Status)
KNOWN, DISCOVERED, UNKNOWN = map(STATUSES.index, ("known", "discovered", "unknown"))
LABEL_DTYPE = np.dtype(
    [
        ("row", int),
        ("slot", int),
        ("status", int),  # an index into STATUSES
        ("class_id", int),  # of an unknown object, the likely ancestor
        ("subclass_id", int),  # 0 for none
        ("score", float),
        ("polygon", float, (4, 2)),
    ]
)


class Slot(IntEnum):
    """A prediction has at most one label in each slot."""

    TRAINED = 0
    NOVEL = 1
    """An unknown object, or the confident match that replaces it."""
    TENTATIVE = 2


@dataclass(frozen=True)
class Labeller:
    vocabulary: Vocabulary
    files: ModelFiles
    similarity: float
    adapted_class_ids: Collection[int] = ()
    """The classes of the adapter that made the predictions. Only its rows get those labels."""

    def assign_labels(
        self,
        predictions: Predictions,
        min_score: float,
        image_size: tuple[int, int],
        gsd: tuple[float, float] | None = None,
    ) -> np.ndarray:
        """Return a `LABEL_DTYPE` array, whose values do not depend on the order of `predictions`.

        A higher `min_score` gives a subset. `gsd` is the image's metres per pixel, in x and y.
        """
        labels = self._label_base_rows(predictions, min_score, max(gsd) if gsd else None)
        if predictions.is_from_adapter.any():
            adapted = self._label_adapter_rows(predictions)
            is_replaced = _mark_replaced_unknowns(labels, adapted)
            adapted = adapted[adapted["score"] >= min_score]
            labels = np.concatenate([adapted, labels[~is_replaced]], dtype=LABEL_DTYPE)
        labels["polygon"] = clip_polygons(labels["polygon"], *image_size).round(POLYGON_DIGITS)
        return labels

    def _label_base_rows(
        self, predictions: Predictions, min_score: float, gsd: float | None
    ) -> np.ndarray:
        """Prototypes match only unknown predictions, and known ones under `DEFAULT_MIN_SCORE`."""
        scores, is_known = _round_scores(predictions.scores), predictions.is_known
        is_base = ~predictions.is_from_adapter
        is_matchable = is_base & (~is_known | (scores < DEFAULT_MIN_SCORE))
        matches = self._matcher.find_matches(predictions, np.flatnonzero(is_matchable), gsd)
        is_adapted = np.isin(matches.class_ids, self._adapted_ids)
        matches = Matches._make(column[~is_adapted] for column in matches)
        discovered = _build_labels(
            matches.rows, DISCOVERED, matches.class_ids, matches.scores, matches.polygons
        )
        discovered["slot"][~matches.is_confident] = Slot.TENTATIVE
        discovered = _suppress_nested_labels(discovered[discovered["score"] >= min_score])

        is_unmatched = np.ones(len(predictions), bool)
        is_unmatched[matches.rows[matches.is_confident]] = False
        is_served = (
            is_known & ~np.isin(self._class_ids_by_node, self._adapted_ids)[predictions.nodes]
        )
        is_served |= ~is_known & is_unmatched
        rows = np.flatnonzero(is_base & is_served & (scores >= min_score))
        own = _build_labels(
            rows,
            np.where(is_known[rows], KNOWN, UNKNOWN),
            self._class_ids_by_node[predictions.nodes[rows]],
            scores[rows],
            predictions.polygons[rows],
        )
        own["subclass_id"][is_known[rows]] = self._matcher.find_subclasses(
            predictions, rows[is_known[rows]]
        )

        # A salient object with a low class score would otherwise be missing by default.
        residuals = _round_scores(predictions.objectness - predictions.scores)
        is_salient = residuals >= max(min_score, DEFAULT_MIN_SCORE)
        rows = np.flatnonzero(is_known & is_matchable & is_unmatched & is_salient)
        unexplained = _build_labels(
            rows, UNKNOWN, self._root_id, residuals[rows], predictions.polygons[rows]
        )
        return np.concatenate([discovered, own, unexplained], dtype=LABEL_DTYPE)

    def _label_adapter_rows(self, predictions: Predictions) -> np.ndarray:
        """Label the rows of the adapted classes that are live, at any score."""
        rows = np.flatnonzero(np.isin(predictions.class_ids, list(self._targets)))
        class_ids = np.array([self._targets[id_] for id_ in predictions.class_ids[rows]], int)
        is_node = class_ids[:, None] == self._class_ids_by_node
        is_trained = is_node[:, self.files.config.taxonomy.leaves].any(axis=1)
        statuses = np.where(is_trained, KNOWN, DISCOVERED)
        labels = _build_labels(
            rows, statuses, class_ids, predictions.scores[rows], predictions.polygons[rows]
        )
        trained = replace(predictions[rows], nodes=is_node.argmax(axis=1))
        labels["subclass_id"][is_trained] = self._matcher.find_subclasses(
            trained, np.flatnonzero(is_trained)
        )
        return labels

    @cached_property
    def _targets(self) -> dict[int, int]:
        """The class that each adapted class has become, where that is live.

        An adapter that learned only a class since merged away has not learned its target, so the
        target's other detectors answer instead.
        """
        classes = self.vocabulary.classes
        targets = {
            id_: self.vocabulary.resolve_merges(id_)
            for id_ in self.adapted_class_ids
            if id_ in classes
        }
        return {
            id_: target.id
            for id_, target in targets.items()
            if target.is_live and target.id in self.adapted_class_ids
        }

    @cached_property
    def _adapted_ids(self) -> list[int]:
        return list(self._targets.values())

    @cached_property
    def _matcher(self) -> PrototypeMatcher:
        return PrototypeMatcher(self.vocabulary, self.files, self.similarity)

    @cached_property
    def _class_ids_by_node(self) -> IntArray:
        names = self.files.config.taxonomy.names
        return np.array([self.vocabulary.seed_ids[name] for name in names])

    @cached_property
    def _root_id(self) -> int:
        return self.vocabulary.root_id


def label_predictions(
    predictions: Predictions,
    vocabulary: Vocabulary,
    files: ModelFiles,
    similarity: float,
    min_score: float,
    image_size: tuple[int, int],
    adapted_class_ids: Collection[int] = (),
    gsd: tuple[float, float] | None = None,
) -> list[Detection]:
    """Return detections by descending score."""
    labeller = Labeller(vocabulary, files, similarity, adapted_class_ids)
    labels = labeller.assign_labels(predictions, min_score, image_size, gsd)
    detections = build_detections(labels, vocabulary)
    return sorted(detections, key=lambda detection: (-detection.score, detection.box))


def build_detections(labels: np.ndarray, vocabulary: Vocabulary) -> list[Detection]:
    """Convert a `LABEL_DTYPE` array, in its order."""
    paths = {id_: vocabulary.get_path(id_) for id_ in set(labels["class_id"].tolist())}
    return [
        Detection(
            box=box,
            polygon=polygon,
            score=score,
            status=STATUSES[status],
            class_id=None if status == UNKNOWN else class_id,
            label="unknown" if status == UNKNOWN else paths[class_id][-1],
            path=paths[class_id],
            subclass=vocabulary.classes[subclass_id].name if subclass_id else None,
            confirmed=status != UNKNOWN and vocabulary.classes[class_id].is_confirmed,
        )
        for (status, class_id, subclass_id, score), polygon, box in zip(
            labels[["status", "class_id", "subclass_id", "score"]].tolist(),
            labels["polygon"].tolist(),
            polygons_to_boxes(labels["polygon"]).tolist(),
            strict=True,
        )
    ]


def _round_scores(scores: FloatArray) -> FloatArray:
    return scores.astype(float).round(SCORE_DIGITS)


def _build_labels(
    rows: IntArray,
    statuses: IntArray | int,
    class_ids: IntArray | int,
    scores: FloatArray,
    polygons: FloatArray,
) -> np.ndarray:
    labels = np.zeros(len(rows), LABEL_DTYPE)
    labels["row"], labels["status"], labels["class_id"] = rows, statuses, class_ids
    labels["score"], labels["polygon"] = _round_scores(scores), polygons
    labels["slot"] = np.where(labels["status"] == KNOWN, Slot.TRAINED, Slot.NOVEL)
    return labels


def _mark_replaced_unknowns(labels: np.ndarray, adapted: np.ndarray) -> BoolArray:
    """Mark the unknown `labels` whose object is in `adapted` with at least the default score."""
    confident = adapted["polygon"][adapted["score"] >= DEFAULT_MIN_SCORE]
    rows = np.flatnonzero(labels["status"] == UNKNOWN)
    pairs = find_overlaps(labels["polygon"][rows], confident, _SAME_OBJECT_IOU)
    is_replaced = np.zeros(len(labels), bool)
    is_replaced[rows[pairs.first[pairs.iou > _SAME_OBJECT_IOU]]] = True
    return is_replaced


def _suppress_nested_labels(labels: np.ndarray) -> np.ndarray:
    if len(labels) < 2:
        return labels
    x, y = labels["polygon"][:, 0].T
    labels = labels[np.lexsort((y, x, -labels["score"]))]
    return labels[suppress_nested_polygons(list(labels["polygon"]), labels["class_id"].tolist())]
