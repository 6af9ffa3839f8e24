"""A stored image as a scene, whose pixels come from its kept imagery."""

import cv2
import numpy as np

from hsgdet.graph_store.catalog.reader import open_catalog_reader
from hsgdet.graph_store.catalog.records import StoredImage
from hsgdet.graph_store.database import Database
from hsgdet.model.imagery.orientation import Bounds
from hsgdet.model.imagery.raster import Patch
from hsgdet.model.imagery.scale import choose_scale
from hsgdet.model.imagery.scene import Scene
from hsgdet.service.catalog.ground import decode_geometry
from hsgdet.service.map.rendering import draw_window


class KeptScene(Scene):
    """It has the slices of the original scene, and no `raster`."""

    def __init__(self, database: Database, image: StoredImage) -> None:
        vars(self).update(vars(decode_geometry(image.geometry)))
        self.scale, _ = choose_scale(self.gsd)
        self._database, self._image_id = database, image.id

    def read(self, bounds: Bounds, width: int, height: int) -> Patch:
        with open_catalog_reader(self._database) as reader:
            bgra = draw_window(reader, self._image_id, bounds, (width, height))
        return Patch(np.asarray(cv2.cvtColor(bgra, cv2.COLOR_BGRA2RGB), np.uint8), bgra[..., 3] > 0)
