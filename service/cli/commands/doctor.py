"""`hsgdet doctor`."""

import typer

from hsgdet.service.cli.options import DataDirOption, DeviceOption, ModelOption, load_settings
from hsgdet.service.cli.terminal import escape_unprintable


def run_doctor(
    data_dir: DataDirOption = None, model: ModelOption = None, device: DeviceOption = None
) -> None:
    """Check device, weights, stores, schema and disk. Exits with 1 if any check fails."""
    from hsgdet.service.cli.diagnostics import run_diagnostics

    is_healthy = True
    for subject, level, text in run_diagnostics(
        load_settings(data_dir=data_dir, model=model, device=device)
    ):
        typer.echo(f"{level:7}{subject:10}{escape_unprintable(text)}")
        is_healthy &= level != "fault"
    raise typer.Exit(0 if is_healthy else 1)
