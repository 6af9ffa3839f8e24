"""Run the pipeline over files and mosaics, continuing after unreadable ones."""

import sys
from collections import Counter, defaultdict
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path

from tqdm import tqdm

from hsgdet.graph_store.catalog.errors import CollectionFullError
from hsgdet.model.imagery.errors import ImageError
from hsgdet.model.imagery.source import SceneSource
from hsgdet.service.adapters.foreground import train_in_foreground
from hsgdet.service.cli.terminal import escape_unprintable
from hsgdet.service.detection.pipeline import Pipeline
from hsgdet.service.detection.scene_detector import DetectionTask
from hsgdet.service.disk import open_atomically
from hsgdet.service.output.coco_ids import CocoIds
from hsgdet.service.output.formats import OutputFormat
from hsgdet.service.output.report import ImageReport, Report, encode_json_lines, read_json_lines
from hsgdet.service.output.tile_results import split_detections, split_summary
from hsgdet.service.schemas import Detection
from hsgdet.service.standalone import create_worker


class BatchRun:
    """Spools detections to `scratch`, on the output's file system, until all files are done."""

    def __init__(
        self, pipeline: Pipeline, task: DetectionTask, format_: OutputFormat, scratch: Path
    ) -> None:
        self.counts: Counter[str] = Counter()
        self.is_complete = True
        self._pipeline = pipeline
        self._task = task
        self._format = format_
        self._scratch = scratch
        self._started_at = datetime.now(UTC)
        self._images: list[ImageReport] = []

    def process_scenes(self, scenes: Sequence[SceneSource]) -> None:
        with tqdm(
            total=len(scenes),
            bar_format="{l_bar}{bar}| {n:.1f}/{total} scenes [{elapsed}<{remaining}]",
        ) as bar:
            for index, scene in enumerate(scenes):
                try:
                    self._process_scene(scene, index, bar)
                except (ImageError, OSError, CollectionFullError) as error:
                    self.is_complete = False
                    print_message(f"error: {error}")
                bar.n = index + 1
                bar.update(0)

    def write_report(
        self, out: Path, file_order: Sequence[SceneSource], coco_ids: CocoIds | None
    ) -> None:
        """Write the report to `scratch`, then atomically rename it to `out`."""
        if not self._images:
            print_message(f"no file could be processed, so {out} was not written")
            return
        indices = {id(source): index for index, source in enumerate(file_order)}
        report = Report(
            self._pipeline.files.model_id,
            self._task.vocabulary.version,
            self._task.options,
            sorted(self._images, key=lambda image: indices.get(id(image.source), 0)),
            {"id": int} if self._task.options.collection else {},
            coco_ids,
        )
        with open_atomically(out, self._scratch) as file:
            self._format.write(report, file)

    def finish_learning(self) -> None:
        pipeline, worker = self._pipeline, create_worker(self._pipeline)
        with tqdm(desc="learning", total=pipeline.buffer.count_pending(), unit=" sightings") as bar:
            while processed_count := worker.process_batch():
                bar.update(processed_count)
        for added in pipeline.vocabulary_cache.refresh().listed_classes:
            if added.id not in self._task.vocabulary.classes:
                availability = "from the next run on" if added.is_live else "once it is confirmed"
                print_message(f"new class, detected {availability}: {added.name}")
        train_in_foreground(pipeline.settings, pipeline.files, pipeline.store, print_message)

    def _process_scene(self, scene: SceneSource, scene_index: int, bar: tqdm) -> None:
        counts = Counter[str]()
        for step in self._pipeline.run(scene, self._task):
            summary = step.summary
            self._pipeline.catalog_writer.store_steps([step], self._started_at)
            self._spool_detections(scene, scene_index, step.detections)
            counts.update(detection.label for detection in step.detections)
            summary.add_warning(self._pipeline.publisher.try_publish(step.sightings))
            bar.update(0.999 / summary.reading.slices)
        for warning in summary.warnings:
            print_message(f"warning: {scene.name}: {warning}")
        self.is_complete &= not summary.windows.failed
        if summary.windows.failed == summary.reading.slices:
            return
        self.counts += counts
        files = (
            [(scene, summary)] if self._format.is_single_image else split_summary(scene, summary)
        )
        for file_index, (source, file_summary) in enumerate(files):
            spool = self._get_spool_path(scene_index, file_index)
            detections = read_json_lines(spool) if spool.exists() else []
            self._images.append(ImageReport(source, file_summary, detections))

    def _spool_detections(
        self, scene: SceneSource, scene_index: int, detections: list[Detection]
    ) -> None:
        detections_by_file: dict[int, list[Detection]] = defaultdict(list)
        if self._format.is_single_image:  # it shows a mosaic whole
            detections_by_file[0] = detections
        else:
            for file_index, detection in split_detections(scene, detections):
                detections_by_file[file_index].append(detection)
        for file_index, file_detections in detections_by_file.items():
            with self._get_spool_path(scene_index, file_index).open("ab") as spool:
                spool.write(encode_json_lines(file_detections))

    def _get_spool_path(self, scene_index: int, file_index: int) -> Path:
        return self._scratch / f"{scene_index}-{file_index}.jsonl"


def print_message(line: str) -> None:
    tqdm.write(escape_unprintable(line), file=sys.stderr)
