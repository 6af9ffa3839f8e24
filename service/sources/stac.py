"""Choose the assets of a STAC item that hold its red, green and blue pixels."""

from datetime import UTC, datetime
from pathlib import PurePosixPath
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import pystac
from pystac.utils import make_absolute_href

from hsgdet.model.imagery.errors import ImageError
from hsgdet.model.imagery.local_files import IMAGE_EXTENSIONS

_PARSE_ERRORS = (
    pystac.STACError,
    pystac.STACTypeError,
    LookupError,
    TypeError,
    ValueError,
    AttributeError,
)
_COLOURS = ("red", "green", "blue")
_RGB_NAMES = {"visual", "rgb", "ortho", "image"}
_ANCILLARY_NAMES = {
    "thumbnail", "overview", "preview", "rendered_preview", "metadata",
    "mask", "cloud", "cloud-shadow", "data-mask", "snow-ice", "water-mask",
}  # fmt: skip


class ItemImagery(NamedTuple):
    hrefs: list[str]
    """One file, or one each for red, green and blue."""
    band_names: tuple[str | None, ...]
    acquired_at: datetime | None


def parse_items(document: dict[str, Any], href: str) -> list[pystac.Item]:
    """Parse an item or an item collection. Relative asset paths resolve against `href`."""
    try:
        features = document["features"] if document["type"] == "FeatureCollection" else [document]
        items = [pystac.Item.from_dict(feature) for feature in features]
    except _PARSE_ERRORS as error:
        raise ImageError("the file is JSON, but not a STAC item or item collection") from error
    for item in items:
        # A member of a collection may come from elsewhere, which its `self` link then says.
        base = (item.get_self_href() if "features" in document else None) or href
        for asset in item.assets.values():
            asset.href = make_absolute_href(asset.href, make_absolute_href(base, href))
    return items


def select_imagery(item: pystac.Item) -> ItemImagery:
    """Prefer the `visual` asset, then one with all three colours, then one asset per colour."""
    assets = {key: asset for key, asset in item.assets.items() if _is_imagery(key, asset)}
    band_names = {key: _get_band_names(asset) for key, asset in assets.items()}
    keys_by_colour = {
        colour: key
        for key, names in band_names.items()
        for colour in _COLOURS
        if colour == key.lower() or names == (colour,)
    }
    candidates = [
        *([key] for key, asset in assets.items() if "visual" in (key, *(asset.roles or ()))),
        *([key] for key, names in band_names.items() if set(_COLOURS) <= set(names)),
        *([key] for key in assets if key.lower() in _RGB_NAMES),
        [keys_by_colour[colour] for colour in _COLOURS] if len(keys_by_colour) == 3 else [],
        list(assets) if len(assets) == 1 else [],
    ]
    if not (keys := next(filter(None, candidates), None)):
        raise ImageError(
            f"STAC item {item.id} has no visual asset, and none with red, green and blue bands, "
            f"among {', '.join(item.assets) or 'no assets'}; pass the asset's own path or URL"
        )
    time = item.datetime or item.common_metadata.start_datetime
    return ItemImagery(
        [assets[key].get_absolute_href() or assets[key].href for key in keys],
        band_names[keys[0]] if len(keys) == 1 and any(band_names[keys[0]]) else (),
        time and time.replace(tzinfo=time.tzinfo or UTC).astimezone(UTC),
    )


def _is_imagery(key: str, asset: pystac.Asset) -> bool:
    roles = set(asset.roles or ())
    if key.lower() in _ANCILLARY_NAMES or (roles & _ANCILLARY_NAMES and not roles & {"visual"}):
        return False
    extension = PurePosixPath(urlsplit(asset.href).path).suffix.lower()
    return (asset.media_type or "").startswith("image/") or extension in IMAGE_EXTENSIONS | {".vrt"}


def _get_band_names(asset: pystac.Asset) -> tuple[str | None, ...]:
    """Read `bands` of STAC 1.1, or `eo:bands` of 1.0."""
    bands = asset.extra_fields.get("eo:bands") or asset.extra_fields.get("bands") or []
    names = (b.get("eo:common_name") or b.get("common_name") or b.get("name") for b in bands)
    return tuple(name and str(name).lower() for name in names)
