"""Routes for statistics, metrics and health probes."""

import asyncio

from fastapi import APIRouter, HTTPException, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from hsgdet.service.api.routing import create_guarded_router
from hsgdet.service.inference.client import InferenceUnavailableError, is_runtime_ready
from hsgdet.service.monitoring.stats import Stats
from hsgdet.service.monitoring.timeline import Sample

probe_router = APIRouter()
router = create_guarded_router()


@router.get("/stats", response_model=Stats, name="stats")
def get_stats(request: Request) -> Response:
    """The store's and the worker's statistics, and this server's counters since it started."""
    return Response(
        request.app.state.stats.read_stats().model_dump_json(), media_type="application/json"
    )


@router.get("/stats/timeline", name="timeline")
def get_timeline(request: Request, after: float = 0) -> list[Sample]:
    """This server's samples from the last 30 minutes, oldest first."""
    return request.app.state.timeline.get_samples_after(after)


@router.get("/metrics", name="metrics")
async def get_metrics(request: Request) -> Response:
    # Not in the routes' thread pool, which requests to an unresponsive store can exhaust.
    content = await asyncio.to_thread(generate_latest, request.app.state.registry)
    return Response(content, media_type=CONTENT_TYPE_LATEST)


@probe_router.get("/healthz", name="healthz")
async def check_liveness() -> dict[str, str]:
    return {"status": "alive"}


@probe_router.get("/readyz", name="readyz")
async def check_readiness(request: Request) -> dict[str, str]:
    """The port opens only once the model is warm and the vocabulary is loaded.

    It responds with 503 while no inference process is running.
    """
    if not is_runtime_ready(request.app.state.pipeline.batcher.runtime):
        raise HTTPException(503, str(InferenceUnavailableError()))
    return {"status": "ready"}
