"""Translate the exceptions of GDAL's reads."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from rasterio._err import CPLE_BaseError, CPLE_OutOfMemoryError
from rasterio.errors import RasterioError

from hsgdet.model.imagery.errors import ImageError

GDAL_ERRORS = (RasterioError, CPLE_BaseError)
_MISSING_FILE = "No such file or directory"
_ALLOCATION_FAILURE = re.compile(
    r"(cannot|unable to|failed to) allocate|no space for|(out of|insufficient|not enough) memory",
    re.IGNORECASE,
)


def iter_causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__


def raise_allocation_failure(error: BaseException) -> None:
    """Raise MemoryError if that is the cause of `error`."""
    for cause in iter_causes(error):
        if isinstance(cause, CPLE_OutOfMemoryError) or _ALLOCATION_FAILURE.search(str(cause)):
            raise MemoryError("not enough memory to decode the image") from error


@contextmanager
def translate_read_errors() -> Iterator[None]:
    try:
        yield
    except GDAL_ERRORS as error:
        raise_allocation_failure(error)
        if missing := next((e for e in iter_causes(error) if _MISSING_FILE in str(e)), None):
            raise ImageError(f"it references a missing file: {missing}") from error
        raise ImageError("the image is cut short or damaged; send the whole file") from error
