"""`hsgdet corpus`."""

from collections import Counter, defaultdict
from pathlib import Path
from typing import Annotated

import typer

from hsgdet.model.data.coco import read_coco_stems
from hsgdet.service.cli.options import SparseOption
from hsgdet.service.cli.terminal import escape_unprintable


def build_corpus(
    datasets: Annotated[
        list[str], typer.Argument(metavar="NAME=DIRECTORY...", help="As in dota=DOTAv1.")
    ],
    out: Annotated[Path, typer.Option("--out", "-o", help="The directory to write.")],
    exclude: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=FILE", help="Exclude the images that this COCO file lists."),
    ] = None,
    sparse_class: SparseOption = None,
) -> None:
    """Convert datasets into one class-balanced set of chips for `hsgdet train`."""
    from hsgdet.model.corpus.writer import write_corpus

    directories = dict(map(_parse_named_path, datasets))
    if len(directories) < len(datasets):
        raise typer.BadParameter("dataset names must be unique")
    excluded_stems: dict[str, set[str]] = defaultdict(set)
    for name, file in map(_parse_named_path, exclude or []):
        if name not in directories:
            raise typer.BadParameter(f"no dataset is named {name!r}", param_hint="--exclude")
        excluded_stems[name] |= read_coco_stems(file)
    for split, chips in write_corpus(directories, out, excluded_stems, sparse_class or []).items():
        counts = Counter(name for chip in chips for name in set(chip.labels))
        by_class = ", ".join(f"{name} {count}" for name, count in counts.most_common())
        typer.echo(escape_unprintable(f"{split}: {len(chips)} chips; by class: {by_class}"))


def _parse_named_path(text: str) -> tuple[str, Path]:
    name, _, path = text.partition("=")
    if not (name.isidentifier() and path):
        raise typer.BadParameter(f"write {text!r} as name=path, with a name such as dota")
    return name, Path(path)
