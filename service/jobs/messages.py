"""Convert this package's value types to and from the JSON values that `ChildProcess` carries."""

import pkgutil
from collections.abc import Callable, Mapping
from dataclasses import fields, is_dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from hsgdet.service.catalog.messages import decode_catalog_row, encode_catalog_row
from hsgdet.service.catalog.recording import CatalogRow

_DECODERS: dict[str, Callable[[Any], object]] = {
    "path": Path,
    "datetime": datetime.fromisoformat,
    "catalog_row": decode_catalog_row,
}


def encode_message(value: Any) -> object:  # noqa: ANN401 (any supported type)
    """Encode a container or an object as `[type name, content]`. Other values are unchanged."""
    type_name = f"{type(value).__module__}:{type(value).__qualname__}"
    if isinstance(value, CatalogRow):
        return ["catalog_row", encode_catalog_row(value)]
    if isinstance(value, BaseModel):
        return [type_name, value.model_dump_json()]
    if is_dataclass(value):
        return [type_name, {f.name: encode_message(getattr(value, f.name)) for f in fields(value)}]
    if isinstance(value, tuple) and hasattr(value, "_asdict"):
        return [type_name, {name: encode_message(item) for name, item in value._asdict().items()}]
    if isinstance(value, Mapping):
        return ["dict", [encode_message(item) for item in value.items()]]
    if isinstance(value, list | tuple):
        return ["list" if isinstance(value, list) else "tuple", list(map(encode_message, value))]
    if isinstance(value, Path | datetime):
        return ["path" if isinstance(value, Path) else "datetime", str(value)]
    return value


def decode_message(message: object) -> Any:  # noqa: ANN401 (any supported type)
    """Invert `encode_message`. Raises TypeError for a type that is not a value type of hsgdet."""
    if not isinstance(message, list):
        return message
    type_name, content = message
    if container := {"dict": dict, "list": list, "tuple": tuple}.get(type_name):
        return container(map(decode_message, content))
    if type_name in _DECODERS:
        return _DECODERS[type_name](content)
    value_type: Any = pkgutil.resolve_name(type_name) if type_name.startswith("hsgdet.") else object
    if issubclass(value_type, BaseModel):
        return value_type.model_validate_json(content)
    if is_dataclass(value_type) or issubclass(value_type, tuple):
        return value_type(**{name: decode_message(item) for name, item in content.items()})
    raise TypeError(f"{type_name} is not a value type of hsgdet")
