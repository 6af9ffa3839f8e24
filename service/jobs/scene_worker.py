"""The part of a job that runs in a child process. It opens no database and loads no network."""

import io
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from queue import SimpleQueue
from typing import Any, NamedTuple, get_args

from hsgdet.model.adapter.weights import Adapter
from hsgdet.model.arrays import ImageArray
from hsgdet.model.artifact import ModelFiles
from hsgdet.model.errors import ModelError
from hsgdet.model.imagery.mosaic import build_mosaic
from hsgdet.model.imagery.source import ImageSource
from hsgdet.model.runtime.interface import RawOutputs
from hsgdet.service.child_process import prefer_for_oom_kill
from hsgdet.service.detection.georeferencing import summarise_scene
from hsgdet.service.detection.scene_detector import DetectionProgress, DetectionTask, SceneDetector
from hsgdet.service.inference.loading import limit_library_threads
from hsgdet.service.jobs.job import JobDetails
from hsgdet.service.jobs.messages import decode_message, encode_message
from hsgdet.service.monitoring.process_metrics import ProcessMetrics, Stage
from hsgdet.service.options import DetectOptions
from hsgdet.service.output.formats import FORMATS, FormatName
from hsgdet.service.output.report import Report
from hsgdet.service.schemas import ImageSummary
from hsgdet.service.settings import Settings


@dataclass(frozen=True)
class ScanRequest:
    settings: Settings
    files: ModelFiles
    fingerprint: str
    """That of the parent's network, which was loaded when the server started."""
    concurrency: int
    """The concurrency of the parent's runtime."""
    sources: Sequence[ImageSource]
    task: DetectionTask
    resume: ImageSummary | None


class SliceRequest(NamedTuple):
    """Asks the parent to queue `pixels` for inference."""

    pixels: ImageArray


@dataclass(frozen=True)
class OutputsRequest:
    """Asks the parent for the outputs of the oldest queued slice."""


class FinishedRow(NamedTuple):
    step: DetectionProgress
    stage_seconds: Mapping[Stage, float]
    """The CPU time since the previous row."""


class SceneWorker:
    """A scan is a coroutine: its thread runs only between a parent's call and the next message."""

    def __init__(self) -> None:
        prefer_for_oom_kill()
        self._messages = SimpleQueue[object]()
        self._replies = SimpleQueue[RawOutputs | None]()
        self._has_started_scan = False

    def dispatch_call(self, method: str, arguments: object) -> object:
        """Call `method`, with its arguments and result encoded as messages."""
        return encode_message(getattr(self, method)(*decode_message(arguments)))

    def inspect_scene(
        self, sources: Sequence[ImageSource], options: DetectOptions, max_pixels: int
    ) -> JobDetails:
        source = build_mosaic(sources, max_pixels)
        with source.open(options, max_pixels) as scene:
            return JobDetails(
                options=options,
                filenames=[file.name for file in sources],
                image=summarise_scene(scene, source.name),
                is_on_map=scene.is_georeferenced,
            )

    def render_report(
        self, report: Report, sources: Sequence[ImageSource], name: FormatName, max_pixels: int
    ) -> bytes:
        """Serialize the report of one scene in a format that needs its pixels."""
        image = replace(report.images[0], source=build_mosaic(sources, max_pixels))
        FORMATS[name].write(replace(report, images=[image]), file := io.BytesIO())
        return file.getvalue()

    def start_scan(self, request: ScanRequest) -> object:
        """Return the scan's first message. See `resume_scan`."""
        self._has_started_scan = True
        threading.Thread(target=self._run_scan, args=[request], daemon=True).start()
        return self._receive_message()

    def resume_scan(self, outputs: RawOutputs | None) -> object:
        """Return a SliceRequest, an OutputsRequest or a FinishedRow, or None at the end."""
        if not self._has_started_scan:  # `ChildProcess` has replaced the scan's process
            raise ChildProcessError("its process was killed between two slices")
        self._replies.put(outputs)
        return self._receive_message()

    def _receive_message(self) -> object:
        if isinstance(message := self._messages.get(), Exception):
            raise message
        return message

    def _call_parent(self, message: object) -> RawOutputs | None:
        self._messages.put(message)
        return self._replies.get()

    def _run_scan(self, request: ScanRequest) -> None:
        try:
            if request.files.fingerprint != request.fingerprint:
                raise ModelError("the model's files changed on disk; restart the server")
            batcher = _ParentBatcher(request.concurrency, self._call_parent)
            metrics, reported = ProcessMetrics(), defaultdict[str, float](float)
            detector = SceneDetector(request.settings, request.files, batcher, metrics.time_stage)
            source = build_mosaic(request.sources, request.task.max_pixels)
            with limit_library_threads():
                for step in detector.run(source, request.task, request.resume):
                    if step.ends_row:
                        totals = metrics.stage_seconds
                        elapsed = {
                            stage: totals[stage] - reported[stage] for stage in get_args(Stage)
                        }
                        self._call_parent(FinishedRow(step, elapsed))
                        reported.update(totals)
        except Exception as error:
            self._messages.put(error)
        else:
            self._messages.put(None)


class _ParentBatcher:
    """A `SliceRunner` that forwards slices to the parent's batcher."""

    def __init__(self, concurrency: int, call_parent: Callable[[object], Any]) -> None:
        self.concurrency = concurrency
        self._call_parent = call_parent
        self._futures: deque[Future[RawOutputs]] = deque()

    def submit(self, pixels: ImageArray, adapter: Adapter | None = None) -> Future[RawOutputs]:
        """`adapter` is not sent, since the parent has the scan's task."""
        self._call_parent(SliceRequest(pixels))
        self._futures.append(future := _PolledFuture(self._receive_outputs))
        return future

    def _receive_outputs(self) -> None:
        self._futures.popleft().set_result(self._call_parent(OutputsRequest()))


class _PolledFuture(Future[RawOutputs]):
    """A future whose `result` calls `poll` until it is done."""

    def __init__(self, poll: Callable[[], None]) -> None:
        super().__init__()
        self._poll = poll

    def result(self, timeout: float | None = None) -> RawOutputs:
        while not self.done():
            self._poll()
        return super().result()
