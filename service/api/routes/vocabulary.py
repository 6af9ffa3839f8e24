"""Routes that read the vocabulary, its history and its evidence."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Annotated

from anyio import to_thread
from fastapi import APIRouter, Depends, FastAPI, Header, Path, Query, Request, Response, status
from fastapi.responses import RedirectResponse
from pydantic import BaseModel

from hsgdet.graph_store.editing.export import VocabularyExport, export_vocabulary
from hsgdet.graph_store.sightings.queries import SourceSummary, read_sightings, read_sources
from hsgdet.graph_store.vocabulary.history import (
    Change,
    ClassChange,
    diff_vocabularies,
    read_changes,
)
from hsgdet.graph_store.vocabulary.snapshot import Vocabulary
from hsgdet.graph_store.vocabulary.store import VocabularyStore
from hsgdet.graph_store.vocabulary.tree import NotFoundError, get_class
from hsgdet.service.adapters.status import TrainingStatus
from hsgdet.service.api.dependencies import (
    CurrentModelFiles,
    CurrentStore,
    CurrentVocabularyCache,
    build_state_getter,
)
from hsgdet.service.api.routing import create_guarded_router
from hsgdet.service.curation.evidence import (
    Evidence,
    Member,
    encode_crop_jpeg,
    gather_evidence,
    load_members,
)
from hsgdet.service.curation.listing import Listing, ListOptions, list_classes
from hsgdet.service.curation.ranking import MemberRanker, RankingPreloader
from hsgdet.service.options import MAX_SQL_INTEGER


@asynccontextmanager
async def _open_ranker(app: FastAPI) -> AsyncIterator[None]:
    app.state.ranker = MemberRanker(app.state.pipeline.store)
    with RankingPreloader(app.state.ranker, app.state.pipeline.vocabulary_cache.current):
        yield


router = create_guarded_router()
router.include_router(APIRouter(lifespan=_open_ranker))
CurrentRanker = Annotated[MemberRanker, Depends(build_state_getter("ranker"))]
Version = Annotated[int, Query(ge=1, le=MAX_SQL_INTEGER)]
Offset = Annotated[int, Query(ge=0, le=MAX_SQL_INTEGER)]
Limit = Annotated[int, Query(ge=1, le=1000)]
Bound = Annotated[int | None, Query(ge=0, le=MAX_SQL_INTEGER)]


class MemberPage(BaseModel):
    total: int
    members: list[Member]


@router.get("/vocabulary", response_model=Listing, name="vocabulary")
async def get_vocabulary(
    options: Annotated[ListOptions, Query()],
    request: Request,
    store: CurrentStore,
    cache: CurrentVocabularyCache,
    if_none_match: Annotated[str, Header()] = "",
) -> Response:
    """With no options, every live class: those that `/detect` currently uses."""
    training = TrainingStatus() if options.version else cache.training
    current = cache.current
    version = options.version or current.version
    # The store id distinguishes equal version numbers of different stores.
    etag = f'"{cache.head.id}-{current.generation}-{version}{training.etag_suffix}"'
    if etag in if_none_match or if_none_match == "*":
        return Response(status_code=status.HTTP_304_NOT_MODIFIED, headers={"ETag": etag})
    # Dashboards poll it, and the ETag determines the body.
    bodies, key = request.app.state.listings, (etag, options)
    if (body := bodies.get(key)) is None:
        body = bodies[key] = await to_thread.run_sync(
            _render_listing, store, current, version, options, training
        )
    return Response(body, headers={"ETag": etag}, media_type="application/json")


def _render_listing(
    store: VocabularyStore,
    current: Vocabulary,
    version: int,
    options: ListOptions,
    training: TrainingStatus,
) -> str:
    vocabulary = current if version == current.version else store.load_version(version)
    return list_classes(vocabulary, options, training.classes).model_dump_json()


@router.get("/vocabulary/changes", name="changes")
def list_changes(
    store: CurrentStore,
    after: Bound = None,
    before: Bound = None,
    limit: Limit = 100,
    growth: bool = True,
) -> list[Change]:
    """Newest first; or, given `after`, oldest first. `growth=false` leaves out added evidence."""
    return read_changes(store, limit, after, before, growth)


@router.get("/vocabulary/diff", name="difference")
def get_diff(store: CurrentStore, old: Version, new: Version) -> list[ClassChange]:
    return diff_vocabularies(store.load_version(old), store.load_version(new))


@router.get("/vocabulary/export", response_model=VocabularyExport, name="export")
def download_export(store: CurrentStore) -> Response:
    headers = {"Content-Disposition": 'attachment; filename="vocabulary.json"'}
    body = export_vocabulary(store).model_dump_json()
    return Response(body, headers=headers, media_type="application/json")


@router.get("/vocabulary/{class_id:int}", response_model=Evidence, name="evidence")
def get_evidence(
    class_id: int, cache: CurrentVocabularyCache, files: CurrentModelFiles, ranker: CurrentRanker
) -> Evidence | Response:
    """A merged id gets a temporary redirect, because the merge can be undone."""
    current = cache.refresh()
    if get_class(current, class_id).merged_into:
        return RedirectResponse(f"/vocabulary/{current.resolve_merges(class_id).id}")
    return gather_evidence(ranker, current, files, class_id, cache.training.classes)


@router.get("/vocabulary/{class_id:int}/members", response_model=MemberPage, name="members")
def list_members(
    class_id: int,
    request: Request,
    cache: CurrentVocabularyCache,
    ranker: CurrentRanker,
    offset: Offset = 0,
    limit: Limit = 100,
) -> MemberPage | Response:
    """List members by descending similarity to the mean of all members."""
    current = cache.refresh()
    if get_class(current, class_id).merged_into:
        target = current.resolve_merges(class_id).id
        return RedirectResponse(f"/vocabulary/{target}/members?{request.url.query}")
    ranking = ranker.rank_class(current, class_id)
    members = load_members(ranker.store, ranking, slice(offset, offset + limit))
    return MemberPage(total=len(ranking.ids), members=members)


@router.get("/crops/{member_id}", response_class=Response, name="crop")
def get_crop(member_id: Annotated[int, Path(ge=0, lt=2**63)], store: CurrentStore) -> Response:
    if not (sightings := read_sightings(store, [member_id])):
        raise NotFoundError(f"there is no crop {member_id}")
    headers = {"Cache-Control": "no-store"}  # a purge must reach every copy
    return Response(
        encode_crop_jpeg(sightings[member_id]), headers=headers, media_type="image/jpeg"
    )


@router.get("/sources", name="sources")
def list_sources(
    store: CurrentStore, offset: Offset = 0, limit: Limit = 100
) -> list[SourceSummary]:
    """The images that stored sightings came from, the most recent first."""
    return read_sources(store, offset, limit)
