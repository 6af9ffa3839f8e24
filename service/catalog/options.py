"""The request options that store results in the catalog, and the syntax of times."""

import datetime as dt
import re
from typing import Annotated

from pydantic import AfterValidator, BaseModel, Field

_DATE = r"\d{4}-\d\d-\d\d"
_TIME = r"\d\d:\d\d(?::\d\d(?:\.\d+)?)?"
# In a query string, an unescaped + arrives as a space.
_TIMESTAMP = re.compile(rf"({_DATE})(?:[T ]({_TIME})(Z|[-+ ]\d\d:?\d\d)?)?", re.ASCII)
_MAX_NAME_LENGTH = 128


def parse_time(text: str) -> dt.datetime:
    """Parse an RFC 3339 time or a date, to UTC. A time with no offset is in UTC."""
    try:
        if match := _TIMESTAMP.fullmatch(text.upper()):
            date, time, offset = match[1], match[2] or "00:00", (match[3] or "Z").replace(" ", "+")
            return dt.datetime.fromisoformat(f"{date}T{time}{offset}").astimezone(dt.UTC)
    except (ValueError, OverflowError):
        pass
    raise ValueError(f"{text!r} is not a date or an RFC 3339 time, as in 2024-05-01T10:30:00Z")


def _normalize_time(text: str) -> str:
    return parse_time(text).isoformat()


def _check_collection_name(name: str) -> str:
    if not name.isprintable() or "/" in name or not name.strip(". ") or name != name.strip():
        raise ValueError(
            "a collection's name is a segment of a URL path: it cannot contain / or control "
            "characters, start or end with a space, or consist of dots"
        )
    return name


CollectionName = Annotated[
    str, Field(min_length=1, max_length=_MAX_NAME_LENGTH), AfterValidator(_check_collection_name)
]


class StorageOptions(BaseModel):
    collection: CollectionName | None = Field(
        None, description="Store the results in this collection, which is created on first use"
    )
    datetime: Annotated[str, AfterValidator(_normalize_time)] | None = Field(
        None, description="When the imagery was taken: RFC 3339 or a date. Default: the file's own"
    )
    keep_imagery: bool = Field(
        True, description="Keep the pixels in the collection, for the map and for training"
    )
