"""`hsgdet serve`."""

import gc
import logging
import signal
import sys
from contextlib import ExitStack
from functools import partial
from importlib.util import find_spec
from typing import Annotated

import typer

from hsgdet.service.cli.options import DataDirOption, DeviceOption, ModelOption, load_settings
from hsgdet.service.monitoring.logs import configure_json_logging

log = logging.getLogger(__name__)


def run_server(
    host: Annotated[str | None, typer.Option(show_default="127.0.0.1")] = None,
    port: Annotated[int | None, typer.Option(show_default="8000")] = None,
    workers: Annotated[
        int | None,
        typer.Option(help="HTTP processes.", show_default="by the machine's cores and GPUs"),
    ] = None,
    data_dir: DataDirOption = None,
    model: ModelOption = None,
    device: DeviceOption = None,
    ray: Annotated[
        str | None,
        typer.Option(metavar="ADDRESS", help="Run the network on this Ray cluster; or 'auto'."),
    ] = None,
) -> None:
    """Run the API and, on the embedded store, its worker."""
    import uvicorn

    from hsgdet.service.api.app import create_app
    from hsgdet.service.api.auth import is_loopback
    from hsgdet.service.detection.pipeline import open_pipeline
    from hsgdet.service.serving.http_process import UVICORN_OPTIONS
    from hsgdet.service.serving.main_process import MainProcess
    from hsgdet.service.serving.sizing import count_processes
    from hsgdet.service.stores import lock_weights
    from hsgdet.service.worker.supervisor import WorkerSupervisor

    settings = load_settings(
        host=host, port=port, workers=workers, data_dir=data_dir, model=model, device=device
    )
    if not (settings.api_key or is_loopback(settings.host)):
        raise typer.BadParameter(f"set HSGDET_API_KEY to listen on {settings.host}")
    if ray and settings.is_embedded:
        raise typer.BadParameter("set HSGDET_DATABASE_URL and HSGDET_REDIS_URL to run on Ray")
    if ray and not find_spec("ray"):
        raise typer.BadParameter("install hsgdet with its 'ray' extra to run on Ray")
    if (settings.workers or 1) > 1 and sys.platform == "win32":
        raise typer.BadParameter("Windows supports only --workers 1")
    http_count, device_count = count_processes(settings, is_remote=bool(ray))
    configure_json_logging()
    if ray:
        from hsgdet.service.inference.ray_serve import connect_cluster, open_ray_runtime

        connect_cluster(ray)
    # Unwind the stack during the start, and when uvicorn raises the signal again after draining.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    with ExitStack() as stack:
        stack.enter_context(lock_weights(settings))
        runtime = None
        if ray:
            runtime = stack.enter_context(open_ray_runtime(settings))
            settings = settings.model_copy(update={"max_batch": 1})  # the replicas form the batches
        if http_count > 1:
            serve = MainProcess(stack, settings, http_count, device_count, runtime).serve
        else:
            app = create_app(stack.enter_context(open_pipeline(settings, runtime)))
            serve = partial(
                uvicorn.run, app, host=settings.host, port=settings.port, **UVICORN_OPTIONS
            )
        if settings.is_embedded:
            stack.enter_context(WorkerSupervisor(settings))
        gc.freeze()  # otherwise full collections traverse all imported objects and stall requests
        log.info("serving on http://%s:%d, workers=%d", settings.host, settings.port, http_count)
        serve()
