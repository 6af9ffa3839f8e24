"""The published datasets: where their files are, and how their classes map to the model's."""

import csv
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from hsgdet.model.data.datasets import load_split
from hsgdet.model.data.images import (
    DataError,
    Label,
    LabelledImage,
    load_image_directory,
    read_display_size,
)
from hsgdet.model.data.label_files import read_dota, read_xml, read_yolo
from hsgdet.model.data.parsing import read_text

LabelledFiles = Iterator[tuple[Path, list[Label]]]
_MIN_EDGE_BOX_SIDE = 6

# Classes are given by their number in the label files, or by their name there.
_XVIEW_CLASSES = {
    "airplane": (0, 1, 2),
    "helicopter": (3,),
    "vehicle": (*range(4, 17), 39, 44),
    "ship": tuple(range(23, 33)),
    "storage tank": (55,),
}
_XVIEW_OTHER_KINDS = {
    "train": (17, 18),
    "freight car": (19, 20),
    "tank car": (21,),
    "locomotive": (22,),
    "tower crane": (34,),
    "gantry crane": (35, 37),
    "forklift": (36,),
    "dump truck": (40,),
    "bulldozer": (33, 41, 42, 45),
    "excavator": (38, 43),
    "hut": (46,),
    "shed": (47,),
    "building": (48, 50),
    "hangar": (49,),
    "shipping container": (57,),
    "transmission tower": (58,),
    "radio tower": (59,),
}
_XVIEW_CLASS_COUNT = 60
_SIMD_CLASSES = {
    "vehicle": (0, 1, 2, 3, 4, 11, 12),
    "airplane": (5, 6, 7, 8, 9),
    "helicopter": (13,),
    "ship": (14,),
}
_SIMD_CLASS_COUNT = 15
_DOTA_CLASSES = {
    "airplane": ("plane",),
    "vehicle": ("small-vehicle", "large-vehicle"),
    "football field": ("soccer-ball-field",),
} | {
    name.replace("-", " "): (name,)
    for name in (
        "baseball-diamond", "basketball-court", "bridge", "ground-track-field", "harbor",
        "helicopter", "roundabout", "ship", "storage-tank", "swimming-pool", "tennis-court",
    )
}  # fmt: skip
_FAIR1M_CLASSES = {
    "airplane": (
        "A220", "A321", "A330", "A350", "ARJ21", "Boeing737", "Boeing747", "Boeing777",
        "Boeing787", "C919", "other-airplane",
    ),
    "ship": (
        "Dry Cargo Ship", "Engineering Ship", "Fishing Boat", "Liquid Cargo Ship", "Motorboat",
        "Passenger Ship", "Tugboat", "Warship", "other-ship",
    ),
    "vehicle": (
        "Bus", "Cargo Truck", "Dump Truck", "Small Car", "Trailer", "Truck Tractor", "Van",
        "other-vehicle",
    ),
    "baseball diamond": ("Baseball Field",),
    "basketball court": ("Basketball Court",),
    "bridge": ("Bridge",),
    "football field": ("Football Field",),
    "intersection": ("Intersection",),
    "roundabout": ("Roundabout",),
    "tennis court": ("Tennis Court",),
}  # fmt: skip
_FAIR1M_OTHER_KINDS = {"excavator": ("Excavator",), "tractor": ("Tractor",)}


@dataclass(frozen=True)
class Dataset:
    read_files: Callable[[Path], LabelledFiles]
    max_chips: int
    classes: Mapping[str, tuple[str | int, ...]] = field(default_factory=dict)
    other_kinds: Mapping[str, tuple[str | int, ...]] = field(default_factory=dict)
    """Lexicon words that supervise class-agnostic boxes. A label in neither table is dropped."""
    sparse_classes: Mapping[str, tuple[str | int, ...]] = field(default_factory=dict)
    """Each is fully labelled only in images that have a label of one of these kinds."""
    jpeg_quality: int = 75
    """Near that of the published JPEGs, which aligned chips then reproduce closely."""

    def load(self, directory: Path) -> list[LabelledImage]:
        tables = {**self.classes, **self.other_kinds}
        names = {str(kind): name for name, kinds in tables.items() for kind in kinds}
        images = []
        for path, labels in self.read_files(directory):
            present = {label.name for label in labels}
            incomplete = {
                name
                for name, kinds in self.sparse_classes.items()
                if present.isdisjoint(map(str, kinds))
            }
            renamed = [row._replace(name=names[row.name]) for row in labels if row.name in names]
            images.append(
                LabelledImage.from_labels(path, renamed, self.classes.keys() - incomplete)
            )
        return images


def _pair_files(directory: Path, image_glob: str, label_glob: str) -> list[tuple[Path, Path]]:
    label_files = {path.stem: path for path in directory.rglob(label_glob)}
    images = sorted(directory.rglob(image_glob))
    pairs = [(image, label_files[image.stem]) for image in images if image.stem in label_files]
    if not pairs:
        raise DataError(f"{directory} holds no {image_glob} with a {label_glob} of the same name")
    return pairs


def _read_dota(directory: Path) -> LabelledFiles:
    for image, file in _pair_files(directory, "images/train/*", "train_original/*.txt"):
        yield image, read_dota(file)


def _read_fair1m(directory: Path) -> LabelledFiles:
    for image, file in _pair_files(directory, "images/*", "labelXml/*.xml"):
        yield image, read_xml(file)


def _read_numbered_yolo(image: Path, file: Path, class_count: int) -> list[Label]:
    """Read YOLO labels, without the slivers that tiling left at the image's edges."""
    width, height = read_display_size(image)

    def is_sliver(x1: float, y1: float, x2: float, y2: float) -> bool:
        return min(x2, y2, width - x1, height - y1) < _MIN_EDGE_BOX_SIDE

    labels = read_yolo(file, {n: str(n) for n in range(class_count)}, (width, height))
    return [label for label in labels if not is_sliver(*label.box)]


def _read_xview(directory: Path) -> LabelledFiles:
    for image, file in _pair_files(directory, "img_*.jpg", "img_*.txt"):
        yield image, _read_numbered_yolo(image, file, _XVIEW_CLASS_COUNT)


def _read_simd(directory: Path) -> LabelledFiles:
    for image, file in _pair_files(directory, "*.jpg", "*.txt"):
        yield image, _read_numbered_yolo(image, file, _SIMD_CLASS_COUNT)


def _read_mar20(directory: Path) -> LabelledFiles:
    labels = defaultdict(list)
    for table in sorted(directory.rglob("metadata.csv")):
        for row in csv.DictReader(read_text(table).splitlines()):
            x1, y1, x2, y2 = (float(row[key]) for key in ("x_min", "y_min", "x_max", "y_max"))
            labels[table.parent / row["filename"]].append(Label("aircraft", (x1, y1, x2, y2)))
    if not labels:
        raise DataError(f"{directory} holds no metadata.csv with boxes")
    yield from ((path, rows) for path, rows in labels.items() if path.is_file())


def _read_unlabelled(directory: Path) -> LabelledFiles:
    yield from ((image.path, []) for image in load_image_directory(directory))


DATASETS = {
    "dota": Dataset(
        _read_dota, 5200, _DOTA_CLASSES, {}, {"vehicle": ("small-vehicle",)}, jpeg_quality=70
    ),
    "fair1m": Dataset(
        _read_fair1m, 1000, _FAIR1M_CLASSES, _FAIR1M_OTHER_KINDS, {"vehicle": ("Small Car", "Van")}
    ),
    "xview": Dataset(_read_xview, 3000, _XVIEW_CLASSES, _XVIEW_OTHER_KINDS, jpeg_quality=85),
    "mar20": Dataset(_read_mar20, 150, {"airplane": ("aircraft",)}),
    "simd": Dataset(_read_simd, 200, _SIMD_CLASSES, {}, {"vehicle": ()}),
    "rsscn7": Dataset(_read_unlabelled, 500),
}
OTHER_SET = Dataset(_read_unlabelled, 1000)
"""The chip count and quality for a set in any of the formats that `hsgdet train` reads."""


def load_dataset(name: str, directory: Path, sparse_classes: list[str]) -> list[LabelledImage]:
    """The training images of a published dataset, or the `train` split of any other set."""
    if name in DATASETS:
        return DATASETS[name].load(directory)
    return load_split(directory, "train", sparse_classes)
