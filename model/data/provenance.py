"""The record of the images that a model or a corpus was made from, which evaluation skips."""

import logging
from collections.abc import Iterable, Sequence
from pathlib import Path

from hsgdet.model.artifact import SHIPPED_MODELS_DIRECTORY
from hsgdet.model.data.images import DataError, LabelledImage
from hsgdet.model.imagery.source import ImageSource

TRAINING_IMAGES_FILE = "training_images.txt"
log = logging.getLogger(__name__)


def record_training_images(
    directory: Path, images: Iterable[Path], inherited: Iterable[Path] = ()
) -> None:
    """Add the SHA-256 of each image to the record in `directory`.

    Args:
        inherited: directories whose records are added too: a base model's, or a corpus's.
    """
    digests = set(map(_compute_digest, set(images)))
    digests.update(*map(_read_digests, [directory, *inherited]))
    directory.mkdir(parents=True, exist_ok=True)
    (directory / TRAINING_IMAGES_FILE).write_text("\n".join(sorted(digests)), "ascii")


def drop_training_images(
    images: Sequence[LabelledImage], model_directory: Path
) -> list[LabelledImage]:
    """Return the images that the model was not trained on. Raises DataError if none is left."""
    if not (digests := _read_digests(model_directory)):
        if model_directory.parent != SHIPPED_MODELS_DIRECTORY:
            log.warning(
                "%s has no %s, so images that it was trained on cannot be skipped",
                *(model_directory, TRAINING_IMAGES_FILE),
            )
        return list(images)
    unseen = [image for image in images if _compute_digest(image.path) not in digests]
    if images and not unseen:
        raise DataError(f"{model_directory} was trained on all {len(images)} images; score others")
    if len(unseen) < len(images):
        log.info("skipped %d images that the model was trained on", len(images) - len(unseen))
    return unseen


def _read_digests(directory: Path) -> set[str]:
    file = directory / TRAINING_IMAGES_FILE
    return set(file.read_text("ascii").split()) if file.is_file() else set()


def _compute_digest(path: Path) -> str:
    return ImageSource(None, path).digest
