"""The bounded queue in front of the pipeline, and admission by decoded bytes."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import TypeVar

import numpy as np
from anyio import CapacityLimiter, to_thread
from fastapi import HTTPException, Request, status
from starlette.datastructures import UploadFile

from hsgdet.model.imagery.errors import ImageError, TooLargeError
from hsgdet.model.imagery.source import ImageSource
from hsgdet.service.api.disconnects import cancel_on_disconnect, iter_until_cancelled
from hsgdet.service.api.memory_budget import MemoryBudget
from hsgdet.service.api.uploads import receive_images
from hsgdet.service.ipc.shared_memory import SharedMemory
from hsgdet.service.output.annotated_image import estimate_render_bytes
from hsgdet.service.settings import Settings

ResultT = TypeVar("ResultT")
Handler = Callable[[list[ImageSource]], ResultT]
_MIB = 2**20
_ESTIMATE_THREADS = 2


class AdmissionQueue:
    """Limits the concurrent requests of all the processes that share `memory`."""

    def __init__(self, settings: Settings, threads: int, memory: SharedMemory) -> None:
        self.limit = settings.max_queue
        self._memory = memory
        self._in_progress_counts = memory.open_table("requests_in_progress", np.int64)
        self._rejected_counts = memory.open_table("requests_rejected", np.int64)
        self._max_pixels = settings.max_pixels
        self._url_prefixes = settings.url_prefixes
        self._budget = MemoryBudget(settings.memory_budget_bytes, self.limit, memory)
        # Private limiters leave the shared thread pool to the other routes.
        self._threads = CapacityLimiter(threads)
        self._estimate_threads = CapacityLimiter(_ESTIMATE_THREADS)

    @property
    def in_progress(self) -> int:
        return int(self._in_progress_counts.sum())

    @property
    def rejected_count(self) -> int:
        return int(self._rejected_counts.sum())

    def release_process(self, process_index: int) -> None:
        """Free the queue slots and the memory that an exited process held."""
        self._budget.release_process(process_index)
        self._in_progress_counts[process_index] = 0

    async def run(
        self,
        request: Request,
        max_bytes: int,
        max_files: int,
        handler: Handler[ResultT],
        urls: Sequence[str] = (),
        *,
        is_rendered: bool = False,
    ) -> ResultT:
        """Reserve a queue slot, receive the uploads, and run `handler` on them in a thread.

        The handler waits until its images fit the memory budget, and must decode one at a time.

        Args:
            is_rendered: whether the handler also renders a whole image.

        Raises:
            TooLargeError: decoding one of the images needs more than the whole budget.
        """
        with self._reserve_slot():
            async with receive_images(
                request, max_bytes, max_files, urls, self._url_prefixes
            ) as uploads:
                work = self._run_within_budget(uploads, handler, is_rendered)
                return await cancel_on_disconnect(request, work)

    @contextmanager
    def _reserve_slot(self) -> Iterator[None]:
        process_index = self._memory.process_index
        with self._memory.lock():
            if self.in_progress >= self.limit:
                self._rejected_counts[process_index] += 1
                raise HTTPException(
                    status.HTTP_503_SERVICE_UNAVAILABLE,
                    f"the queue is full ({self.limit} requests); send fewer at once, or retry",
                    {"Retry-After": "1"},
                )
            self._in_progress_counts[process_index] += 1
        try:
            yield
        finally:
            self._in_progress_counts[process_index] -= 1

    async def _run_within_budget(
        self, uploads: Sequence[UploadFile], handler: Handler[ResultT], is_rendered: bool
    ) -> ResultT:
        """The uploads are read twice, so that they stay on disk while the request waits."""
        sizes = [upload.size or 0 for upload in uploads]
        async with self._budget.reserve(max(sizes)):
            decode_bytes = await to_thread.run_sync(
                self._estimate_decode_bytes, uploads, is_rendered, limiter=self._estimate_threads
            )
        async with self._budget.reserve(sum(sizes) + decode_bytes):
            return await to_thread.run_sync(
                lambda: handler(list(map(_read_upload, uploads))), limiter=self._threads
            )

    def _estimate_decode_bytes(self, uploads: Sequence[UploadFile], is_rendered: bool) -> int:
        peak_bytes, limit_bytes = 0, self._budget.limit_bytes
        for upload in iter_until_cancelled(uploads):
            source, byte_count, render_bytes = _read_upload(upload), 0, 0
            # The handler reports an invalid image, or accepts a file that is not an image.
            with suppress(ImageError):
                byte_count = source.estimate_decode_bytes(self._max_pixels)
                if is_rendered:
                    render_bytes = estimate_render_bytes(source, self._max_pixels)
            del source  # only one upload's bytes are reserved
            if byte_count > limit_bytes:
                prefix = f"{upload.filename}: " if upload.filename else ""
                raise TooLargeError(
                    f"{prefix}decoding the image needs about {byte_count / _MIB:,.0f} MiB, over "
                    f"the limit of {limit_bytes / _MIB:,.0f} MiB in HSGDET_MEMORY_BUDGET_BYTES; "
                    "a tiled TIFF needs less"
                )
            peak_bytes = max(peak_bytes, byte_count + render_bytes)
        return peak_bytes


def _read_upload(upload: UploadFile) -> ImageSource:
    upload.file.seek(0)
    return ImageSource(upload.filename, upload.file.read())
