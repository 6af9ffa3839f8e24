"""Options that several commands share."""

from pathlib import Path
from typing import Annotated, Any

import typer

from hsgdet.model.runtime.interface import Device
from hsgdet.service.settings import Settings

DataDirOption = Annotated[Path | None, typer.Option(show_default="hsgdet-data")]
ModelOption = Annotated[str | None, typer.Option(help="A shipped model, or a model directory.")]
DeviceOption = Annotated[Device | None, typer.Option(help="The default is the best one present.")]
BandsOption = Annotated[str | None, typer.Option(help="Red, green and blue, as in 3,2,1.")]
GsdOption = Annotated[float | None, typer.Option(help="Metres per pixel, if not in the file.")]
CrsOption = Annotated[
    str | None, typer.Option(help="For files with coordinates and no CRS, as in EPSG:32633.")
]
SparseOption = Annotated[
    list[str] | None,
    typer.Option(help="A class that counts as labelled only in images with one of its boxes."),
]
RenameOption = Annotated[
    list[str] | None, typer.Option(help="Read one class as another, as in plane=airplane.")
]


def parse_renames(renames: list[str] | None) -> dict[str, str]:
    pairs = [[name.strip() for name in rename.split("=")] for rename in renames or []]
    if not all(len(pair) == 2 and all(pair) for pair in pairs):
        raise typer.BadParameter("write it as old=new", param_hint="--rename")
    return dict(pairs)


def load_settings(**options: Any) -> Settings:  # noqa: ANN401 (pydantic checks them)
    """Load the settings, with command-line `options` overriding the environment."""
    return Settings.from_overrides(**options)
