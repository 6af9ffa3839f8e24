"""Run the adapter on the user's own imagery during training, from cached base features."""

from collections.abc import Callable, Sequence

import numpy as np

from hsgdet.model.adapter.networks import BaseFeatures, Detections, FrozenNetwork
from hsgdet.model.adapter.patches import OBJECT_DTYPE, Patch, list_pass_scales
from hsgdet.model.adapter.windows import Window, plan_object_windows, plan_search_windows
from hsgdet.model.embeddings import APPEARANCE_WIDTH
from hsgdet.model.network.adapter import AdapterNetwork

_MAX_SEARCH_PIXELS = 4.5e6
_MAX_ANNOTATION_PIXELS = 4.5e6


class Inspector:
    """`check_stop` is called before each window is encoded.

    Attributes:
        annotations: the `OBJECT_DTYPE` rows that fit in `_MAX_ANNOTATION_PIXELS`, one for each key.
        embeddings: their appearance embeddings.
    """

    def __init__(
        self,
        base: FrozenNetwork,
        patches: Sequence[Patch],
        rng: np.random.Generator,
        check_stop: Callable[[], None],
    ) -> None:
        def compute_features(window: Window) -> BaseFeatures:
            check_stop()
            return base.compute_features(window.read_pixels(patches))

        self._base, multiple = base, base.config.side_multiple
        self.search_windows = plan_search_windows(
            patches, list_pass_scales(patches), multiple, _MAX_SEARCH_PIXELS, rng
        )
        self._search_features = list(map(compute_features, self.search_windows))

        windows, located = plan_object_windows(patches, multiple, _MAX_ANNOTATION_PIXELS)
        self._object_features = list(map(compute_features, windows))
        self.annotations = np.array([row for _, row in located], OBJECT_DTYPE)
        self._window_indices = np.array([index for index, _ in located], int)
        self._polygons = np.array([windows[i].from_patch(row["polygon"]) for i, row in located])
        self.embeddings = np.zeros((len(located), APPEARANCE_WIDTH), np.float32)
        for index, features in enumerate(self._object_features):
            is_inside = self._window_indices == index
            self.embeddings[is_inside] = base.embed_polygons(features, self._polygons[is_inside])

    def search_imagery(self, adapter: AdapterNetwork) -> list[Detections]:
        """Return the detections in each of `search_windows`."""
        return [self._base.detect_objects(adapter, features) for features in self._search_features]

    def match_annotations(self, adapter: AdapterNetwork) -> Detections:
        """Return the detection of each of `annotations`, with a score of 0 if it has none."""
        found = [self._base.detect_objects(adapter, features) for features in self._object_features]
        rows = zip(self._window_indices, self._polygons, self.annotations["channel"], strict=True)
        return Detections.concatenate(
            [found[i].find_match(polygon, channel) for i, polygon, channel in rows]
        )
