"""A class's evidence: its members, their similarity, and alternative names."""

import threading
from datetime import UTC, datetime

import cv2
import numpy as np
from cachetools import LRUCache, cached
from pydantic import BaseModel, Field, computed_field

from hsgdet.graph_store.sightings.queries import read_member_rows
from hsgdet.graph_store.sightings.sighting import Box, Sighting, SightingState
from hsgdet.graph_store.vocabulary.snapshot import Vocabulary
from hsgdet.graph_store.vocabulary.store import VocabularyStore
from hsgdet.graph_store.vocabulary.tree import get_class
from hsgdet.model.artifact import ModelFiles
from hsgdet.model.class_naming import ClassNamer
from hsgdet.model.image_ops import crop_for_clip
from hsgdet.service.curation.listing import ClassSummary, TrainingStatuses, summarize_class
from hsgdet.service.curation.ranking import MemberRanker, Ranking
from hsgdet.service.sightings.context_crops import decode_context_crop

_MAX_LISTED_MEMBERS = 8
_OTHER_NAME_COUNT = 5


class Member(BaseModel):
    id: str = Field(description="A decimal string, since it exceeds JavaScript's safe integers")
    similarity: float = Field(description="Cosine to the mean of the class's members")
    is_exemplar: bool
    source: str = Field(description="The SHA-256 of its image")
    filename: str | None
    box: Box
    seen_at: datetime
    longitude: float | None
    latitude: float | None

    @computed_field  # type: ignore[prop-decorator]
    @property
    def crop(self) -> str:
        return f"/crops/{self.id}"


class OtherName(BaseModel):
    name: str
    score: float = Field(description="Its probability according to CLIP")


class Evidence(ClassSummary):
    version: int
    path: list[str]
    stored_members: int
    source_images: int
    cohesion: float | None = Field(description="The members' mean similarity")
    first_seen: datetime | None
    last_seen: datetime | None
    other_names: list[OtherName]
    typical: list[Member]
    borderline: list[Member]


@cached(LRUCache(1), key=id, lock=threading.Lock())  # `files` is not hashable
def _create_namer(files: ModelFiles) -> ClassNamer:
    return ClassNamer.from_model(files)


def load_members(store: VocabularyStore, ranking: Ranking, ranks: slice) -> list[Member]:
    """Return the members at `ranks`, omitting those deleted since `ranking` was computed."""
    ids = ranking.ids[ranks].tolist()
    rows = read_member_rows(store, ids)
    return [
        Member.model_validate(
            rows[id_]._asdict()
            | {
                "id": str(id_),
                "similarity": similarity,
                "is_exemplar": rows[id_].state == SightingState.EXEMPLAR,
            }
        )
        for id_, similarity in zip(ids, ranking.similarities[ranks].tolist(), strict=True)
        if id_ in rows
    ]


def rank_members(store: VocabularyStore, vocabulary: Vocabulary, class_id: int) -> list[Member]:
    """Return every member of `class_id`, by descending cosine to their mean."""
    return load_members(store, MemberRanker(store).rank_class(vocabulary, class_id), slice(None))


def gather_evidence(
    ranker: MemberRanker,
    vocabulary: Vocabulary,
    files: ModelFiles,
    class_id: int,
    training: TrainingStatuses,
) -> Evidence:
    node = get_class(vocabulary, class_id)
    ranking = ranker.rank_class(vocabulary, class_id)
    clip_mean = vocabulary.compute_clip_mean(class_id)
    ranked_words = (
        []
        if clip_mean is None
        else _create_namer(files).rank_words(clip_mean, _OTHER_NAME_COUNT + 1)
    )
    other_names = [
        OtherName(name=w, score=round(probability, 3))
        for w, probability in ranked_words
        if w != node.name
    ]
    count = len(ranking.ids)
    typical_count = min(_MAX_LISTED_MEMBERS, (count + 1) // 2)
    borderline_start = max(typical_count, count - _MAX_LISTED_MEMBERS)
    return Evidence(
        **dict(summarize_class(vocabulary, node, training)),
        version=vocabulary.version,
        path=vocabulary.get_path(class_id),
        stored_members=count,
        source_images=int(np.count_nonzero(np.diff(np.sort(ranking.source_hashes), prepend=-1))),
        cohesion=round(float(ranking.similarities.mean()), 3) if count else None,
        first_seen=datetime.fromtimestamp(ranking.timestamps.min(), UTC) if count else None,
        last_seen=datetime.fromtimestamp(ranking.timestamps.max(), UTC) if count else None,
        other_names=other_names[:_OTHER_NAME_COUNT],
        typical=load_members(ranker.store, ranking, slice(typical_count)),
        borderline=load_members(ranker.store, ranking, slice(borderline_start, None))[::-1],
    )


def encode_crop_jpeg(sighting: Sighting) -> bytes:
    view = cv2.cvtColor(crop_for_clip(*decode_context_crop(sighting)), cv2.COLOR_RGB2BGR)
    return cv2.imencode(".jpg", view, (cv2.IMWRITE_JPEG_QUALITY, 85))[1].tobytes()
