"""`hsgdet eval`."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

import typer

from hsgdet.model.artifact import ModelFiles
from hsgdet.model.data.datasets import ClassNameMapper, load_split
from hsgdet.model.data.images import DataError, load_image_directory
from hsgdet.model.data.provenance import drop_training_images
from hsgdet.model.data.splits import TRAIN_SPLIT, normalize_split_name
from hsgdet.model.metrics import list_scored_classes
from hsgdet.model.postprocess import build_output_decoder
from hsgdet.model.runtime.interface import ALL_OUTPUTS
from hsgdet.service.cli.options import (
    DeviceOption,
    ModelOption,
    RenameOption,
    SparseOption,
    load_settings,
    parse_renames,
)
from hsgdet.service.cli.terminal import escape_unprintable


def run_evaluation(
    box_set: Annotated[Path, typer.Argument(help="A directory of labelled images.")],
    split: str = "val",
    out: Annotated[
        Path, typer.Option("--out", "-o", dir_okay=False, help="The JSON file to write.")
    ] = Path("eval.json"),
    discover: Annotated[
        str | None, typer.Option(metavar="SPLIT", help="Stream this split first, with no labels.")
    ] = None,
    stream: Annotated[
        list[Path] | None, typer.Option(help="Stream this directory of images too.")
    ] = None,
    every: Annotated[
        int, typer.Option(min=1, metavar="N", help="Score and stream only every Nth image.")
    ] = 1,
    stream_every: Annotated[
        int | None,
        typer.Option(min=1, metavar="N", help="Stream every Nth image.", show_default="--every"),
    ] = None,
    sparse_class: SparseOption = None,
    rename: RenameOption = None,
    model: ModelOption = None,
    device: DeviceOption = None,
) -> None:
    """Score known classes, unknown objects and, after streaming, the classes discovered."""
    from hsgdet.service.detection.pipeline import open_pipeline
    from hsgdet.service.evaluation.run import evaluate_model
    from hsgdet.service.evaluation.streaming import run_discovery
    from hsgdet.service.evaluation.summary import format_summary
    from hsgdet.service.inference.loading import load_runtime, open_batcher

    settings = load_settings(model=model, device=device)
    files = ModelFiles.find(settings.model)
    spellings = [*files.config.taxonomy.classes, *(word.name for word in files.lexicon.words)]
    names = ClassNameMapper(spellings, parse_renames(rename))
    is_training_split = normalize_split_name(split) == TRAIN_SPLIT
    # In a set with no splits, every image that is neither trained on nor streamed is scored.
    hold_out = is_training_split or bool(discover)
    images = load_split(box_set, split, sparse_class or (), names, hold_out=hold_out)
    if not is_training_split:
        images = drop_training_images(images, files.directory)
    images = images[::every]
    if not list_scored_classes(images):
        raise DataError(f"the '{split}' split of {box_set} holds no boxes to score against")
    streamed = load_split(box_set, discover, sparse_class or (), names) if discover else []
    streamed += [image for directory in stream or [] for image in load_image_directory(directory)]
    streamed = streamed[:: stream_every or every]
    if {i.path.resolve() for i in images} & {i.path.resolve() for i in streamed}:
        raise DataError("some images would be both streamed and scored; use disjoint sets")

    out.parent.mkdir(parents=True, exist_ok=True)
    contact_sheet_path = out.with_name(f"{out.stem}-classes.html")
    runtime = load_runtime(settings, files, ALL_OUTPUTS)
    discovery = None
    if streamed:
        # Use a temporary store, never the configured one.
        with (
            TemporaryDirectory() as data_directory,
            open_pipeline(settings.with_embedded_store(Path(data_directory)), runtime) as pipeline,
        ):
            discovery = run_discovery(pipeline, streamed, contact_sheet_path)
    decoder = build_output_decoder(files, settings.unknown_score, settings.attributes)
    with open_batcher(settings, files, runtime) as batcher:
        scores = evaluate_model(
            files, batcher, decoder, images, settings.max_scene_pixels, discovery
        )
    out.write_text(scores.model_dump_json(indent=1), "utf-8")
    for line in format_summary(scores):
        typer.echo(escape_unprintable(line))
    typer.echo(f"Wrote {out} and {contact_sheet_path}" if streamed else f"Wrote {out}")
