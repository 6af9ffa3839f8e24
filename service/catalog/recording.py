"""Build the catalog's records from a scan. It needs no database."""

import hashlib
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import cv2
import numpy as np
import rasterio.features
import shapely
from pydantic_core import to_json

from hsgdet.graph_store.catalog.imagery import NewPatch
from hsgdet.graph_store.catalog.records import (
    PREDICTION_DTYPE,
    PREDICTIONS_PER_BLOCK,
    AdapterSearch,
    BlockPredictions,
    ImageDescription,
    NewBlock,
    compute_detection_ids,
)
from hsgdet.graph_store.catalog.writing import SliceRow
from hsgdet.graph_store.vectors import STORED_DTYPE
from hsgdet.graph_store.vocabulary.snapshot import Vocabulary
from hsgdet.model.adapter.weights import Adapter
from hsgdet.model.arrays import BoolArray, IntArray
from hsgdet.model.artifact import ModelFiles
from hsgdet.model.embeddings import APPEARANCE_WIDTH, get_semantic_embedding
from hsgdet.model.imagery.mosaic import MosaicSource
from hsgdet.model.imagery.raster import Patch
from hsgdet.model.imagery.scene import Scene
from hsgdet.model.imagery.source import SceneSource
from hsgdet.model.predictions import Predictions
from hsgdet.service.catalog.ground import (
    encode_geometry,
    encode_labels,
    georeference_area,
    set_ground_columns,
)
from hsgdet.service.catalog.label_keys import get_keyed_labeller
from hsgdet.service.catalog.options import parse_time
from hsgdet.service.detection.scene_scanner import ScanStep
from hsgdet.service.map.patches import encode_patch
from hsgdet.service.options import DetectOptions
from hsgdet.service.schemas import ImageSummary
from hsgdet.service.settings import Settings

_MASK_CELL_PIXELS = 8


class CatalogRow(NamedTuple):
    collection: str
    row: SliceRow
    patches: Sequence[NewPatch] = ()


class RowRecorder:
    """Give it every step of one scan, and ask for a `CatalogRow` at the end of each row."""

    def __init__(
        self,
        source: SceneSource,
        scene: Scene,
        options: DetectOptions,
        area: shapely.Geometry | None,
        vocabulary: Vocabulary,
        files: ModelFiles,
        settings: Settings,
        adapter: Adapter | None = None,
    ) -> None:
        assert options.collection
        self._collection, self._scene, self._area = options.collection, scene, area
        self._source = source
        self._search = describe_search(vocabulary, adapter)
        keyed = get_keyed_labeller(vocabulary, files, settings)
        self._labeller = keyed.get_labeller(self._search.adapter_class_ids or ())
        self._label_key = keyed.label_key
        self._slice_areas: list[shapely.Geometry] = []
        self._keeps_imagery = options.keep_imagery
        self._patches: list[NewPatch] = []
        geometry = encode_geometry(scene)
        self._image = ImageDescription(
            input_key=_hash_values(source.digest, area and area.wkb, geometry["transform"]),
            search_key=_hash_values(
                files.fingerprint,
                scene.raster.bands.colours,
                scene.gsd and np.round(scene.gsd, 4).tolist(),
                settings.unknown_score,
                settings.attributes,
            ),
            acquired_at=parse_time(options.datetime) if options.datetime else scene.acquired_at,
            model=files.model_id,
            fingerprint=files.fingerprint,
            geometry=geometry,
            footprints_by_source=_list_source_footprints(source, scene),
        )

    def add_slice(self, step: ScanStep) -> None:
        """Add the slice's valid pixels to the area searched, unless it is of the coarse pass."""
        if step.valid is not None and step.scene_slice.fine_bounds is None:
            area = _mask_to_geometry(step.valid)
            self._slice_areas.append(shapely.transform(area, step.scene_slice.to_scene))

    def add_imagery(self, step: ScanStep, slice_index: int) -> None:
        """Encode a searched slice of the fine pass, if the request keeps its imagery."""
        if step.pixels is None or step.valid is None or step.scene_slice.fine_bounds is not None:
            return
        if self._keeps_imagery:
            patch, bounds = Patch(step.pixels, step.valid), step.scene_slice.bounds
            self._patches.append(encode_patch(patch, slice_index, bounds, self._scene))

    def build_row(self, predictions: Predictions, summary: ImageSummary) -> CatalogRow:
        area, self._slice_areas = shapely.union_all(self._slice_areas), []
        if self._scene.is_georeferenced:
            area = georeference_area(area, self._scene)
            area = area if self._area is None else area & self._area
        row = SliceRow(
            image=self._image,
            slice_row=summary.windows.done,
            is_last=summary.windows.done == summary.reading.slices,
            label_key=self._label_key,
            search=self._search,
            blocks=self._build_blocks(predictions),
            summary=summary.model_dump(mode="json", exclude={"image_id"}),
            searched_area=area,
            is_georeferenced=self._scene.is_georeferenced,
            pixel_area_m2=float(np.prod(self._scene.gsd)) if self._scene.gsd else None,
        )
        patches, self._patches = self._patches, []
        return CatalogRow(self._collection, row, patches)

    def _build_blocks(self, predictions: Predictions) -> list[NewBlock]:
        predictions = replace(predictions, embeddings=predictions.embeddings.astype(STORED_DTYPE))
        labels = self._labeller.assign_labels(
            predictions, 0, (self._scene.width, self._scene.height), self._scene.gsd
        )
        block_rows = plan_blocks(predictions, _list_digests(self._source, predictions))
        block_numbers, indices = np.zeros((2, len(predictions)), int)
        for number, (_, rows) in enumerate(block_rows):
            block_numbers[rows], indices[rows] = number, np.arange(len(rows))
        ids = compute_detection_ids(0, indices[labels["row"]], labels["slot"])
        set_ground_columns(detections := encode_labels(labels, ids), self._scene)
        label_blocks = block_numbers[labels["row"]]
        return [
            pack_block(source, predictions[rows], detections[label_blocks == number])
            for number, (source, rows) in enumerate(block_rows)
        ]


def describe_search(vocabulary: Vocabulary, adapter: Adapter | None) -> AdapterSearch:
    if adapter is None:
        return AdapterSearch(vocabulary.version)
    return AdapterSearch(vocabulary.version, adapter.digest, adapter.class_ids)


def plan_blocks(predictions: Predictions, digests: Sequence[str]) -> list[tuple[str, IntArray]]:
    """Return each block's file and rows. A block is of one file, and of the adapter or not.

    Rows run from left to right, which keeps the blocks' envelopes small.

    Args:
        digests: the SHA-256 of each prediction's file.
    """
    rows_by_key, is_from_adapter = defaultdict(list), predictions.is_from_adapter.tolist()
    for row in np.argsort(predictions.boxes[:, 0], kind="stable").tolist():
        rows_by_key[is_from_adapter[row], digests[row]].append(row)
    return [
        (digest, np.array(rows[start : start + PREDICTIONS_PER_BLOCK]))
        for (_, digest), rows in sorted(rows_by_key.items())
        for start in range(0, len(rows), PREDICTIONS_PER_BLOCK)
    ]


def pack_block(source: str, predictions: Predictions, detections: np.ndarray) -> NewBlock:
    is_from_adapter = bool(predictions.is_from_adapter[0])
    attributes = np.zeros(len(predictions), PREDICTION_DTYPE)
    attributes["polygon"], attributes["score"] = predictions.polygons, predictions.scores
    attributes["objectness"], attributes["is_known"] = predictions.objectness, predictions.is_known
    attributes["node"] = predictions.class_ids if is_from_adapter else predictions.nodes
    embeddings = predictions.embeddings
    packed = BlockPredictions(
        attributes, embeddings[:, -APPEARANCE_WIDTH:], get_semantic_embedding(embeddings)
    )
    return NewBlock(source, packed, detections, is_from_adapter)


def _list_source_footprints(
    source: SceneSource, scene: Scene
) -> dict[str, shapely.Geometry | None]:
    """Only a mosaic's tiles have footprints, by which a purge can remove one of them alone."""
    footprints: dict[str, shapely.Geometry | None] = dict.fromkeys(source.member_digests)
    for tile in source.tiles if isinstance(source, MosaicSource) else ():
        footprint = georeference_area(shapely.box(*tile.bounds), scene)
        digest = tile.source.digest
        footprints[digest] = shapely.union_all([footprints.get(digest), footprint])
    return footprints


def _list_digests(source: SceneSource, predictions: Predictions) -> list[str]:
    if not isinstance(source, MosaicSource):
        return [source.digest] * len(predictions)
    return [source.locate_box(box)[0].digest for box in predictions.boxes]


def _mask_to_geometry(valid: BoolArray) -> shapely.Geometry:
    """Outline the cells that are mostly valid, so that scattered nodata pixels make no holes."""
    height, width = valid.shape
    if valid.all():
        return shapely.box(0, 0, width, height)
    columns, rows = (-(-side // _MASK_CELL_PIXELS) for side in (width, height))
    cells = (
        cv2.resize(valid.astype(np.float32), (columns, rows), interpolation=cv2.INTER_AREA) > 0.5
    )
    transform = rasterio.Affine.scale(width / columns, height / rows)
    outlines = rasterio.features.shapes(cells.astype(np.uint8), cells, transform=transform)
    return shapely.union_all([shapely.geometry.shape(outline) for outline, _ in outlines])


def _hash_values(*values: object) -> str:
    return hashlib.sha256(to_json(values, bytes_mode="hex")).hexdigest()
