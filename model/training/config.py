"""The data and hyperparameters of a training run."""

import zlib
from collections import Counter
from collections.abc import Collection, Iterable
from pathlib import Path

import numpy as np
from pydantic import BaseModel

from hsgdet.model.artifact import ModelFiles
from hsgdet.model.config import AblationComponent, EncoderKind, StemKind, TeacherName
from hsgdet.model.data.datasets import ClassNameMapper, load_split, normalize_class_name
from hsgdet.model.data.images import DataError, LabelledImage, load_image_directory
from hsgdet.model.lexicon.lexicon import Lexicon

CHECKPOINT_FILE = "checkpoint.safetensors"


class TrainingConfig(BaseModel, frozen=True):
    """Checkpoints store this, so a new field needs a default that preserves behaviour."""

    box_sets: list[Path]
    unlabelled: list[Path]
    background: list[Path]
    sparse_classes: list[str]
    min_boxes: int
    encoder: EncoderKind
    steps: int
    seed: int
    renames: dict[str, str] = {}
    hidden_classes: list[str] = []
    start: str | None = None
    """A model to continue from."""
    replay: int | None = None
    new_decoder: bool = False
    rate: float = 1
    without: list[AblationComponent] = []
    masked_share: float = 0.3
    batch_size: int = 0
    """Crops of 320 px in a step, or their area in larger ones. 0 in checkpoints before format 3."""
    stem: StemKind | None = None
    """The default is that of `start`."""
    teachers: list[TeacherName] = ["mser", "owl"]
    teacher_fraction: float = 1
    """The fraction of `box_sets` images that the teachers process. They process all others."""

    def load_lexicon(self, output_directory: Path | None = None) -> Lexicon:
        """Return the lexicon of a run to resume, or else that of `start`, or the shipped one."""
        if output_directory and (output_directory / CHECKPOINT_FILE).exists():
            return ModelFiles.find(output_directory).lexicon
        return ModelFiles.find(self.start).lexicon if self.start else Lexicon.load()

    def load_images(self, spellings: Iterable[str]) -> list[LabelledImage]:
        """Load all images, without hidden classes' labels or their unlabelled directories."""
        names = ClassNameMapper(spellings, self.renames)
        sets = [load_split(f, "train", self.sparse_classes, names) for f in self.box_sets]
        hidden = set(map(names, self.hidden_classes))
        if missing := hidden.difference(*(i.labelled_classes for images in sets for i in images)):
            raise DataError(f"cannot hide {', '.join(sorted(missing))}: no set has such a class")
        excluded_names = {
            normalize_class_name(name) + plural for name in hidden for plural in ("", "s")
        }
        for directory in self.unlabelled:
            images = load_image_directory(directory)
            sets.append(
                [
                    i
                    for i in images
                    if normalize_class_name(i.path.parent.name) not in excluded_names
                ]
            )
        sets += [
            load_image_directory(directory, is_background=True) for directory in self.background
        ]
        return [image.drop_classes(hidden) for images in sets for image in images]

    def select_classes(self, images: list[LabelledImage], old: Collection[str] = ()) -> list[str]:
        """Return `old` and the classes with `min_boxes` boxes. Rarer ones are left to discovery."""
        counts = Counter(n for image in images for n in image.labels if n in image.labelled_classes)
        classes = sorted({*old, *(name for name, n in counts.items() if n >= self.min_boxes)})
        if not classes:
            raise DataError(f"no class has {self.min_boxes} boxes; add labels or lower --min-boxes")
        return classes

    def is_shown_to_teachers(self, image: LabelledImage) -> bool:
        """Decide by a hash of the file name, so that hiding a class does not change the result."""
        position = zlib.crc32(image.path.name.encode()) / 2**32
        return not image.labelled_classes or position < self.teacher_fraction

    def select_replay_images(
        self, images: list[LabelledImage], old: Collection[str]
    ) -> list[LabelledImage]:
        """Keep images with a new class or no labels, and `replay` images of each old class."""
        if self.replay is None:
            return images
        new = set(self.select_classes(images, old)) - set(old)
        kept = {i for i, image in enumerate(images) if not image.labels or new & set(image.labels)}
        order = np.random.default_rng(self.seed).permutation(len(images)).tolist()
        for name in old:
            kept.update([i for i in order if name in images[i].labels][: self.replay])
        return [images[i] for i in sorted(kept)]
