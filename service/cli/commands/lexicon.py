"""`hsgdet lexicon`."""

from pathlib import Path
from typing import Annotated

import typer

import hsgdet.model
from hsgdet.model.artifact import ModelFiles
from hsgdet.model.clip.files import find_clip_directory
from hsgdet.model.errors import ModelError
from hsgdet.model.lexicon.lexicon import LEXICON_DIRECTORY_NAME
from hsgdet.service.settings import Settings


def generate_lexicon(
    model: Annotated[
        Path | None, typer.Option(help="The model directory whose lexicon is replaced.")
    ] = None,
    out: Annotated[
        Path | None, typer.Option("--out", "-o", help="An output directory, instead of --model.")
    ] = None,
    words: Annotated[
        Path | None,
        typer.Option(exists=True, dir_okay=False, help="A word list.", show_default="built in"),
    ] = None,
    attributes: Annotated[
        Path | None,
        typer.Option(
            exists=True, dir_okay=False, help="An attribute list.", show_default="built in"
        ),
    ] = None,
    wordnet: Annotated[Path, typer.Option(help="WordNet 3.0's database files.")] = Path(
        "/usr/share/wordnet"
    ),
) -> None:
    """Build a lexicon from a word list, WordNet and CLIP's text encoder."""
    if model and not out:
        output_directory = ModelFiles.find(str(model)).directory / LEXICON_DIRECTORY_NAME
    elif out and not model:
        output_directory = out
    else:
        raise typer.BadParameter("give exactly one of --model and --out")
    if _is_inside_package(output_directory):
        raise typer.BadParameter(
            f"{output_directory} is inside the installed package; "
            "copy the model directory elsewhere, or choose another --out"
        )

    from hsgdet.model.lexicon.build import DEFAULT_ATTRIBUTE_LIST, DEFAULT_WORD_LIST, build_lexicon

    lexicon = build_lexicon(
        wordnet,
        words or DEFAULT_WORD_LIST,
        attributes or DEFAULT_ATTRIBUTE_LIST,
        uses_large_clip=Settings().large_clip and _has_large_clip(),
    )
    lexicon.save(output_directory)
    typer.echo(f"Wrote {len(lexicon.words)} words to {output_directory}")


def _has_large_clip() -> bool:
    try:
        find_clip_directory("large")
    except ModelError as error:
        typer.echo(f"Only ViT-B/32 will name classes from this lexicon: {error}", err=True)
        return False
    return True


def _is_inside_package(path: Path) -> bool:
    # In an editable install, the subpackages are symbolic links to other directories.
    root = Path(hsgdet.model.__file__).parents[1]
    directories = [root, *(child for child in root.iterdir() if child.is_dir())]
    return any(path.resolve().is_relative_to(directory.resolve()) for directory in directories)
