"""Recognise a set's label format, and read one split of it."""

import logging
import os
from dataclasses import replace
from pathlib import Path

from hsgdet.model.boxes import clip_boxes, compute_box_sizes
from hsgdet.model.data.coco import assign_coco_splits, is_coco_file, read_coco_set
from hsgdet.model.data.file_index import FileIndex
from hsgdet.model.data.images import (
    DataError,
    LabelledImage,
    list_visible_files,
    read_display_size,
)
from hsgdet.model.data.paired_files import list_label_files, read_paired_set
from hsgdet.model.data.splits import Selection, normalize_split_name, partition_images
from hsgdet.model.data.yolo_config import read_yolo_config

log = logging.getLogger(__name__)


def read_split(directory: Path, split: str, *, hold_out: bool = True) -> list[LabelledImage]:
    """Read `split` with its original class names, and boxes clipped to their images.

    Raises:
        DataError: the split is missing, or a file cannot be read or paired.
    """
    directory, split = Path(os.path.normpath(directory)), normalize_split_name(split)
    index = FileIndex(directory, list_visible_files(directory), split)
    images, has_splits = _read_labels(index, split)
    if hold_out and not has_splits:
        images = partition_images(images, split, directory)
    return [_clip_labels(image) for image in images]


def _read_labels(index: FileIndex, split: str) -> Selection:
    """Try the formats from the most specific evidence down, since a set may also hold results."""
    json_files = index.select_files(".json")
    geojson_files = [file for file in json_files if b'"FeatureCollection"' in file.read_bytes()]
    json_files = sorted(set(json_files).difference(geojson_files))
    coco_files = [file for file in json_files if is_coco_file(file, split)]
    if split in assign_coco_splits(index, coco_files, split).values():
        return read_coco_set(index, coco_files, split)
    config = read_yolo_config(index, split)
    if config.entries or list_label_files(index):
        return read_paired_set(index, config, split)
    if coco_files:
        return read_coco_set(index, coco_files, split)
    if files := [*geojson_files, *index.select_files(".geojson", ".gpkg", ".shp")]:
        # Deferred: pyogrio loads a second copy of GDAL.
        from hsgdet.model.data.vector_layers import read_vector_set

        return read_vector_set(index, files, split)
    raise DataError(
        f"{index.directory} has no labels for '{split}' as COCO, DOTA, Pascal VOC, FAIR1M, YOLO, "
        "GeoJSON, GeoPackage or Shapefile"
    )


def _clip_labels(image: LabelledImage) -> LabelledImage:
    image = replace(image, boxes=clip_boxes(image.boxes, *read_display_size(image.path)))
    has_area = compute_box_sizes(image.boxes).min(axis=1) > 0
    if not has_area.all():
        log.warning(
            "%s: dropped %d boxes with no area inside the image", image.path, (~has_area).sum()
        )
    return image.select_labels(has_area.tolist())
