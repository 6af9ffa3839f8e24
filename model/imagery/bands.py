"""Select a file's red, green, blue and alpha bands."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from rasterio.enums import ColorInterp

from hsgdet.model.imagery.errors import ImageError

_RGB = (ColorInterp.red, ColorInterp.green, ColorInterp.blue)
_EIGHT_BAND_RGB = (5, 3, 2)  # WorldView's order
_COLOUR_NAMES = ({"red", "r", "b04"}, {"green", "g", "b03"}, {"blue", "b", "b02"})
_OTHER_BAND_WORDS = {"edge", "infra", "infrared", "nir", "ir", "coastal", "deep", "ultra", "i"}


@dataclass(frozen=True)
class BandChoice:
    """Band numbers start at 1."""

    colours: tuple[int, ...]
    """Red, green and blue, or one band for grey or a palette."""
    alpha: int | None
    warning: str | None = None


def choose_bands(
    tags: tuple[ColorInterp, ...],
    descriptions: Sequence[str | None],
    requested: tuple[int, ...] | None,
) -> BandChoice:
    """Descriptions take precedence over tags, which GDAL sets to RGB by default."""
    alpha = tags.index(ColorInterp.alpha) + 1 if ColorInterp.alpha in tags else None
    if missing := [band for band in requested or () if not 1 <= band <= len(tags)]:
        raise ImageError(
            f"bands includes band {missing[0]}, but the file has bands 1 to {len(tags)}"
        )
    if colours := requested or find_described_colours(descriptions[: len(tags)]):
        return BandChoice(colours, None if alpha in colours else alpha)
    if all(colour in tags for colour in _RGB):
        return BandChoice(tuple(tags.index(colour) + 1 for colour in _RGB), alpha)
    usable = tuple(band for band in range(1, len(tags) + 1) if band != alpha)
    if len(usable) <= 1:
        return BandChoice((1,), alpha)
    colours = _EIGHT_BAND_RGB if len(usable) == 8 else usable[:3] if len(usable) > 2 else usable[:1]
    warning = (
        f"the file has no tags for its red, green and blue bands, so "
        f"{','.join(map(str, colours))} was used; set bands to choose"
    )
    return BandChoice(colours, alpha, warning)


def find_described_colours(descriptions: Sequence[str | None]) -> tuple[int, ...] | None:
    """Match "Red", "R", "Band 3 (red)" or Sentinel-2's "B04", but not "Red edge"."""
    bands_by_colour: dict[int, int] = {}
    for band, description in enumerate(descriptions, 1):
        text = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", description or "").lower()
        words = {word for word in re.findall(r"b0\d|[a-z]+", text) if len(word) > 1 or word == "i"}
        for colour, names in enumerate(_COLOUR_NAMES):
            if names & {*words, text.strip()} and not words & _OTHER_BAND_WORDS:
                bands_by_colour.setdefault(colour, band)
    bands = tuple(band for _, band in sorted(bands_by_colour.items()))
    return bands if len(set(bands)) == len(_RGB) else None
