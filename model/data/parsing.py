"""Parsing that all label formats share. Each error starts with the `location` of its cause."""

import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from hsgdet.model.data.images import DataError, Label, read_display_size

_SIZE_TOLERANCE = 0.02


def read_text(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        raise DataError(f"{path} is not UTF-8 text; save it as UTF-8") from error


def read_lines(path: Path) -> list[tuple[str, str]]:
    """Return the location and the stripped text of each line that is not blank."""
    lines = enumerate(map(str.strip, read_text(path).split("\n")), 1)
    return [(f"{path}, line {number}", line) for number, line in lines if line]


def read_json(path: Path) -> Any:  # noqa: ANN401 (any JSON value)
    try:
        return json.loads(read_text(path))
    except json.JSONDecodeError as error:
        is_truncated = error.pos >= len(error.doc.rstrip()) or "Unterminated" in error.msg
        excerpt = error.doc[error.pos : error.pos + 20].partition("\n")[0]
        cause = "it is truncated" if is_truncated else f"it is not valid JSON at {excerpt!r}"
        raise DataError(f"{path}, line {error.lineno}, column {error.colno}: {cause}") from error


def parse_numbers(values: Sequence[Any], location: str) -> list[float]:
    numbers = []
    for value in values:
        try:
            number = float(value)
        except (ValueError, TypeError, OverflowError):
            number = math.nan
        if not math.isfinite(number):
            shown = repr(value) if isinstance(value, str) else json.dumps(value)
            raise DataError(f"{location}: expected a finite number, not {shown}")
        numbers.append(number)
    return numbers


def build_label(
    name: str, points: Sequence[Any], location: str, is_difficult: bool = False
) -> Label:
    """Build a label from interleaved x and y values. Four vertices define an oriented box."""
    numbers = parse_numbers(points, location)
    if len(numbers) < 4 or len(numbers) % 2:
        raise DataError(
            f"{location}: expected two or more points, and found {len(numbers)} numbers"
        )
    if len(numbers) > 8 and numbers[:2] == numbers[-2:]:  # a closed ring
        numbers = numbers[:-2]
    xs, ys = numbers[::2], numbers[1::2]
    corners = tuple(numbers) if len(xs) == 4 else None
    return Label(name, (min(xs), min(ys), max(xs), max(ys)), is_difficult, corners)


def rotate_label(label: Label, degrees: float, location: str) -> Label:
    """Rotate an upright label clockwise about its centre, as CVAT and roLabelImg do."""
    if degrees % 360 == 0 or label.corners:
        return label
    x1, y1, x2, y2 = label.box
    corners = np.array([[x1, y1], [x2, y1], [x2, y2], [x1, y2]])
    centre, cos, sin = corners.mean(axis=0), *(f(math.radians(degrees)) for f in (np.cos, np.sin))
    corners = (corners - centre) @ np.array([[cos, sin], [-sin, cos]]) + centre
    return build_label(label.name, corners.ravel().tolist(), location, label.is_difficult)


def check_stated_size(image: Path, width: object, height: object, location: str) -> None:
    """Raise DataError if labels state another size than `image` has. An empty or 0 size passes."""
    stated = parse_numbers([width or 0, height or 0], location)
    if all(stated) and not np.allclose(stated, size := read_display_size(image), _SIZE_TOLERANCE):
        raise DataError(
            f"{location}: the labels are for an image of {stated[0]:g} x {stated[1]:g}, and "
            f"{image} is displayed at {size[0]} x {size[1]}; it was resized or rotated after "
            "labelling, or the stated size is wrong"
        )
