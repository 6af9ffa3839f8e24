"""Read the catalog from one snapshot."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from datetime import date, datetime
from typing import NamedTuple

import numpy as np
import shapely
from sqlalchemy import ColumnElement, Connection, Select, exists, func, select

from hsgdet.graph_store.catalog.blocks import iter_batches, read_detections, read_predictions
from hsgdet.graph_store.catalog.collections import StoredCollection, read_collections
from hsgdet.graph_store.catalog.errors import CatalogNotFoundError
from hsgdet.graph_store.catalog.geometry import Envelope, merge_envelopes, wrap_longitudes
from hsgdet.graph_store.catalog.images import read_images, read_images_by_block
from hsgdet.graph_store.catalog.records import (
    DETECTION_COLUMNS,
    HIDDEN_SCORE_OFFSET,
    IDS_PER_BLOCK,
    SCORE_BUCKET_WIDTH,
    STANDALONE_SLICE_ROW,
    IdArray,
    StoredImage,
    get_block_ids,
    get_prediction_indices,
    rows_to_detections,
)
from hsgdet.graph_store.catalog.selection import Selection
from hsgdet.graph_store.catalog.spatial import (
    build_block_condition,
    build_corner_condition,
    build_envelope_aggregates,
    build_intersects_condition,
)
from hsgdet.graph_store.catalog.tables import (
    ENVELOPE_COLUMNS,
    blocks,
    collections,
    counts,
    detections,
    images,
    reviews,
    sources,
)
from hsgdet.graph_store.database import Database
from hsgdet.graph_store.vectors import Vector

_FIRST_BLOCKS_PER_READ, _MAX_BLOCKS_PER_READ = 16, 256


class ImageCoverage(NamedTuple):
    id: int
    acquired_on: date | None
    searched_area_m2: float | None
    west: float | None
    """None without a georeference."""
    south: float | None


class CollectionExtent(NamedTuple):
    envelope: Envelope | None
    first_time: datetime | None
    last_time: datetime | None
    image_count: int


class CatalogReader:
    def __init__(self, connection: Connection) -> None:
        self.connection = connection

    def read_collections(self) -> list[StoredCollection]:
        return read_collections(self.connection)

    def find_collection(self, name: str) -> StoredCollection:
        if not (
            row := self.connection.execute(
                select(*collections.c[StoredCollection._fields]).filter_by(name=name)
            ).first()
        ):
            raise CatalogNotFoundError(
                f"there is no collection {name!r}; GET /collections lists them"
            )
        return StoredCollection(*row)

    def read_images(self, image_ids: Sequence[int]) -> dict[int, StoredImage]:
        return read_images(self.connection, image_ids)

    def read_filenames(self, image_ids: Sequence[int]) -> dict[int, str | None]:
        query = select(images.c.id, images.c.summary)
        return {
            image_id: summary["filename"]
            for batch in iter_batches(image_ids)
            for image_id, summary in self.connection.execute(query.where(images.c.id.in_(batch)))
        }

    def count_sources(self, image_id: int) -> int:
        """Count the image's files: more than one in a mosaic."""
        return (
            self.connection.scalar(select(func.count()).where(sources.c.image_id == image_id)) or 0
        )

    def read_detection_images(self, rows: np.ndarray) -> dict[int, StoredImage]:
        """Return the image of each block of the detections `rows`."""
        return read_images_by_block(self.connection, np.unique(get_block_ids(rows["id"])).tolist())

    def read_block_sizes(self, collection_id: int, fingerprint: str) -> dict[int, int]:
        """Return the prediction count of each of the collection's blocks from one model."""
        query = self.select_blocks(Selection(collection_id), blocks.c.id, blocks.c.prediction_count)
        query = query.where(blocks.c.slice_row != STANDALONE_SLICE_ROW)
        rows = self.connection.execute(query.where(images.c.fingerprint == fingerprint))
        return {row.id: row.prediction_count for row in rows}

    def iter_block_embeddings(self, block_ids: Sequence[int]) -> Iterator[tuple[int, Vector]]:
        """Yield each block's id and float16 appearance embeddings."""
        for batch in iter_batches(block_ids, _MAX_BLOCKS_PER_READ):
            for block_id, predictions in read_predictions(self.connection, batch).items():
                yield block_id, predictions.appearance_embeddings

    def read_embeddings(self, detection_ids: IdArray) -> Vector:
        """Return the float16 appearance embeddings of one or more stored detections."""
        order = np.argsort(detection_ids)
        block_ids, starts = np.unique(get_block_ids(detection_ids[order]), return_index=True)
        indices = np.split(get_prediction_indices(detection_ids[order]), starts[1:])
        indices_by_block = dict(zip(block_ids.tolist(), indices, strict=True))
        parts = {
            block_id: embeddings[indices_by_block[block_id]]
            for block_id, embeddings in self.iter_block_embeddings(list(indices_by_block))
        }
        return np.concatenate([parts[block_id] for block_id in indices_by_block])[order.argsort()]

    def find_detection(
        self, detection_id: int, collection_id: int | None = None, *, with_hidden: bool = True
    ) -> np.ndarray:
        """Return an array of that one detection, even if it is a duplicate."""
        selection = Selection(collection_id, min_score=-HIDDEN_SCORE_OFFSET if with_hidden else 0)
        rows = self.read_by_ids([detection_id], selection, with_duplicates=True)
        if not len(rows):
            raise CatalogNotFoundError(f"there is no detection {detection_id}")
        return rows

    def read_reviewed(self, collection_id: int, after_id: int, limit: int) -> np.ndarray:
        """Return the reviewed detections by id, including hidden ones but no duplicates."""
        query = select(*DETECTION_COLUMNS).join_from(
            reviews, detections, detections.c.id == reviews.c.id
        )
        query = query.join(images, images.c.id == reviews.c.image_id).where(
            images.c.collection_id == collection_id,
            reviews.c.id > after_id,
            ~detections.c.is_duplicate,
        )
        return rows_to_detections(
            self.connection.execute(query.order_by(reviews.c.id).limit(limit)).all()
        )

    def read_by_ids(
        self, ids: Sequence[int], selection: Selection, *, with_duplicates: bool = False
    ) -> np.ndarray:
        """Return those of `ids` that are in `selection`, in no particular order."""
        query = select(*DETECTION_COLUMNS).join(blocks, blocks.c.id == detections.c.block_id)
        query = query.join(images, images.c.id == blocks.c.image_id).where(
            selection.build_image_condition(),
            selection.build_detection_condition()
            if with_duplicates
            else self.build_detection_condition(selection),
        )
        rows = [
            row
            for batch in iter_batches(ids)
            for row in self.connection.execute(query.where(detections.c.id.in_(batch)))
        ]
        return filter_by_area(rows_to_detections(rows), selection.area)

    def iter_detections(self, selection: Selection, after_id: int = -1) -> Iterator[np.ndarray]:
        """Yield the selected detections whose ids are over `after_id`, by id, in batches."""
        condition = self.build_detection_condition(selection) & (detections.c.id > after_id)
        query = self.select_blocks(selection, blocks.c.id).order_by(blocks.c.id)
        query = query.where(self._build_candidate_condition(selection))
        first_id, size = after_id // IDS_PER_BLOCK, _FIRST_BLOCKS_PER_READ
        while True:
            page = query.where(blocks.c.id >= first_id).limit(size)
            block_ids = self.connection.scalars(page).all()
            rows = read_detections(self.connection, block_ids, condition)
            yield filter_by_area(rows, selection.area)
            if len(block_ids) < size:
                return
            first_id, size = block_ids[-1] + 1, min(4 * size, _MAX_BLOCKS_PER_READ)

    def list_candidate_blocks(self, selection: Selection) -> Sequence[int]:
        """Return the ids of the blocks that may have selected detections, in order."""
        query = self.select_blocks(selection, blocks.c.id).order_by(blocks.c.id)
        return self.connection.scalars(
            query.where(self._build_candidate_condition(selection))
        ).all()

    def read_at_corners(self, selection: Selection) -> np.ndarray:
        """Return the detections whose envelope contains a corner of `selection.bbox`."""
        assert selection.bbox
        query = self.select_blocks(selection, blocks.c.id)
        query = query.where(build_corner_condition(blocks, selection.bbox))
        block_ids = self.connection.scalars(query).all()
        is_at_corner = build_corner_condition(detections, selection.bbox)
        return read_detections(
            self.connection, block_ids, is_at_corner, detections.c.score >= selection.min_score
        )

    def iter_detections_by_image(
        self, selection: Selection
    ) -> Iterator[tuple[int, Iterator[np.ndarray]]]:
        """Yield the id of each image that may have selected detections, and a lazy iterator."""
        condition = self.build_detection_condition(selection)
        query = self.select_blocks(selection, blocks.c.image_id, blocks.c.id).order_by(blocks.c.id)
        block_ids_by_image: dict[int, list[int]] = {}
        for image_id, block_id in self.connection.execute(
            query.where(self._build_candidate_condition(selection))
        ):
            block_ids_by_image.setdefault(image_id, []).append(block_id)

        def read_batch(block_ids: Sequence[int]) -> np.ndarray:
            rows = read_detections(self.connection, block_ids, condition)
            return filter_by_area(rows, selection.area)

        for image_id, block_ids in block_ids_by_image.items():
            yield image_id, map(read_batch, iter_batches(block_ids, _FIRST_BLOCKS_PER_READ))

    def read_in_images(self, selection: Selection, image_ids: Collection[int]) -> np.ndarray:
        """Return the selected detections of the images `image_ids`, by id."""
        query = self.select_blocks(selection, blocks.c.id, blocks.c.image_id)
        query = query.where(self._build_candidate_condition(selection))
        candidates = self.connection.execute(query) if image_ids else ()
        block_ids = [id_ for id_, image_id in candidates if image_id in image_ids]
        condition = self.build_detection_condition(selection)
        # Larger batches keep so many rows alive that garbage collection dominates.
        parts = [
            read_detections(self.connection, batch, condition)
            for batch in iter_batches(sorted(block_ids), _FIRST_BLOCKS_PER_READ)
        ]
        return filter_by_area(np.concatenate([rows_to_detections([]), *parts]), selection.area)

    def read_coverage(
        self, selection: Selection, after_id: int = 0, limit: int | None = None
    ) -> list[ImageCoverage]:
        """Return the images of the selected collection and time whose envelope is selected."""
        query = select(*(images.c[name] for name in ImageCoverage._fields)).where(
            selection.build_image_condition(),
            images.c.id > after_id,
            *(build_intersects_condition(images, e) for e in selection.list_envelopes()),
        )
        rows = self.connection.execute(query.order_by(images.c.id).limit(limit))
        return list(map(ImageCoverage._make, rows.all()))

    def read_searched_areas(self, image_ids: Sequence[int]) -> dict[int, shapely.Geometry]:
        query = select(images.c.id, images.c.searched_area)
        return {
            image_id: shapely.from_wkb(area)
            for batch in iter_batches(image_ids)
            for image_id, area in self.connection.execute(query.where(images.c.id.in_(batch)))
        }

    def read_extent(self, collection_id: int, min_score: int) -> CollectionExtent:
        """The envelope is that of the detections of at least `min_score`, or else of the images."""
        of_detections = (
            select(*build_envelope_aggregates(counts))
            .join(blocks, blocks.c.id == counts.c.block_id)
            .where(blocks.c.collection_id == collection_id, ~counts.c.is_duplicate)
            .where(counts.c.score > min_score - SCORE_BUCKET_WIDTH)
            .group_by(counts.c.west < 0)
        )
        of_images = select(*build_envelope_aggregates(images)).filter_by(
            collection_id=collection_id
        )
        envelope = self._read_envelope(of_detections) or self._read_envelope(
            of_images.group_by(images.c.west < 0)
        )
        times = select(func.min(images.c.acquired_at), func.max(images.c.acquired_at), func.count())
        row = self.connection.execute(times.where(images.c.collection_id == collection_id)).one()
        return CollectionExtent(envelope, *row)

    def select_blocks(
        self, selection: Selection, *columns: ColumnElement, is_aggregate: bool = False
    ) -> Select:
        """Select `columns` of the blocks, and their images, in the selected time and envelopes.

        An aggregate with no envelope reads the whole collection, and needs its row estimate.
        """
        is_full_scan = is_aggregate and not selection.list_envelopes()
        query = select(*columns).select_from(blocks.join(images, images.c.id == blocks.c.image_id))
        return query.where(
            selection.build_image_condition(hide_collection_index=not is_full_scan),
            *(
                build_block_condition(self.connection.dialect.name, e)
                for e in selection.list_envelopes()
            ),
        )

    def build_detection_condition(self, selection: Selection) -> ColumnElement[bool]:
        is_counted = ~detections.c.is_duplicate
        if self.splits_date(selection):
            is_counted |= selection.build_substitute_condition()
        return selection.build_detection_condition() & is_counted

    def splits_date(self, selection: Selection) -> bool:
        """Whether only some images of a date may be selected, so that an original may not be."""
        dates = [time.date() for time in (selection.start, selection.end) if time]
        if selection.image_id is not None or not dates:
            return selection.image_id is not None
        is_left_out = images.c.acquired_on.in_(dates) & ~selection.build_image_condition()
        in_collection = Selection(selection.collection_id).build_image_condition()
        return bool(self.connection.scalar(select(exists().where(is_left_out, in_collection))))

    def _build_candidate_condition(self, selection: Selection) -> ColumnElement[bool]:
        """Whether a block has a detection of a selected label and score, by `catalog_counts`."""
        return exists().where(
            counts.c.block_id == blocks.c.id,
            counts.c.score > selection.min_score - SCORE_BUCKET_WIDTH,
            selection.build_label_condition(counts),
        )

    def _read_envelope(self, query: Select) -> Envelope | None:
        rows = np.array(self.connection.execute(query).all(), float)
        return merge_envelopes(rows.reshape(-1, len(ENVELOPE_COLUMNS)))


def filter_by_area(rows: np.ndarray, area: shapely.Geometry | None) -> np.ndarray:
    """Keep the detections whose envelope's centre is in `area`."""
    if area is None:
        return rows
    longitudes = wrap_longitudes((rows["west"] + rows["east"]) / 2)
    return rows[shapely.intersects_xy(area, longitudes, (rows["south"] + rows["north"]) / 2)]


@contextmanager
def open_catalog_reader(database: Database) -> Iterator[CatalogReader]:
    with database.open_snapshot() as connection:
        yield CatalogReader(connection)
