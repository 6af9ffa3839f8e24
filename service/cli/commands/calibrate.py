"""`hsgdet calibrate`."""

from pathlib import Path
from typing import Annotated

import typer

from hsgdet.model.artifact import ModelFiles
from hsgdet.model.config import CONFIG_FILE
from hsgdet.model.data.datasets import ClassNameMapper, load_split
from hsgdet.service.cli.options import (
    DeviceOption,
    RenameOption,
    SparseOption,
    load_settings,
    parse_renames,
)


def calibrate_model(
    box_sets: Annotated[
        list[str],
        typer.Argument(metavar="SET[=SPLIT]...", help="Labelled images; train by default."),
    ],
    model: Annotated[
        Path, typer.Option(exists=True, file_okay=False, help="The model directory to update.")
    ],
    max_images: Annotated[int, typer.Option(min=1, help="Images per set, evenly spaced.")] = 600,
    sparse_class: SparseOption = None,
    rename: RenameOption = None,
    device: DeviceOption = None,
) -> None:
    """Fit a model's thresholds, and store them with its weights."""
    from hsgdet.service.evaluation.calibration import calibrate_thresholds
    from hsgdet.service.inference.loading import open_batcher

    settings, files = load_settings(device=device), ModelFiles.find(model.resolve())
    names, images = ClassNameMapper(files.config.taxonomy.classes, parse_renames(rename)), []
    for directory, _, split in (text.partition("=") for text in box_sets):
        loaded = load_split(Path(directory), split or "train", sparse_class or (), names)
        images += loaded[:: len(loaded) // max_images + 1]
    with open_batcher(settings, files) as batcher:
        thresholds = calibrate_thresholds(files, batcher, images, settings.max_scene_pixels)
    files.config.model_copy(update={"thresholds": thresholds}).save(files.directory)
    for name, value in thresholds:
        if isinstance(value, float | int):
            typer.echo(f"{name:24}{getattr(files.config.thresholds, name):8.3f} -> {value:.3f}")
    typer.echo(f"Wrote {model / CONFIG_FILE}")
