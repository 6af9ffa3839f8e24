"""Each class's training state, for `GET /vocabulary` and `GET /stats`."""

import hashlib
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal

from pydantic import BaseModel, Field, computed_field
from pydantic_core import to_json

from hsgdet.graph_store.adapters.inputs import (
    MIN_ACCEPTED_COUNT,
    ClassInputs,
    ReviewTotals,
    find_pending_ids,
    read_class_inputs,
    read_review_revisions,
    read_review_totals,
)
from hsgdet.graph_store.adapters.record import Outcome
from hsgdet.graph_store.catalog.images import read_images
from hsgdet.graph_store.catalog.records import POLYGON_SCALE
from hsgdet.graph_store.catalog.reviews import read_reviews
from hsgdet.graph_store.database import Database
from hsgdet.graph_store.sightings.queries import read_member_rows
from hsgdet.graph_store.sightings.sighting import Box
from hsgdet.graph_store.vocabulary.snapshot import Vocabulary
from hsgdet.model.boxes import polygons_to_boxes
from hsgdet.service.adapters.keys import EXAMPLE_PREFIX, REVIEW_PREFIX

TrainingState = Literal["pending", "waiting", Outcome]


class UndetectedExample(BaseModel):
    box: Box
    filename: str | None
    member_id: str | None = Field(None, description="Of a taught example")
    detection_id: int | None = Field(None, description="Of a reviewed object")

    @computed_field  # type: ignore[prop-decorator]
    @property
    def crop(self) -> str:
        if self.member_id:
            return f"/crops/{self.member_id}"
        return f"/detections/{self.detection_id}/crop"


class ClassTrainingStatus(BaseModel):
    state: TrainingState
    detail: str | None = Field(description="Why it is waiting, or was not trained")
    is_adapted: bool = Field(description="Whether the adapter detects the class")
    example_count: int = Field(description="Taught and accepted objects whose pixels are kept")
    undetected_count: int = Field(description="Those that the adapter did not detect in training")
    undetected: list[UndetectedExample]


@dataclass(frozen=True)
class TrainingStatus:
    classes: Mapping[int, ClassTrainingStatus] = field(default_factory=dict)
    """The classes that have examples, reviews or an adapter."""
    pending_inputs: Mapping[int, ClassInputs] = field(default_factory=dict)

    def count_classes(self, state: TrainingState) -> int:
        return sum(status.state == state for status in self.classes.values())

    @cached_property
    def pending_digests(self) -> dict[int, tuple[str, str]]:
        return {i: (v.examples_digest, v.reviews_digest) for i, v in self.pending_inputs.items()}

    @cached_property
    def etag_suffix(self) -> str:
        """A state can change with no new version."""
        return f"-{hashlib.sha256(to_json(self.classes)).hexdigest()[:12]}" if self.classes else ""


class TrainingStatusReader:
    """Each call makes one small query while nothing changes. Calls must not overlap.

    Args:
        fingerprint: that of this process's model. An adapter of other weights does not count.
        is_enabled: if false, no class is pending.
    """

    def __init__(self, database: Database, fingerprint: str, *, is_enabled: bool = True) -> None:
        self._database, self._fingerprint, self._is_enabled = database, fingerprint, is_enabled
        self._totals, self._status = ReviewTotals([], []), TrainingStatus()
        self._totals_key: object = None
        self._status_key: object = None

    def read_status(self, vocabulary: Vocabulary) -> TrainingStatus:
        totals_key = vocabulary.generation, read_review_revisions(self._database)
        if totals_key != self._totals_key:
            self._totals, self._totals_key = read_review_totals(self._database), totals_key
        if (status_key := (totals_key, vocabulary.version)) != self._status_key:
            if vocabulary.fingerprint != self._fingerprint:
                vocabulary = replace(vocabulary, fingerprint="")
            self._status, self._status_key = self._build_status(vocabulary), status_key
        return self._status

    def _build_status(self, vocabulary: Vocabulary) -> TrainingStatus:
        inputs = read_class_inputs(self._database, vocabulary, self._totals)
        inputs = {id_: ClassInputs() for id_ in vocabulary.adapted_ids} | inputs
        pending_ids, statuses = find_pending_ids(vocabulary, inputs), {}
        for id_, class_inputs in sorted(inputs.items()):
            entry = vocabulary.valid_training.classes_by_id.get(id_)
            is_adapted = id_ in vocabulary.adapted_ids
            state: TrainingState
            if id_ in pending_ids and self._is_enabled:
                state, detail = "pending", None
            elif id_ in pending_ids:
                state, detail = "waiting", "HSGDET_ADAPTER_TRAINING is false"
            elif entry and (is_adapted or class_inputs.can_train):
                state, detail = entry.outcome, entry.detail
            else:
                state, detail = "waiting", _describe_missing_inputs(class_inputs)
            served = entry if is_adapted else None
            statuses[id_] = ClassTrainingStatus(
                state=state,
                detail=detail,
                is_adapted=is_adapted,
                example_count=len(class_inputs.example_ids) + class_inputs.accepted_count,
                undetected_count=served.undetected_count if served else 0,
                undetected=self._locate_objects(served.undetected_keys if served else ()),
            )
        return TrainingStatus(statuses, {i: inputs[i] for i in pending_ids if self._is_enabled})

    def _locate_objects(self, keys: Collection[str]) -> list[UndetectedExample]:
        """The record holds only keys, so that a purge leaves no box or file name in it."""
        if not keys:
            return []
        example_ids = [int(key[1:]) for key in keys if key[0] == EXAMPLE_PREFIX]
        found = [
            UndetectedExample(box=row.box, filename=row.filename, member_id=str(id_))
            for id_, row in sorted(read_member_rows(self._database, example_ids).items())
        ]
        with self._database.open_snapshot() as connection:
            reviews = read_reviews(
                connection, "key", [k[1:] for k in keys if k[0] == REVIEW_PREFIX]
            )
            images = read_images(connection, list({review.image_id for review in reviews}))
        return found + [
            UndetectedExample(
                box=polygons_to_boxes(review.detection["polygon"][None] / POLYGON_SCALE)[
                    0
                ].tolist(),
                filename=images[review.image_id].summary["filename"],
                detection_id=review.detection_id,
            )
            for review in {review.key: review for review in reversed(reviews)}.values()
        ]


def _describe_missing_inputs(inputs: ClassInputs) -> str:
    if inputs.without_imagery_count:
        return (
            f"{inputs.without_imagery_count} of its reviews are on images whose pixels are not "
            "kept; send those images again with keep_imagery=true"
        )
    if inputs.is_trained:
        return "its reviews leave too little to correct"
    missing_count = MIN_ACCEPTED_COUNT - inputs.accepted_count
    return f"accept, correct or add {missing_count} more of its objects, or teach one"
