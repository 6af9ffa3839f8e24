"""From a file to detections and sightings. It uses no store, so a job runs it in a subprocess."""

from collections.abc import Callable, Generator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field

import shapely

from hsgdet.graph_store.sightings.sighting import Sighting
from hsgdet.graph_store.vocabulary.snapshot import Vocabulary
from hsgdet.model.adapter.weights import Adapter
from hsgdet.model.artifact import ModelFiles
from hsgdet.model.imagery.errors import NotGeoreferencedError
from hsgdet.model.imagery.source import SceneSource
from hsgdet.model.postprocess import build_output_decoder
from hsgdet.service.catalog.recording import CatalogRow, RowRecorder
from hsgdet.service.detection.filtering import build_detection_filter
from hsgdet.service.detection.georeferencing import georeference_detections, summarise_scene
from hsgdet.service.detection.labelling import label_predictions
from hsgdet.service.detection.scene_scanner import SceneScanner
from hsgdet.service.detection.slice_detector import SliceDetector
from hsgdet.service.inference.batcher import SliceRunner
from hsgdet.service.monitoring.process_metrics import Stage
from hsgdet.service.options import DetectOptions
from hsgdet.service.schemas import CodedWarning, Detection, ImageSummary
from hsgdet.service.settings import Settings
from hsgdet.service.sightings.selection import select_sightings

_FINGERPRINT_MISMATCH_WARNING = CodedWarning(
    "reembedding_pending",
    "discovered classes are omitted until the worker embeds them with these weights",
)
_READ_FAILURE_WARNING = CodedWarning(
    "slices_failed", "part of the image is truncated or corrupt, and was not searched"
)


@dataclass(frozen=True)
class DetectionTask:
    """The options, vocabulary and limits for one run of the pipeline."""

    options: DetectOptions
    vocabulary: Vocabulary
    max_pixels: int
    needs_georeference: bool = False
    area: shapely.Geometry | None = None
    tolerate_read_errors: bool = False
    adapter: Adapter | None = None


@dataclass(frozen=True)
class DetectionProgress:
    """The progress after one slice. Detections and sightings are set at the end of each row."""

    summary: ImageSummary
    ends_row: bool = False
    detections: list[Detection] = field(default_factory=list)
    sightings: list[Sighting] = field(default_factory=list)
    catalog_row: CatalogRow | None = None


class SceneDetector:
    def __init__(
        self,
        settings: Settings,
        files: ModelFiles,
        batcher: SliceRunner,
        time_stage: Callable[[Stage], AbstractContextManager[object]] = nullcontext,
    ) -> None:
        self._settings = settings
        self._files = files
        self._batcher = batcher
        self._time_stage = time_stage
        self.output_decoder = build_output_decoder(
            files, settings.unknown_score, settings.attributes
        )

    def run(
        self, source: SceneSource, task: DetectionTask, resume: ImageSummary | None = None
    ) -> Generator[DetectionProgress, None, None]:
        """Yield after each slice. All steps share one summary, which is updated in place.

        Raises ImageError and UnknownLabelError. Filters apply to detections, not to sightings.

        Args:
            resume: the summary that an earlier run had reached at the end of a row.
        """
        options, vocabulary = task.options, task.vocabulary
        is_selected = build_detection_filter(options, vocabulary)
        selection = self._files.config.thresholds.selection
        with source.open(options, task.max_pixels) as scene:
            if task.needs_georeference and not scene.is_georeferenced:
                raise NotGeoreferencedError
            summary = resume or summarise_scene(scene, source.name)
            if vocabulary.live_prototypes and vocabulary.fingerprint != self._files.fingerprint:
                summary.add_warning(_FINGERPRINT_MISMATCH_WARNING)
            recorder = (
                RowRecorder(
                    source,
                    scene,
                    options,
                    task.area,
                    vocabulary,
                    self._files,
                    self._settings,
                    task.adapter,
                )
                if options.collection
                else None
            )
            # In the merge, a box can suppress one with twice its score.
            score_floor = 0 if recorder else min(options.min_score, selection.min_score) / 2
            scanner = SceneScanner(
                SliceDetector(self._batcher, self._files.config, self.output_decoder, task.adapter),
                scene,
                score_floor,
                task.area,
                task.tolerate_read_errors,
                self._time_stage,
            )
            for step in scanner.iter_steps(summary.windows.done):
                setattr(summary.windows, step.outcome, getattr(summary.windows, step.outcome) + 1)
                if step.outcome == "failed":
                    summary.add_warning(_READ_FAILURE_WARNING)
                if recorder:
                    recorder.add_slice(step)
                    recorder.add_imagery(step, summary.windows.done - 1)
                if step.final_predictions is None:
                    yield DetectionProgress(summary)
                    continue
                similarity, image_size = (
                    self._settings.cluster_similarity,
                    (scene.width, scene.height),
                )
                with self._time_stage("label"):
                    detections = label_predictions(
                        step.final_predictions,
                        vocabulary,
                        self._files,
                        similarity,
                        options.min_score,
                        image_size,
                        task.adapter.class_ids if task.adapter else (),
                        scene.gsd,
                    )
                    detections = georeference_detections(
                        list(filter(is_selected, detections)), scene
                    )
                with self._time_stage("sightings"):
                    base_rows = step.final_predictions[~step.final_predictions.is_from_adapter]
                    selected = select_sightings(
                        scene,
                        source,
                        base_rows,
                        vocabulary,
                        self._files,
                        self._settings.settled_support,
                    )
                    sightings = list(selected) if options.learn else []
                catalog_row = (
                    recorder.build_row(step.final_predictions, summary) if recorder else None
                )
                yield DetectionProgress(summary, True, detections, sightings, catalog_row)
