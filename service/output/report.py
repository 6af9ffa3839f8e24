"""The input of the output writers, and the JSON Lines spool format."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

import numpy as np
from pydantic_core import from_json

from hsgdet.model.boxes import boxes_to_polygons
from hsgdet.model.imagery.options import ReadOptions
from hsgdet.model.imagery.source import SceneSource
from hsgdet.service.output.coco_ids import CocoIds
from hsgdet.service.schemas import Detection, ImageSummary

_ROWS_PER_CHUNK = 10_000


@dataclass(frozen=True)
class ImageReport:
    source: SceneSource | None
    """Only the annotated image needs it."""
    summary: ImageSummary
    detections: Iterable[Detection]
    """May be a single-use iterator."""


@dataclass(frozen=True)
class Report:
    model: str
    vocabulary_version: int
    options: ReadOptions
    images: Sequence[ImageReport]
    extra_columns: Mapping[str, type] = field(default_factory=dict)
    """Attributes of each detection that tables append, by type: int, float, or object for text."""
    coco_ids: CocoIds | None = None

    def iter_rows(self) -> Iterator[tuple[str | None, Detection]]:
        for image in self.images:
            for detection in image.detections:
                yield image.summary.filename, detection

    def iter_chunks(self) -> Iterator[tuple[Sequence[str | None], Sequence[Detection]]]:
        """Yield the file names and the detections of up to `_ROWS_PER_CHUNK` rows at a time."""
        rows = self.iter_rows()
        while chunk := list(islice(rows, _ROWS_PER_CHUNK)):
            filenames, detections = zip(*chunk, strict=True)
            yield filenames, detections


def encode_json_lines(detections: Iterable[Detection]) -> bytes:
    """Serialize `detections` as JSON Lines, for job rows and spool files."""
    return b"".join(detection.model_dump_json().encode() + b"\n" for detection in detections)


def read_json_lines(path: Path) -> Iterator[Detection]:
    with path.open("rb") as lines:
        yield from map(_parse_line, lines)


def _parse_line(line: bytes) -> Detection:
    """A line stored with no `polygon` is an upright box of unknown orientation."""
    fields = from_json(line)
    if "polygon" not in fields:
        [fields["polygon"]] = boxes_to_polygons(np.array([fields["box"]])).tolist()
        if fields["size_m"]:
            fields["width_m"], fields["length_m"] = sorted(fields["size_m"])
    return Detection.model_validate(fields)
