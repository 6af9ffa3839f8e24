"""Paint groups of small synthetic objects onto crops: tree crowns, and fixtures on roofs.

No dataset labels them, and the CPU teachers miss most. A group shares its colour and its light.
"""

from collections.abc import Callable
from typing import NamedTuple

import cv2
import numpy as np

from hsgdet.model.arrays import FloatArray, ImageArray
from hsgdet.model.boxes import as_boxes, compute_box_sizes, compute_intersection

_MAX_GROUP_SIZE = 6
_CANDIDATE_COUNT = 24
_MIN_ROOF_SIDE = 64
_MAX_ROOF_DEVIATION, _MAX_GROUND_DEVIATION = 16, 30
"""The standard deviation of the grey levels that an object may cover."""
_MIN_CONTRAST = 13
_MIN_GREENNESS, _MIN_FOLIAGE_DEVIATION = 1.04, 0.07
_CANVAS_SIDE = 96


class _Sprite(NamedTuple):
    colours: FloatArray  # (_CANVAS_SIDE, _CANVAS_SIDE, 3)
    coverage: FloatArray  # (_CANVAS_SIDE, _CANVAS_SIDE), in 0..1


def paint_crowns(
    pixels: ImageArray, occupied_boxes: FloatArray, rng: np.random.Generator
) -> FloatArray:
    """Paint in place on open ground, outside `occupied_boxes`. Returns the (n, 4) boxes.

    A crown is cut from the crop's own foliage where it has some, since a network soon learns to
    tell a plain synthetic crown from a real one.
    """
    side = round(np.exp(rng.uniform(np.log(20), np.log(80))))
    foliage = _find_foliage(pixels, side, occupied_boxes, rng)
    hue = rng.uniform(55, 135) if rng.random() < 0.85 else rng.uniform(20, 55)
    hsv = np.array([[[hue, rng.uniform(0.1, 0.5), rng.uniform(0.35, 1)]]], np.float32)
    black, tint = _estimate_black_level(pixels), cv2.cvtColor(hsv, cv2.COLOR_HSV2RGB)[0, 0]
    colour = tint * (pixels[::8, ::8].mean(axis=(0, 1)) - black)
    shadow_offset = _draw_direction(rng) * rng.uniform(0.1, 0.6)
    has_fronds = rng.random() < 0.2

    def draw_sprite() -> _Sprite:
        brightness, coverage = _draw_crown(shadow_offset, has_fronds, rng)
        if foliage is None:
            return _Sprite(black + brightness[..., None] * colour, coverage)
        texture = np.rot90(
            cv2.resize(foliage, coverage.shape, interpolation=cv2.INTER_CUBIC), int(rng.integers(4))
        )
        return _Sprite(black + (texture - black) * (0.65 + 0.45 * brightness[..., None]), coverage)

    return _paint_group(
        pixels,
        draw_sprite,
        side,
        shadow_offset,
        as_boxes([0, 0, *pixels.shape[:2]])[0],
        occupied_boxes,
        _MAX_GROUND_DEVIATION,
        rng,
    )


def paint_fixtures(
    pixels: ImageArray, roof_boxes: FloatArray, occupied_boxes: FloatArray, rng: np.random.Generator
) -> FloatArray:
    """Paint in place on the flat parts of one of `roof_boxes`. Returns the (n, 4) boxes."""
    roof_boxes = roof_boxes.clip(0, len(pixels))
    roof_boxes = roof_boxes[compute_box_sizes(roof_boxes).min(axis=1) >= _MIN_ROOF_SIDE]
    if not len(roof_boxes):
        return as_boxes([])
    roof = roof_boxes[rng.integers(len(roof_boxes))]
    sprite = _draw_fixture(rng)
    side = min(np.exp(rng.uniform(np.log(16), np.log(64))), 0.35 * compute_box_sizes(roof).min())
    shadow_offset = _draw_direction(rng) * rng.uniform(0, 0.25)
    return _paint_group(
        pixels, lambda: sprite, side, shadow_offset, roof, occupied_boxes, _MAX_ROOF_DEVIATION, rng
    )


def _paint_group(
    pixels: ImageArray,
    draw_sprite: Callable[[], _Sprite],
    mean_side: float,
    shadow_offset: FloatArray,
    bounds: FloatArray,
    occupied_boxes: FloatArray,
    max_deviation: float,
    rng: np.random.Generator,
) -> FloatArray:
    boxes, count = as_boxes([]), rng.integers(1, _MAX_GROUP_SIZE + 1)
    blur, shadow_depth = rng.uniform(0.2, 0.7), rng.uniform(0.3, 0.9)
    black = _estimate_black_level(pixels)
    for _ in range(_CANDIDATE_COUNT):
        side = round(mean_side * rng.uniform(0.8, 1.2))
        left, top = rng.uniform(bounds[:2], bounds[2:] - side).astype(int)
        square = as_boxes([left, top, left + side, top + side])
        background = pixels[top : top + side, left : left + side]
        if (
            compute_intersection(square, np.concatenate([occupied_boxes, boxes])).any()
            or background[..., 1].std() > max_deviation
        ):
            continue
        sprite = draw_sprite()
        premultiplied = np.dstack([sprite.colours * sprite.coverage[..., None], sprite.coverage])
        layers = cv2.resize(premultiplied, (side, side), interpolation=cv2.INTER_AREA)
        layers = cv2.GaussianBlur(layers, (0, 0), blur)
        colours, coverage = layers[..., :3], layers[..., 3:]
        if np.abs(colours - background * coverage).sum() < 3 * _MIN_CONTRAST * coverage.sum():
            continue
        for fraction in (0.5, 1):
            corner = np.array([left, top]) + fraction * side * shadow_offset
            _darken_pixels(pixels, shadow_depth * fraction * coverage, corner, black)
        background[:] = (background * (1 - coverage) + colours).clip(0, 255)
        x, y, width, height = cv2.boundingRect((coverage > 0.25).astype(np.uint8))
        boxes = np.concatenate([boxes, as_boxes([x, y, x + width, y + height]) + [left, top] * 2])
        if len(boxes) == count:
            break
    return as_boxes(boxes)


def _darken_pixels(
    pixels: ImageArray, depth: FloatArray, corner: FloatArray, black: FloatArray
) -> None:
    """Blend toward `black` by `depth`, which starts at `corner` and may extend past the edges."""
    x, y = corner.astype(int)
    depth = depth[max(-y, 0) : max(len(pixels) - y, 0), max(-x, 0) : max(len(pixels) - x, 0)]
    region = pixels[max(y, 0) :, max(x, 0) :][: depth.shape[0], : depth.shape[1]]
    region[:] = region + (black - region) * depth


def _estimate_black_level(pixels: ImageArray) -> FloatArray:
    """Return the colour of the deepest shadow, which haze makes lighter than black."""
    return 0.8 * np.percentile(pixels[::8, ::8], 1, axis=(0, 1))


def _find_foliage(
    pixels: ImageArray, side: int, occupied_boxes: FloatArray, rng: np.random.Generator
) -> ImageArray | None:
    """Return the greenest of some random squares that are textured all over, if it is green."""
    corners = rng.integers(0, len(pixels) - side, (_CANDIDATE_COUNT, 2))
    squares = np.hstack([corners, corners + side])
    is_free = ~compute_intersection(squares[:, None], occupied_boxes[None]).any(axis=1)
    foliage, max_greenness = None, _MIN_GREENNESS
    for left, top, right, bottom in squares[is_free]:
        square = pixels[top:bottom, left:right]
        cells = cv2.resize(square, (12, 12)).reshape(3, 4, 3, 4, 3).astype(np.float32)
        red, green, blue = np.moveaxis(cells.mean(axis=(1, 3)) + 1, -1, 0)
        greenness = (2 * green / (red + blue)).min()
        deviation = (cells[..., 1].std(axis=(1, 3)) / green).min()
        if greenness > max_greenness and deviation > _MIN_FOLIAGE_DEVIATION:
            foliage, max_greenness = square.copy(), greenness
    return foliage


def _draw_crown(
    shadow_offset: FloatArray, has_fronds: bool, rng: np.random.Generator
) -> tuple[FloatArray, FloatArray]:
    """Return the brightness and coverage of clumps or fronds, which are lit from one side."""
    canvas = np.zeros((_CANVAS_SIDE, _CANVAS_SIDE, 2), np.float32)  # brightness and coverage
    centre, clump_radius = _CANVAS_SIDE // 2, rng.uniform(3, 9)
    to_shadow, relief = shadow_offset / np.linalg.norm(shadow_offset), rng.uniform(0.1, 0.45)
    lobes = rng.uniform(0.72, 1, 7)
    count = rng.integers(14, 26) if has_fronds else round(3200 / clump_radius**2)
    angles, distances = rng.uniform(0, 2 * np.pi, count), np.sort(rng.random(count))[::-1] ** 0.5
    reaches = np.interp(angles, np.arange(7) * 2 * np.pi / 7, lobes, period=2 * np.pi)
    offsets = np.column_stack([np.cos(angles), np.sin(angles)]) * reaches[:, None]
    offsets *= 1 if has_fronds else distances[:, None]
    brightness = 1 - relief * offsets @ to_shadow + rng.normal(0, 0.14, count)
    points = (centre + offsets * (centre - clump_radius - 2)).astype(int)
    shade_points = (points + to_shadow * clump_radius / 2).astype(int)
    for point, shade_point, level in zip(
        points.tolist(), shade_points.tolist(), brightness.tolist(), strict=True
    ):
        for position, gain in ((shade_point, 0.55), (point, 1)):
            if has_fronds:
                cv2.line(canvas, (centre, centre), position, (gain * level, 1), 6)
            else:
                cv2.circle(canvas, position, round(clump_radius), (gain * level, 1), -1)
    grain = rng.normal(1, rng.uniform(0.15, 0.45), [rng.integers(16, 48)] * 2)
    leaves = cv2.resize(grain.clip(0), canvas.shape[:2])
    return canvas[..., 0] * leaves, canvas[..., 1]


def _draw_fixture(rng: np.random.Generator) -> _Sprite:
    """Draw a rotated rectangle with a grid of panels or of round vents."""
    is_dark = rng.random() < 0.4
    colour = rng.uniform(25, 90) * np.array([0.8, 0.95, rng.uniform(1, 1.6)])
    colour = colour if is_dark else rng.uniform(130, 250) + rng.normal(0, 5, 3)
    detail = colour + rng.uniform(20, 90) * (1 if is_dark else -1)
    canvas = np.zeros((_CANVAS_SIDE, _CANVAS_SIDE, 4), np.float32)
    size = np.array([66, rng.uniform(30, 66)])
    corner = (_CANVAS_SIDE - size) / 2
    cv2.rectangle(canvas, [*corner.astype(int), *size.astype(int)], (*colour, 1), -1)
    grid = rng.integers(1, [6, 4] if is_dark else [4, 3])
    cell, has_vents = size / grid, not is_dark and rng.random() < 0.6
    for index in np.ndindex(*grid):
        start = corner + index * cell
        if has_vents:
            centre = (start + cell / 2).astype(int).tolist()
            cv2.circle(canvas, centre, round(0.33 * cell.min()), (*detail, 1), -1)
        else:
            cv2.rectangle(canvas, [*start.astype(int), *cell.astype(int)], (*detail, 1), 2)
    rotation = cv2.getRotationMatrix2D((_CANVAS_SIDE / 2,) * 2, rng.uniform(0, 180), 1)
    rotated = np.asarray(cv2.warpAffine(canvas, rotation, canvas.shape[:2]), np.float32)
    return _Sprite(rotated[..., :3], rotated[..., 3])


def _draw_direction(rng: np.random.Generator) -> FloatArray:
    angle = rng.uniform(0, 2 * np.pi)
    return np.array([np.cos(angle), np.sin(angle)])
