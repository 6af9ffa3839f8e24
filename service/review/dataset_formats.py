"""Write training samples as a ZIP archive that `hsgdet train` reads once it is extracted."""

import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import PurePath
from typing import BinaryIO, Literal
from zipfile import ZIP_DEFLATED, ZIP_STORED, ZipFile

import numpy as np
import shapely
import yaml

from hsgdet.service.review.dataset import Sample

DatasetFormat = Literal["coco", "yolo-obb"]


def write_dataset(
    samples: Iterable[Sample],
    names_by_class: Mapping[int, str],
    format_: DatasetFormat,
    file: BinaryIO,
) -> None:
    """Every sample is in the `train` split."""
    with ZipFile(file, "w", ZIP_DEFLATED) as archive:
        archive.mkdir("images")
        written = []
        for sample in samples:
            if sample.jpeg:
                archive.writestr(f"images/{sample.filename}", sample.jpeg, ZIP_STORED)
            written.append(sample._replace(jpeg=None))
        (_write_coco if format_ == "coco" else _write_yolo)(archive, written, names_by_class)


def _write_coco(
    archive: ZipFile, samples: Sequence[Sample], names_by_class: Mapping[int, str]
) -> None:
    images, annotations = [], list[dict[str, object]]()
    for image_id, sample in enumerate(samples, 1):
        images.append(
            {
                "id": image_id,
                "file_name": f"images/{sample.filename}",
                "width": sample.size[0],
                "height": sample.size[1],
                "not_exhaustive_category_ids": sorted(
                    names_by_class.keys() - sample.complete_class_ids
                ),
            }
        )
        # Training reads all the boxes of an image as oriented, or none.
        is_oriented = all(found.is_oriented for found in sample.objects)
        for class_id, polygon, _ in sample.objects:
            bbox = np.append(polygon.min(axis=0), np.ptp(polygon, axis=0))
            annotations.append(
                {
                    "id": len(annotations) + 1,
                    "image_id": image_id,
                    "category_id": class_id,
                    "bbox": bbox.round(2).tolist(),
                    "segmentation": [polygon.round(2).ravel().tolist()] if is_oriented else [],
                    "area": round(shapely.Polygon(polygon).area, 2),
                    "iscrowd": 0,
                }
            )
    categories = [{"id": id_, "name": name} for id_, name in names_by_class.items()]
    document = {"images": images, "annotations": annotations, "categories": categories}
    archive.writestr("train.json", json.dumps(document))


def _write_yolo(
    archive: ZipFile, samples: Sequence[Sample], names_by_class: Mapping[int, str]
) -> None:
    numbers = {class_id: number for number, class_id in enumerate(names_by_class)}
    not_exhaustive = {}
    for sample in samples:
        lines = (
            f"{numbers[class_id]} {' '.join(f'{v:.7f}' for v in (polygon / sample.size).flat)}\n"
            for class_id, polygon, _ in sample.objects
        )
        stem = PurePath(sample.filename).stem
        archive.writestr(f"labels/{stem}.txt", "".join(lines))
        if incomplete_ids := names_by_class.keys() - sample.complete_class_ids:
            not_exhaustive[stem] = sorted(numbers[id_] for id_ in incomplete_ids)
    document = {
        "train": "images",
        "names": dict(enumerate(names_by_class.values())),
        "not_exhaustive": not_exhaustive,
    }
    text = yaml.safe_dump(document, allow_unicode=True, default_flow_style=None, sort_keys=False)
    archive.writestr("data.yaml", text)
