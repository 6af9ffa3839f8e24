"""Choose the detections to review next: alternately a random one and an uncertain one.

The random ones follow a fixed pseudo-random order of all the model's detections. The detections
before the first unanswered one in that order are the sample from which precision is estimated.
"""

from dataclasses import replace
from itertools import chain, zip_longest

import numpy as np
from pydantic import BaseModel, Field

from hsgdet.graph_store.catalog.counting import count_detections
from hsgdet.graph_store.catalog.decisions import DecisionRules
from hsgdet.graph_store.catalog.overrides import find_counterpart_reviews, read_adapter_block_ids
from hsgdet.graph_store.catalog.records import SCORE_SCALE, get_prediction_ids
from hsgdet.graph_store.catalog.reviews import Review, read_reviews
from hsgdet.graph_store.catalog.sampling import (
    compute_random_ranks,
    count_reviewed,
    read_overridden,
    read_random_unreviewed,
    read_unreviewed_near_score,
)
from hsgdet.graph_store.catalog.selection import Selection
from hsgdet.model.embeddings import l2_normalize
from hsgdet.service.catalog.filters import ImageFilters, IntervalText
from hsgdet.service.catalog.ground import group_by_image, select_best_labels
from hsgdet.service.catalog.options import CollectionName
from hsgdet.service.catalog.view import CatalogView
from hsgdet.service.options import DEFAULT_MIN_SCORE, MAX_SQL_INTEGER
from hsgdet.service.review.precision import estimate_precision
from hsgdet.service.review.schemas import Label, QueuedDetection, ReviewQueue

_CANDIDATES_PER_RESULT = 10
_MAX_COMPARED_REVIEWS = 500
_MIN_NOVELTY = 0.01
"""Among objects that look the same, the score still decides."""


class QueueQuery(BaseModel):
    collection: CollectionName | None = Field(None, description="Default: every collection")
    label: Label | None = Field(None, description="Default: every label")
    image_id: int | None = Field(None, ge=1, le=MAX_SQL_INTEGER)
    datetime: IntervalText | None = Field(None, description="A date, a time, or start/end")
    min_score: float = Field(
        DEFAULT_MIN_SCORE, ge=0, le=1, description="The threshold at which precision is estimated"
    )
    limit: int = Field(20, ge=1, le=1000)


def build_review_queue(view: CatalogView, query: QueueQuery) -> ReviewQueue:
    """Raises UnknownLabelError."""
    fields = query.model_dump(include={"image_id", "datetime", "min_score"})
    selection = view.build_selection(
        ImageFilters(label=[query.label] * bool(query.label), **fields)
    )
    reader = view.reader
    of_any_score = read_overridden(reader, replace(selection, min_score=0))
    overridden = of_any_score[of_any_score["score"] >= selection.min_score]
    decisions = _list_decisions(view, overridden, query.label)
    is_answered = np.array([decision is not None for decision in decisions], bool)
    unanswered = np.concatenate(
        [read_random_unreviewed(reader, selection, query.limit), overridden[~is_answered]]
    )
    ranks = compute_random_ranks(unanswered["id"])
    unanswered = unanswered[ranks.argsort(kind="stable")]
    answered = overridden[is_answered]
    is_sampled = compute_random_ranks(answered["id"]) < (ranks.min() if len(ranks) else np.inf)
    unreviewed_count = count_detections(reader, selection).total() - count_reviewed(
        reader, selection
    )
    precision = estimate_precision(
        [decision for decision in decisions if decision is not None],
        is_sampled.tolist(),
        unreviewed_count + len(overridden),
    )

    # A client that asks for one at a time also alternates.
    random_count = (query.limit + (len(of_any_score) + 1) % 2) // 2
    random = unanswered[:random_count]
    uncertain = _choose_uncertain(view, selection, of_any_score, random, query.limit - len(random))
    spare = unanswered[~np.isin(unanswered["id"], [*random["id"], *uncertain["id"]])]
    random = np.concatenate([random, spare])[: query.limit - len(uncertain)]
    lists = (
        [QueuedDetection(**vars(found), reason=reason) for found in view.build_detections(rows)]
        for reason, rows in (("random", random), ("uncertain", uncertain))
    )
    detections = list(filter(None, chain.from_iterable(zip_longest(*lists))))
    return ReviewQueue(detections=detections, precision=precision, **view.reply_fields)


def _list_decisions(view: CatalogView, rows: np.ndarray, label: str | None) -> list[bool | None]:
    """Return whether each of the model's `rows` is correct, or None if its review does not say."""
    rules, reviews = DecisionRules(view.vocabulary), view.read_reviews(rows)
    node = view.vocabulary.find_by_name(label) if label else None
    reviews |= _find_counterparts(view, rows[~np.isin(get_prediction_ids(rows["id"]), [*reviews])])

    def get_decision(row: np.void) -> bool | None:
        if not (review := reviews.get(int(get_prediction_ids(row["id"])))):
            return False  # a second box on an accepted object
        own_decision = rules.get_class_decision(review, rules.get_claimed_class_id(row))
        decision = rules.get_class_decision(review, node.id) if node else None
        # A rejection of the detection's own label answers for its ancestors too.
        return own_decision if decision is None and not (node and own_decision) else decision

    return list(map(get_decision, view.resolve_classes(rows)))


def _find_counterparts(view: CatalogView, rows: np.ndarray) -> dict[int, Review]:
    """Return, by prediction id, the reviews that the other network's predictions have of `rows`."""
    connection, rules = view.reader.connection, DecisionRules(view.vocabulary)
    reviews: dict[int, Review] = {}
    for image, indices in group_by_image(rows, view.reader.read_detection_images(rows)):
        found = find_counterpart_reviews(
            rows[indices],
            read_reviews(connection, "image_id", [image.id]),
            read_adapter_block_ids(connection, image.id),
            rules,
        )
        prediction_ids = get_prediction_ids(rows["id"][indices]).tolist()
        reviews |= {prediction_ids[index]: review for index, review in found.items()}
    return reviews


def _choose_uncertain(
    view: CatalogView, selection: Selection, answered: np.ndarray, chosen: np.ndarray, count: int
) -> np.ndarray:
    """Greedily maximize closeness to the threshold times the distance from what is covered."""
    if not count:
        return chosen[:0]
    threshold = selection.min_score or round(DEFAULT_MIN_SCORE * SCORE_SCALE)
    pool_size = _CANDIDATES_PER_RESULT * count + len(chosen)
    rows = read_unreviewed_near_score(
        view.reader, replace(selection, min_score=0), threshold, pool_size
    )
    rows = select_best_labels(rows)
    rows = rows[~np.isin(get_prediction_ids(rows["id"]), get_prediction_ids(chosen["id"]))]
    if not len(rows):
        return rows
    step = len(answered) // _MAX_COMPARED_REVIEWS + 1
    ids = np.concatenate([rows["id"], chosen["id"], answered["id"][::step]])
    embeddings = l2_normalize(view.reader.read_embeddings(ids).astype(np.float32))
    candidates, covered = np.split(embeddings, [len(rows)])
    similarities = (candidates @ covered.T).max(axis=1, initial=0)
    span = max(threshold, SCORE_SCALE - threshold) + 1
    uncertainties = 1 - np.abs(rows["score"] - threshold) / span
    indices: list[int] = []
    for _ in range(min(count, len(rows))):
        gains = uncertainties * np.maximum(1 - similarities, _MIN_NOVELTY)
        gains[indices] = -1
        indices.append(int(gains.argmax()))
        similarities = np.maximum(similarities, candidates @ candidates[indices[-1]])
    return rows[indices]
