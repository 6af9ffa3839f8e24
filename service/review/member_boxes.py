"""Correct the boxes of a class's members, which turns them into taught examples."""

from collections.abc import Sequence

import numpy as np
from pydantic import BaseModel, Field

from hsgdet.graph_store.database import Database
from hsgdet.graph_store.editing.editor import EditResult, VocabularyEditor
from hsgdet.graph_store.sightings.queries import read_member_ids, read_sightings
from hsgdet.graph_store.sightings.sighting import Box, Sighting
from hsgdet.graph_store.vocabulary.box_fit import BoxFit, compute_box_size
from hsgdet.graph_store.vocabulary.snapshot import Vocabulary
from hsgdet.graph_store.vocabulary.tree import ConflictError, EditError, get_class
from hsgdet.model.arrays import FloatArray
from hsgdet.model.boxes import clip_boxes, compute_box_sizes
from hsgdet.service.curation.ranking import MemberRanker
from hsgdet.service.curation.teaching import MIN_EXAMPLE_SIDE
from hsgdet.service.review.schemas import MemberBox
from hsgdet.service.sightings.context_crops import decode_context_crop
from hsgdet.service.sightings.embedder import SightingEmbedder

_MAX_CANDIDATE_COUNT = 40
_MAX_COMPARED_COUNT = 500


class BoxCandidate(BaseModel):
    member: str = Field(description="A decimal string, since it exceeds JavaScript's safe integers")
    filename: str | None
    width: int
    height: int
    box: Box = Field(description="The model's box, in the pixels of /crops/{member}/context")
    metres_per_pixel: float | None


class BoxCandidateList(BaseModel):
    candidates: list[BoxCandidate]


def list_box_candidates(
    store: Database, vocabulary: Vocabulary, ranker: MemberRanker, class_id: int
) -> BoxCandidateList:
    """List typical members whose box the model drew, taking each image's best one first."""
    ranking = ranker.rank_class(vocabulary, get_class(vocabulary, class_id).id)
    is_repeated_source = np.ones(len(ranking.ids), bool)
    is_repeated_source[np.unique(ranking.source_hashes, return_index=True)[1]] = False
    ids = ranking.ids[is_repeated_source.argsort(kind="stable")][:_MAX_CANDIDATE_COUNT].tolist()
    prototypes = vocabulary.prototypes_by_class.get(class_id, [])
    taught_ids = read_member_ids(store, [p.id for p in prototypes if p.box_fit != BoxFit()])
    sightings = read_sightings(store, [*ids, *taught_ids[:_MAX_COMPARED_COUNT].tolist()])
    # A corrected copy shares its member's context crop.
    taught_crops = {sighting.window for sighting in sightings.values() if sighting.found_size}
    members = [sightings[id_] for id_ in ids if id_ in sightings]
    return BoxCandidateList(
        candidates=[_describe_candidate(m) for m in members if m.window not in taught_crops]
    )


def correct_member_boxes(
    editor: VocabularyEditor,
    ranker: MemberRanker,
    embed: SightingEmbedder,
    fingerprint: str,
    class_id: int,
    boxes: Sequence[MemberBox],
) -> EditResult:
    """Teach the class from `boxes`, in one version. Raises EditError or a subclass."""
    vocabulary = editor.store.load_latest(editor.cached_vocabulary)
    node, member_ids = get_class(vocabulary, class_id), [box.member for box in boxes]
    if not node.is_listed or class_id in vocabulary.trained_ids:
        raise ConflictError(f"'{node.name}' is trained, merged or rejected; review its detections")
    class_member_ids = set(ranker.rank_class(vocabulary, class_id).ids.tolist())
    members = read_sightings(editor.store, list(class_member_ids.intersection(member_ids)))
    if missing_ids := [id_ for id_ in member_ids if id_ not in members]:
        raise ConflictError(f"{missing_ids[0]} is not a member of '{node.name}'")
    examples = [_build_example(members[box.member], np.array(box.box)) for box in boxes]
    embedded = {example.id: embed(example) for example in examples}
    parent_id = node.parent_id or vocabulary.root_id
    return editor.teach_class(node.name, parent_id, list(embedded.values()), fingerprint)


def _describe_candidate(member: Sighting) -> BoxCandidate:
    pixels, box = decode_context_crop(member)
    return BoxCandidate(
        member=str(member.id),
        filename=member.filename,
        width=pixels.shape[1],
        height=pixels.shape[0],
        box=member.window_box,
        metres_per_pixel=_compute_crop_gsd(member, box),
    )


def _compute_crop_gsd(member: Sighting, crop_box: FloatArray) -> float | None:
    return member.size_metres and member.size_metres / float(compute_box_sizes(crop_box).max())


def _build_example(member: Sighting, drawn_box: FloatArray) -> Sighting:
    """Return a copy of `member` with `drawn_box`, which is in the pixels of its context crop."""
    pixels, member_box = decode_context_crop(member)
    height, width = pixels.shape[:2]
    crop_box = clip_boxes(drawn_box, width, height)
    if compute_box_sizes(crop_box).min() < MIN_EXAMPLE_SIDE * member.window_scale:
        raise EditError(
            f"the box of member {member.id} must cover at least {MIN_EXAMPLE_SIDE} px a side of "
            f"its context crop, which is {width} x {height} px"
        )
    scale = np.tile(compute_box_sizes(np.array(member.box)) / compute_box_sizes(member_box), 2)
    box = member.box + (crop_box - member_box) * scale
    # An id is a hash of the rounded box, so an unchanged box would be the member itself.
    if list(map(round, box)) == list(map(round, member.box)):
        box[2] = round(box[2]) + 0.51
    crop_gsd = _compute_crop_gsd(member, member_box)
    update = {
        "box": tuple(box.tolist()),
        "window_box": tuple(crop_box.tolist()),
        "found_size": compute_box_size(box),
        "size_metres": crop_gsd and crop_gsd * float(compute_box_sizes(crop_box).max()),
        "score": 1,
        "clip": None,
    }
    return member.model_copy(update=update)
