"""Scan a scene once for several output decoders."""

from collections.abc import Sequence
from functools import lru_cache

from hsgdet.model.config import ModelConfig
from hsgdet.model.imagery.orientation import Bounds
from hsgdet.model.imagery.raster import Patch
from hsgdet.model.imagery.scene import Scene
from hsgdet.model.postprocess import OutputDecoder
from hsgdet.model.predictions import Predictions
from hsgdet.service.detection.scene_scanner import SceneScanner
from hsgdet.service.detection.slice_detector import SliceDetector
from hsgdet.service.inference.batcher import Batcher, CachingBatcher

_CACHED_PATCHES = 16


class _CachingScene(Scene):
    """A view of an open scene that caches its latest reads."""

    def __init__(self, scene: Scene) -> None:
        vars(self).update(vars(scene))
        self._read_cached = lru_cache(_CACHED_PATCHES)(scene.read)

    def read(self, bounds: Bounds, width: int, height: int) -> Patch:
        return self._read_cached(bounds, width, height)


def scan_with_decoders(
    scene: Scene, batcher: Batcher, config: ModelConfig, decoders: Sequence[OutputDecoder]
) -> list[Predictions]:
    """Return each decoder's merged predictions, from one read and one forward pass per slice.

    The scanners advance in lockstep, so small caches suffice for a scene of any size.
    """
    scene, runner = _CachingScene(scene), CachingBatcher(batcher)
    scanners = [
        SceneScanner(SliceDetector(runner, config, d), scene).iter_steps() for d in decoders
    ]
    rows: list[list[Predictions]] = [[] for _ in decoders]
    for steps in zip(*scanners, strict=True):
        for decoder_rows, step in zip(rows, steps, strict=True):
            if step.final_predictions is not None:
                decoder_rows.append(step.final_predictions)
    return [Predictions.concatenate(decoder_rows) for decoder_rows in rows]
