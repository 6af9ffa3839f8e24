"""The outcome of training, as a part of a vocabulary version."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from pydantic import TypeAdapter

Outcome = Literal["trained", "refused", "failed", "rolled_back"]


@dataclass(frozen=True)
class ClassTraining:
    """The last training of one class. The digests identify the inputs that it had."""

    class_id: int
    examples_digest: str
    reviews_digest: str
    outcome: Outcome
    detail: str | None = None
    undetected_count: int = 0
    undetected_keys: tuple[str, ...] = ()
    """The annotation keys of the first objects that the adapter misses."""


@dataclass(frozen=True)
class TrainingRecord:
    fingerprint: str = ""
    """That of the model for which the adapter was trained."""
    adapter_digest: str | None = None
    adapter_class_ids: tuple[int, ...] = ()
    trained_class_ids: tuple[int, ...] = ()
    """Those of `adapter_class_ids` that the model's own network also detected."""
    classes: tuple[ClassTraining, ...] = ()

    @cached_property
    def classes_by_id(self) -> dict[int, ClassTraining]:
        return {entry.class_id: entry for entry in self.classes}


RECORD_CODEC = TypeAdapter(TrainingRecord)
