"""Readers for one image's label file: DOTA and YOLO text, Pascal VOC and FAIR1M XML."""

import math
import re
from collections.abc import Mapping
from pathlib import Path
from xml.etree import ElementTree
from xml.parsers.expat import ErrorString

from hsgdet.model.data.images import DataError, Label
from hsgdet.model.data.parsing import (
    build_label,
    check_stated_size,
    parse_numbers,
    read_lines,
    read_text,
    rotate_label,
)

_DOTA_HEADER = re.compile(r"(imagesource|gsd|acquisition dates?)\s*:", re.IGNORECASE)
_DOTA_LINE = re.compile(r"((?:\S+\s+){8})(\S.*?)(?:\s+([012]))?")
_NUMBER = re.compile(r"[-+]?[\d.,]+(e[-+]?\d+)?|nan|-?inf", re.IGNORECASE)
_MAX_YOLO_COORDINATE = 1.5


def is_dota_file(path: Path) -> bool:
    """Whether the first line is a DOTA header, or has a class name after eight values."""
    for _, line in read_lines(path)[:1]:
        has_name = not all(map(_NUMBER.fullmatch, line.split()[8:]))
        return has_name or bool(_DOTA_HEADER.match(line))
    return False


def read_dota(path: Path) -> list[Label]:
    """Parse lines of four corners, a class name and an optional difficulty flag."""
    labels = []
    for location, line in read_lines(path):
        if _DOTA_HEADER.match(line):
            continue
        match = _DOTA_LINE.fullmatch(line)
        if not match or all(map(_NUMBER.fullmatch, match[2].split())):
            raise DataError(
                f"{location}: expected DOTA's eight numbers and a class, not {line!r}; YOLO labels "
                "need their class names in data.yaml or classes.txt"
            )
        labels.append(
            build_label(match[2], match[1].split(), location, match[3] not in (None, "0"))
        )
    return labels


def read_yolo(path: Path, names: Mapping[int, str], size: tuple[int, int]) -> list[Label]:
    """Parse lines of a class index and a box or polygon in fractions of the image `size`."""
    labels = []
    for location, line in read_lines(path):
        number, *values = parse_numbers(line.split(), location)
        if number not in names:
            raise DataError(f"{location}: the list of classes has no number {number:g}")
        if max(map(abs, values), default=0) > _MAX_YOLO_COORDINATE:
            raise DataError(
                f"{location}: YOLO coordinates run from 0 to 1, not in pixels: {line!r}"
            )
        if len(values) == 4:
            x, y, width, height = values
            values = [x - width / 2, y - height / 2, x + width / 2, y + height / 2]
        pixels = [value * size[index % 2] for index, value in enumerate(values)]
        labels.append(build_label(names[int(number)], pixels, location))
    return labels


def read_xml(path: Path, image: Path | None = None) -> list[Label]:
    """Parse Pascal VOC or FAIR1M. The stated size is checked against `image`, if it is given."""
    text = read_text(path)
    content = text.lstrip()
    try:
        root = ElementTree.fromstring(content)
    except ElementTree.ParseError as error:
        line = error.position[0] + text.removesuffix(content).count("\n")
        raise DataError(f"{path} is not XML at line {line}: {ErrorString(error.code)}") from error
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2].lower()
        element.text = (element.text or "").strip()
    if root.tag != "annotation":
        raise DataError(f"{path} is neither Pascal VOC nor FAIR1M: it holds no <annotation>")
    if image:
        width, height = root.findtext("size/width"), root.findtext("size/height")
        check_stated_size(image, width, height, f"{path}, <size>")
    return [
        _parse_xml_object(element, f"{path}, object {number}")
        for number, element in enumerate(root.iter("object"), 1)
    ]


def _parse_xml_object(element: ElementTree.Element, location: str) -> Label:
    if not (name := element.findtext("name") or element.findtext("possibleresult/name")):
        raise DataError(f"{location}: it has no <name>")
    attributes = {
        (attribute.findtext("name") or "").lower(): attribute.findtext("value")
        for attribute in element.iterfind("attributes/attribute")
    }
    flag = element.findtext("difficult") or attributes.get("difficult") or ""
    [degrees] = parse_numbers([attributes.get("rotation") or 0], location)
    edges = element.findall("robndbox/*") or element.findall("bndbox/*")
    fields = {edge.tag: edge.text for edge in edges}
    values: list[object]
    if "cx" in fields:  # roLabelImg
        keys = ("cx", "cy", "w", "h", "angle")
        x, y, width, height, angle = parse_numbers([fields.get(k, "") for k in keys], location)
        values = [x - width / 2, y - height / 2, x + width / 2, y + height / 2]
        degrees = math.degrees(angle)
    elif fields:
        xs, ys = ([text for tag, text in fields.items() if tag[0] == axis] for axis in "xy")
        values = [value for point in zip(xs, ys, strict=False) for value in point]
    else:
        values = [v for point in element.iter("point") for v in (point.text or "").split(",")]
    label = build_label(name, values, location, flag.lower() in ("1", "true"))
    return rotate_label(label, degrees, location)
