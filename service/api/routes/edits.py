"""Routes that edit the vocabulary."""

from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Annotated, cast

from fastapi import Body, Depends, Path, Query, Request, Response, status
from pydantic import BaseModel, Field

from hsgdet.graph_store.editing.editor import EditResult, VocabularyEditor
from hsgdet.graph_store.errors import TRANSIENT_STORE_ERRORS
from hsgdet.graph_store.sightings.queries import read_sightings
from hsgdet.graph_store.sightings.sighting import SHA256_PATTERN
from hsgdet.graph_store.vocabulary.store import Mode
from hsgdet.graph_store.vocabulary.tree import NotFoundError
from hsgdet.model.imagery.source import ImageSource
from hsgdet.service.adapters.serving import warm_adapter
from hsgdet.service.api.dependencies import (
    CurrentAdmission,
    CurrentBuffer,
    CurrentEmbedder,
    CurrentModelFiles,
    CurrentSettings,
    CurrentStore,
    CurrentVocabularyCache,
)
from hsgdet.service.api.routes.vocabulary import CurrentRanker
from hsgdet.service.api.routing import create_guarded_router
from hsgdet.service.api.uploads import UPLOAD_SCHEMA
from hsgdet.service.curation.editing import create_editor
from hsgdet.service.curation.importing import read_export
from hsgdet.service.curation.listing import ClassSummary, summarize_class
from hsgdet.service.curation.teaching import (
    MAX_EXAMPLES,
    NewClass,
    TeachOptions,
    add_class_by_name,
    teach_from_boxes,
)
from hsgdet.service.options import MAX_SQL_INTEGER
from hsgdet.service.review.member_boxes import (
    BoxCandidateList,
    correct_member_boxes,
    list_box_candidates,
)
from hsgdet.service.review.schemas import MemberBox
from hsgdet.service.vocabulary_cache import VocabularyCache

_MAX_EXPORT_BYTES = 2**31
router = create_guarded_router()
Members = Annotated[list[int], Body(embed=True, min_length=1, max_length=10_000)]
Version = Annotated[int, Body(embed=True, ge=1, le=MAX_SQL_INTEGER)]


class EditReply(BaseModel):
    version: int
    summary: str
    changed: bool = Field(description="False if the edit was a no-op, which creates no version")
    subject: ClassSummary | None = Field(serialization_alias="class")


class ClassPatch(BaseModel, extra="forbid"):
    name: str | None = None
    parent_id: int | None = None


async def _get_editor(
    store: CurrentStore,
    files: CurrentModelFiles,
    cache: CurrentVocabularyCache,
    base_version: Annotated[
        int | None,
        Query(
            ge=1, le=MAX_SQL_INTEGER, description="409 if the class has changed since this version"
        ),
    ] = None,
) -> VocabularyEditor:
    editor = create_editor(store, files)
    return replace(editor, base_version=base_version, cached_vocabulary=cache.current)


CurrentEditor = Annotated[VocabularyEditor, Depends(_get_editor)]


def _build_edit_reply(cache: VocabularyCache, result: EditResult) -> EditReply:
    """Refresh the cache first, so that the client's next request uses the new version."""
    with suppress(*TRANSIENT_STORE_ERRORS):  # the edit is committed, so report success
        cache.refresh()
    subject = result.subject and summarize_class(
        cache.current, result.subject, cache.training.classes
    )
    return EditReply.model_validate(vars(result) | {"subject": subject})


@router.post(
    "/vocabulary",
    status_code=status.HTTP_201_CREATED,
    responses={status.HTTP_200_OK: {"model": EditReply, "description": "It is a trained class"}},
    name="add",
)
def add_class(
    new: NewClass,
    editor: CurrentEditor,
    cache: CurrentVocabularyCache,
    files: CurrentModelFiles,
    response: Response,
) -> EditReply:
    """Add a class by name alone. Under a trained class, it fills that class's `subclass`."""
    result = add_class_by_name(editor, files, new)
    if not result.changed:
        response.status_code = status.HTTP_200_OK
    return _build_edit_reply(cache, result)


@router.patch("/vocabulary/{class_id:int}", name="edit")
def edit_class(
    class_id: int, patch: ClassPatch, editor: CurrentEditor, cache: CurrentVocabularyCache
) -> EditReply:
    """Rename a class, move it, or both."""
    return _build_edit_reply(cache, editor.edit_class(class_id, patch.name, patch.parent_id))


@router.delete("/vocabulary/{class_id:int}", name="reject")
def reject_class(class_id: int, editor: CurrentEditor, cache: CurrentVocabularyCache) -> EditReply:
    return _build_edit_reply(cache, editor.reject_class(class_id))


@router.post("/vocabulary/{class_id:int}/confirm", name="confirm")
def confirm_class(class_id: int, editor: CurrentEditor, cache: CurrentVocabularyCache) -> EditReply:
    return _build_edit_reply(cache, editor.confirm_class(class_id))


@router.post("/vocabulary/{class_id:int}/merge", name="merge")
def merge_class(
    class_id: int,
    into: Annotated[int, Body(embed=True)],
    editor: CurrentEditor,
    cache: CurrentVocabularyCache,
) -> EditReply:
    return _build_edit_reply(cache, editor.merge_class(class_id, into))


@router.post("/vocabulary/{class_id:int}/split", name="split")
def split_class(
    class_id: int,
    members: Members,
    name: Annotated[str, Body()],
    editor: CurrentEditor,
    cache: CurrentVocabularyCache,
) -> EditReply:
    """Move `members` to a new class."""
    return _build_edit_reply(cache, editor.split_class(class_id, members, name))


@router.post("/vocabulary/{class_id:int}/eject", name="eject")
def eject_members(
    class_id: int, members: Members, editor: CurrentEditor, cache: CurrentVocabularyCache
) -> EditReply:
    return _build_edit_reply(cache, editor.eject_members(class_id, members))


@router.get("/vocabulary/{class_id:int}/boxes")
def list_boxes(
    class_id: int, store: CurrentStore, cache: CurrentVocabularyCache, ranker: CurrentRanker
) -> BoxCandidateList:
    """List members whose boxes are worth correcting."""
    return list_box_candidates(store, cache.refresh(), ranker, class_id)


@router.post("/vocabulary/{class_id:int}/boxes")
def correct_boxes(
    class_id: int,
    boxes: Annotated[list[MemberBox], Body(embed=True, min_length=1, max_length=MAX_EXAMPLES)],
    editor: CurrentEditor,
    cache: CurrentVocabularyCache,
    files: CurrentModelFiles,
    ranker: CurrentRanker,
    embed: CurrentEmbedder,
) -> EditReply:
    """Confirm the class, and teach it from the corrected boxes of its members."""
    result = correct_member_boxes(editor, ranker, embed, files.fingerprint, class_id, boxes)
    return _build_edit_reply(cache, result)


@router.get(
    "/crops/{member_id}/context",
    response_class=Response,
    responses={200: {"content": {"image/jpeg": {}}}},
)
def get_context_crop(
    member_id: Annotated[int, Path(ge=0, lt=2**63)], store: CurrentStore
) -> Response:
    """The member and its surroundings, on which to correct its box."""
    if not (sightings := read_sightings(store, [member_id])):
        raise NotFoundError(f"there is no crop {member_id}")
    headers = {"Cache-Control": "no-store"}  # a cached copy would outlive a purge
    return Response(sightings[member_id].window, headers=headers, media_type="image/jpeg")


@router.post("/vocabulary/undo", name="undo")
def undo_version(
    version: Version, editor: CurrentEditor, cache: CurrentVocabularyCache
) -> EditReply:
    """Revert the edit that created `version`."""
    return _build_edit_reply(cache, editor.undo_version(version))


@router.post("/vocabulary/rollback")
def roll_back(version: Version, editor: CurrentEditor, cache: CurrentVocabularyCache) -> EditReply:
    """Create a new version with the classes of `version`."""
    return _build_edit_reply(cache, editor.roll_back(version))


@router.put("/vocabulary/mode")
def set_mode(
    mode: Annotated[Mode, Body(embed=True)], store: CurrentStore, cache: CurrentVocabularyCache
) -> dict[str, Mode]:
    store.set_mode(mode)
    cache.refresh()
    return {"mode": mode}


@router.delete("/sources/{source}", name="purge")
def purge_source(
    source: Annotated[str, Path(pattern=SHA256_PATTERN)],
    buffer: CurrentBuffer,
    editor: CurrentEditor,
    cache: CurrentVocabularyCache,
) -> EditReply:
    """Erase what the image with this SHA-256 contributed. This cannot be undone."""
    return _build_edit_reply(cache, editor.purge_source(source, buffer))


@router.post("/vocabulary/teach", openapi_extra=UPLOAD_SCHEMA)
async def teach_class(
    request: Request,
    teach_options: Annotated[TeachOptions, Query()],
    store: CurrentStore,
    settings: CurrentSettings,
    cache: CurrentVocabularyCache,
    files: CurrentModelFiles,
    embed: CurrentEmbedder,
    admission: CurrentAdmission,
) -> EditReply:
    """Create a class from boxes on images, or add examples to the class of that name."""
    editor = await _get_editor(store, files, cache)

    def handle_sources(sources: list[ImageSource]) -> EditReply:
        result = teach_from_boxes(editor, files, embed, teach_options, sources, settings.max_pixels)
        return _build_edit_reply(cache, result)

    return await admission.run(request, settings.max_body_bytes, settings.max_files, handle_sources)


@router.post("/vocabulary/import", openapi_extra=UPLOAD_SCHEMA)
async def import_file(
    request: Request,
    editor: CurrentEditor,
    cache: CurrentVocabularyCache,
    files: CurrentModelFiles,
    embed: CurrentEmbedder,
    admission: CurrentAdmission,
) -> EditReply:
    """Add an exported vocabulary's classes to this one."""
    check_adapter = partial(warm_adapter, request.app.state.pipeline.batcher)

    def handle_sources(sources: list[ImageSource]) -> EditReply:
        export = read_export(cast(bytes, sources[0].content), files, embed, check_adapter)
        return _build_edit_reply(cache, editor.import_classes(export))

    return await admission.run(request, _MAX_EXPORT_BYTES, 1, handle_sources)
