"""The filters of catalog queries, and the syntax of times, boxes and polygons."""

import datetime as dt
import json
import math
import re
from collections.abc import Callable
from typing import Annotated, Self

import numpy as np
import shapely
from pydantic import AfterValidator, Field, model_validator
from shapely.errors import ShapelyError

from hsgdet.graph_store.catalog.geometry import Envelope, split_at_antimeridian
from hsgdet.service.catalog.options import CollectionName, parse_time
from hsgdet.service.options import DEFAULT_MIN_SCORE, MAX_SQL_INTEGER, FilterOptions

_DATE_LENGTH = len("2024-05-01")
_WKT_POLYGON = re.compile(r"\s*(MULTI)?POLYGON", re.IGNORECASE)


def parse_interval(text: str) -> tuple[dt.datetime | None, dt.datetime | None]:
    """Parse a time, a date or `start/end` to inclusive bounds. `..` is an open end."""
    first, separator, last = text.partition("/")
    last = last if separator else first
    start, end = (None if separator and t in ("", "..") else parse_time(t) for t in (first, last))
    if end and len(last) == _DATE_LENGTH:
        end = dt.datetime.combine(end, dt.time.max, dt.UTC)
    if start and end and start > end:
        raise ValueError(f"the interval {text!r} ends before it starts")
    return start, end


def parse_bbox(text: str) -> Envelope:
    """Parse `west,south,east,north`. If west exceeds east, it crosses the antimeridian."""
    try:
        values = [float(value) for value in text.split(",")]
        west, south, east, north = values[:2] + values[3:5] if len(values) == 6 else values
    except ValueError:
        raise ValueError("give four numbers: west,south,east,north") from None
    # A map view may extend beyond ±180 degrees.
    if not (abs(west) <= 540 and abs(east) <= 540 and -90 <= south <= north <= 90):
        raise ValueError("give west,south,east,north in degrees (WGS 84), with south <= north")
    if east - west >= 360:
        return Envelope(-180, south, 180, north)
    shift = 360 * math.floor((west + 180) / 360)
    return Envelope(west - shift, south, east - shift + 360 * (east < west), north)


def parse_polygon(text: str) -> shapely.Geometry:
    """Parse a polygon or multipolygon in WGS 84, from WKT or a GeoJSON geometry."""
    try:
        # The type is checked first, since GEOS parses nested collections by recursion.
        fields = json.loads(text) if text.lstrip().startswith("{") else {}
        if fields.get("type") in ("Polygon", "MultiPolygon"):
            geometry = shapely.geometry.shape(fields)
        elif _WKT_POLYGON.match(text):
            geometry = shapely.from_wkt(text)
        else:
            geometry = None
    except (ShapelyError, ValueError, TypeError, LookupError, OverflowError, RecursionError) as e:
        raise ValueError("the polygon is not valid WKT or GeoJSON") from e
    if geometry is None:
        raise ValueError("give a Polygon or a MultiPolygon, as WKT or a GeoJSON geometry")
    if not (np.abs(shapely.get_coordinates(geometry)) <= (360, 90)).all():
        raise ValueError("the polygon must be in longitude and latitude (WGS 84)")
    valid = shapely.make_valid(shapely.force_2d(geometry), method="structure", keep_collapsed=False)
    if not valid.area > 0:
        raise ValueError("the polygon has no area")
    shapely.prepare(area := split_at_antimeridian(valid))
    return area


def build_syntax_check(parse: Callable[[str], object]) -> AfterValidator:
    """A validator that keeps the text, if `parse` accepts it."""

    def check_syntax(text: str) -> str:
        parse(text)
        return text

    return AfterValidator(check_syntax)


IntervalText = Annotated[str, build_syntax_check(parse_interval)]


class ObjectFilters(FilterOptions):
    """The filters on what and where an object is."""

    min_score: float = Field(DEFAULT_MIN_SCORE, ge=0, le=1)
    min_length_m: float | None = Field(None, ge=0, allow_inf_nan=False)
    max_length_m: float | None = Field(None, ge=0, allow_inf_nan=False)
    bbox: Annotated[str, build_syntax_check(parse_bbox)] | None = Field(
        None, description="west,south,east,north in WGS 84; selects footprints that intersect it"
    )
    polygon: Annotated[str, build_syntax_check(parse_polygon)] | None = Field(
        None, description="WKT or a GeoJSON geometry in WGS 84; selects centres that lie in it"
    )

    @model_validator(mode="after")
    def _check_length_range(self) -> Self:
        if self.max_length_m is not None and (self.min_length_m or 0) > self.max_length_m:
            raise ValueError("min_length_m exceeds max_length_m")
        return self


class ImageFilters(ObjectFilters):
    datetime: IntervalText | None = Field(
        None, description="A date, a time, or start/end, where .. is an open end"
    )
    image_id: int | None = Field(None, ge=1, le=MAX_SQL_INTEGER)


class CatalogFilters(ImageFilters):
    collection: CollectionName | None = Field(None, description="Default: every collection")
