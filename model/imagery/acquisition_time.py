"""The time at which an image was taken, from its metadata."""

import re
from collections.abc import Mapping
from datetime import UTC, datetime

from PIL.ExifTags import Base as ExifTag
from rasterio import DatasetReader

# Compared in upper case, without punctuation.
_ACQUISITION_KEYS = (
    "ACQUISITIONDATETIME",  # GDAL's IMAGERY domain, from a vendor's metadata file
    "ACQUISITIONTIME",
    "ACQUISITIONDATE",
    "ACQUIRED",
    "DATEACQUIRED",
    "SENSINGTIME",
    "NITFIDATIM",
    "EXIFDATETIMEORIGINAL",
    "DATETIME",
)
_COLON_DATE = re.compile(r"^(\d{4})[:/](\d\d)[:/](\d\d)")
_COMPACT_TIME = re.compile(r"^(\d{8})(\d{6})$")


def read_acquisition_time(dataset: DatasetReader, exif: Mapping[int, object]) -> datetime | None:
    """Return the time in UTC. The generic date tags, often a processing time, are tried last."""
    tags = {
        re.sub(r"[^A-Z]", "", key.upper()): value
        for namespace in (None, "IMAGERY", "EXIF")
        for key, value in dataset.tags(ns=namespace).items()
    }
    candidates = [
        _join_exif_time(exif, ExifTag.DateTimeOriginal, ExifTag.OffsetTimeOriginal),
        *(tags.get(key, "") for key in _ACQUISITION_KEYS),
        _join_exif_time(exif, ExifTag.DateTimeDigitized, ExifTag.OffsetTimeDigitized),
        _join_exif_time(exif, ExifTag.DateTime, ExifTag.OffsetTime),
        tags.get("TIFFTAGDATETIME", ""),
    ]
    return next(filter(None, map(_parse_time, filter(None, candidates))), None)


def _join_exif_time(exif: Mapping[int, object], time_tag: int, offset_tag: int) -> str:
    """An unknown offset is stored as blanks around a colon."""
    return "".join(str(exif.get(tag, "")).strip("\0 :") for tag in (time_tag, offset_tag))


def _parse_time(text: str) -> datetime | None:
    """Parse ISO 8601, EXIF or NITF notation. A time with no offset is taken as UTC."""
    text = _COMPACT_TIME.sub(r"\1T\2", _COLON_DATE.sub(r"\1-\2-\3", text.strip()))
    try:
        time = datetime.fromisoformat(text)
        return time.replace(tzinfo=time.tzinfo or UTC).astimezone(UTC)
    except (ValueError, OverflowError):
        return None
