"""Export a vocabulary: its classes, user decisions, exemplars and adapter."""

from collections import defaultdict
from dataclasses import replace
from typing import Annotated, Literal, Self

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, model_validator

from hsgdet.graph_store import tables
from hsgdet.graph_store.adapters.examples import TrainingCrop, read_training_crops
from hsgdet.graph_store.adapters.inputs import ClassInputs, read_class_inputs
from hsgdet.graph_store.adapters.weights import read_adapter
from hsgdet.graph_store.counters import read_counters
from hsgdet.graph_store.sightings.queries import (
    count_by_prototype,
    read_exemplar_prototype_ids,
    read_sightings,
)
from hsgdet.graph_store.sightings.sighting import SHA256_PATTERN, Sighting
from hsgdet.graph_store.vocabulary.snapshot import Vocabulary, VocabularyClass
from hsgdet.graph_store.vocabulary.store import VocabularyStore
from hsgdet.graph_store.vocabulary.tree import MAX_DEPTH, clean_name, list_ancestors

_MAX_NUMBER = 10**9
_MAX_CLASSES = 100_000
_MAX_ANCESTOR_COUNT = 4 * MAX_DEPTH  # unlisted classes may be deeper


class ExportedCluster(BaseModel):
    class_id: int | None
    exemplars: list[Sighting] = Field(min_length=1)
    other_members: int = Field(ge=0, le=_MAX_NUMBER // 1000)
    training_crops: dict[int, TrainingCrop] = {}
    """By index in `exemplars`. Absent before format 3."""


class ExportedAdapter(BaseModel):
    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")

    class_ids: list[int]
    """The class of each channel."""
    current_class_ids: list[int]
    """The classes whose exported examples it has all been trained on."""
    sources: list[Annotated[str, Field(pattern=SHA256_PATTERN)]]
    """The files that it was trained from. A purge of any of them erases it."""
    weights: bytes


class ExportedText(BaseModel):
    class_id: int
    vector: list[Annotated[float, Field(ge=-1, le=1)]]


class VocabularyExport(BaseModel):
    format: Literal[1, 2, 3]
    fingerprint: str
    classes: list[VocabularyClass] = Field(max_length=_MAX_CLASSES)
    groups: list[ExportedCluster]
    texts: list[ExportedText] = []
    """Text embeddings of classes added by name. Absent in format 1."""
    adapter: ExportedAdapter | None = None
    """Absent before format 3."""

    @model_validator(mode="after")
    def _validate_tree(self) -> Self:
        vocabulary = Vocabulary().with_changes(self.classes)
        owner_ids = [g.class_id for g in self.groups] + [text.class_id for text in self.texts]
        links = owner_ids + [id_ for c in self.classes for id_ in (c.parent_id, c.merged_into)]
        links += self.adapter.class_ids if self.adapter else []
        if {*links} - {None, *vocabulary.classes} or len(vocabulary.classes) < len(self.classes):
            raise ValueError("a class is missing, or its id is duplicated")
        for node in self.classes:
            if len(list_ancestors(vocabulary, node)) > _MAX_ANCESTOR_COUNT:
                raise ValueError(f"the tree is over the limit of {MAX_DEPTH} levels")
            clean_name(node.name)
            target = vocabulary.classes[node.merged_into] if node.merged_into else None
            if (
                not (0 < node.id < _MAX_NUMBER and 0 <= node.decisions < _MAX_NUMBER)
                or (node.state == "merged") != (target is not None)
                or (target and target.merged_into)
                or (node.origin != "seed" and node.parent_id is None)
                or (node.word and "\0" in node.word)
            ):
                raise ValueError(f"class {node.id} is malformed")
        if any(id_ and vocabulary.classes[id_].origin == "seed" for id_ in owner_ids):
            raise ValueError("a trained class cannot hold exemplars")
        return self


def export_vocabulary(store: VocabularyStore) -> VocabularyExport:
    """Export a consistent snapshot of `store`."""
    with store.write_lock():
        vocabulary, prototype_ids = store.load_latest(), read_exemplar_prototype_ids(store)
        sizes = read_counters(store, tables.unstored) + count_by_prototype(store)
        exemplar_sightings = read_sightings(store, prototype_ids)
        crops, adapter = (
            read_training_crops(store, prototype_ids),
            _export_adapter(store, vocabulary),
        )
    exemplars = defaultdict(list)
    for id_, sighting in sorted(exemplar_sightings.items()):
        exemplars[prototype_ids[id_]].append(sighting)
    return VocabularyExport(
        format=3,
        fingerprint=vocabulary.fingerprint,
        classes=[
            replace(c, merged_into=vocabulary.resolve_merges(c.id).id) if c.merged_into else c
            for _, c in sorted(vocabulary.classes.items())
        ],
        groups=[
            ExportedCluster(
                class_id=p.class_id,
                exemplars=exemplars[p.id],
                other_members=sizes[p.id] - len(exemplars[p.id]),
                training_crops={
                    index: crops[s.id] for index, s in enumerate(exemplars[p.id]) if s.id in crops
                },
            )
            for p in vocabulary.live_prototypes
            if exemplars[p.id]
        ],
        texts=[
            ExportedText(class_id=p.class_id, vector=np.asarray(p.text_vector).tolist())
            for p in vocabulary.text_prototypes
        ],
        adapter=adapter,
    )


def _export_adapter(store: VocabularyStore, vocabulary: Vocabulary) -> ExportedAdapter | None:
    if not (adapter := read_adapter(store, vocabulary.adapter_digest)):
        return None
    inputs, entries = read_class_inputs(store, vocabulary), vocabulary.training.classes_by_id
    return ExportedAdapter(
        class_ids=list(vocabulary.adapter_class_ids),
        current_class_ids=[
            id_
            for id_ in sorted(vocabulary.adapted_ids)
            if entries[id_].examples_digest == inputs.get(id_, ClassInputs()).examples_digest
        ],
        sources=sorted({source for source, _ in adapter.sources}),
        weights=adapter.weights,
    )
