"""Assemble the model, the stores and their users, for the API and the command line."""

from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

from hsgdet.graph_store.buffer import Buffer
from hsgdet.graph_store.sightings.sighting import Sighting
from hsgdet.graph_store.vocabulary.snapshot import Vocabulary
from hsgdet.graph_store.vocabulary.store import VocabularyStore
from hsgdet.model.artifact import ModelFiles
from hsgdet.model.imagery.source import SceneSource
from hsgdet.model.runtime.interface import Runtime
from hsgdet.service.adapters.serving import warm_adapter
from hsgdet.service.catalog.writer import CatalogWriter
from hsgdet.service.detection.scene_detector import DetectionProgress, DetectionTask, SceneDetector
from hsgdet.service.inference.batcher import Batcher
from hsgdet.service.inference.loading import open_batcher
from hsgdet.service.monitoring.process_metrics import ProcessMetrics
from hsgdet.service.options import DetectOptions
from hsgdet.service.settings import Settings
from hsgdet.service.sightings.embedder import embed_sighting
from hsgdet.service.sightings.publishing import SightingPublisher
from hsgdet.service.stores import open_stores
from hsgdet.service.vocabulary_cache import VocabularyCache


@dataclass(frozen=True)
class Pipeline:
    settings: Settings
    files: ModelFiles
    batcher: Batcher
    store: VocabularyStore
    buffer: Buffer
    vocabulary_cache: VocabularyCache
    process_metrics: ProcessMetrics = field(default_factory=ProcessMetrics)

    @cached_property
    def scene_detector(self) -> SceneDetector:
        time_stage = self.process_metrics.time_stage
        return SceneDetector(self.settings, self.files, self.batcher, time_stage)

    @cached_property
    def publisher(self) -> SightingPublisher:
        return SightingPublisher(
            self.settings,
            self.files,
            self.store,
            self.buffer,
            self.vocabulary_cache,
            self.process_metrics,
        )

    @cached_property
    def catalog_writer(self) -> CatalogWriter:
        return CatalogWriter(self.store, self.files, self.settings)

    def resolve_vocabulary(self, options: DetectOptions) -> Vocabulary:
        if options.vocabulary_version is None:
            return self.vocabulary_cache.current
        return self.vocabulary_cache.load_version(
            options.vocabulary_version, self.files.fingerprint
        )

    def run(
        self, source: SceneSource, task: DetectionTask
    ) -> Generator[DetectionProgress, None, None]:
        """Run `SceneDetector.run` in this process, and count its detections.

        A `task` with no adapter gets that of its vocabulary.
        """
        adapter = task.adapter or self.vocabulary_cache.load_adapter(task.vocabulary)
        with closing(self.scene_detector.run(source, replace(task, adapter=adapter))) as steps:
            for step in steps:
                self.process_metrics.increment_counters(detections=step.detections)
                yield step

    def embed_sighting(self, sighting: Sighting) -> Sighting:
        return embed_sighting(self.files, self.batcher, sighting)


@contextmanager
def open_pipeline(
    settings: Settings, runtime: Runtime | None = None, *, limit_threads: bool = True
) -> Iterator[Pipeline]:
    files = ModelFiles.find(settings.model)
    with open_batcher(settings, files, runtime, limit_threads=limit_threads) as batcher:
        store, buffer = open_stores(settings, files)
        with VocabularyCache(
            store,
            files,
            partial(warm_adapter, batcher),
            is_training_enabled=settings.adapter_training,
        ) as vocabulary:
            yield Pipeline(settings, files, batcher, store, buffer, vocabulary)
        store.close()
