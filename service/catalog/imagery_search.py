"""Search a collection's kept imagery with an adapter, and replace the stored adapter rows.

The base network's stored predictions stay: they were made from the original pixels.
"""

from collections import Counter
from collections.abc import Callable, Generator, Iterator
from typing import Literal

import numpy as np
import shapely

from hsgdet.graph_store.catalog.errors import CatalogNotFoundError
from hsgdet.graph_store.catalog.images import find_sources, read_images
from hsgdet.graph_store.catalog.reader import open_catalog_reader
from hsgdet.graph_store.catalog.records import SCORE_SCALE, StoredImage, rows_to_detections
from hsgdet.graph_store.catalog.search_state import SearchState, is_superseded, read_search_state
from hsgdet.graph_store.catalog.selection import Selection
from hsgdet.graph_store.vocabulary.snapshot import Vocabulary
from hsgdet.graph_store.vocabulary.tree import ConflictError
from hsgdet.model.adapter.weights import Adapter
from hsgdet.model.predictions import Predictions
from hsgdet.service.catalog.ground import georeference_area
from hsgdet.service.catalog.kept_scene import KeptScene
from hsgdet.service.catalog.recording import describe_search, pack_block, plan_blocks
from hsgdet.service.detection.pipeline import Pipeline
from hsgdet.service.detection.scene_scanner import SceneScanner
from hsgdet.service.detection.slice_detector import SliceDetector
from hsgdet.service.jobs.job import JobDetails, SearchProgress, build_unread_details
from hsgdet.service.options import DEFAULT_MIN_SCORE, DetectOptions
from hsgdet.service.schemas import CodedWarning

_Outcome = Literal["searched", "unchanged", "not_kept", "other_weights"]
_MAX_LISTED_IMAGE_COUNT = 1000
_MAX_UNCOVERED_PATCH_FRACTION = 0.01  # allows for the rounding of a georeferenced area
_WARNINGS: dict[_Outcome, CodedWarning] = {
    "not_kept": CodedWarning(
        "imagery_not_kept",
        "some images were not searched, since all or part of their imagery was not kept; "
        "send them again",
    ),
    "other_weights": CodedWarning(
        "other_weights",
        "some images were not searched, since other weights made their detections; send them again",
    ),
}


def describe_new_search(pipeline: Pipeline, vocabulary: Vocabulary, collection: str) -> JobDetails:
    """Raises CatalogNotFoundError, and ConflictError if there is no adapter."""
    _, image_ids = _list_image_ids(pipeline, collection)
    if not vocabulary.adapter_digest:
        raise ConflictError(
            "no class has an adapter, so a search would change nothing; teach or review a class, "
            "and wait until training.pending in GET /stats is 0"
        )
    details = build_unread_details(DetectOptions(collection=collection, learn=False), [None])
    search = SearchProgress(image_count=len(image_ids))
    return details.model_copy(update={"filenames": [], "search": search})


class ImagerySearch:
    """One attempt at a job. It updates `details` in place, and skips what an earlier one stored."""

    def __init__(
        self,
        pipeline: Pipeline,
        vocabulary: Vocabulary,
        adapter: Adapter,
        details: JobDetails,
        before_write: Callable[[], None],
    ) -> None:
        """`before_write` raises if the job may no longer write."""
        self._before_write = before_write
        assert details.options.collection
        self._pipeline, self._vocabulary, self._details = pipeline, vocabulary, details
        self._collection = details.options.collection
        self._collection_id, self._image_ids = _list_image_ids(pipeline, self._collection)
        self._search = describe_search(vocabulary, adapter)
        decoder = pipeline.scene_detector.output_decoder
        self._detector = SliceDetector(pipeline.batcher, pipeline.files.config, decoder, adapter)

    def iter_steps(self) -> Iterator[None]:
        """Yield after each slice, and after each image. Each row of slices is committed alone.

        Raises:
            CatalogNotFoundError: the collection was deleted.
            CollectionFullError: the rows that were committed stay.
        """
        progress = self._details.search = SearchProgress(image_count=len(self._image_ids))
        summary = self._details.image
        for image_id in self._image_ids:
            outcome = yield from self._search_image(image_id, progress)
            progress.image_fraction = 0
            setattr(progress, f"{outcome}_count", getattr(progress, f"{outcome}_count") + 1)
            if outcome in _WARNINGS:
                summary.add_warning(_WARNINGS[outcome])
                if len(progress.skipped_image_ids) < _MAX_LISTED_IMAGE_COUNT:
                    progress.skipped_image_ids.append(image_id)
            yield

    def _search_image(
        self, image_id: int, progress: SearchProgress
    ) -> Generator[None, None, _Outcome]:
        with self._pipeline.store.open_snapshot() as connection:
            if not (state := read_search_state(connection, image_id)):
                return "unchanged"  # it was deleted or replaced since the listing
            [image] = read_images(connection, [image_id]).values()
            if image.fingerprint != self._pipeline.files.fingerprint:
                return "other_weights"
            if not is_superseded(connection, image_id, self._search):
                return "unchanged"
        scene, windows = KeptScene(self._pipeline.store, image), self._details.image.windows
        if not _is_covered(state, scene):
            return "not_kept"
        area = state.searched_area if scene.is_georeferenced else None
        shapely.prepare(area)
        scanner = SceneScanner(self._detector, scene, area=area)
        for done_count, step in enumerate(scanner.iter_steps(), 1):
            if step.final_predictions is not None and done_count in state.slice_rows:
                self._before_write()
                found = step.final_predictions[step.final_predictions.is_from_adapter]
                if not self._store_row(image, scene, state, done_count, found):
                    return "not_kept"
            setattr(windows, step.outcome, getattr(windows, step.outcome) + 1)
            progress.image_fraction = min(done_count / image.summary["reading"]["slices"], 1)
            yield
        return "searched"

    def _store_row(
        self,
        image: StoredImage,
        scene: KeptScene,
        state: SearchState,
        slice_row: int,
        predictions: Predictions,
    ) -> bool:
        """Returns False, and stores nothing, if imagery was deleted since `state` was read."""
        writer, centres = self._pipeline.catalog_writer, predictions.polygons.mean(axis=1)
        lon_lats = scene.to_lon_lat(centres)
        with writer.begin_transaction(self._collection) as transaction:
            connection = transaction.connection
            if transaction.collection_id != self._collection_id:  # rolls back its creation
                raise CatalogNotFoundError(f"collection {self._collection!r} was deleted")
            current = read_search_state(connection, image.id)
            if not (current and set(current.patch_bounds) >= set(state.patch_bounds)):
                return False
            digests = find_sources(connection, image.id, centres if lon_lats is None else lon_lats)
            blocks = [
                pack_block(digest, predictions[rows], rows_to_detections([]))
                for digest, rows in plan_blocks(predictions, digests)
            ]
            found = writer.replace_adapter_rows(
                transaction, image.id, slice_row, self._search, blocks
            )
        if found is not None:
            class_ids = found["class_id"][found["score"] >= DEFAULT_MIN_SCORE * SCORE_SCALE]
            classes = self._vocabulary.classes
            names = Counter(classes[id_].name for id_ in class_ids.tolist() if id_ in classes)
            self._details.counts = Counter(self._details.counts) + names
        return True


def _list_image_ids(pipeline: Pipeline, collection: str) -> tuple[int, list[int]]:
    """Return the collection's id, and those of its images."""
    with open_catalog_reader(pipeline.store) as reader:
        collection_id = reader.find_collection(collection).id
        return collection_id, [i.id for i in reader.read_coverage(Selection(collection_id))]


def _is_covered(state: SearchState, scene: KeptScene) -> bool:
    """Whether the patches cover the area that was searched. An empty area needs none."""
    if not state.patch_bounds:
        return state.searched_area.is_empty
    covered = shapely.union_all(shapely.box(*np.transpose(state.patch_bounds)))
    covered = georeference_area(covered, scene) if scene.is_georeferenced else covered
    tolerance = _MAX_UNCOVERED_PATCH_FRACTION * covered.area / len(state.patch_bounds)
    return bool((state.searched_area - covered).area <= tolerance)
