"""Detection in the calling process."""

import logging
import os
import threading
import warnings
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Self, Unpack, cast

from hsgdet.model.imagery.area import parse_area
from hsgdet.model.imagery.errors import ImageError
from hsgdet.model.imagery.local_files import list_images, parse_crs
from hsgdet.model.imagery.mosaic import plan_mosaics
from hsgdet.model.imagery.source import ImageSource, SceneSource
from hsgdet.model.runtime.interface import Device
from hsgdet.service.adapters.foreground import train_in_foreground
from hsgdet.service.detection.pipeline import open_pipeline
from hsgdet.service.detection.scene_detector import DetectionTask
from hsgdet.service.inference.loading import limit_library_threads
from hsgdet.service.output.tile_results import split_detections, split_summary
from hsgdet.service.python_api.inputs import (
    DetectKeywords,
    ImageInput,
    normalize_image,
    parse_options,
)
from hsgdet.service.python_api.result import DetectionResult
from hsgdet.service.schemas import Detection, ImageSummary
from hsgdet.service.settings import Settings
from hsgdet.service.sources.resolver import SourceResolver
from hsgdet.service.standalone import can_read_store, create_worker
from hsgdet.service.stores import lock_weights

if TYPE_CHECKING:
    from hsgdet.service.worker.loop import Worker

log = logging.getLogger(__name__)


class Detector:
    """Runs the pipeline of `hsgdet detect` in this process. Concurrent calls are serialized.

    Args:
        model: a shipped model's name, or a model directory.
        device: the default is the best one available.
        data_dir: the store whose added classes are detected. `learn` or `collection` creates it.
        area: "west,south,east,north" in degrees, or a vector file, to limit detection to.
        crs: for files that have coordinates but no CRS, such as "EPSG:32633".
        **options: defaults for `detect`. As on the command line, `learn` defaults to False.

    Raises:
        FileNotFoundError: `data_dir` does not exist, and neither `learn` nor `collection` is set.
        ValueError: an option or a `HSGDET_*` setting is invalid.
    """

    def __init__(
        self,
        model: str | os.PathLike[str] | None = None,
        *,
        device: Device | None = None,
        data_dir: str | os.PathLike[str] | None = None,
        area: str | os.PathLike[str] | None = None,
        crs: str | None = None,
        **options: Unpack[DetectKeywords],
    ) -> None:
        self._default_options = options
        parse_options(options)
        self._can_learn = bool(options.get("learn"))
        writes_store = self._can_learn or options.get("collection") is not None
        self._area = parse_area(os.fspath(area)) if area else None
        self._crs = crs
        self._lock = threading.Lock()
        if data_dir and not (writes_store or Path(data_dir).is_dir()):
            raise FileNotFoundError(f"data_dir={os.fspath(data_dir)!r} does not exist")
        settings = Settings.from_overrides(
            model=model and os.fspath(model), device=device, data_dir=data_dir
        )
        with ExitStack() as stack:
            self._has_store = writes_store or can_read_store(settings, warnings.warn)
            if writes_store:
                stack.enter_context(lock_weights(settings))
            elif not self._has_store:
                directory = stack.enter_context(TemporaryDirectory(prefix="hsgdet-"))
                settings = settings.with_embedded_store(Path(directory))
            self._pipeline = stack.enter_context(open_pipeline(settings, limit_threads=False))
            self._finalizer = weakref.finalize(self, stack.pop_all().close)

    def detect(
        self, image: ImageInput | Sequence[ImageInput], **options: Unpack[DetectKeywords]
    ) -> DetectionResult:
        """Return the detections in one image or mosaic of any size, by descending score.

        With `learn`, discovery and any pending training run before this returns, and later calls
        use their results.

        Args:
            image: a path, a URL, a STAC item, the bytes of an image file, or a (height, width,
                channels) RGB array. A list, a directory or an item collection must be adjacent
                tiles, and the result is then in the pixels of their mosaic.
            **options: override the constructor's for this call.

        Raises:
            ImageError: the image cannot be read, is several scenes, or is outside `area`.
            ValueError: an option is invalid, or a `label` is not in the vocabulary.
        """
        with self._open_search(image, options) as (_, scenes, task):
            if len(scenes) != 1:
                raise ImageError(f"image holds {len(scenes)} separate scenes; call detect_all")
            return self._build_result(task, *self._search_scene(scenes[0], task))

    def detect_all(
        self, images: ImageInput | Sequence[ImageInput], **options: Unpack[DetectKeywords]
    ) -> list[DetectionResult]:
        """Return one result for each file, in order. Adjacent tiles are searched as one mosaic.

        An object across tiles belongs to the one that holds its centre. See `detect` for the
        arguments and errors.
        """
        results_by_source_id = {}
        with self._open_search(images, options) as (sources, scenes, task):
            for scene in scenes:
                summary, detections = self._search_scene(scene, task)
                files = split_summary(scene, summary)
                detections_by_file: list[list[Detection]] = [[] for _ in files]
                for index, detection in split_detections(scene, detections):
                    detections_by_file[index].append(detection)
                for (source, file_summary), own in zip(files, detections_by_file, strict=True):
                    results_by_source_id[id(source)] = self._build_result(task, file_summary, own)
        return [results_by_source_id[id(source)] for source in sources]

    def close(self) -> None:
        """Stop the threads and close the store. Garbage collection does the same."""
        with self._lock:
            self._finalizer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @cached_property
    def _worker(self) -> "Worker":
        return create_worker(self._pipeline)

    @contextmanager
    def _open_search(
        self, images: ImageInput | Sequence[ImageInput], options: Mapping[str, object]
    ) -> Iterator[tuple[list[ImageSource], list[SceneSource], DetectionTask]]:
        """Yield the files, the scenes that they form and the task. Then run discovery."""
        detect_options = parse_options({**self._default_options, **options})
        if "learn" not in detect_options.model_fields_set:
            detect_options.learn = self._can_learn
        if detect_options.learn and not self._can_learn:
            raise ValueError("learn=True needs a store; construct Detector(learn=True)")
        if detect_options.collection and not self._has_store:
            raise ValueError("collection needs a store; pass it to the constructor of Detector")
        pipeline, settings = self._pipeline, self._pipeline.settings
        with (
            SourceResolver(self._crs, settings.max_scene_bytes) as resolver,
            self._lock,
            limit_library_threads(),
        ):
            if not self._finalizer.alive:
                raise RuntimeError("the Detector is closed")
            sources = self._resolve_sources(images, resolver)
            plan = plan_mosaics(sources, settings.max_scene_pixels)
            for separation in plan.separations:
                warnings.warn(f"searched separately: {separation}", stacklevel=4)
            task = DetectionTask(
                detect_options,
                pipeline.resolve_vocabulary(detect_options),
                settings.max_scene_pixels,
                area=plan.project_area(self._area),
                tolerate_read_errors=True,
            )
            yield sources, plan.scenes, task
            if detect_options.learn:
                while self._worker.process_batch():
                    pass
                train_in_foreground(settings, pipeline.files, pipeline.store, log.info)
                pipeline.vocabulary_cache.refresh()

    def _resolve_sources(
        self, images: ImageInput | Sequence[ImageInput], resolver: SourceResolver
    ) -> list[ImageSource]:
        if isinstance(images, list | tuple):
            return [source for image in images for source in self._resolve_sources(image, resolver)]
        content = normalize_image(cast(ImageInput, images))
        if isinstance(content, bytes):
            return [ImageSource(None, content, crs=parse_crs(self._crs))]
        if not isinstance(content, Path):
            return resolver.resolve(content)
        listing = list_images([content])
        for path, reason in listing.skipped.items():
            warnings.warn(f"not searched: {path}: {reason}", stacklevel=5)
        return [source for path in listing.images for source in resolver.resolve(path)]

    def _search_scene(
        self, scene: SceneSource, task: DetectionTask
    ) -> tuple[ImageSummary, list[Detection]]:
        detections, started_at = [], datetime.now(UTC)
        for step in self._pipeline.run(scene, task):
            summary = step.summary
            self._pipeline.catalog_writer.store_steps([step], started_at)
            detections += step.detections
            summary.add_warning(self._pipeline.publisher.try_publish(step.sightings))
        if summary.windows.failed and not summary.windows.searched:
            raise ImageError(f"{scene.name or 'the image'} is truncated or corrupt")
        return summary, detections

    def _build_result(
        self, task: DetectionTask, summary: ImageSummary, detections: list[Detection]
    ) -> DetectionResult:
        return DetectionResult(
            **dict(summary),
            detections=sorted(detections, key=lambda detection: -detection.score),
            model=self._pipeline.files.model_id,
            vocabulary_version=task.vocabulary.version,
        )
