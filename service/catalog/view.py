"""One snapshot of the catalog, seen through one vocabulary version."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import cached_property
from itertools import chain
from threading import Semaphore
from typing import Any

import numpy as np
import shapely

from hsgdet.graph_store.catalog.geometry import Envelope, wrap_longitudes
from hsgdet.graph_store.catalog.reader import CatalogReader, open_catalog_reader
from hsgdet.graph_store.catalog.records import (
    SCORE_SCALE,
    get_block_ids,
    get_prediction_ids,
    reveal_scores,
    rows_to_detections,
)
from hsgdet.graph_store.catalog.reviews import Review, read_reviews
from hsgdet.graph_store.catalog.selection import LabelClause, Selection
from hsgdet.graph_store.database import Database
from hsgdet.graph_store.errors import TRANSIENT_STORE_ERRORS
from hsgdet.graph_store.vocabulary.snapshot import Vocabulary
from hsgdet.model.artifact import ModelFiles
from hsgdet.service.catalog.filters import (
    ImageFilters,
    ObjectFilters,
    parse_bbox,
    parse_interval,
    parse_polygon,
)
from hsgdet.service.catalog.ground import (
    compute_footprints,
    decode_geometry,
    decode_labels,
    group_by_image,
)
from hsgdet.service.catalog.relabelling import Relabeller
from hsgdet.service.catalog.schemas import ReviewSummary, StoredDetection
from hsgdet.service.detection.filtering import resolve_labels
from hsgdet.service.detection.georeferencing import georeference_detections
from hsgdet.service.detection.labelling import (
    DISCOVERED,
    KNOWN,
    STATUSES,
    UNKNOWN,
    build_detections,
)
from hsgdet.service.options import FilterOptions
from hsgdet.service.settings import Settings
from hsgdet.service.vocabulary_cache import VocabularyCache

MAX_INLINE_RELABEL_COUNT = 20_000
"""A query relabels up to this many stale predictions itself, which takes under a second."""
_MAX_OPEN_VIEWS = 8


@dataclass(frozen=True)
class CatalogView:
    """Stored class ids are resolved on reading, so that renames, merges and rejections apply at
    once, and also to the detections of earlier weights, which are never relabelled."""

    reader: CatalogReader
    vocabulary: Vocabulary
    collection_id: int | None
    relabelling_pending: int

    @property
    def reply_fields(self) -> dict[str, Any]:
        return {
            "vocabulary_version": self.vocabulary.version,
            "relabelling_pending": self.relabelling_pending,
        }

    def build_selection(self, filters: ObjectFilters) -> Selection:
        """Raises UnknownLabelError."""
        selection = Selection(
            self.collection_id,
            label_clauses=self._build_label_clauses(filters),
            min_score=math.ceil(round(filters.min_score * SCORE_SCALE, 6)),
            min_length_m=filters.min_length_m,
            max_length_m=filters.max_length_m,
            bbox=parse_bbox(filters.bbox) if filters.bbox else None,
            area=parse_polygon(filters.polygon) if filters.polygon else None,
        )
        if isinstance(filters, ImageFilters):
            start, end = parse_interval(filters.datetime or "../..")
            selection = replace(selection, image_id=filters.image_id, start=start, end=end)
        if selection.bbox:
            selection = replace(
                selection, excluded_ids=self._find_misses(selection, selection.bbox)
            )
        return selection

    def read_page(
        self, selection: Selection, after_id: int | None, limit: int
    ) -> tuple[list[StoredDetection], int | None]:
        """Return up to `limit` detections by id, and the cursor of the next page, if any."""
        parts, count = [rows_to_detections([])], 0
        for rows in self.reader.iter_detections(selection, -1 if after_id is None else after_id):
            parts.append(rows)
            if (count := count + len(rows)) > limit:
                break
        page = self.build_detections(np.concatenate(parts)[:limit])
        return page, page[-1].id if count > limit else None

    def build_detections(self, rows: np.ndarray) -> list[StoredDetection]:
        """Convert stored detections, in their order, to what `/detect` would return."""
        labels = decode_labels(self.resolve_classes(reveal_scores(rows)))
        detections = build_detections(labels, self.vocabulary)
        results: list[Any] = [None] * len(rows)
        for image, indices in group_by_image(rows, self.reader.read_detection_images(rows)):
            fields = {
                "image_id": image.id,
                "collection": image.collection,
                "datetime": format_time(image.acquired_at),
                "model": image.model,
            }
            located = georeference_detections(
                [detections[index] for index in indices], decode_geometry(image.geometry)
            )
            for index, id_, found in zip(
                indices, rows["id"][indices].tolist(), located, strict=True
            ):
                results[index] = StoredDetection.model_validate(vars(found) | fields | {"id": id_})
        if reviews := self.read_reviews(rows):
            for result, id_ in zip(results, get_prediction_ids(rows["id"]).tolist(), strict=True):
                result.review = self._summarize_review(reviews[id_]) if id_ in reviews else None
        return results

    def read_reviews(self, rows: np.ndarray) -> dict[int, Review]:
        """Return the reviews in the blocks of `rows`, by prediction id."""
        block_ids = np.unique(get_block_ids(rows["id"])).tolist()
        reviews = read_reviews(self.reader.connection, "block_id", block_ids)
        return {review.prediction_id: review for review in reviews}

    def get_reviewed_label(self, class_id: int) -> str:
        """The name of a class that a review refers to. The root class is "unknown"."""
        vocabulary = self.vocabulary
        if class_id == vocabulary.root_id or class_id not in vocabulary.classes:
            return "unknown"
        return vocabulary.resolve_merges(class_id).name

    def resolve_classes(self, rows: np.ndarray) -> np.ndarray:
        """Return a copy of `rows` with each status, class and subclass resolved."""
        resolved = rows.copy()
        for status, class_id in set(rows[["status", "class_id"]].tolist()):
            is_selected = (rows["status"] == status) & (rows["class_id"] == class_id)
            resolved["status"][is_selected], resolved["class_id"][is_selected] = self.resolve_class(
                status, class_id
            )
        for subclass_id in set(rows["subclass_id"].tolist()) - {0}:
            live_id = self._live_ids.get(subclass_id, 0)
            resolved["subclass_id"][rows["subclass_id"] == subclass_id] = live_id
        return resolved

    def resolve_class(self, status: int, class_id: int) -> tuple[int, int]:
        """Follow merges. The detection of an added class that is no longer live is unknown."""
        vocabulary = self.vocabulary
        if class_id in vocabulary.classes:
            node = vocabulary.resolve_merges(class_id)
            if node.is_live or status != DISCOVERED:
                return status, node.id
        return UNKNOWN, vocabulary.root_id

    def _summarize_review(self, review: Review) -> ReviewSummary:
        return ReviewSummary(
            label=self.get_reviewed_label(
                review.accepted_class_id or review.rejected_class_ids[-1]
            ),
            accepted=review.accepted_class_id is not None,
            rejected_labels=list(map(self.get_reviewed_label, review.rejected_class_ids)),
            box_corrected=review.uncorrected_polygon is not None,
            added=review.is_added,
            reviewed_at=format_time(review.reviewed_at),
        )

    @cached_property
    def _live_ids(self) -> dict[int, int]:
        """For each class that is live or merged into a live one, the id of that class."""
        resolved = {id_: self.vocabulary.resolve_merges(id_) for id_ in self.vocabulary.classes}
        return {id_: node.id for id_, node in resolved.items() if node.is_live}

    def _build_label_clauses(self, filters: FilterOptions) -> list[LabelClause] | None:
        if not (filters.label or filters.status):
            return None
        vocabulary, live_ids = self.vocabulary, self._live_ids.keys()
        # Detections of earlier weights may have a trained class that these weights lack.
        retired = {c.name.casefold(): c.name for c in vocabulary.seed_classes.values()}
        retired = {key: name for key, name in retired.items() if not vocabulary.find_by_name(key)}
        names, selects_unknown = resolve_labels(
            (label for label in filters.label if label.casefold() not in retired), vocabulary
        )
        names |= {retired[key] for key in map(str.casefold, filters.label) if key in retired}
        ids = {
            id_
            for id_ in vocabulary.classes
            if not filters.label
            or not names.isdisjoint(vocabulary.get_path(vocabulary.resolve_merges(id_).id))
        }
        clauses_by_status = {
            KNOWN: [LabelClause(KNOWN, ids=ids), LabelClause(KNOWN, "subclass_id", ids & live_ids)],
            DISCOVERED: [LabelClause(DISCOVERED, ids=ids & live_ids)],
            UNKNOWN: [
                LabelClause(UNKNOWN, is_negated=True),
                LabelClause(DISCOVERED, ids=set(live_ids), is_negated=True),
            ]
            if selects_unknown or not filters.label
            else [],
        }
        statuses = map(STATUSES.index, set(filters.status or STATUSES))
        return list(chain.from_iterable(clauses_by_status[status] for status in statuses))

    def _find_misses(self, selection: Selection, bbox: Envelope) -> list[int]:
        """Ids whose envelope meets `bbox` and whose footprint does not: only at its corners."""
        rows = self.reader.read_at_corners(selection)
        footprints = compute_footprints(rows, self.reader.read_detection_images(rows))
        corners_lon = footprints[..., 0]
        first = wrap_longitudes(corners_lon[:, :1], (bbox.west + bbox.east) / 2)
        footprints[..., 0] = wrap_longitudes(corners_lon, first)
        box = shapely.MultiPoint([bbox[:2], bbox[2:]]).envelope
        return rows["id"][~shapely.intersects(box, shapely.polygons(footprints))].tolist()


@dataclass(frozen=True)
class Catalog:
    database: Database
    vocabulary_cache: VocabularyCache
    files: ModelFiles
    settings: Settings
    # Long queries must leave connections for writes and for the vocabulary's polling.
    _view_slots: Semaphore = field(default_factory=lambda: Semaphore(_MAX_OPEN_VIEWS), init=False)

    def find_collection_id(self, name: str) -> int:
        with open_catalog_reader(self.database) as reader:
            return reader.find_collection(name).id

    @contextmanager
    def open_reader(self) -> Iterator[CatalogReader]:
        """Open a snapshot for a query that needs no labels."""
        with self._view_slots, open_catalog_reader(self.database) as reader:
            yield reader

    @contextmanager
    def open_view(self, collection: str | None = None) -> Iterator[CatalogView]:
        """Open a view of one collection or of all. Raises CatalogNotFoundError."""
        collection_id = None if collection is None else self.find_collection_id(collection)
        vocabulary = self.vocabulary_cache.refresh()
        relabeller = Relabeller(self.database, vocabulary, self.files, self.settings, collection_id)
        if 0 < (pending := relabeller.count_pending()) <= MAX_INLINE_RELABEL_COUNT:
            # With a full disk or a read-only standby, the stored labels are still served.
            with suppress(*TRANSIENT_STORE_ERRORS):
                relabeller.relabel_all()
            pending = relabeller.count_pending()
        with self.open_reader() as reader:
            yield CatalogView(reader, vocabulary, collection_id, pending)


def format_time(time: datetime | None) -> str | None:
    return time.isoformat().replace("+00:00", "Z") if time else None
