"""Facts about a JPEG stream that GDAL does not report."""

import re
import struct
from collections.abc import Iterator
from typing import BinaryIO

from hsgdet.model.imagery.errors import ImageError
from hsgdet.model.imagery.file_content import FileContent, iter_overlapping_chunks, open_content

JPEG_START, JPEG_END = b"\xff\xd8", b"\xff\xd9"
HARMLESS_WARNING = re.compile(
    "extraneous bytes before marker|unknown JFIF revision|Invalid SOS parameters"
    "|Unknown Adobe color transform"
)
"""Matches the warnings of libjpeg that do not indicate lost pixels."""
_START_OF_SCAN = 0xDA
_FRAME_MARKERS = set(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_PROGRESSIVE_MARKERS = {0xC2, 0xC6, 0xCA, 0xCE}
_MARKERS_WITHOUT_PAYLOAD = {0x00, 0x01, 0xFF, *range(0xD0, 0xDA)}
_MAX_HEADER_STEPS = 2**20
_MIN_FRAME_BYTES = 9
_BYTES_PER_COEFFICIENT = 2


def measure_coefficient_bytes(content: FileContent) -> int:
    """Return the size of libjpeg's whole-image buffer, which only a multi-scan JPEG needs."""
    with open_content(content) as file:
        segments = {
            marker: payload
            for marker, payload in _iter_header_segments(file)
            if marker in _FRAME_MARKERS or marker == _START_OF_SCAN
        }
    scan = segments.pop(_START_OF_SCAN, b"")
    if not (scan and segments):
        return 0
    marker, frame = segments.popitem()
    if len(frame) < _MIN_FRAME_BYTES:
        return 0
    height, width, component_count = struct.unpack_from(">HHB", frame, 1)
    if marker not in _PROGRESSIVE_MARKERS and scan[0] == component_count:
        return 0
    x_factors, y_factors = zip(*(divmod(byte, 16) for byte in frame[7::3]), strict=True)
    sample_count = width * height * sum(x * y for x, y in zip(x_factors, y_factors, strict=True))
    return _BYTES_PER_COEFFICIENT * sample_count // (max(x_factors) * max(y_factors) or 1)


def read_sample_bits(content: FileContent) -> int:
    """Return the frame's sample precision, or 0 if there is no frame header."""
    with open_content(content) as file:
        frames = (data for marker, data in _iter_header_segments(file) if marker in _FRAME_MARKERS)
        return int.from_bytes(next(frames, b"")[:1])


def remove_header_padding(content: bytes) -> bytes:
    """Return `content` without the stray bytes between the segments before its first scan."""
    with open_content(content) as file:
        segments = [
            struct.pack(">BBH", 0xFF, marker, len(payload) + 2) + payload
            for marker, payload in _iter_header_segments(file)
        ]
        return b"".join([JPEG_START, *segments, file.read()])


def has_end_marker(content: FileContent) -> bool:
    """Whether the main image, as opposed to an EXIF thumbnail, has its end marker."""
    with open_content(content) as file:
        for _ in _iter_header_segments(file):
            pass
        return any(JPEG_END in chunk for chunk in iter_overlapping_chunks(file, len(JPEG_END)))


def _iter_header_segments(file: BinaryIO) -> Iterator[tuple[int, bytes]]:
    """Yield each marker and its payload up to the first scan. Like libjpeg, skip padding."""
    previous = b""
    for _ in range(_MAX_HEADER_STEPS):
        if not (byte := file.read(1)):
            return
        if previous == b"\xff" and byte[0] not in _MARKERS_WITHOUT_PAYLOAD:
            yield byte[0], file.read(max(int.from_bytes(file.read(2)) - 2, 0))
            if byte[0] == _START_OF_SCAN:
                return
        previous = byte
    raise ImageError(f"the JPEG's header has over {_MAX_HEADER_STEPS:,} bytes of padding")
