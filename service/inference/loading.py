"""A loaded, warm model behind its batcher."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext
from functools import cache

import cv2
from threadpoolctl import ThreadpoolController

from hsgdet.model.artifact import ModelFiles
from hsgdet.model.runtime.factory import open_runtime
from hsgdet.model.runtime.interface import SERVING_OUTPUTS, WARM_UP_PIXELS, Runtime
from hsgdet.service.inference.batcher import Batcher
from hsgdet.service.settings import Settings

_get_threadpool_controller = cache(ThreadpoolController)  # it scans every loaded library


@contextmanager
def limit_library_threads() -> Iterator[None]:
    """Limit OpenCV and BLAS to one thread, process-wide.

    Their idle threads busy-wait after each small operation, on the cores that inference needs.
    """
    previous_count = cv2.getNumThreads()
    cv2.setNumThreads(1)
    try:
        with _get_threadpool_controller().limit(limits=1, user_api="blas"):
            yield
    finally:
        cv2.setNumThreads(previous_count)


def load_runtime(
    settings: Settings, files: ModelFiles, output_names: Sequence[str] = SERVING_OUTPUTS
) -> Runtime:
    """Open the runtime that `settings` specify, and run it once."""
    backend, device, cache_dir = settings.runtime, settings.device, settings.cache_dir
    runtime = open_runtime(
        files, backend, device, cache_dir, settings.threads, output_names, settings.precision
    )
    runtime.run(WARM_UP_PIXELS[None])
    return runtime


@contextmanager
def open_batcher(
    settings: Settings,
    files: ModelFiles,
    runtime: Runtime | None = None,
    *,
    limit_threads: bool = True,
) -> Iterator[Batcher]:
    """With `limit_threads`, `limit_library_threads` applies until the batcher is closed."""
    if runtime is None:
        runtime = load_runtime(settings, files)
    with (
        limit_library_threads() if limit_threads else nullcontext(),
        closing(Batcher(runtime, settings.max_batch, settings.max_wait_ms / 1000)) as batcher,
    ):
        yield batcher
