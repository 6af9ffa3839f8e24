"""Unaugmented windows of the patches, at the scales at which the service searches them."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from hsgdet.model.adapter.patches import Patch, Role, build_matrix, compute_long_sides
from hsgdet.model.arrays import FloatArray, ImageArray
from hsgdet.model.pass_scales import COARSE_SCALE

_CONTEXT = 48
_OBJECT_WINDOW_SIDE = 320
_MAX_OBJECT_WINDOW_SIDE = 1024
_SEARCH_WINDOW_SIDE = 512
_MIN_SIDE = 192


class Window(NamedTuple):
    patch_index: int
    matrix: FloatArray
    """(2, 3), from the patch's pixels to the window's."""
    size: tuple[int, int]

    @property
    def pixel_count(self) -> int:
        return self.size[0] * self.size[1]

    def read_pixels(self, patches: Sequence[Patch]) -> ImageArray:
        return patches[self.patch_index].warp(self.matrix, self.size)[0]

    def from_patch(self, points: FloatArray) -> FloatArray:
        return points @ self.matrix[:, :2].T + self.matrix[:, 2]

    def to_patch(self, points: FloatArray) -> FloatArray:
        return (points - self.matrix[:, 2]) @ np.linalg.inv(self.matrix[:, :2]).T


class LocatedAnnotation(NamedTuple):
    window_index: int
    row: np.void
    """`OBJECT_DTYPE`, in the patch's pixels."""


def list_annotations(patches: Sequence[Patch]) -> list[tuple[int, np.void]]:
    """Return a patch index and a row for each key: new ones first, and evenly over the classes."""
    entries = {
        int(row["key"]): (index, row)
        for index, patch in reversed(list(enumerate(patches)))
        for row in patch.objects[patch.objects["role"] != Role.IGNORED]
    }
    counts: Counter[tuple[int, int]] = Counter()
    ranks = {}
    for key, (_, row) in sorted(entries.items()):
        counts[group := (row["channel"], row["role"])] += 1
        ranks[key] = not row["is_new"], counts[group], key
    return [entries[key] for key in sorted(entries, key=ranks.__getitem__)]


def build_centred_window(
    patches: Sequence[Patch], index: int, polygon: FloatArray, rotation: FloatArray, multiple: int
) -> Window:
    """Return a small window with `polygon` in its centre, after a (2, 2) `rotation`."""
    zoom = patches[index].choose_zoom(polygon)
    side = _choose_side(polygon * zoom, _MIN_SIDE, multiple)
    matrix = build_matrix(rotation * zoom, polygon.mean(axis=0), np.full(2, side / 2))
    return Window(index, matrix, (side, side))


def plan_object_windows(
    patches: Sequence[Patch], multiple: int, max_pixels: float
) -> tuple[list[Window], list[LocatedAnnotation]]:
    """Cover as many annotations as `max_pixels` allows, on each patch's own grid of cells."""
    windows: list[Window] = []
    located = []
    for index, row in list_annotations(patches):
        patch, polygon = patches[index], row["polygon"]
        zoom = patch.choose_zoom(polygon)
        side = _choose_side(polygon * zoom, _OBJECT_WINDOW_SIDE, multiple)
        corner = np.minimum(
            np.round((polygon.mean(axis=0) * zoom - side / 2) / multiple),
            np.ceil((patch.size * zoom - side) / multiple),
        )
        own = Window(index, np.c_[np.eye(2) * zoom, -corner.clip(0) * multiple], (side, side))
        matches = (i for i, window in enumerate(windows) if _can_replace(window, own, polygon))
        if (match := next(matches, None)) is not None:
            located.append(LocatedAnnotation(match, row))
        elif own.pixel_count <= max_pixels:
            located.append(LocatedAnnotation(len(windows), row))
            windows.append(own)
            max_pixels -= own.pixel_count
    return windows, located


def plan_search_windows(
    patches: Sequence[Patch],
    pass_scales: Sequence[float],
    multiple: int,
    max_pixels: float,
    rng: np.random.Generator,
) -> list[Window]:
    """Return a random subset of a grid of windows over all patches, at each of `pass_scales`."""
    windows = []
    for index, patch in enumerate(patches):
        # A coarse patch has too little detail for the fine pass.
        is_coarse = patch.sample.scale < 1.5 * COARSE_SCALE
        for pass_scale in [COARSE_SCALE] if is_coarse else pass_scales:
            zoom = pass_scale / patch.sample.scale
            counts = np.ceil(patch.size * zoom / _SEARCH_WINDOW_SIDE).astype(int)
            width, height = (np.ceil(patch.size * zoom / counts / multiple) * multiple).astype(int)
            windows += [
                Window(index, np.c_[np.eye(2) * zoom, (-x * width, -y * height)], (width, height))
                for x, y in np.ndindex(*counts)
            ]
    # The surroundings of annotations are in many mosaics, so they are searched first more often.
    has_annotation = [len(patches[window.patch_index].objects) > 0 for window in windows]
    ranks = rng.random(len(windows)) * np.where(has_annotation, 0.5, 1)
    windows = [windows[index] for index in ranks.argsort()]
    return windows[: int((np.cumsum([w.pixel_count for w in windows]) <= max_pixels).sum())]


def _choose_side(polygon: FloatArray, min_side: int, multiple: int) -> int:
    side = np.clip(compute_long_sides(polygon) + 2 * _CONTEXT, min_side, _MAX_OBJECT_WINDOW_SIDE)
    return int(np.ceil(side / multiple)) * multiple


def _can_replace(window: Window, own_window: Window, polygon: FloatArray) -> bool:
    """Whether `window` shows `polygon` at the scale of `own_window`, with enough context."""

    def compute_margin(candidate: Window) -> float:
        points = candidate.from_patch(polygon)
        return float(min(points.min(), (candidate.size - points).min()))

    return (
        window.patch_index == own_window.patch_index
        and window.matrix[0, 0] == own_window.matrix[0, 0]
        and compute_margin(window) >= min(_CONTEXT, compute_margin(own_window))
    )
