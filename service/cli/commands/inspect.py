"""`hsgdet inspect`."""

from typing import Annotated

import typer

from hsgdet.model.imagery.options import ReadOptions
from hsgdet.service.cli.options import BandsOption, CrsOption, GsdOption, load_settings


def inspect_image(
    file: Annotated[str, typer.Argument(help="An image, a VRT or a STAC item, or its URL.")],
    bands: BandsOption = None,
    gsd: GsdOption = None,
    crs: CrsOption = None,
) -> None:
    """Print the bands, CRS, resolution and slice count with which a file is read."""
    from hsgdet.service.detection.georeferencing import summarise_scene
    from hsgdet.service.sources.resolver import SourceResolver

    settings = load_settings()
    with SourceResolver(crs, settings.max_scene_bytes) as resolver:
        if len(sources := resolver.resolve(file)) != 1:
            raise typer.BadParameter(f"it holds {len(sources)} images; name one")
        with sources[0].open(ReadOptions(bands=bands, gsd=gsd), settings.max_scene_pixels) as scene:
            summary = summarise_scene(scene, sources[0].name)
    reading = summary.reading
    lines = [
        ("size", f"{summary.width} x {summary.height} px"),
        ("bands", ",".join(map(str, reading.bands))),
        ("stretch", "{:g} to {:g}".format(*reading.stretch) if reading.stretch else "none"),
        ("mask", reading.mask),
        ("crs", reading.crs or "none"),
        ("resolution", "{:g} x {:g} m".format(*reading.gsd) if reading.gsd else "unknown"),
        ("scale", "{:g} x {:g}".format(*reading.scale)),
        ("acquired", scene.acquired_at.isoformat() if scene.acquired_at else "unknown"),
        ("slices", str(reading.slices)),
        *(("warning", warning) for warning in summary.warnings),
    ]
    for name, value in lines:
        typer.echo(f"{name:12}{value}")
