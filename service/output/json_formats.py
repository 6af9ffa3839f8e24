"""The service's own JSON, GeoJSON (RFC 7946) and COCO results."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import BinaryIO

import numpy as np
import shapely
from pydantic_core import from_json, to_json

from hsgdet.model.imagery.area import footprints_to_geometries
from hsgdet.service.output.report import Report
from hsgdet.service.schemas import Detection

_SEPARATOR = b",\n"
_VALUES_PER_CHUNK = 256


def write_json(report: Report, file: BinaryIO) -> None:
    images = (
        _encode_object(image.summary, "detections", _encode_items(image.detections))
        for image in report.images
    )
    file.writelines(_encode_object(_build_header(report), "results", images))


def write_geojson(report: Report, file: BinaryIO) -> None:
    def iter_features() -> Iterator[dict[str, object]]:
        for filenames, detections in report.iter_chunks():
            for filename, detection, geometry in zip(
                filenames, detections, detections_to_geojson(detections), strict=True
            ):
                properties = {"filename": filename} | detection.model_dump(exclude={"footprint"})
                yield {"type": "Feature", "geometry": geometry, "properties": properties}

    header = {
        "type": "FeatureCollection",
        **_build_header(report),
        "images": [i.summary for i in report.images],
    }
    file.writelines(_encode_object(header, "features", _encode_items(iter_features())))


def write_coco(report: Report, file: BinaryIO) -> None:
    """Without `coco_ids`, images count from 1 in order, and an unknown object has category 0."""
    ids = report.coco_ids
    results = (
        {
            "image_id": ids.find_image_id(image.summary.filename) if ids else number,
            "file_name": image.summary.filename,
            "category_id": category_id,
            "category_name": d.label,
            "bbox": [*d.box[:2], round(d.box[2] - d.box[0], 1), round(d.box[3] - d.box[1], 1)],
            "segmentation": [[value for corner in d.polygon for value in corner]],
            "score": d.score,
        }
        for number, image in enumerate(report.images, 1)
        for d in image.detections
        if (category_id := ids.find_category_id(d) if ids else d.class_id or 0) is not None
    )
    file.writelines(_encode_array(_encode_items(results)))


def detections_to_geometries(detections: Sequence[Detection]) -> np.ndarray:
    """Anticlockwise, and split at the antimeridian. An element is None if it has no footprint."""
    geometries = np.full(len(detections), None)
    rows = [row for row, detection in enumerate(detections) if detection.footprint is not None]
    corners = np.array([detections[row].footprint for row in rows]).reshape(-1, 4, 2)
    geometries[rows] = shapely.orient_polygons(footprints_to_geometries(corners))
    return geometries


def detections_to_geojson(detections: Sequence[Detection]) -> list[object]:
    """`detections_to_geometries`, as GeoJSON geometry objects."""
    texts = shapely.to_geojson(detections_to_geometries(detections))
    return [text and from_json(text) for text in texts]


def _build_header(report: Report) -> dict[str, object]:
    return {"model": report.model, "vocabulary_version": report.vocabulary_version}


def _encode_items(values: Iterable[object]) -> Iterator[Iterable[bytes]]:
    """Join the values in chunks, since each array item passes through several generators."""
    encoded = map(to_json, values)
    while chunk := list(islice(encoded, _VALUES_PER_CHUNK)):
        yield [_SEPARATOR.join(chunk)]


def _encode_array(items: Iterable[Iterable[bytes]]) -> Iterator[bytes]:
    yield b"["
    for index, item in enumerate(items):
        yield _SEPARATOR if index else b"\n"
        yield from item
    yield b"]"


def _encode_object(
    members: object, last_key: str, items: Iterable[Iterable[bytes]]
) -> Iterator[bytes]:
    """An object whose last member is an array too long to hold in memory."""
    yield to_json(members).removesuffix(b"}") + b"," + to_json(last_key) + b":"
    yield from _encode_array(items)
    yield b"}"
