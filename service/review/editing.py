"""Accept, reject, relabel, correct and add objects, and undo that."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from datetime import UTC, datetime
from uuid import uuid4

import numpy as np

from hsgdet.graph_store.catalog.decisions import UNKNOWN, DecisionRules
from hsgdet.graph_store.catalog.errors import CatalogNotFoundError
from hsgdet.graph_store.catalog.images import find_sources, read_block_sources
from hsgdet.graph_store.catalog.overrides import read_model_detections
from hsgdet.graph_store.catalog.reader import CatalogReader
from hsgdet.graph_store.catalog.records import (
    IDS_PER_BLOCK,
    POLYGON_SCALE,
    StoredImage,
    get_block_ids,
    get_prediction_ids,
    reveal_scores,
)
from hsgdet.graph_store.catalog.review_writing import read_nearby_detections
from hsgdet.graph_store.catalog.reviews import Review, read_reviews, stack_detections
from hsgdet.graph_store.catalog.writing import CollectionTransaction
from hsgdet.graph_store.errors import TRANSIENT_STORE_ERRORS
from hsgdet.graph_store.vocabulary.snapshot import Vocabulary
from hsgdet.model.arrays import FloatArray
from hsgdet.model.polygons import clip_polygons, compute_polygon_areas, find_overlaps
from hsgdet.service.catalog.ground import build_unknown_detection, get_polygons
from hsgdet.service.catalog.overlaps import link_overlapping_detections
from hsgdet.service.catalog.schemas import StoredDetection
from hsgdet.service.catalog.view import Catalog, CatalogView
from hsgdet.service.detection.filtering import resolve_labels
from hsgdet.service.review.placement import SAME_OBJECT_IOU, ReviewPlacer, move_detection
from hsgdet.service.review.schemas import NewObject, ReviewRequest

_MIN_AREA_PIXELS = 1


class ReviewError(ValueError):
    """The request does not fit the image or the vocabulary."""


class ReviewEditor:
    """Edits the reviews of one image, in a transaction that holds its collection's lock."""

    def __init__(
        self,
        transaction: CollectionTransaction,
        image: StoredImage,
        vocabulary: Vocabulary,
    ) -> None:
        connection = transaction.connection
        self.image, self.rules = image, DecisionRules(vocabulary)
        self.view = CatalogView(CatalogReader(connection), vocabulary, transaction.collection_id, 0)
        self._transaction, self._connection = transaction, connection
        self._placer = ReviewPlacer(transaction, vocabulary)

    def review_detection(self, detection_id: int, request: ReviewRequest) -> StoredDetection:
        rows = self.view.reader.find_detection(detection_id)
        [shown] = self.view.resolve_classes(rows)
        class_id = self.rules.get_claimed_class_id(shown)
        # The detection's own label may be that of a class which these weights lack.
        own_name = self.view.vocabulary.classes[class_id].name
        if request.label and request.label.casefold() != own_name.casefold():
            class_id = self.find_class_id(request.label)
        polygon = self._clip_polygon(request.to_polygon())
        self.write_decisions(rows, class_id, request.accepted, polygon)
        return self._describe_detection(detection_id)

    def add_object(self, new: NewObject) -> StoredDetection:
        """An object that has a prediction or a review already, of any score, keeps that id."""
        class_id, polygon = self.find_class_id(new.label), self._clip_polygon(new.to_polygon())
        assert polygon is not None
        unknown = build_unknown_detection(self.view.vocabulary.root_id)
        drawn = np.array([move_detection(unknown, polygon, self.image)])
        if (detection_id := self._find_same_object(drawn)) is None:
            detection_id = self._insert_object(drawn[0], class_id)
        else:
            rows = self.view.reader.find_detection(detection_id)
            self.write_decisions(rows, class_id, True, polygon, is_added=True)
        return self._describe_detection(detection_id)

    def undo_review(self, detection_id: int) -> None:
        [row] = self.view.reader.find_detection(detection_id)
        reviews = read_reviews(self._connection, "block_id", [detection_id // IDS_PER_BLOCK])
        keys = [r.key for r in reviews if r.prediction_id == get_prediction_ids(row["id"])]
        self._placer.replace_reviews(read_reviews(self._connection, "key", keys), [])

    def write_decisions(
        self,
        rows: np.ndarray,
        class_id: int,
        is_accepted: bool,
        polygon: FloatArray | None = None,
        *,
        is_added: bool = False,
    ) -> None:
        """Add one decision to the review of each of the stored detections `rows`."""
        connection, block_ids = self._connection, np.unique(get_block_ids(rows["id"])).tolist()
        existing = {r.prediction_id: r for r in read_reviews(connection, "block_id", block_ids)}
        model_rows = {int(row["id"]): row for row in read_model_detections(connection, block_ids)}
        sources = read_block_sources(connection, block_ids)
        old_reviews, new_reviews = [], []
        for row, shown in zip(reveal_scores(rows), self.view.resolve_classes(rows), strict=True):
            detection_id = int(row["id"])
            if review := existing.get(int(get_prediction_ids(row["id"]))):
                old_reviews.append(review)
                review = review.with_detection_id(detection_id)
            else:
                source = sources[detection_id // IDS_PER_BLOCK]
                review = self._create_review(model_rows.get(detection_id, row), source, is_added)
            review = self._add_decision(review, shown, class_id, is_accepted)
            new_reviews.append(review if polygon is None else self._correct_box(review, polygon))
        self._placer.replace_reviews(old_reviews, new_reviews)
        self._placer.copy_to_duplicates(new_reviews, overwrite=True)

    def find_class_id(self, label: str) -> int:
        """The label "unknown" is the root class. Raises UnknownLabelError and ReviewError."""
        vocabulary = self.view.vocabulary
        resolve_labels([label], vocabulary)
        if not (node := vocabulary.find_by_name(label)):
            return vocabulary.root_id
        if not node.is_live:
            raise ReviewError(
                f"the class {node.name!r} is only suggested; "
                f"confirm it first, with POST /vocabulary/{node.id}/confirm"
            )
        return node.id

    def _create_review(self, detection: np.void, source: str, is_added: bool) -> Review:
        now = datetime.now(UTC)
        return Review(detection, uuid4().hex, self.image.id, source, None, [], is_added, None, now)

    def _add_decision(
        self, review: Review, shown: np.void, class_id: int, is_accepted: bool
    ) -> Review:
        """A new decision replaces the earlier ones that contradict it."""
        rules, accepted_id = self.rules, review.accepted_class_id
        rejected_ids: Sequence[int] = review.rejected_class_ids
        shown_id = rules.get_claimed_class_id(shown)
        if is_accepted:
            # Relabelling rejects the label that was shown, unless one class contains the other.
            if class_id == self.view.vocabulary.root_id or not rules.is_within(shown_id, class_id):
                rejected_ids = [*rejected_ids, shown_id]
            rejected_ids = [id_ for id_ in rejected_ids if not rules.is_within(class_id, id_)]
            accepted_id = class_id
        else:
            rejected_ids = [*(id_ for id_ in rejected_ids if id_ != class_id), class_id]
            if rules.accepts_class(review, class_id):
                # An object that is not of its subclass is still of the class that is shown.
                is_subclass = shown["status"] != UNKNOWN and not rules.is_within(shown_id, class_id)
                accepted_id = shown_id if is_subclass else None
        return replace(
            review,
            accepted_class_id=accepted_id,
            rejected_class_ids=list(dict.fromkeys(rejected_ids)),
            reviewed_at=datetime.now(UTC),
        )

    def _correct_box(self, review: Review, polygon: FloatArray) -> Review:
        moved, old = move_detection(review.detection, polygon, self.image), review.detection
        if review.is_added or (moved["polygon"] == old["polygon"]).all():
            return replace(review, detection=moved)
        uncorrected_polygon = review.uncorrected_polygon or old["polygon"].tolist()
        return replace(review, detection=moved, uncorrected_polygon=uncorrected_polygon)

    def _find_same_object(self, drawn: np.ndarray) -> int | None:
        reviews = read_reviews(self._connection, "image_id", [self.image.id])
        reviewed = stack_detections(reviews)
        nearby = read_nearby_detections(self._connection, self.image.id, drawn)
        is_reviewed = np.isin(get_prediction_ids(nearby["id"]), get_prediction_ids(reviewed["id"]))
        candidates = np.concatenate([reviewed, nearby[~is_reviewed]])
        pairs = find_overlaps(get_polygons(drawn), get_polygons(candidates))
        indices = pairs.second[pairs.iou > SAME_OBJECT_IOU]
        best = max(indices, key=lambda i: (i < len(reviews), candidates["score"][i]), default=None)
        return None if best is None else int(candidates["id"][best])

    def _insert_object(self, drawn: np.void, class_id: int) -> int:
        self._transaction.check_capacity(1)
        centre = (drawn["west"] + drawn["east"]) / 2, (drawn["south"] + drawn["north"]) / 2
        [source] = find_sources(self._connection, self.image.id, np.array([centre]))
        review = self._create_review(drawn, source, True)
        review = self._placer.create_standalone_block(replace(review, accepted_class_id=class_id))
        self._placer.replace_reviews([], [review])
        rows = self.view.reader.find_detection(review.detection_id)
        link_overlapping_detections(self._transaction, self.image.id, self.image, rows)
        self._placer.copy_to_duplicates([review], overwrite=True)
        return review.detection_id

    def _clip_polygon(self, polygon: FloatArray | None) -> FloatArray | None:
        if polygon is None:
            return None
        width, height = (self.image.geometry[name] for name in ("width", "height"))
        is_inside = (polygon.max(axis=0) > 0) & (polygon.min(axis=0) < (width, height))
        clipped = np.rint(clip_polygons(polygon[None], width, height) * POLYGON_SCALE)
        clipped /= POLYGON_SCALE
        if not (is_inside.all() and compute_polygon_areas(clipped)[0] >= _MIN_AREA_PIXELS):
            raise ReviewError(
                f"the outline covers less than one pixel of the image, which is {width} x {height} "
                "px; give it in the image's pixels"
            )
        return clipped[0]

    def _describe_detection(self, detection_id: int) -> StoredDetection:
        return self.view.build_detections(self.view.reader.find_detection(detection_id))[0]


def find_detection_image_id(catalog: Catalog, detection_id: int) -> int:
    with catalog.open_reader() as reader:
        [image] = reader.read_detection_images(reader.find_detection(detection_id)).values()
    return image.id


@contextmanager
def open_review_editor(
    catalog: Catalog, image_id: int, collection: str | None = None
) -> Iterator[ReviewEditor]:
    """Commits when the block exits normally. Raises CatalogNotFoundError."""
    missing = CatalogNotFoundError(
        f"there is no image {image_id}{f' in collection {collection!r}' if collection else ''}; "
        "GET /collections/{name}/images lists the images"
    )
    with catalog.open_reader() as reader:
        image = reader.read_images([image_id]).get(image_id)
    if not (image and image.collection and collection in (None, image.collection)):
        raise missing
    with catalog.open_view(image.collection) as view:  # brings the stored labels up to date
        vocabulary = view.vocabulary
    with catalog.database.begin() as connection:
        limit = catalog.settings.max_collection_detections
        transaction = CollectionTransaction(connection, image.collection, limit)
        # Another writer may have deleted the image before the lock was taken.
        locked = CatalogReader(connection).read_images([image_id]).get(image_id)
        if not (locked and locked.collection):
            raise missing
        yield ReviewEditor(transaction, locked, vocabulary)
    refresh_training_state(catalog)


def refresh_training_state(catalog: Catalog) -> None:
    """After a commit, make this process's next `/vocabulary` report the training that it needs."""
    with suppress(*TRANSIENT_STORE_ERRORS):
        catalog.vocabulary_cache.refresh()
