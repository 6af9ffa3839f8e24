"""Count selected detections: whole blocks from `catalog_counts`, and the others row by row."""

from collections import Counter
from datetime import date
from typing import Any, NamedTuple

import numpy as np
import shapely
from sqlalchemy import ColumnElement, Select, func, select, true

from hsgdet.graph_store.catalog.blocks import BLOCKS_PER_SCAN, iter_batches, read_detections
from hsgdet.graph_store.catalog.reader import CatalogReader, filter_by_area
from hsgdet.graph_store.catalog.records import SCORE_BUCKET_WIDTH, get_block_ids
from hsgdet.graph_store.catalog.selection import Selection
from hsgdet.graph_store.catalog.spatial import build_within_condition
from hsgdet.graph_store.catalog.tables import ENVELOPE_COLUMNS, blocks, counts, detections, images


class CountKey(NamedTuple):
    """A field is None unless the counts are grouped by it."""

    status: int | None
    class_id: int | None
    acquired_on: date | None
    image_id: int | None


def count_detections(
    reader: CatalogReader,
    selection: Selection,
    *,
    by_label: bool = False,
    by_date: bool = False,
    by_image: bool = False,
) -> Counter[CountKey]:
    counter = _DetectionCounter(reader, selection, by_label, by_date, by_image)
    if selection.area is None:
        counter.count_blocks(true())
    else:
        counter.count_area(selection.area)
    return counter.totals


class _DetectionCounter:
    def __init__(
        self,
        reader: CatalogReader,
        selection: Selection,
        by_label: bool,
        by_date: bool,
        by_image: bool,
    ) -> None:
        self.totals: Counter[CountKey] = Counter()
        self._reader, self._connection, self._selection = reader, reader.connection, selection
        self._is_grouped = by_label, by_label, by_date, by_image
        self._condition = reader.build_detection_condition(selection)
        self._can_use_totals = (
            selection.min_score % SCORE_BUCKET_WIDTH == 0
            and (selection.min_length_m, selection.max_length_m) == (None, None)
            and not reader.splits_date(selection)
        )

    def count_blocks(self, condition: ColumnElement[bool]) -> None:
        """Count in the selected blocks that meet `condition`, ignoring the selection's area."""
        selection = self._selection
        is_whole = build_within_condition(blocks, selection.bbox) if selection.bbox else true()
        if self._can_use_totals:
            keys = self._list_keys(counts.c.status, counts.c.class_id)
            query = self._reader.select_blocks(
                selection, func.sum(counts.c.total), *keys, is_aggregate=True
            )
            query = query.join(counts, counts.c.block_id == blocks.c.id).where(
                condition,
                is_whole,
                ~counts.c.is_duplicate,
                counts.c.score >= selection.min_score,
                selection.build_label_condition(counts),
            )
            self._add_totals(query.group_by(*keys))
            if not selection.bbox:
                return
            condition &= ~is_whole
        # With a list of blocks, no planner can choose to scan the whole table.
        query = self._reader.select_blocks(selection, blocks.c.id).where(condition)
        keys = self._list_keys(detections.c.status, detections.c.class_id)
        scan = select(func.count(), *keys).select_from(detections).where(self._condition)
        if any(self._is_grouped[2:]):
            scan = scan.join(blocks, blocks.c.id == detections.c.block_id)
            scan = scan.join(images, images.c.id == blocks.c.image_id)
        for batch in iter_batches(self._connection.scalars(query).all(), BLOCKS_PER_SCAN):
            self._add_totals(scan.where(detections.c.block_id.in_(batch)).group_by(*keys))

    def count_area(self, area: shapely.Geometry) -> None:
        columns = [blocks.c.id, images.c.acquired_on, blocks.c.image_id]
        columns += [blocks.c[name] for name in ENVELOPE_COLUMNS]
        rows = self._connection.execute(self._reader.select_blocks(self._selection, *columns)).all()
        bounds = np.array([row[3:] for row in rows], float).reshape(-1, 4)
        envelopes, ids = shapely.box(*bounds.T), np.array([row.id for row in rows], int)
        is_covered = shapely.covers(area, envelopes)
        for batch in iter_batches(ids[is_covered].tolist()):
            self.count_blocks(blocks.c.id.in_(batch))
        is_crossed = ~is_covered & (shapely.intersects(area, envelopes) | (bounds[:, 2] > 180))
        image_keys = {row.id: row[1:3] for row in rows}
        for batch in iter_batches(ids[is_crossed].tolist(), BLOCKS_PER_SCAN):
            found = filter_by_area(read_detections(self._connection, batch, self._condition), area)
            labels = found["status"].tolist(), found["class_id"].tolist()
            groups = Counter(zip(*labels, get_block_ids(found["id"]).tolist(), strict=True))
            for (status, class_id, block_id), total in groups.items():
                values = zip(
                    (status, class_id, *image_keys[block_id]), self._is_grouped, strict=True
                )
                self.totals[CountKey._make(v if is_used else None for v, is_used in values)] += (
                    total
                )

    def _list_keys(self, *label_columns: ColumnElement[Any]) -> list[ColumnElement[Any]]:
        columns = (*label_columns, images.c.acquired_on, blocks.c.image_id)
        return [
            column for column, is_used in zip(columns, self._is_grouped, strict=True) if is_used
        ]

    def _add_totals(self, query: Select) -> None:
        for total, *values in self._connection.execute(query):
            key = CountKey._make(values.pop(0) if is_used else None for is_used in self._is_grouped)
            self.totals[key] += total or 0
