"""`hsgdet backup` and `hsgdet restore`."""

from pathlib import Path
from typing import Annotated

import typer

from hsgdet.model.atomic_files import sync_directory
from hsgdet.service.cli.options import DataDirOption, load_settings


def backup_store(
    file: Annotated[Path, typer.Argument(dir_okay=False, help="A new file.")],
    data_dir: DataDirOption = None,
) -> None:
    """Back up the store to one file. The service may be running."""
    from hsgdet.graph_store.backup import write_backup
    from hsgdet.service.jobs.format_1 import import_job_files
    from hsgdet.service.stores import open_buffer, open_store

    if file.exists():
        raise typer.BadParameter(f"{file} exists; specify a new file")
    settings = load_settings(data_dir=data_dir)
    store = open_store(settings, create=False)
    file.parent.mkdir(parents=True, exist_ok=True)
    import_job_files(settings, store)
    write_backup(store, open_buffer(settings, store), file)
    sync_directory(file.parent)
    typer.echo(f"Wrote {file}, {file.stat().st_size / 1e6:.1f} MB")


def restore_store(
    file: Annotated[Path, typer.Argument(exists=True, dir_okay=False)],
    data_dir: DataDirOption = None,
    replace: Annotated[
        bool, typer.Option("--replace", help="Discard the store's own classes and sightings.")
    ] = False,
) -> None:
    """Restore an SQLite or Postgres store from a backup. The service may be running."""
    from hsgdet.graph_store.backup import restore_backup
    from hsgdet.service.jobs.format_1 import import_job_files
    from hsgdet.service.stores import open_buffer, open_store

    settings = load_settings(data_dir=data_dir)
    store = open_store(settings)
    # A job that is still a file must get the generation from before the restore.
    import_job_files(settings, store)
    restore_backup(file, store, open_buffer(settings, store), replace=replace)
    typer.echo(f"Restored version {store.read_head().version}")
