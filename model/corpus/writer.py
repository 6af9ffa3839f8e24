"""Crop the planned chips with the serving reader, and write them as a COCO dataset."""

import json
import zlib
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from os import cpu_count
from pathlib import Path

import numpy as np
from PIL import Image
from tqdm import tqdm

from hsgdet.model.boxes import compute_box_sizes
from hsgdet.model.corpus.chips import plan_chips
from hsgdet.model.corpus.datasets import DATASETS, OTHER_SET, Dataset, load_dataset
from hsgdet.model.data.images import LabelledImage
from hsgdet.model.data.provenance import record_training_images
from hsgdet.model.imagery.decoding import open_scene

DEVELOPMENT_SPLIT = "dev"
_DEVELOPMENT_PERCENT = 6


def write_corpus(
    directories: Mapping[str, Path],
    output_directory: Path,
    excluded_stems: Mapping[str, Collection[str]],
    sparse_classes: list[str],
) -> dict[str, list[LabelledImage]]:
    """Write `train.json`, `dev.json` and the chips, and return the chips of each split.

    Args:
        directories: by dataset name.
        excluded_stems: by dataset name, the images to leave out.
    """
    splits: dict[str, list[LabelledImage]] = {"train": [], DEVELOPMENT_SPLIT: []}
    training_scenes = []
    for name, directory in directories.items():
        images = load_dataset(name, directory, sparse_classes)
        images = [i for i in images if i.path.stem not in excluded_stems.get(name, ())]
        dataset = DATASETS.get(name, OTHER_SET)
        for source, chips in _write_dataset(images, dataset, output_directory / name):
            if is_development_scene(source.path):
                splits[DEVELOPMENT_SPLIT] += chips
            else:
                splits["train"] += chips
                training_scenes.append(source.path)
    record_training_images(output_directory, training_scenes, directories.values())
    for split, chips in splits.items():
        _write_coco(chips, output_directory / f"{split}.json")
    return splits


def is_development_scene(path: Path) -> bool:
    """Split by the stem's first two parts, since xView's `img_100_0_320` is from `img_100`."""
    scene_name = "_".join(path.stem.split("_")[:2])
    return zlib.crc32(scene_name.encode()) % 100 < _DEVELOPMENT_PERCENT


def _write_dataset(
    images: Sequence[LabelledImage], dataset: Dataset, directory: Path
) -> list[tuple[LabelledImage, list[LabelledImage]]]:
    directory.mkdir(parents=True, exist_ok=True)
    planned = defaultdict(list)
    for chip in plan_chips(images, dataset.max_chips, np.random.default_rng(0)):
        planned[chip.image_index].append(chip)

    def write_chips(index: int) -> tuple[LabelledImage, list[LabelledImage]]:
        image, written = images[index], []
        with open_scene(image.path) as scene:
            # Read from the top down, since JPEG decoding is sequential.
            for chip in sorted(planned[index], key=lambda chip: chip.bounds[1]):
                x1, y1, x2, y2 = chip.bounds
                size = (x2 - x1) // chip.reduction, (y2 - y1) // chip.reduction
                path = directory / f"{index}-{image.path.stem}-{x1}-{y1}-{chip.reduction}.jpg"
                chip_image = Image.fromarray(scene.read(chip.bounds, *size).pixels)
                chip_image.save(path, quality=dataset.jpeg_quality, optimize=True)
                written.append(replace(image.crop_labels(chip.bounds, size), path=path))
        return image, written

    with ThreadPoolExecutor(cpu_count()) as pool:
        return list(tqdm(pool.map(write_chips, sorted(planned)), directory.name, len(planned)))


def _write_coco(chips: Sequence[LabelledImage], path: Path) -> None:
    names = sorted({name for chip in chips for name in (*chip.labels, *chip.labelled_classes)})
    ids = {name: id_ for id_, name in enumerate(names, 1)}
    images: list[dict[str, object]] = []
    annotations: list[dict[str, object]] = []
    for image_id, chip in enumerate(chips, 1):
        images.append(
            {
                "id": image_id,
                "file_name": chip.path.relative_to(path.parent).as_posix(),
                "not_exhaustive_category_ids": [
                    ids[name] for name in names if name not in chip.labelled_classes
                ],
            }
        )
        boxes = (
            np.hstack([chip.boxes[:, :2], compute_box_sizes(chip.boxes)])
            .astype(float)
            .round(1)
            .tolist()
        )
        rings = chip.polygons.reshape(-1, 1, 8).astype(float).round(1).tolist()
        for row, name in enumerate(chip.labels):
            annotation: dict[str, object] = {
                "id": len(annotations) + 1,
                "image_id": image_id,
                "bbox": boxes[row],
            }
            annotation |= {"category_id": ids[name], "iscrowd": int(row in chip.difficult)}
            annotations.append(
                annotation | ({"segmentation": rings[row]} if chip.is_oriented else {})
            )
    categories = [{"id": id_, "name": name} for name, id_ in ids.items()]
    document = {"images": images, "annotations": annotations, "categories": categories}
    path.write_text(json.dumps(document, separators=(",", ":")), "utf-8")
