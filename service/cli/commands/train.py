"""`hsgdet train`."""

import os
from itertools import chain
from pathlib import Path
from typing import Annotated, get_args

import typer

from hsgdet.model.artifact import ModelFiles
from hsgdet.model.config import AblationComponent, EncoderKind, StemKind, TeacherName
from hsgdet.model.data.datasets import ClassNameMapper, load_split
from hsgdet.model.data.tiles import tile_large_images
from hsgdet.model.training.config import TrainingConfig
from hsgdet.service.cli.options import (
    DeviceOption,
    RenameOption,
    SparseOption,
    load_settings,
    parse_renames,
)

_FINE_TUNING_RATE = 0.2
_BATCH_SIZES = {"cpu": 6, "cuda": 80}
_TEACHERS = {"cpu": ["mser", "owl"], "cuda": ["mser", "owl", "sam"]}
_FINE_TUNING_PANEL = "Fine-tuning"
_EXPERIMENTS_PANEL = "Experiments"


def run_training(
    box_sets: Annotated[list[Path], typer.Argument(help="Directories of labelled images.")],
    out: Annotated[Path, typer.Option("--out", "-o", help="The model directory to write.")],
    unlabelled: Annotated[
        list[Path] | None, typer.Option(help="A directory of images with no boxes.")
    ] = None,
    background: Annotated[
        list[Path] | None, typer.Option(help="A directory of images with no objects.")
    ] = None,
    sparse_class: SparseOption = None,
    rename: RenameOption = None,
    min_boxes: Annotated[
        int, typer.Option(min=1, help="Rarer classes are left to discovery.")
    ] = 20,
    encoder: Annotated[EncoderKind | None, typer.Option(show_default="light")] = None,
    steps: Annotated[int, typer.Option(min=1)] = 10_000,
    until: Annotated[
        int | None,
        typer.Option(
            min=1, metavar="STEP", help="Write a servable model at this step of --steps, and exit."
        ),
    ] = None,
    seed: Annotated[int, typer.Option(min=0)] = 0,
    device: DeviceOption = None,
    batch_size: Annotated[
        int | None, typer.Option(min=1, help="Crops in a step.", show_default="6; 80 on a GPU")
    ] = None,
    workers: Annotated[
        int | None,
        typer.Option(min=0, help="Data loader processes.", show_default="0; most cores on a GPU"),
    ] = None,
    cache_gb: Annotated[float, typer.Option(min=0, help="Memory for decoded images.")] = 4,
    validate: Annotated[
        str | None, typer.Option(metavar="SPLIT", help="Score this split during the run.")
    ] = None,
    teacher: Annotated[
        list[str] | None,
        typer.Option(
            help=f"One of {', '.join(get_args(TeacherName))}.",
            show_default="mser and owl; sam too on a GPU",
        ),
    ] = None,
    teacher_fraction: Annotated[
        float,
        typer.Option(
            min=0.01, max=1, help="Fraction of labelled images that the teachers process."
        ),
    ] = 1,
    start: Annotated[
        str | None,
        typer.Option(
            "--from", help="A model to add classes to.", rich_help_panel=_FINE_TUNING_PANEL
        ),
    ] = None,
    replay: Annotated[
        int | None,
        typer.Option(
            min=1, help="Images kept of each old class.", rich_help_panel=_FINE_TUNING_PANEL
        ),
    ] = None,
    stem: Annotated[
        StemKind | None,
        typer.Option(
            help="Distil the stem of --from into this one.", rich_help_panel=_FINE_TUNING_PANEL
        ),
    ] = None,
    rate: Annotated[
        float | None,
        typer.Option(
            min=0.001, help="Scales the learning rate.", rich_help_panel=_FINE_TUNING_PANEL
        ),
    ] = None,
    hide: Annotated[
        list[str] | None,
        typer.Option(help="A class to leave unlabelled.", rich_help_panel=_EXPERIMENTS_PANEL),
    ] = None,
    without: Annotated[
        list[str] | None,
        typer.Option(
            help=f"One of {', '.join(get_args(AblationComponent))}.",
            rich_help_panel=_EXPERIMENTS_PANEL,
        ),
    ] = None,
    masked_share: Annotated[
        float,
        typer.Option(
            min=0,
            max=1,
            help="Fraction of classes masked in each batch.",
            rich_help_panel=_EXPERIMENTS_PANEL,
        ),
    ] = 0.3,
    new_decoder: Annotated[
        bool,
        typer.Option(
            "--new-decoder",
            help="Freeze the encoder and dense head of --from, and reinitialize the rest.",
            rich_help_panel=_EXPERIMENTS_PANEL,
        ),
    ] = False,
) -> None:
    """Train a model. Run the same command again to resume."""
    from hsgdet.model.runtime.torch_runtime import resolve_torch_device
    from hsgdet.model.training.comparison import format_comparison
    from hsgdet.model.training.prepare import TILE_DIRECTORY_NAME
    from hsgdet.model.training.train import RunOptions, train_model

    if (replay or new_decoder) and not start:
        raise typer.BadParameter("--replay and --new-decoder need a model", param_hint="--from")
    if start and Path(start).resolve() == out.resolve():
        raise typer.BadParameter("it would overwrite the model of --from", param_hint="--out")
    if start and encoder not in (None, ModelFiles.find(start).config.encoder):
        raise typer.BadParameter(
            f"{encoder} does not match the encoder of --from={start}", param_hint="--encoder"
        )
    if teacher and "base" in teacher and not start:
        raise typer.BadParameter("--teacher=base needs --from")
    if stem:
        base = ModelFiles.find(start).config if start else None
        if not (base and base.encoder == "light" and stem in ("patch", base.stem)):
            message = f"--stem={stem} needs --from with a light encoder to distil it from"
            raise typer.BadParameter(message)
    settings = load_settings(device=device)
    device = resolve_torch_device(settings.device)
    training_config = TrainingConfig(
        box_sets=box_sets,
        unlabelled=unlabelled or [],
        background=background or [],
        sparse_classes=sparse_class or [],
        renames=parse_renames(rename),
        min_boxes=min_boxes,
        encoder=encoder or "light",
        steps=steps,
        seed=seed,
        start=start,
        replay=replay,
        rate=rate or (_FINE_TUNING_RATE if start and not new_decoder else 1),
        hidden_classes=hide or [],
        without=without or [],
        masked_share=masked_share,
        new_decoder=new_decoder,
        batch_size=batch_size or _BATCH_SIZES[device],
        stem=stem,
        teachers=sorted(set(teacher or _TEACHERS[device])),
        teacher_fraction=teacher_fraction,
    )
    if workers is None:
        workers = max((os.cpu_count() or 1) - 1, 1) if device == "cuda" else 0
    lexicon = training_config.load_lexicon(out)
    names = ClassNameMapper((word.name for word in lexicon.words), training_config.renames)
    validation_sets = [
        load_split(directory, validate, training_config.sparse_classes, names)
        for directory in box_sets
        if validate
    ]
    cache = settings.cache_dir / "teachers"
    validation_images = tile_large_images([*chain(*validation_sets)], cache / TILE_DIRECTORY_NAME)
    options = RunOptions(device, workers, round(cache_gb * 2**30), validation_images, until)
    train_model(training_config, out, cache, options)
    if start:
        base_files, files = ModelFiles.find(start), ModelFiles.find(out)
        images = validation_images or tile_large_images(
            training_config.load_images(files.config.taxonomy.classes), cache / TILE_DIRECTORY_NAME
        )
        typer.echo(f"Scores on the {validate or 'training'} images:")
        typer.echo(format_comparison(base_files, files, images, device))
    typer.echo(f"Done. Serve it with: hsgdet serve --model {out}")
