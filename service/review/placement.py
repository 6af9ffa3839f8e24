"""Attach reviews to predictions: of an added object, a replaced image or an overlapping image."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from hsgdet.graph_store.catalog.decisions import DecisionRules
from hsgdet.graph_store.catalog.duplicates import link_duplicates, read_duplicate_groups
from hsgdet.graph_store.catalog.images import read_block_sources, read_images, read_images_by_block
from hsgdet.graph_store.catalog.overrides import read_model_detections
from hsgdet.graph_store.catalog.records import (
    IDS_PER_BLOCK,
    POLYGON_SCALE,
    SCORE_SCALE,
    StoredImage,
    get_block_ids,
    get_prediction_ids,
)
from hsgdet.graph_store.catalog.review_writing import (
    insert_standalone_block,
    read_image_detections,
    replace_reviews,
)
from hsgdet.graph_store.catalog.reviews import Review, read_reviews, stack_detections
from hsgdet.graph_store.catalog.writing import CollectionTransaction
from hsgdet.graph_store.vocabulary.snapshot import Vocabulary
from hsgdet.model.arrays import FloatArray
from hsgdet.model.embeddings import APPEARANCE_WIDTH
from hsgdet.model.polygons import clip_polygons, find_overlaps
from hsgdet.service.catalog.ground import (
    decode_geometry,
    get_polygons,
    select_best_labels,
    set_ground_columns,
)
from hsgdet.service.catalog.overlaps import pair_greedily
from hsgdet.service.options import DEFAULT_MIN_SCORE

SAME_OBJECT_IOU = 0.5
_DECIDED_LABEL_IOU = 0.3
"""Replaces `SAME_OBJECT_IOU` for a detection whose label the review accepts or rejects."""


def move_detection(detection: np.void, polygon: FloatArray, image: StoredImage) -> np.void:
    """Return a copy of `detection` at `polygon`, in the pixels of `image`."""
    moved = np.array([detection])
    moved["polygon"] = np.rint(polygon * POLYGON_SCALE)
    moved["length_m"] = np.nan
    set_ground_columns(moved, decode_geometry(image.geometry))
    return moved[0]


class ReviewPlacer:
    """Writes to one collection, whose lock `transaction` holds."""

    def __init__(self, transaction: CollectionTransaction, vocabulary: Vocabulary) -> None:
        self._connection, self._collection_id = transaction.connection, transaction.collection_id
        self._vocabulary, self._rules = vocabulary, DecisionRules(vocabulary)

    def replace_reviews(self, old: Sequence[Review], new: Sequence[Review]) -> None:
        if old or new:
            replace_reviews(self._connection, self._collection_id, old, new, self._vocabulary)

    def create_standalone_block(self, review: Review) -> Review:
        return insert_standalone_block(
            self._connection, self._collection_id, review, APPEARANCE_WIDTH
        )

    def adopt_reviews(self, image_id: int, orphans: Sequence[Review]) -> list[Review]:
        """Attach the reviews of a replaced image to the image that replaced it, and return them."""
        [image] = read_images(self._connection, [image_id]).values()
        existing = read_reviews(self._connection, "image_id", [image_id])
        # Rows that were stored while the old image still counted have copies of its reviews.
        copies = {review.key: review for review in existing}
        orphans = [
            replace(
                review,
                image_id=image_id,
                detection=move_detection(
                    review.detection, review.detection["polygon"] / POLYGON_SCALE, image
                ),
            )
            for review in {review.key: review for review in orphans}.values()
        ]
        copied = [
            r.with_detection_id(copies[r.key].detection_id) for r in orphans if r.key in copies
        ]
        remaining = [review for review in orphans if review.key not in copies]
        matched: dict[int, Review] = {}
        if remaining:
            candidates = read_image_detections(self._connection, image_id)
            matched = self._match_predictions(remaining, candidates, existing)
        standalone = [
            self.create_standalone_block(review)
            for index, review in enumerate(remaining)
            if index not in matched
        ]
        adopted = [*copied, *matched.values(), *standalone]
        self.replace_reviews([copies[review.key] for review in copied], adopted)
        return adopted

    def attach_standalone_reviews(
        self, standalone: Sequence[Review], new_rows: np.ndarray
    ) -> list[Review]:
        """Move reviews from standalone blocks to matching `new_rows`, and return those moved."""
        matched = self._match_predictions(standalone, new_rows, [])
        self.replace_reviews([standalone[index] for index in matched], list(matched.values()))
        return list(matched.values())

    def link_to_copies(self, moved: Sequence[Review]) -> list[int]:
        """Link moved reviews to their copies in other images, however the new boxes differ.

        Returns the ids of the predictions that became duplicates.
        """
        moved_ids = [review.prediction_id for review in moved]
        related = read_reviews(self._connection, "key", [review.key for review in moved])
        groups = read_duplicate_groups(self._connection, [r.prediction_id for r in related])
        originals_by_key = {
            review.key: groups.get(review.prediction_id, [review.prediction_id])[0]
            for review in related
            if review.image_id != moved[0].image_id
        }
        links = {
            id_: originals_by_key[review.key]
            for id_, review in zip(moved_ids, moved, strict=True)
            if review.key in originals_by_key and id_ not in groups
        }
        link_duplicates(self._connection, links)
        return list(links)

    def copy_to_duplicates(self, originals: Iterable[Review], *, overwrite: bool) -> None:
        """Give each object's predictions in overlapping images the same decision."""
        connection = self._connection
        reviews_by_prediction = {review.prediction_id: review for review in originals}
        originals_by_member = {
            member_id: reviews_by_prediction[prediction_id]
            for prediction_id, group in read_duplicate_groups(
                connection, list(reviews_by_prediction)
            ).items()
            for member_id in group
            if member_id not in reviews_by_prediction
        }
        if not originals_by_member:
            return
        block_ids = list({id_ // IDS_PER_BLOCK for id_ in originals_by_member})
        existing = {
            review.prediction_id: review
            for review in read_reviews(connection, "block_id", block_ids)
            if review.prediction_id in originals_by_member
        }
        rows = select_best_labels(read_model_detections(connection, block_ids))
        members = dict(zip(get_prediction_ids(rows["id"]).tolist(), rows, strict=True))
        members = {id_: review.detection for id_, review in existing.items()} | members
        images = read_images_by_block(
            connection, [*block_ids, *{id_ // IDS_PER_BLOCK for id_ in reviews_by_prediction}]
        )
        sources = read_block_sources(connection, block_ids)
        copies = [
            _copy_review(original, members[id_], images, sources[id_ // IDS_PER_BLOCK])
            for id_, original in originals_by_member.items()
            if id_ in members and (overwrite or id_ not in existing)
        ]
        self.replace_reviews(list(existing.values()) if overwrite else [], copies)

    def _match_predictions(
        self, reviews: Sequence[Review], candidates: np.ndarray, existing: Sequence[Review]
    ) -> dict[int, Review]:
        """Return, by index, those of `reviews` that match a candidate, with its id."""
        reviewed_ids = [review.prediction_id for review in existing]
        candidates = candidates[~np.isin(get_prediction_ids(candidates["id"]), reviewed_ids)]
        located, review_indices = _stack_locations(reviews)
        pairs = find_overlaps(get_polygons(located), get_polygons(candidates), _DECIDED_LABEL_IOU)
        first, rows, rules = review_indices[pairs.first], candidates[pairs.second], self._rules
        is_decided = np.array(
            [
                _is_decided(rules, reviews[index], row)
                for index, row in zip(first, rows, strict=True)
            ],
            bool,
        )
        is_match = pairs.iou > np.where(is_decided, _DECIDED_LABEL_IOU, SAME_OBJECT_IOU)
        is_returned = rows["score"] >= DEFAULT_MIN_SCORE * SCORE_SCALE
        priorities = (pairs.iou + is_decided / 4 + is_returned / 2)[is_match]
        first, rows = first[is_match], rows[is_match]
        prediction_ids, order = get_prediction_ids(rows["id"]), priorities.argsort()
        keys = zip(first[order].tolist(), prediction_ids[order].tolist(), strict=True)
        best_ids = dict(zip(keys, rows["id"][order].tolist(), strict=True))
        return {
            index: reviews[index].with_detection_id(best_ids[index, prediction_id])
            for index, prediction_id in pair_greedily(first, prediction_ids, priorities)
        }


def _is_decided(rules: DecisionRules, review: Review, detection: np.void) -> bool:
    """Whether the review names the detection's own class."""
    claimed_id = rules.get_lineage(rules.get_claimed_class_id(detection))[0]
    named_ids = filter(None, (review.accepted_class_id, *review.rejected_class_ids))
    return any(rules.get_lineage(id_)[0] == claimed_id for id_ in named_ids)


def _stack_locations(reviews: Sequence[Review]) -> tuple[np.ndarray, np.ndarray]:
    """Return rows at the reviewed and the uncorrected polygons, and each row's review index."""
    corrected = [index for index, review in enumerate(reviews) if review.uncorrected_polygon]
    indices = np.array([*range(len(reviews)), *corrected], int)
    rows = stack_detections(reviews)[indices]
    for row, index in zip(rows[len(reviews) :], corrected, strict=True):
        row["polygon"] = reviews[index].uncorrected_polygon
    return rows, indices


def _copy_review(
    original: Review, member: np.void, images_by_block: Mapping[int, StoredImage], source: str
) -> Review:
    """`member` keeps its own polygon, unless the user drew that of `original`."""
    source_image, image = (
        images_by_block[int(get_block_ids(row["id"]))] for row in (original.detection, member)
    )
    uncorrected_polygon = None
    if original.uncorrected_polygon or original.is_added:
        polygon = original.detection["polygon"] / POLYGON_SCALE
        lon_lat = decode_geometry(source_image.geometry).to_lon_lat(polygon)
        geometry = decode_geometry(image.geometry)
        assert lon_lat is not None
        assert geometry.georeference
        polygons = geometry.georeference.lon_lat_to_pixels(lon_lat)[None]
        uncorrected_polygon = member["polygon"].tolist() if original.uncorrected_polygon else None
        [polygon] = clip_polygons(polygons, geometry.width, geometry.height)
        member = move_detection(member, polygon, image)
    return replace(
        original,
        detection=member,
        image_id=image.id,
        source=source,
        uncorrected_polygon=uncorrected_polygon,
    )
