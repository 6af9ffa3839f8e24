"""`hsgdet vocabulary`: it opens the store itself, so it works with or without a running server."""

import os
import re
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from hsgdet.graph_store.sightings.sighting import SHA256_PATTERN
from hsgdet.graph_store.vocabulary.store import Mode
from hsgdet.service.cli.options import (
    BandsOption,
    DataDirOption,
    GsdOption,
    ModelOption,
    load_settings,
)
from hsgdet.service.cli.terminal import escape_unprintable
from hsgdet.service.options import MAX_SQL_INTEGER

if TYPE_CHECKING:
    from hsgdet.graph_store.editing.editor import EditResult, VocabularyEditor
    from hsgdet.service.cli.context import CliContext

app = typer.Typer(help="Review and edit the vocabulary.", no_args_is_help=True)
ClassArgument = Annotated[str, typer.Argument(metavar="CLASS", help="An id or a name.")]
Members = Annotated[list[int], typer.Argument(help="Ids, as `members` prints them.")]
Version = Annotated[int, typer.Argument(min=1, max=MAX_SQL_INTEGER)]
Limit = Annotated[int, typer.Option(min=1, max=MAX_SQL_INTEGER)]
ExistingFile = Annotated[Path, typer.Argument(exists=True, dir_okay=False)]


@app.callback()
def choose_store(
    context: typer.Context,
    data_dir: DataDirOption = None,
    model: ModelOption = None,
) -> None:
    from hsgdet.service.cli.context import CliContext

    context.obj = CliContext(load_settings(data_dir=data_dir, model=model))


def _get_cli_context(context: typer.Context) -> "CliContext":
    return context.obj


def _create_editor(cli_context: "CliContext") -> "VocabularyEditor":
    from hsgdet.service.curation.editing import create_editor

    return create_editor(cli_context.store, cli_context.files)


def _write_private_file(path: Path, content: bytes) -> None:
    """Create `path` readable only by its owner. An existing file keeps its mode."""
    with open(path, "wb", opener=partial(os.open, mode=0o600)) as file:
        file.write(content)


def _print_row(*cells: object) -> None:
    typer.echo("\t".join(escape_unprintable(str(cell)) for cell in cells))


def _print_result(result: "EditResult") -> None:
    _print_row(f"version {result.version}: {result.summary}")


@app.command("list")
def print_classes(
    context: typer.Context,
    state: Annotated[str, typer.Option(help="live, listed, suggested, rejected, ...")] = "listed",
    origin: Annotated[str | None, typer.Option(help="seed, discovered or user.")] = None,
    search: str = "",
) -> None:
    """Print the classes as a tree."""
    from hsgdet.service.curation.listing import Branch, ListOptions, list_classes

    def print_branch(branch: Branch, depth: int) -> None:
        _print_row(branch.id, branch.origin.ljust(10), branch.state.ljust(9), branch.support,
             "  " * depth + branch.name)  # fmt: skip
        for child in branch.children:
            print_branch(child, depth + 1)

    filters = {"state": state, "origin": origin, "search": search, "tree": True}
    listing = list_classes(
        _get_cli_context(context).store.load_latest(), ListOptions.model_validate(filters), {}
    )
    _print_row("id", "origin".ljust(10), "state".ljust(9), "support", "name")
    for root in listing.classes:
        print_branch(Branch.model_validate(root), 0)


@app.command("show")
def show_class(context: typer.Context, class_: ClassArgument) -> None:
    """Print a class's evidence as JSON."""
    from hsgdet.service.curation.evidence import gather_evidence
    from hsgdet.service.curation.ranking import MemberRanker

    cli_context = _get_cli_context(context)
    vocabulary = cli_context.store.load_latest()
    class_id = vocabulary.resolve_merges(cli_context.resolve_class_id(class_)).id
    evidence = gather_evidence(
        MemberRanker(cli_context.store),
        vocabulary,
        cli_context.files,
        class_id,
        cli_context.read_training_status().classes,
    )
    typer.echo(evidence.model_dump_json(indent=1))


@app.command("members")
def list_members(
    context: typer.Context,
    class_: ClassArgument,
    crops: Annotated[
        Path | None, typer.Option(help="A directory to write ID.jpg files to.")
    ] = None,
) -> None:
    """List a class's members, the most typical first."""
    from hsgdet.graph_store.sightings.queries import read_sightings
    from hsgdet.service.curation.evidence import encode_crop_jpeg, rank_members

    cli_context = _get_cli_context(context)
    for member in rank_members(
        cli_context.store, cli_context.store.load_latest(), cli_context.resolve_class_id(class_)
    ):
        _print_row(member.id, f"{member.similarity:.2f}", member.filename or member.source)
        if crops:
            crops.mkdir(mode=0o700, parents=True, exist_ok=True)
            for sighting in read_sightings(cli_context.store, [int(member.id)]).values():
                _write_private_file(crops / f"{member.id}.jpg", encode_crop_jpeg(sighting))


@app.command("rename")
def rename_class(context: typer.Context, class_: ClassArgument, name: str) -> None:
    """Rename a class."""
    cli_context = _get_cli_context(context)
    _print_result(
        _create_editor(cli_context).edit_class(cli_context.resolve_class_id(class_), name=name)
    )


@app.command("move")
def move_class(context: typer.Context, class_: ClassArgument, parent: str) -> None:
    """Move a class under another parent."""
    cli_context = _get_cli_context(context)
    _print_result(
        _create_editor(cli_context).edit_class(
            cli_context.resolve_class_id(class_), parent_id=cli_context.resolve_class_id(parent)
        )
    )


@app.command("merge")
def merge_class(context: typer.Context, class_: ClassArgument, into: str) -> None:
    """Merge a class into another."""
    cli_context = _get_cli_context(context)
    _print_result(
        _create_editor(cli_context).merge_class(
            cli_context.resolve_class_id(class_), cli_context.resolve_class_id(into)
        )
    )


@app.command("split")
def split_class(context: typer.Context, class_: ClassArgument, name: str, members: Members) -> None:
    """Split members off into a new class."""
    cli_context = _get_cli_context(context)
    _print_result(
        _create_editor(cli_context).split_class(cli_context.resolve_class_id(class_), members, name)
    )


@app.command("eject")
def eject_members(context: typer.Context, class_: ClassArgument, members: Members) -> None:
    """Remove members from a class."""
    cli_context = _get_cli_context(context)
    _print_result(
        _create_editor(cli_context).eject_members(cli_context.resolve_class_id(class_), members)
    )


@app.command("confirm")
def confirm_class(context: typer.Context, class_: ClassArgument) -> None:
    """Confirm a class. A suggested class is detected from now on."""
    cli_context = _get_cli_context(context)
    _print_result(_create_editor(cli_context).confirm_class(cli_context.resolve_class_id(class_)))


@app.command("reject")
def reject_class(context: typer.Context, class_: ClassArgument) -> None:
    """Stop detecting a class, and prevent its rediscovery."""
    cli_context = _get_cli_context(context)
    _print_result(_create_editor(cli_context).reject_class(cli_context.resolve_class_id(class_)))


@app.command("add")
def add_class(context: typer.Context, name: str, parent: str | None = None) -> None:
    """Add a class by name alone."""
    from hsgdet.service.curation.teaching import NewClass, add_class_by_name

    cli_context = _get_cli_context(context).allow_store_creation()
    new = NewClass(name=name, parent_id=cli_context.resolve_class_id(parent) if parent else None)
    _print_result(add_class_by_name(_create_editor(cli_context), cli_context.files, new))


@app.command("teach")
def teach_class(
    context: typer.Context,
    name: str,
    images: Annotated[list[Path], typer.Argument(exists=True, dir_okay=False)],
    box: Annotated[
        list[str], typer.Option(help="x1,y1,x2,y2; with several images, 2:x1,y1,x2,y2 and so on.")
    ],
    parent: str | None = None,
    bands: BandsOption = None,
    gsd: GsdOption = None,
    train: Annotated[
        bool, typer.Option(help="Train the adapter before returning, which takes about a minute.")
    ] = True,
) -> None:
    """Add a class from a few boxes on images."""
    from hsgdet.model.imagery.local_files import make_local_source
    from hsgdet.service.adapters.foreground import train_in_foreground
    from hsgdet.service.curation import teaching

    cli_context = _get_cli_context(context).allow_store_creation()
    parent_id = cli_context.resolve_class_id(parent) if parent else None
    teach_options = teaching.TeachOptions(
        name=name, parent_id=parent_id, box=box, bands=bands, gsd=gsd
    )
    sources, limit = (
        [make_local_source(path, None) for path in images],
        cli_context.settings.max_scene_pixels,
    )
    _print_result(
        teaching.teach_from_boxes(
            _create_editor(cli_context),
            cli_context.files,
            cli_context.embed,
            teach_options,
            sources,
            limit,
        )
    )
    settings, files, store = cli_context.settings, cli_context.files, cli_context.store
    if train and "failed" in train_in_foreground(settings, files, store, _print_row):
        raise typer.Exit(1)


@app.command("train")
def train_classes(context: typer.Context) -> None:
    """Train the adapter for the classes that are pending or have failed, as a worker would."""
    from hsgdet.service.adapters.foreground import train_in_foreground

    cli_context = _get_cli_context(context)
    settings, files, store = cli_context.settings, cli_context.files, cli_context.store
    if not settings.adapter_training:
        raise typer.BadParameter("HSGDET_ADAPTER_TRAINING is false")
    if store.load_latest().fingerprint != files.fingerprint:
        raise typer.BadParameter(
            "the store's embeddings are from other weights; run a server or a worker first"
        )
    if not (states := train_in_foreground(settings, files, store, _print_row, retry_failed=True)):
        _print_row("no class needs training")
    raise typer.Exit(1 if "failed" in states else 0)


@app.command("history")
def list_history(
    context: typer.Context,
    limit: Limit = 30,
    growth: Annotated[bool, typer.Option(help="Include versions that only add evidence.")] = False,
) -> None:
    """List versions, the newest first."""
    from hsgdet.graph_store.vocabulary.history import read_changes

    for change in read_changes(_get_cli_context(context).store, limit, include_growth=growth):
        _print_row(
            change.version, f"{change.created_at:%Y-%m-%d %H:%M}Z", change.actor, change.summary
        )


@app.command("diff")
def print_diff(context: typer.Context, old: Version, new: Version) -> None:
    """Print each class that differs between two versions, as a line of JSON."""
    from hsgdet.graph_store.vocabulary import history

    store = _get_cli_context(context).store
    for change in history.diff_vocabularies(store.load_version(old), store.load_version(new)):
        typer.echo(change.model_dump_json())


@app.command("undo")
def undo_version(context: typer.Context, version: Version) -> None:
    """Undo the edit that created a version."""
    _print_result(_create_editor(_get_cli_context(context)).undo_version(version))


@app.command("rollback")
def roll_back(context: typer.Context, version: Version) -> None:
    """Create a new version with an earlier version's classes."""
    _print_result(_create_editor(_get_cli_context(context)).roll_back(version))


@app.command("mode")
def print_or_set_mode(
    context: typer.Context, mode: Annotated[Mode | None, typer.Argument()] = None
) -> None:
    """Print or set the discovery mode."""
    if mode:
        _get_cli_context(context).allow_store_creation().store.set_mode(mode)
    _print_row(_get_cli_context(context).store.read_head().mode)


@app.command("export")
def write_export(
    context: typer.Context, file: Annotated[Path, typer.Argument(dir_okay=False)]
) -> None:
    """Write the vocabulary and its exemplars to one file."""
    from hsgdet.graph_store.editing.export import export_vocabulary

    export = export_vocabulary(_get_cli_context(context).store)
    _write_private_file(file, export.model_dump_json().encode())


@app.command("import")
def import_file(context: typer.Context, file: ExistingFile) -> None:
    """Add an exported vocabulary's classes to this one."""
    from hsgdet.service.curation.importing import read_export

    cli_context = _get_cli_context(context)
    export = read_export(
        file.read_bytes(), cli_context.files, cli_context.embed, cli_context.check_adapter
    )
    _print_result(_create_editor(cli_context.allow_store_creation()).import_classes(export))


@app.command("sources")
def list_sources(context: typer.Context, limit: Limit = 100) -> None:
    """List the images that stored sightings came from, the most recent first."""
    from hsgdet.graph_store.sightings.queries import read_sources

    for source in read_sources(_get_cli_context(context).store, 0, limit):
        _print_row(source.source, source.sightings, source.filename or "")


@app.command("purge")
def purge_source(
    context: typer.Context,
    source: Annotated[str, typer.Argument(help="The image file, or its SHA-256.")],
) -> None:
    """Erase what one image contributed, crops included. This cannot be undone."""
    from hsgdet.model.imagery.source import ImageSource
    from hsgdet.service.stores import open_buffer

    digest = (
        source if re.fullmatch(SHA256_PATTERN, source) else ImageSource(None, Path(source)).digest
    )
    cli_context = _get_cli_context(context)
    buffer = open_buffer(cli_context.settings, cli_context.store)
    _print_result(_create_editor(cli_context).purge_source(digest, buffer))
