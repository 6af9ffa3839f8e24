"""Summarise each class's examples, reviews and areas, and find the classes that need training.

Nothing marks a class as pending. It is pending while the digests of its inputs differ from those
in the vocabulary's training record, so no write can be missed.
"""

import hashlib
import json
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import NamedTuple

from sqlalchemy import ColumnElement, Connection, Select, Table, Text, cast, func, select

from hsgdet.graph_store.adapters.examples import read_example_prototype_ids
from hsgdet.graph_store.adapters.record import ClassTraining, Outcome
from hsgdet.graph_store.adapters.targets import TrainingTargets
from hsgdet.graph_store.catalog.decisions import UNKNOWN
from hsgdet.graph_store.catalog.records import SCORE_SCALE
from hsgdet.graph_store.catalog.tables import collections, images, labelled_areas, patches, reviews
from hsgdet.graph_store.database import Database
from hsgdet.graph_store.tables import classes, versions
from hsgdet.graph_store.vocabulary.snapshot import Vocabulary

MIN_ACCEPTED_COUNT = 5
"""Fewer accepted objects train a class only with a taught example or a labelled area."""
MISSED_SCORE = 0.35
"""The default `min_score`. Accepting a detection under it is a correction."""
_MIN_RELABELLED_COUNT = 5
_SELECT_REVISIONS = (
    select(collections.c.id, collections.c.review_revision)
    .where(collections.c.name.is_not(None), collections.c.review_revision > 0)
    .order_by(collections.c.id)
)


class _ReviewGroup(NamedTuple):
    accepted_class_id: int | None
    rejected_class_ids: str
    class_id: int
    status: int
    is_missed: bool
    has_imagery: bool
    object_count: int
    changed_at: datetime


class _AreaGroup(NamedTuple):
    class_id: int
    area_count: int
    changed_at: datetime


class ReviewTotals(NamedTuple):
    """The reviews and areas of all collections. It does not depend on the vocabulary."""

    reviews: Sequence[_ReviewGroup]
    areas: Sequence[_AreaGroup]


@dataclass
class ClassInputs:
    """But for `without_imagery_count`, the counts leave out images with no kept pixels."""

    is_trained: bool = False
    example_ids: list[int] = field(default_factory=list)
    accepted_count: int = 0
    rejected_count: int = 0
    correction_count: int = 0
    relabelled_count: int = 0
    """The rejections that come with the acceptance of an added class."""
    area_count: int = 0
    without_imagery_count: int = 0
    change_times: list[datetime] = field(default_factory=list)

    @property
    def examples_digest(self) -> str:
        return _hash_values(sorted(self.example_ids))

    @property
    def reviews_digest(self) -> str:
        """Any edit of a review changes a count or the latest time."""
        if not self.change_times:
            return ""
        counts = [self.accepted_count, self.rejected_count, self.area_count]
        return _hash_values([*counts, max(self.change_times).isoformat()])

    @property
    def can_train(self) -> bool:
        if self.is_trained:
            return self.correction_count > 0 or self.relabelled_count >= _MIN_RELABELLED_COUNT
        min_count = 1 if self.area_count else MIN_ACCEPTED_COUNT
        return bool(self.example_ids) or self.accepted_count >= min_count

    def build_entry(self, class_id: int, outcome: Outcome, detail: str | None) -> ClassTraining:
        return ClassTraining(class_id, self.examples_digest, self.reviews_digest, outcome, detail)

    def matches_entry(self, entry: ClassTraining) -> bool:
        digests = self.examples_digest, self.reviews_digest
        return digests == (entry.examples_digest, entry.reviews_digest)


def read_review_revisions(database: Database) -> list[tuple[int, int]]:
    """Return a value that changes whenever `read_review_totals` would."""
    with database.connect() as connection:
        return [(row.id, row.review_revision) for row in connection.execute(_SELECT_REVISIONS)]


def read_review_totals(database: Database) -> ReviewTotals:
    columns = reviews.c
    is_drawn = columns.is_added | columns.uncorrected_polygon.is_not(None)
    rows = select_in_collections(
        reviews,
        columns.accepted_class_id,
        cast(columns.rejected_class_ids, Text).label("rejected_class_ids"),
        columns.class_id,
        columns.status,
        (is_drawn | (columns.score < round(MISSED_SCORE * SCORE_SCALE))).label("is_missed"),
        build_imagery_condition(reviews).label("has_imagery"),
        columns.key,
        columns.reviewed_at,
    ).subquery()
    *groups, key, reviewed_at = rows.c
    review_query = select(*groups, func.count(key.distinct()), func.max(reviewed_at))
    areas = labelled_areas.c
    area_query = select_in_collections(
        labelled_areas, areas.class_id, func.count(), func.max(areas.created_at)
    ).where(build_imagery_condition(labelled_areas))
    with database.open_snapshot() as connection:
        return ReviewTotals(
            list(map(_ReviewGroup._make, connection.execute(review_query.group_by(*groups)))),
            list(map(_AreaGroup._make, connection.execute(area_query.group_by(areas.class_id)))),
        )


def read_class_inputs(
    database: Database,
    vocabulary: Vocabulary,
    totals: ReviewTotals | None = None,
    example_prototype_ids: Mapping[int, int | None] | None = None,
) -> dict[int, ClassInputs]:
    """Return the inputs of each class that has any. Arguments that are None are read."""
    totals = totals or read_review_totals(database)
    if example_prototype_ids is None:
        example_prototype_ids = read_example_prototype_ids(database)
    targets, inputs = TrainingTargets(vocabulary), defaultdict[int, ClassInputs](ClassInputs)
    with database.connect() as connection:
        adoption_times = _read_adoption_times(connection, vocabulary) if any(totals) else {}

    def is_relevant(class_id: int, changed_at: datetime) -> bool:
        """What predates a class's adoption was about a detector that the model has replaced."""
        return changed_at >= adoption_times.get(class_id, changed_at)

    for example_id, class_id in targets.classify_examples(example_prototype_ids).items():
        inputs[class_id].example_ids.append(example_id)
    for group in totals.reviews:
        predicted_id = None if group.status == UNKNOWN else group.class_id
        accepted_id, rejected_ids = group.accepted_class_id, json.loads(group.rejected_class_ids)
        decisions = targets.classify_review(accepted_id, rejected_ids, predicted_id)
        accepted_target = targets.find_object_target(accepted_id)
        is_relabelled = accepted_target not in (None, *vocabulary.trained_leaf_ids)
        is_confirmation = not group.is_missed and (
            targets.find_object_target(predicted_id) == accepted_target
        )
        for class_id, is_accepted in decisions.items():
            if is_relevant(class_id, group.changed_at):
                is_correction = not (is_confirmation if is_accepted else is_relabelled)
                _add_reviews(inputs[class_id], group, is_accepted, is_correction)
    for area in totals.areas:
        if (id_ := targets.find_target(area.class_id)) and is_relevant(id_, area.changed_at):
            inputs[id_].area_count += area.area_count
            inputs[id_].change_times.append(area.changed_at)
    for class_id, class_inputs in inputs.items():
        class_inputs.is_trained = class_id in vocabulary.trained_leaf_ids
    return dict(inputs)


def find_pending_ids(vocabulary: Vocabulary, inputs: Mapping[int, ClassInputs]) -> set[int]:
    """Return the classes to train, and the adapted ones whose inputs have been withdrawn."""
    entries = vocabulary.valid_training.classes_by_id
    candidate_ids = {id_ for id_, class_inputs in inputs.items() if class_inputs.can_train}
    # An imported adapter's class can have had no inputs in this store.
    candidate_ids |= {
        id_ for id_ in vocabulary.adapted_ids if not ClassInputs().matches_entry(entries[id_])
    }
    return {
        id_
        for id_ in candidate_ids
        if id_ not in entries or not inputs.get(id_, ClassInputs()).matches_entry(entries[id_])
    }


def select_in_collections(table: Table, *columns: ColumnElement) -> Select:
    """Select from `table`, which has an `image_id`, outside collections being deleted."""
    return (
        select(*columns)
        .join_from(table, images, images.c.id == table.c.image_id)
        .join(collections, collections.c.id == images.c.collection_id)
        .where(collections.c.name.is_not(None))
    )


def build_imagery_condition(table: Table) -> ColumnElement[bool]:
    return select(patches.c.image_id).where(patches.c.image_id == table.c.image_id).exists()


def _add_reviews(
    inputs: ClassInputs, group: _ReviewGroup, is_accepted: bool, is_correction: bool
) -> None:
    count = group.object_count
    if not group.has_imagery:
        inputs.without_imagery_count += count
        return
    inputs.accepted_count += count * is_accepted
    inputs.rejected_count += count * (not is_accepted)
    inputs.correction_count += count * is_correction
    inputs.relabelled_count += count * (not is_accepted and not is_correction)
    inputs.change_times.append(group.changed_at)


def _read_adoption_times(connection: Connection, vocabulary: Vocabulary) -> dict[int, datetime]:
    adopted_ids = {
        seed.id: vocabulary.seed_ids[word]
        for word, seed in vocabulary.seed_classes.items()
        if seed.merged_into and vocabulary.seed_ids[word] in vocabulary.trained_leaf_ids
    }
    if not adopted_ids:
        return {}
    query = (
        select(classes.c.id, func.min(versions.c.created_at))
        .join(versions, versions.c.version == classes.c.version)
        .where(classes.c.id.in_(adopted_ids), classes.c.merged_into.is_not(None))
        .group_by(classes.c.id)
    )
    return {adopted_ids[seed_id]: time for seed_id, time in connection.execute(query)}


def _hash_values(values: Iterable[object]) -> str:
    """The digest of no values is the empty string."""
    text = ",".join(map(str, values))
    return text and hashlib.sha256(text.encode()).hexdigest()[:16]
