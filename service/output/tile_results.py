"""Report a mosaic's detections by file, as if each file had been searched with its surroundings."""

from collections.abc import Iterable, Iterator

import numpy as np

from hsgdet.model.boxes import polygons_to_boxes
from hsgdet.model.imagery.mosaic import MosaicSource
from hsgdet.model.imagery.source import SceneSource
from hsgdet.model.polygons import clip_polygons
from hsgdet.service.schemas import Detection, ImageSummary


def split_summary(
    scene: SceneSource, summary: ImageSummary
) -> list[tuple[SceneSource, ImageSummary]]:
    """Return each file of `scene` with its summary. `reading` and `windows` are the scene's."""
    if not isinstance(scene, MosaicSource):
        return [(scene, summary)]
    return [
        (source, summary.model_copy(update={"filename": source.name, "width": w, "height": h}))
        for source, _, _, w, h, _ in scene.tiles
    ]


def split_detections(
    scene: SceneSource, detections: Iterable[Detection]
) -> Iterator[tuple[int, Detection]]:
    """Yield each detection with the index, in `split_summary`, of the file that holds its centre.

    `box` and `polygon` are clipped to that file. The ground fields cover the whole object.
    """
    for detection in detections:
        if not isinstance(scene, MosaicSource):
            yield 0, detection
            continue
        tile = scene.tiles[index := scene.find_tile_index(np.array(detection.box))]
        polygons = np.array([detection.polygon]) - (tile.left, tile.top)
        polygons = clip_polygons(polygons, tile.width, tile.height).round(1)
        pixel_fields = {
            "box": tuple(polygons_to_boxes(polygons)[0].tolist()),
            "polygon": tuple(map(tuple, polygons[0].tolist())),
        }
        yield index, detection.model_copy(update=pixel_fields)
