"""List a collection's images with their dates and envelopes, for the map."""

from datetime import date
from typing import NamedTuple

from sqlalchemy import ColumnElement, Connection, case, select

from hsgdet.graph_store.catalog.geometry import Envelope
from hsgdet.graph_store.catalog.selection import Selection
from hsgdet.graph_store.catalog.tables import ENVELOPE_COLUMNS, images


class ImageOutline(NamedTuple):
    id: int
    acquired_on: date | None
    envelope: Envelope | None
    """None without a georeference, or if no part of the image was searched."""
    summary: dict | None
    """Set only if `envelope` is None."""


def read_image_outlines(connection: Connection, collection_id: int) -> list[ImageOutline]:
    summary = case((images.c.west.is_(None), images.c.summary))
    query = select(summary, *images.c["id", "acquired_on", *ENVELOPE_COLUMNS])
    query = query.where(images.c.collection_id == collection_id).order_by(images.c.id)
    return [
        ImageOutline(id_, acquired_on, None if envelope[0] is None else Envelope(*envelope), fields)
        for fields, id_, acquired_on, *envelope in connection.execute(query)
    ]


def build_date_condition(selection: Selection, is_undated: bool) -> ColumnElement[bool]:
    """The selection's condition on images, which `is_undated` narrows to those with no time."""
    condition = selection.build_image_condition()
    return condition & images.c.acquired_on.is_(None) if is_undated else condition
