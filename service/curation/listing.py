"""The vocabulary as a list or as a tree."""

from collections.abc import Mapping
from typing import Literal

from pydantic import BaseModel, Field

from hsgdet.graph_store.vocabulary.snapshot import (
    Actor,
    ClassState,
    Origin,
    Vocabulary,
    VocabularyClass,
)
from hsgdet.service.adapters.status import ClassTrainingStatus
from hsgdet.service.options import MAX_SQL_INTEGER


class ClassSummary(BaseModel):
    id: int
    name: str
    parent_id: int | None
    origin: Origin
    support: int = Field(description="Distinct objects seen while serving; 0 for a seed class")
    state: ClassState
    named_by: Actor
    is_trained: bool = Field(description="In the model's taxonomy, whatever its origin")
    training: ClassTrainingStatus | None = Field(
        None, description="Null with no examples or reviews, and in the listing of a given version"
    )


TrainingStatuses = Mapping[int, ClassTrainingStatus]


def summarize_class(
    vocabulary: Vocabulary, node: VocabularyClass, training: TrainingStatuses
) -> ClassSummary:
    is_trained = node.id in vocabulary.trained_ids
    return ClassSummary.model_validate(
        vars(node) | {"is_trained": is_trained, "training": training.get(node.id)}
    )


class Branch(ClassSummary):
    children: list["Branch"] = []


class Listing(BaseModel):
    version: int
    total: int = Field(description="Classes that pass the filters, on all pages")
    classes: list[Branch] | list[ClassSummary]


class ListOptions(BaseModel, extra="forbid", frozen=True):
    state: ClassState | Literal["live", "listed"] = Field(
        "live", description="live: those detected; listed: those and the suggested"
    )
    origin: Origin | None = None
    search: str = Field("", description="Part of the name")
    tree: bool = Field(
        False, description="Nest each class under its nearest ancestor that is shown"
    )
    offset: int = Field(0, ge=0, le=MAX_SQL_INTEGER)
    limit: int | None = Field(None, ge=1, le=MAX_SQL_INTEGER)
    version: int | None = Field(None, ge=1, le=MAX_SQL_INTEGER)


def list_classes(
    vocabulary: Vocabulary, options: ListOptions, training: TrainingStatuses
) -> Listing:
    classes_by_filter = {"live": vocabulary.live_classes, "listed": vocabulary.listed_classes}
    in_state = (c for _, c in sorted(vocabulary.classes.items()) if c.state == options.state)
    matching_classes = [
        c
        for c in classes_by_filter.get(options.state, in_state)
        if options.origin in (None, c.origin) and options.search.casefold() in c.name.casefold()
    ]
    page = [
        summarize_class(vocabulary, c, training)
        for c in matching_classes[options.offset :][: options.limit]
    ]
    classes = _build_tree(vocabulary, page) if options.tree else page
    return Listing(version=vocabulary.version, total=len(matching_classes), classes=classes)


def _build_tree(vocabulary: Vocabulary, page: list[ClassSummary]) -> list[Branch]:
    branches, roots = {c.id: Branch(**dict(c)) for c in page}, list[Branch]()
    for branch in branches.values():
        ancestor_id = branch.parent_id
        while ancestor_id is not None and ancestor_id not in branches:
            ancestor_id = vocabulary.classes[ancestor_id].parent_id
        (roots if ancestor_id is None else branches[ancestor_id].children).append(branch)
    return roots
