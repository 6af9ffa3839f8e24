"""Decode an 8-bit colour JPEG whole with libjpeg-turbo, in a quarter of GDAL's time."""

from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import rasterio
import simplejpeg
from rasterio.enums import ColorInterp, MaskFlags

from hsgdet.model.arrays import ImageArray
from hsgdet.model.imagery.file_content import FileContent, get_content_size, read_content_head
from hsgdet.model.imagery.jpeg import (
    HARMLESS_WARNING,
    JPEG_END,
    JPEG_START,
    measure_coefficient_bytes,
    read_sample_bits,
    remove_header_padding,
)

_MAX_FILE_BYTES = 2**25
_MAX_PIXELS = 2**25
"""The decoded image is smaller than GDAL's block cache, which the memory estimate counts."""
_MAX_SCANS = 100  # GDAL's limit; libjpeg-turbo has none, and each scan traverses the whole image
_SCAN_MARKER = b"\xff\xda"


@dataclass(frozen=True)
class PlainJpeg:
    """A JPEG with no mask band. It has the metadata attributes of a `rasterio.DatasetReader`."""

    content: bytes = field(repr=False)
    width: int
    height: int

    driver = "JPEG"
    count = 3
    dtypes = ("uint8",) * 3
    colorinterp = (ColorInterp.red, ColorInterp.green, ColorInterp.blue)
    descriptions = (None,) * 3
    mask_flag_enums = ((MaskFlags.all_valid,),) * 3
    transform = rasterio.Affine.identity()
    crs = rpcs = None
    gcps = ((), None)
    subdatasets = ()

    @classmethod
    def parse(cls, content: FileContent) -> Self | None:
        """Read the header. Return None for any other file, which GDAL then reads or rejects."""
        if (
            not isinstance(content, bytes | Path)
            or get_content_size(content) > _MAX_FILE_BYTES
            or read_content_head(content, len(JPEG_START)) != JPEG_START
        ):
            return None
        data = content if isinstance(content, bytes) else content.read_bytes()
        if not data.endswith(JPEG_END):  # truncated, or followed by a GDAL mask band
            return None
        data = remove_header_padding(data)  # TurboJPEG rejects a header that causes any warning
        try:
            height, width, colour_space, _ = simplejpeg.decode_jpeg_header(data)
        except (ValueError, KeyError):  # KeyError: subsampling factors that have no name
            return None
        is_plain = colour_space in ("YCbCr", "RGB") and 0 < width * height <= _MAX_PIXELS
        return cls(data, width, height) if is_plain and read_sample_bits(data) == 8 else None

    @property
    def shape(self) -> tuple[int, int]:
        return self.height, self.width

    def tags(self, band: int = 0, ns: str | None = None) -> dict[str, str]:
        """GDAL's only tags for such a file are its EXIF tags, which `read_exif` returns."""
        return {}

    def decode_pixels(self) -> ImageArray | None:
        """Return (height, width, 3) RGB in stored orientation, or None if the data is damaged."""
        is_multi_scan = measure_coefficient_bytes(self.content) > 0
        if is_multi_scan and self.content.count(_SCAN_MARKER) > _MAX_SCANS:
            return None
        try:
            return simplejpeg.decode_jpeg(self.content)
        except ValueError as error:
            if HARMLESS_WARNING.search(str(error)):
                with suppress(ValueError):
                    return simplejpeg.decode_jpeg(self.content, strict=False)
        return None
