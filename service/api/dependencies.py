"""FastAPI dependencies shared by the routes."""

from collections.abc import Awaitable, Callable
from operator import attrgetter
from typing import Annotated, Any

from anyio import from_thread
from fastapi import Depends, Request

from hsgdet.graph_store.buffer import Buffer
from hsgdet.graph_store.sightings.sighting import Sighting
from hsgdet.graph_store.vocabulary.store import VocabularyStore
from hsgdet.model.artifact import ModelFiles
from hsgdet.service.api.admission import AdmissionQueue
from hsgdet.service.detection.pipeline import Pipeline
from hsgdet.service.jobs.manager import JobManager
from hsgdet.service.settings import Settings
from hsgdet.service.sightings.embedder import SightingEmbedder
from hsgdet.service.vocabulary_cache import VocabularyCache


def build_state_getter(path: str) -> Callable[[Request], Awaitable[Any]]:
    """Return a dependency that reads the dotted attribute `path` of the application's state."""

    async def get_state(request: Request) -> object:
        return attrgetter(path)(request.app.state)

    return get_state


CurrentPipeline = Annotated[Pipeline, Depends(build_state_getter("pipeline"))]
CurrentSettings = Annotated[Settings, Depends(build_state_getter("pipeline.settings"))]
CurrentModelFiles = Annotated[ModelFiles, Depends(build_state_getter("pipeline.files"))]
CurrentStore = Annotated[VocabularyStore, Depends(build_state_getter("pipeline.store"))]
CurrentBuffer = Annotated[Buffer, Depends(build_state_getter("pipeline.buffer"))]
CurrentVocabularyCache = Annotated[
    VocabularyCache, Depends(build_state_getter("pipeline.vocabulary_cache"))
]
CurrentAdmission = Annotated[AdmissionQueue, Depends(build_state_getter("admission"))]
CurrentJobs = Annotated[JobManager, Depends(build_state_getter("jobs"))]


async def _get_embedder(pipeline: CurrentPipeline) -> SightingEmbedder:
    """The embedder runs in a request's thread, and raises once that request is cancelled."""

    def embed_sighting(sighting: Sighting) -> Sighting:
        from_thread.check_cancelled()
        return pipeline.embed_sighting(sighting)

    return embed_sighting


CurrentEmbedder = Annotated[SightingEmbedder, Depends(_get_embedder)]
