"""Collect a collection's accepted objects and labelled areas as training samples."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import PureWindowsPath
from typing import NamedTuple

import numpy as np
import shapely

from hsgdet.graph_store.catalog.labelled_areas import LabelledArea, read_labelled_areas
from hsgdet.graph_store.catalog.records import POLYGON_SCALE, StoredImage
from hsgdet.graph_store.catalog.reviews import Review, read_reviews
from hsgdet.graph_store.catalog.selection import Selection
from hsgdet.model.arrays import FloatArray
from hsgdet.model.polygons import clip_polygons, compute_polygon_areas
from hsgdet.service.catalog.ground import decode_geometry
from hsgdet.service.catalog.view import CatalogView
from hsgdet.service.map.patches import encode_jpeg
from hsgdet.service.map.rendering import draw_square

CHIP_SIDE = 768
MAX_CHIP_COUNT = 10_000
_CONTEXT_RATIO = 1.25
_Box = tuple[int, int, int, int]


class DatasetError(ValueError):
    """The collection cannot be exported as requested."""


class SampleObject(NamedTuple):
    class_id: int
    polygon: FloatArray
    is_oriented: bool
    """False for a box that a user drew upright, which says nothing about orientation."""


class Sample(NamedTuple):
    filename: str
    size: tuple[int, int]
    objects: list[SampleObject]
    complete_class_ids: set[int]
    """The classes of which every object in the sample is labelled."""
    jpeg: bytes | None


@dataclass(frozen=True)
class _ReviewedImage:
    image: StoredImage
    objects: list[SampleObject]
    areas: list[LabelledArea]

    @property
    def size(self) -> tuple[int, int]:
        return self.image.geometry["width"], self.image.geometry["height"]

    def build_sample(
        self, filename: str, box: _Box, size: tuple[int, int], jpeg: bytes | None
    ) -> Sample:
        """Return the labels of the window `box`, resampled to `size`."""
        window, scale = shapely.box(*box), np.divide(size, np.subtract(box[2:], box[:2]))
        polygons = np.reshape([found.polygon for found in self.objects], (-1, 4, 2))
        indices = np.flatnonzero(shapely.intersects(window, shapely.polygons(polygons)))
        clipped = clip_polygons((polygons[indices] - box[:2]) * scale, *size)
        objects = [
            self.objects[index]._replace(polygon=polygon)
            for index, polygon, area in zip(
                indices, clipped, compute_polygon_areas(clipped), strict=True
            )
            if area >= 1
        ]
        boxes_by_class = defaultdict(list)
        for area in self.areas:
            boxes_by_class[area.class_id].append(shapely.box(*area.box))
        complete_ids = {
            id_ for id_, boxes in boxes_by_class.items() if shapely.union_all(boxes).covers(window)
        }
        return Sample(filename, size, objects, complete_ids, jpeg)


class ReviewedCollection:
    """Raises DatasetError if the view's collection has nothing to export."""

    def __init__(self, view: CatalogView) -> None:
        assert view.collection_id
        self._view, reader = view, view.reader
        image_ids = [image.id for image in reader.read_coverage(Selection(view.collection_id))]
        areas_by_image, self._reviews_by_image = defaultdict(list), defaultdict[int, list](list)
        for area in read_labelled_areas(reader.connection, view.collection_id):
            if class_id := self._resolve_class_id(area.class_id):
                areas_by_image[area.image_id].append(area._replace(class_id=class_id))
        for review in read_reviews(reader.connection, "image_id", image_ids):
            if self._resolve_class_id(review.accepted_class_id):
                self._reviews_by_image[review.image_id].append(review)
        self._stored = reader.read_images([*{*areas_by_image, *self._reviews_by_image}])
        self._images = [
            _ReviewedImage(
                image, self._list_objects(image, id_ in areas_by_image), areas_by_image.get(id_, [])
            )
            for id_, image in sorted(self._stored.items())
        ]
        if not self._images:
            raise DatasetError("the collection has no accepted object and no labelled area")
        ids = {found.class_id for image in self._images for found in image.objects}
        ids |= {area.class_id for image in self._images for area in image.areas}
        self.names_by_class = {id_: view.vocabulary.classes[id_].name for id_ in sorted(ids)}

    def iter_whole_images(self) -> Iterator[Sample]:
        """Yield labels for the user's own files, under the names with which they were sent."""
        image_ids_by_stem: dict[str, int] = {}
        for reviewed in self._images:
            image = reviewed.image
            path = PureWindowsPath(image.summary["filename"] or "")
            if not path.suffix or self._view.reader.count_sources(image.id) != 1:
                raise DatasetError(
                    f"image {image.id} is a mosaic, or was sent with no file name and extension, "
                    "so labels cannot refer to its file; use images=kept"
                )
            if (other_id := image_ids_by_stem.setdefault(path.stem.lower(), image.id)) != image.id:
                raise DatasetError(
                    f"images {other_id} and {image.id} are both named {path.stem!r}; "
                    "use images=kept"
                )
            yield reviewed.build_sample(path.name, (0, 0, *reviewed.size), reviewed.size, None)

    def iter_chips(self) -> Iterator[Sample]:
        """Yield chips of the kept imagery, at the resolution at which it was searched."""
        windows = [(reviewed, _plan_windows(reviewed)) for reviewed in self._images]
        _check_chip_count(sum(len(boxes) for _, boxes in windows))
        for reviewed, boxes in windows:
            chips = (self._render_chip(reviewed, box) for box in boxes)
            is_empty = True
            for chip in filter(None, chips):
                is_empty = False
                yield chip
            if is_empty:
                raise _build_missing_imagery_error(reviewed.image)

    def _render_chip(self, reviewed: _ReviewedImage, box: _Box) -> Sample | None:
        """Return None for a window that has neither imagery nor objects."""
        image, (x1, y1, x2, y2) = reviewed.image, box
        side = max(x2 - x1, y2 - y1)
        canvas_side = min(math.ceil(side * _get_scale(image)), CHIP_SIDE)
        width, height = (max(round(n * canvas_side / side), 1) for n in (x2 - x1, y2 - y1))
        canvas = draw_square(self._view.reader, image.id, np.array([x1, y1]), side, canvas_side)
        canvas = canvas[:height, :width]
        filename = f"{image.id}_{x1}_{y1}_{x2}_{y2}.jpg"
        sample = reviewed.build_sample(filename, box, (width, height), encode_jpeg(canvas[..., :3]))
        for found in sample.objects:
            left, top = np.floor(found.polygon.min(axis=0)).astype(int)
            right, bottom = np.ceil(found.polygon.max(axis=0)).astype(int)
            if not canvas[top:bottom, left:right, 3].any():
                raise _build_missing_imagery_error(image)
        return sample if canvas[..., 3].any() else None

    def _resolve_class_id(self, class_id: int | None) -> int | None:
        """Follow merges. Returns None for the root class, and for an added class that is gone."""
        vocabulary = self._view.vocabulary
        if class_id is None or class_id not in vocabulary.classes or class_id == vocabulary.root_id:
            return None
        node = vocabulary.resolve_merges(class_id)
        return node.id if node.is_live or node.origin == "seed" else None

    def _list_objects(self, image: StoredImage, has_areas: bool) -> list[SampleObject]:
        """A labelled area also needs the objects that only an overlapping image has a review of."""
        own_reviews = self._reviews_by_image.get(image.id, [])
        objects = {review.key: self._to_object(review) for review in own_reviews}
        target = decode_geometry(image.geometry)
        if not (has_areas and target.is_georeferenced and target.georeference):
            return list(objects.values())
        outline = shapely.box(0, 0, target.width, target.height)
        for other_id, reviews in self._reviews_by_image.items():
            if (other := self._stored[other_id]).acquired_on != image.acquired_on:
                continue
            others = {r.key: self._to_object(r) for r in reviews if r.key not in objects}
            polygons = np.reshape([found.polygon for found in others.values()], (-1, 4, 2))
            if (
                others
                and (lon_lat := decode_geometry(other.geometry).to_lon_lat(polygons)) is not None
            ):
                moved = target.georeference.lon_lat_to_pixels(lon_lat)
                for (key, found), polygon in zip(others.items(), moved, strict=True):
                    if np.isfinite(polygon).all() and outline.intersects(shapely.Polygon(polygon)):
                        objects[key] = found._replace(polygon=polygon)
        return list(objects.values())

    def _to_object(self, review: Review) -> SampleObject:
        polygon = review.detection["polygon"] / POLYGON_SCALE
        is_upright = all(len(set(values)) == 2 for values in polygon.T.tolist())
        is_drawn = review.is_added or review.uncorrected_polygon is not None
        class_id = self._resolve_class_id(review.accepted_class_id)
        assert class_id
        return SampleObject(class_id, polygon, not (is_drawn and is_upright))


def _plan_windows(reviewed: _ReviewedImage) -> list[_Box]:
    """Tile each labelled area, then add a window around each object that none contains."""
    side = math.floor(CHIP_SIDE / _get_scale(reviewed.image))
    windows: dict[_Box, None] = {}
    for x1, y1, x2, y2 in (area.box for area in reviewed.areas):
        _check_chip_count(math.ceil((x2 - x1) / side) * math.ceil((y2 - y1) / side))
        for top, bottom in _split_interval(y1, y2, side):
            windows |= {(a, top, b, bottom): None for a, b in _split_interval(x1, x2, side)}
    polygons = np.reshape([found.polygon for found in reviewed.objects], (-1, 4, 2))
    starts, ends = (
        corners.clip(0, reviewed.size) for corners in (polygons.min(axis=1), polygons.max(axis=1))
    )

    def mark_contained(box: Sequence[int]) -> np.ndarray:
        return ((starts >= box[:2]) & (ends <= box[2:])).all(axis=1)

    is_contained = np.zeros(len(polygons), bool)
    for box in windows:
        is_contained |= mark_contained(box)
    for index, (start, end) in enumerate(zip(starts, ends, strict=True)):
        if not is_contained[index]:
            extent = max(side, math.ceil((end - start).max() * _CONTEXT_RATIO))
            size = np.minimum(extent, reviewed.size)
            origin = np.rint((start + end - size) / 2).clip(0, reviewed.size - size).astype(int)
            x1, y1, x2, y2 = map(int, np.append(origin, origin + size))
            windows[x1, y1, x2, y2] = None
            is_contained |= mark_contained((x1, y1, x2, y2))
    return list(windows)


def _split_interval(start: int, end: int, max_length: int) -> list[tuple[int, int]]:
    edges = np.linspace(start, end, math.ceil((end - start) / max_length) + 1)
    return list(pairwise(np.rint(edges).astype(int).tolist()))


def _get_scale(image: StoredImage) -> float:
    return max(image.summary["reading"]["scale"])


def _check_chip_count(chip_count: int) -> None:
    if chip_count > MAX_CHIP_COUNT:
        raise DatasetError(
            f"the dataset would have at least {chip_count:,} chips, over the limit of "
            f"{MAX_CHIP_COUNT:,}; use images=own"
        )


def _build_missing_imagery_error(image: StoredImage) -> DatasetError:
    return DatasetError(
        f"the collection keeps no imagery under the labels of image {image.id}; send it again "
        "with keep_imagery=true, or use images=own"
    )
