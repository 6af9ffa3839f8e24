"""Turn stored examples, reviews and labelled areas into the samples that train an adapter."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from itertools import chain, zip_longest
from typing import NamedTuple

import cv2
import numpy as np

from hsgdet.graph_store.adapters.annotations import (
    read_areas_with_imagery,
    read_image_sources,
    read_reviews_with_imagery,
    sample_patches,
    sample_sighting_ids,
)
from hsgdet.graph_store.adapters.examples import (
    TrainingCrop,
    read_example_prototype_ids,
    read_training_crops,
)
from hsgdet.graph_store.adapters.targets import TrainingTargets
from hsgdet.graph_store.adapters.weights import AdapterSource
from hsgdet.graph_store.catalog.decisions import UNKNOWN
from hsgdet.graph_store.catalog.imagery import (
    PixelBounds,
    StoredPatch,
    find_patches_in_bounds,
    read_patch_content,
)
from hsgdet.graph_store.catalog.labelled_areas import LabelledArea
from hsgdet.graph_store.catalog.reader import CatalogReader
from hsgdet.graph_store.catalog.records import POLYGON_SCALE
from hsgdet.graph_store.database import Database
from hsgdet.graph_store.sightings.queries import read_member_rows, read_sightings
from hsgdet.graph_store.sightings.sighting import Sighting
from hsgdet.graph_store.vocabulary.snapshot import Vocabulary
from hsgdet.model.adapter.samples import Annotation, CompleteArea, TrainingSample
from hsgdet.model.arrays import FloatArray
from hsgdet.model.boxes import boxes_to_polygons, compute_box_sizes, polygons_to_boxes
from hsgdet.service.adapters.crops import MAX_CROP_SIDE, choose_crop_side
from hsgdet.service.adapters.keys import AREA_PREFIX, EXAMPLE_PREFIX, REVIEW_PREFIX
from hsgdet.service.map.patches import decode_to_bgra
from hsgdet.service.map.rendering import MAX_PATCHES_PER_TILE, draw_square
from hsgdet.service.sightings.context_crops import decode_crop

MAX_ANNOTATED_PIXELS = 80_000_000
_BACKGROUND_PATCH_COUNT = 16
_BACKGROUND_CROP_COUNT = 64


class _StitchedSquare(NamedTuple):
    """Surrounds an object that no patch contains."""

    image_id: int
    bounds: PixelBounds
    width: int
    scale: float


_Window = int | StoredPatch | _StitchedSquare
"""An int is the id of a taught example."""


class SampleLoader:
    """Reads every annotation when it is created, and pixels in `load_samples`.

    Args:
        reader: a snapshot of the catalog in `database`.
    """

    def __init__(self, database: Database, reader: CatalogReader, vocabulary: Vocabulary) -> None:
        self.sources: set[AdapterSource] = set()
        """The files whose pixels were loaded."""
        self.keys_by_class: dict[int, set[str]] = defaultdict(set)
        self._database, self._reader, self._vocabulary = database, reader, vocabulary
        self._annotations_by_image: dict[int, list[Annotation]] = defaultdict(list)
        self._annotations_by_source: dict[str, list[Annotation]] = defaultdict(list)
        self._areas_by_image: dict[int, list[LabelledArea]] = defaultdict(list)
        # Each class's annotations, in the order in which they get pixels.
        self._queues: dict[int, list[int | tuple[int, Annotation] | LabelledArea]] = defaultdict(
            list
        )
        targets = TrainingTargets(vocabulary)
        self._read_examples(targets)
        self._read_reviews(targets)
        for area in reversed(read_areas_with_imagery(reader.connection)):
            if class_id := targets.find_target(area.class_id):
                self.keys_by_class[class_id].add(f"{AREA_PREFIX}{area.id}")
                self._areas_by_image[area.image_id].append(area._replace(class_id=class_id))
                self._queues[class_id].append(area)

    def drop_new_annotations(self, class_id: int, known_keys: set[str]) -> None:
        """Leave the class only the annotations in `known_keys`."""
        self.keys_by_class[class_id] &= known_keys
        for annotations in (
            *self._annotations_by_image.values(),
            *self._annotations_by_source.values(),
        ):
            annotations[:] = [
                a for a in annotations if a.class_id != class_id or a.key in known_keys
            ]
        for areas in self._areas_by_image.values():
            areas[:] = [
                a for a in areas if a.class_id != class_id or f"{AREA_PREFIX}{a.id}" in known_keys
            ]

    def load_samples(
        self, class_ids: Collection[int], known_keys: Collection[str]
    ) -> list[TrainingSample]:
        """The classes take turns, each from its newest annotation, up to `MAX_ANNOTATED_PIXELS`.

        Args:
            known_keys: the annotations that the previous adapter was trained on.
        """
        samples: dict[_Window, TrainingSample | None] = {}
        turns = zip_longest(*(self._iter_windows(id_) for id_ in sorted(class_ids)))
        pixel_count = 0
        for window in chain.from_iterable(turns):
            if pixel_count >= MAX_ANNOTATED_PIXELS:
                break
            if window is not None and window not in samples:
                sample = samples[window] = self._load_window(window)
                pixel_count += math.prod(sample.pixels.shape[:2]) if sample else 0
        return [
            replace(
                sample,
                annotations=[
                    replace(annotation, is_new=annotation.key not in known_keys)
                    for annotation in sample.annotations
                    if annotation.class_id in class_ids
                ],
                complete_areas=[a for a in sample.complete_areas if a.class_id in class_ids],
            )
            for sample in (*samples.values(), *self._iter_background(class_ids, samples))
            if sample
        ]

    def _read_examples(self, targets: TrainingTargets) -> None:
        class_ids = targets.classify_examples(read_example_prototype_ids(self._database))
        rows = read_member_rows(self._database, list(class_ids)).values()
        for row in sorted(rows, key=lambda row: (row.seen_at, row.id), reverse=True):
            key, class_id = f"{EXAMPLE_PREFIX}{row.id}", class_ids[row.id]
            [polygon] = boxes_to_polygons(np.array([row.box], float))
            self.keys_by_class[class_id].add(key)
            self._annotations_by_source[row.source].append(Annotation(key, class_id, polygon))
            self._queues[class_id].append(row.id)

    def _read_reviews(self, targets: TrainingTargets) -> None:
        reviews = read_reviews_with_imagery(self._reader.connection)
        for review in sorted(reviews, key=lambda review: review.reviewed_at, reverse=True):
            row, key = review.detection, f"{REVIEW_PREFIX}{review.key}"
            predicted_id = None if row["status"] == UNKNOWN else int(row["class_id"])
            is_drawn = review.is_added or review.uncorrected_polygon is not None
            for class_id, is_accepted in targets.classify_review(
                review.accepted_class_id, review.rejected_class_ids, predicted_id
            ).items():
                polygon = row["polygon"] / POLYGON_SCALE
                annotation = Annotation(key, class_id, polygon, not is_accepted, is_drawn)
                self.keys_by_class[class_id].add(key)
                self._annotations_by_image[review.image_id].append(annotation)
                self._queues[class_id].append((review.image_id, annotation))

    def _iter_windows(self, class_id: int) -> Iterator[_Window]:
        for item in self._queues[class_id]:
            if isinstance(item, int):
                yield item
            elif isinstance(item, LabelledArea):
                yield from self._find_patches(item.image_id, item.box)
            elif window := self._find_object_window(item[0], item[1].polygon):
                yield window

    def _find_patches(self, image_id: int, box: Sequence[float]) -> list[StoredPatch]:
        x1, y1, x2, y2 = map(float, box)
        connection = self._reader.connection
        return find_patches_in_bounds(connection, image_id, (x1, y1, x2, y2), MAX_PATCHES_PER_TILE)

    def _find_object_window(self, image_id: int, polygon: FloatArray) -> _Window | None:
        [box] = polygons_to_boxes(polygon[None])
        if not (patches := self._find_patches(image_id, box.tolist())):
            return None
        margins = [((box - patch.bounds) * (1, 1, -1, -1)).min() for patch in patches]
        if max(margins) > -1:
            return patches[int(np.argmax(margins))]
        fine_scale = patches[0].width / (patches[0].bounds[2] - patches[0].bounds[0])
        fine_side = choose_crop_side(compute_box_sizes(box).max() * fine_scale)
        side, width = fine_side / fine_scale, min(round(fine_side), MAX_CROP_SIDE)
        left, top = ((box[:2] + box[2:] - side) / 2).tolist()
        bounds = left, top, left + side, top + side
        return _StitchedSquare(image_id, bounds, width, min(1, width / fine_side))

    def _load_window(self, window: _Window) -> TrainingSample | None:
        """Return None for an example that was purged meanwhile."""
        if not isinstance(window, int):
            return self._load_catalog_window(window)
        if not (sighting := read_sightings(self._database, [window]).get(window)):
            return None
        return self._load_crop(sighting, read_training_crops(self._database, [window]).get(window))

    def _load_crop(self, sighting: Sighting, crop: TrainingCrop | None = None) -> TrainingSample:
        self.sources.add(AdapterSource(sighting.source))
        crop = crop or TrainingCrop(
            content=sighting.window, box=sighting.window_box, scale=sighting.window_scale
        )
        pixels, crop_box, box = (
            decode_crop(crop.content),
            np.array(crop.box),
            np.array(sighting.box),
        )
        factors = compute_box_sizes(crop_box) / np.maximum(compute_box_sizes(box), 1e-6)
        annotations = _move_annotations(
            self._annotations_by_source[sighting.source],
            box[:2] - crop_box[:2] / factors,
            factors,
            pixels.shape,
        )
        gsd = (sighting.size_metres or 0) / float(compute_box_sizes(crop_box).max())
        return TrainingSample(pixels, annotations, scale=crop.scale, gsd=gsd or None)

    def _load_catalog_window(self, window: StoredPatch | _StitchedSquare) -> TrainingSample:
        reader, image_id, bounds = self._reader, window.image_id, np.array(window.bounds)
        if isinstance(window, StoredPatch):
            content, mask = read_patch_content(reader.connection, window, is_overview=False)
            bgra, scale = decode_to_bgra(content, mask, 1), 1.0
        else:
            side, scale = compute_box_sizes(bounds)[0], window.scale
            bgra = draw_square(reader, image_id, bounds[:2], side, window.width)
        self.sources |= read_image_sources(reader.connection, image_id)
        factors = np.divide(bgra.shape[1::-1], compute_box_sizes(bounds))
        areas = []
        for area in self._areas_by_image[image_id]:
            corners = (np.reshape(area.box, (2, 2)) - bounds[:2]) * factors
            if _is_in_frame(corners, bgra.shape):
                x1, y1, x2, y2 = corners.ravel().tolist()
                areas.append(CompleteArea(area.class_id, (x1, y1, x2, y2)))
        image_gsd = reader.read_images([image_id])[image_id].summary["reading"]["gsd"]
        return TrainingSample(
            np.asarray(cv2.cvtColor(bgra, cv2.COLOR_BGRA2RGB), np.uint8),
            _move_annotations(
                self._annotations_by_image[image_id], bounds[:2], factors, bgra.shape
            ),
            areas,
            scale,
            image_gsd and float(np.mean(np.divide(image_gsd, factors))),
            None if bgra[..., 3].all() else bgra[..., 3] > 0,
        )

    def _iter_background(
        self, class_ids: Collection[int], loaded: Collection[_Window]
    ) -> Iterator[TrainingSample]:
        """Yield other patches of the reviewed collections or, with none, other classes' crops."""
        collection_ids = {source.collection_id for source in self.sources}
        limit = _BACKGROUND_PATCH_COUNT + len(loaded)
        patches = sample_patches(self._reader.connection, collection_ids, limit)
        patches = [patch for patch in patches if patch not in loaded][:_BACKGROUND_PATCH_COUNT]
        yield from map(self._load_catalog_window, patches)
        if not patches:
            by_class = self._vocabulary.prototypes_by_class
            own_ids = [p.id for id_ in class_ids for p in by_class.get(id_, [])]
            ids = sample_sighting_ids(self._database, own_ids, _BACKGROUND_CROP_COUNT)
            yield from map(self._load_crop, read_sightings(self._database, ids).values())


def _move_annotations(
    annotations: Sequence[Annotation], origin: FloatArray, factors: FloatArray, shape: Sequence[int]
) -> list[Annotation]:
    """Return those that intersect a window of `shape` at `origin`, in its pixels."""
    polygons = (np.reshape([a.polygon for a in annotations], (-1, 4, 2)) - origin) * factors
    return [
        replace(annotations[index], polygon=polygons[index])
        for index in np.flatnonzero(_is_in_frame(polygons, shape)).tolist()
    ]


def _is_in_frame(points: FloatArray, shape: Sequence[int]) -> np.ndarray:
    """Whether the envelope of each (..., n, 2) set of points intersects an image of `shape`."""
    return ((points.max(axis=-2) > 0) & (points.min(axis=-2) < shape[1::-1])).all(axis=-1)
