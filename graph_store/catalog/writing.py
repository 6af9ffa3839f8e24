"""A transaction that adds rows of slices to one collection."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, date, datetime
from typing import Any, NamedTuple

import numpy as np
import shapely
from sqlalchemy import Connection, Date, bindparam, select

from hsgdet.graph_store.catalog.blocks import (
    insert_detections,
    insert_predictions,
    iter_batches,
    read_detections,
    refresh_counts,
)
from hsgdet.graph_store.catalog.collections import (
    add_to_prediction_count,
    lock_or_create_collection,
)
from hsgdet.graph_store.catalog.deletion import delete_blocks, delete_images
from hsgdet.graph_store.catalog.duplicates import link_duplicates
from hsgdet.graph_store.catalog.errors import CollectionFullError
from hsgdet.graph_store.catalog.geometry import Envelope
from hsgdet.graph_store.catalog.imagery import NewPatch, insert_patches
from hsgdet.graph_store.catalog.images import (
    build_area_values,
    build_envelope_values,
    read_images_by_block,
)
from hsgdet.graph_store.catalog.overrides import read_model_detections
from hsgdet.graph_store.catalog.records import (
    IDS_PER_BLOCK,
    STANDALONE_SLICE_ROW,
    UNLABELLED_KEY,
    AdapterSearch,
    ImageDescription,
    NewBlock,
    StoredImage,
    compute_total_envelope,
    rows_to_detections,
)
from hsgdet.graph_store.catalog.reviews import Review, read_reviews
from hsgdet.graph_store.catalog.spatial import (
    ENVELOPE_PARAMETERS,
    build_block_condition,
    build_intersects_condition,
)
from hsgdet.graph_store.catalog.tables import blocks, detections, images, labelled_areas, sources
from hsgdet.graph_store.database import Database
from hsgdet.graph_store.tables import purges
from hsgdet.graph_store.vocabulary.history import read_purge_time

_MIN_OVERLAP_DEGREES = 1e-6  # 11 cm
# Building a statement takes longer than running it, so those of every write are built once.
_IS_SAME_DATE = images.c.acquired_on.is_not_distinct_from(bindparam("date", type_=Date))
_SELECT_PURGED = select(purges.c.source).where(purges.c.source.in_(bindparam("sources")))
_SELECT_SAME_INPUT = (
    select(images.c.id, images.c.search_key, images.c.slice_rows, images.c.searched_area)
    .filter_by(collection_id=bindparam("collection_id"), input_key=bindparam("input_key"))
    .where(_IS_SAME_DATE)
)
_SELECT_NEIGHBOUR_BLOCKS = {
    dialect_name: select(blocks.c.id, images.c.searched_area)
    .join(images, images.c.id == blocks.c.image_id)
    .where(
        build_block_condition(dialect_name, ENVELOPE_PARAMETERS),
        images.c.collection_id + 0 == bindparam("collection_id"),  # keeps SQLite on the R*Tree
        images.c.id != bindparam("image_id"),
        _IS_SAME_DATE,
    )
    for dialect_name in ("sqlite", "postgresql")
}
_SELECT_SEARCHED_AREA = select(images.c.searched_area).filter_by(id=bindparam("image_id"))
_SELECT_ROW_BLOCKS = select(blocks.c.id).filter_by(
    image_id=bindparam("image_id"), slice_row=bindparam("slice_row")
)
_SELECT_ROW_SEARCHES = _SELECT_ROW_BLOCKS.add_columns(
    *blocks.c["is_from_adapter", "adapter_digest", "vocabulary_version"]
)
_INSERT_IMAGE = images.insert().returning(images.c.id)
_INSERT_BLOCK = blocks.insert().returning(blocks.c.id)


@dataclass(frozen=True)
class SliceRow:
    """The result of one row of an image's slices."""

    image: ImageDescription
    slice_row: int
    is_last: bool
    label_key: int
    search: AdapterSearch
    blocks: Sequence[NewBlock]
    summary: dict[str, Any]
    searched_area: shapely.Geometry
    """In WGS 84 or, without a georeference, in pixels."""
    is_georeferenced: bool
    pixel_area_m2: float | None


class StoredRow(NamedTuple):
    image_id: int
    is_new: bool
    detections: np.ndarray
    """The model's own. For a new row, in the order of its blocks' detections."""
    orphaned_reviews: Sequence[Review] = ()
    """The reviews of the image that this one replaced. The caller must attach them."""
    standalone_reviews: Sequence[Review] = ()
    """The image's reviews that have no prediction in its earlier rows."""


class CollectionTransaction:
    def __init__(self, connection: Connection, name: str, max_prediction_count: int) -> None:
        self.connection = connection
        self._name = name
        self._max_prediction_count = max_prediction_count
        self.collection_id = lock_or_create_collection(connection, name)

    def is_purged(self, image: ImageDescription, received_at: datetime) -> bool:
        """Whether a file of `image` was purged after `received_at`."""
        connection = self.connection
        return any(
            received_at <= (read_purge_time(connection, source) or received_at)
            for batch in iter_batches(list(image.footprints_by_source))
            for source in connection.scalars(_SELECT_PURGED, {"sources": batch}).all()
        )

    def store_row(self, row: SliceRow) -> StoredRow:
        """Store `row`, unless it is stored already.

        The same input and date with another `search_key` is replaced.

        Raises:
            CollectionFullError: the collection would exceed `max_prediction_count`.
        """
        connection, image = self.connection, row.image
        parameters = self._build_parameters(image.acquired_on) | {"input_key": image.input_key}
        stored_by_key = {
            s.search_key: s for s in connection.execute(_SELECT_SAME_INPUT, parameters)
        }
        stored = stored_by_key.pop(image.search_key, None)
        # With a georeference, the older search counts until the new one is complete.
        is_replacing = row.is_last or not row.is_georeferenced
        replaced_ids = [s.id for s in stored_by_key.values()] if is_replacing else []
        if stored and row.slice_row in stored.slice_rows:
            orphans = self._delete_replaced_images(replaced_ids, stored.id)
            found, _ = self.read_row_detections(stored.id, row.slice_row)
            return StoredRow(stored.id, False, found, orphans)

        values: dict[str, Any] = {
            "slice_rows": [*(stored.slice_rows if stored else ()), row.slice_row],
            "summary": row.summary,
        }
        earlier_area = shapely.from_wkb(stored.searched_area if stored else None)
        area = shapely.union_all([earlier_area, row.searched_area])
        if row.is_georeferenced:
            values |= build_area_values(area)
        else:
            area_m2 = row.pixel_area_m2 and row.pixel_area_m2 * area.area
            values |= {"searched_area": area.wkb, "searched_area_m2": area_m2}
        if stored:
            connection.execute(images.update().filter_by(id=stored.id), values)
        image_id = stored.id if stored else self._insert_image(image, values)
        orphans = self._delete_replaced_images(replaced_ids, image_id)
        standalone_ids = self._list_row_blocks(image_id, STANDALONE_SLICE_ROW) if stored else []
        standalone = read_reviews(connection, "block_id", standalone_ids)
        inserted = self._insert_blocks(
            image_id, row.slice_row, row.label_key, row.search, row.blocks
        )
        return StoredRow(image_id, True, inserted, orphans, standalone)

    def replace_adapter_blocks(
        self, image_id: int, slice_row: int, search: AdapterSearch, new_blocks: Sequence[NewBlock]
    ) -> list[Review] | None:
        """Replace the adapter's blocks of a stored row. The caller must then relabel the row.

        Returns the reviews of the deleted blocks, or None if `search` does not supersede the row's.
        """
        connection = self.connection
        parameters = {"image_id": image_id, "slice_row": slice_row}
        stored = connection.execute(_SELECT_ROW_SEARCHES, parameters).all()
        if not (stored or new_blocks) or not all(search.supersedes(*row[2:]) for row in stored):
            return None
        old_ids = [row.id for row in stored if row.is_from_adapter]
        orphans = read_reviews(connection, "block_id", old_ids)
        delete_blocks(connection, self.collection_id, blocks.c.id.in_(old_ids))
        update = blocks.update().filter_by(**parameters)
        connection.execute(update.values(label_key=UNLABELLED_KEY, **search._asdict()))
        unlabelled = [block._replace(detections=block.detections[:0]) for block in new_blocks]
        self._insert_blocks(image_id, slice_row, UNLABELLED_KEY, search, unlabelled)
        return orphans

    def read_row_detections(self, image_id: int, slice_row: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the model's detections in a row of slices, and a mask of the adapter's."""
        parameters = {"image_id": image_id, "slice_row": slice_row}
        stored = self.connection.execute(_SELECT_ROW_SEARCHES, parameters).all()
        found = read_model_detections(self.connection, [row.id for row in stored])
        adapter_ids = [row.id for row in stored if row.is_from_adapter]
        return found, np.isin(found["id"] // IDS_PER_BLOCK, adapter_ids)

    def check_capacity(self, added_count: int) -> None:
        """Raise CollectionFullError unless `added_count` more predictions fit."""
        self._check_count(
            add_to_prediction_count(self.connection, self.collection_id, 0) + added_count
        )

    def store_patches(self, image_id: int, patches: Sequence[NewPatch], max_bytes: int) -> bool:
        """Keep an image's pixels. Returns False if the store's would exceed `max_bytes`."""
        return insert_patches(self.connection, self.collection_id, image_id, patches, max_bytes)

    def read_neighbours(
        self, acquired_on: date | None, image_id: int, envelope: Envelope
    ) -> tuple[np.ndarray, dict[int, StoredImage]]:
        """Return the counted detections in `envelope` from other images of the date `acquired_on`.

        The second value has the image of each of their blocks.
        """
        connection = self.connection
        query = _SELECT_NEIGHBOUR_BLOCKS[connection.dialect.name]
        parameters = (
            self._build_parameters(acquired_on) | envelope._asdict() | {"image_id": image_id}
        )
        areas_by_block = {
            row.id: row.searched_area for row in connection.execute(query, parameters)
        }
        if not (block_ids := self._list_overlapping_blocks(image_id, areas_by_block)):
            return rows_to_detections([]), {}
        is_inside = build_intersects_condition(detections, envelope)
        neighbours = read_detections(connection, block_ids, ~detections.c.is_duplicate, is_inside)
        block_ids = np.unique(neighbours["id"] // IDS_PER_BLOCK).tolist()
        return neighbours, read_images_by_block(connection, block_ids)

    def link_duplicates(self, originals_by_duplicate: Mapping[int, int]) -> None:
        link_duplicates(self.connection, originals_by_duplicate)

    def _build_parameters(self, acquired_on: date | None) -> dict[str, object]:
        return {"collection_id": self.collection_id, "date": acquired_on}

    def _list_overlapping_blocks(
        self, image_id: int, areas_by_block: dict[int, bytes]
    ) -> list[int]:
        """Leave out the blocks of images that only touch this one, as the tiles of a grid do."""
        if not areas_by_block:
            return []
        area = shapely.from_wkb(
            self.connection.scalar(_SELECT_SEARCHED_AREA, {"image_id": image_id})
        )
        overlapping = {
            wkb
            for wkb in set(areas_by_block.values())
            if not (area & shapely.from_wkb(wkb)).buffer(-_MIN_OVERLAP_DEGREES / 2).is_empty
        }
        return [block_id for block_id, wkb in areas_by_block.items() if wkb in overlapping]

    def _list_row_blocks(self, image_id: int, slice_row: int) -> Sequence[int]:
        parameters = {"image_id": image_id, "slice_row": slice_row}
        return self.connection.scalars(_SELECT_ROW_BLOCKS, parameters).all()

    def _delete_replaced_images(self, image_ids: list[int], successor_id: int) -> list[Review]:
        """Move their labelled areas to the image `successor_id`, and return their reviews."""
        if not image_ids:
            return []
        orphans = read_reviews(self.connection, "image_id", image_ids)
        update = labelled_areas.update().where(labelled_areas.c.image_id.in_(image_ids))
        self.connection.execute(update.values(image_id=successor_id))
        delete_images(self.connection, self.collection_id, image_ids)
        return orphans

    def _insert_image(self, image: ImageDescription, values: dict[str, Any]) -> int:
        names = ("input_key", "search_key", "acquired_at", "acquired_on", "model", "fingerprint")
        values = values | {name: getattr(image, name) for name in (*names, "geometry")}
        values |= {"collection_id": self.collection_id, "stored_at": datetime.now(UTC)}
        image_id = self.connection.execute(_INSERT_IMAGE, values).scalar_one()
        source_rows = [
            {"image_id": image_id, "source": source, "footprint": shapely.to_wkb(footprint)}
            for source, footprint in image.footprints_by_source.items()
        ]
        self.connection.execute(sources.insert(), source_rows)
        return image_id

    def _check_count(self, count: int) -> None:
        if count > (limit := self._max_prediction_count):
            raise CollectionFullError(
                f"collection {self._name!r} would hold {count:,} detections, weak ones included, "
                f"over the limit of {limit:,}; use another collection, delete images from this "
                "one, or raise HSGDET_MAX_COLLECTION_DETECTIONS"
            )

    def _insert_blocks(
        self,
        image_id: int,
        slice_row: int,
        label_key: int,
        search: AdapterSearch,
        new_blocks: Sequence[NewBlock],
    ) -> np.ndarray:
        connection = self.connection
        added_count = sum(len(block.predictions.attributes) for block in new_blocks)
        count = add_to_prediction_count(connection, self.collection_id, added_count)
        if added_count:
            self._check_count(count)
        block_ids, parts = [], [rows_to_detections([])]
        for block in new_blocks:
            values = build_envelope_values(compute_total_envelope(block.detections)) | {
                "collection_id": self.collection_id,
                "image_id": image_id,
                "slice_row": slice_row,
                "prediction_count": len(block.predictions.attributes),
                "label_key": label_key,
                "source": block.source,
                "is_from_adapter": block.is_from_adapter,
                **search._asdict(),
            }
            block_ids.append(connection.execute(_INSERT_BLOCK, values).scalar_one())
            insert_predictions(connection, block_ids[-1], block.predictions)
            parts.append(block.detections.copy())
            parts[-1]["id"] += block_ids[-1] * IDS_PER_BLOCK
        insert_detections(connection, inserted := np.concatenate(parts))
        refresh_counts(connection, block_ids)
        return inserted


@contextmanager
def begin_collection_transaction(
    database: Database, name: str, max_prediction_count: int
) -> Iterator[CollectionTransaction]:
    """Lock the collection, creating it if necessary. Commits when the block exits normally."""
    with database.begin() as connection:
        yield CollectionTransaction(connection, name, max_prediction_count)
