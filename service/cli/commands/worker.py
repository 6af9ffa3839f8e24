"""`hsgdet worker`."""

from typing import Annotated

import typer

from hsgdet.service.cli.options import DataDirOption, ModelOption, load_settings
from hsgdet.service.cli.terminal import escape_unprintable
from hsgdet.service.monitoring.logs import configure_json_logging


def start_worker(
    data_dir: DataDirOption = None,
    model: ModelOption = None,
    check: Annotated[
        bool, typer.Option("--check", help="Only test that the store's worker is healthy.")
    ] = False,
    end_with_stdin: Annotated[bool, typer.Option(hidden=True)] = False,
) -> None:
    """Cluster and name the unknown objects that the API has buffered."""
    from hsgdet.graph_store.worker_status import read_worker_status
    from hsgdet.service.child_process import exit_when_stdin_closes
    from hsgdet.service.stores import open_store

    settings = load_settings(data_dir=data_dir, model=model)
    if check:
        if cause := read_worker_status(open_store(settings)).cause:
            typer.echo(escape_unprintable(cause), err=True)
        raise typer.Exit(1 if cause else 0)
    if end_with_stdin:
        exit_when_stdin_closes()
    configure_json_logging()
    from hsgdet.service.worker.loop import run_worker

    run_worker(settings)
