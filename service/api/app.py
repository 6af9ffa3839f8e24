"""Assemble the application."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, nullcontext
from importlib.metadata import version

from cachetools import LRUCache
from fastapi import Depends, FastAPI

from hsgdet.service.api.admission import AdmissionQueue
from hsgdet.service.api.auth import build_access_check
from hsgdet.service.api.errors import add_error_handlers
from hsgdet.service.api.middleware import ObservabilityMiddleware
from hsgdet.service.api.routes import (
    collections,
    dashboard,
    detect,
    detections,
    edits,
    features,
    imagery,
    jobs,
    map_data,
    review,
    status,
    vocabulary,
)
from hsgdet.service.api.routing import create_guarded_router, reject_unknown_parameters
from hsgdet.service.api.stats_reader import PipelineStatsReader
from hsgdet.service.catalog.similarity import SimilaritySearch
from hsgdet.service.catalog.view import Catalog
from hsgdet.service.detection.pipeline import Pipeline
from hsgdet.service.ipc.shared_memory import SharedMemory
from hsgdet.service.jobs.manager import JobManager
from hsgdet.service.monitoring.prometheus import create_registry
from hsgdet.service.monitoring.timeline import Timeline
from hsgdet.service.webhooks.dispatcher import WebhookDispatcher
from hsgdet.service.webhooks.events import describe_finished_job

_LISTING_CACHE_SIZE = 16


def create_app(pipeline: Pipeline, memory: SharedMemory | None = None) -> FastAPI:
    """The processes that share `memory` have one queue and one memory budget."""
    # Batches run while the next is being decoded.
    threads = pipeline.batcher.max_batch * (pipeline.batcher.runtime.concurrency + 1)
    admission = AdmissionQueue(pipeline.settings, threads, memory or SharedMemory())
    stats = PipelineStatsReader(pipeline, admission)

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        url, secret = pipeline.settings.webhook_url, pipeline.settings.webhook_secret
        app.state.jobs = JobManager(pipeline, describe_finished_job if url else None)
        with (
            WebhookDispatcher(pipeline.store, url.get_secret_value(), secret.get_secret_value())
            if url and secret
            else nullcontext(),
            app.state.jobs.run_in_background(),
            Timeline(stats, pipeline.process_metrics) as app.state.timeline,
            SimilaritySearch(app.state.catalog) as app.state.similarity,
        ):
            yield

    # FastAPI's schema route would bypass authentication, and its docs pages load from a CDN.
    app = FastAPI(
        title="hsgdet",
        version=version("hsgdet"),
        openapi_url=None,
        lifespan=lifespan,
        dependencies=[Depends(reject_unknown_parameters)],
    )
    schema = create_guarded_router()
    schema.get("/openapi.json", include_in_schema=False)(app.openapi)
    app.state.check_access = build_access_check(pipeline.settings)
    app.state.pipeline, app.state.admission, app.state.stats = pipeline, admission, stats
    app.state.registry = create_registry(stats, pipeline.process_metrics)
    app.state.listings = LRUCache(_LISTING_CACHE_SIZE)
    app.state.catalog = Catalog(
        pipeline.store, pipeline.vocabulary_cache, pipeline.files, pipeline.settings
    )
    for router in (status.probe_router, schema, features.landing_router):
        app.include_router(router)
    for routes in (status, detect, vocabulary, edits, jobs, detections, collections, features):
        app.include_router(routes.router)
    for routes in (imagery, map_data, review):
        app.include_router(routes.router)
    dashboard.add_dashboard(app)
    add_error_handlers(app)
    app.add_middleware(
        ObservabilityMiddleware, pipeline.process_metrics, pipeline.settings.base_map_origin
    )
    return app
