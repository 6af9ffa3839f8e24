"""Convert a `CatalogRow` to and from the values that a `ChildProcess` can send."""

from datetime import datetime
from typing import Any

import numpy as np
import shapely

from hsgdet.graph_store.catalog.geometry import Envelope
from hsgdet.graph_store.catalog.imagery import NewPatch
from hsgdet.graph_store.catalog.records import (
    DETECTION_DTYPE,
    PREDICTION_DTYPE,
    AdapterSearch,
    BlockPredictions,
    ImageDescription,
    NewBlock,
)
from hsgdet.graph_store.catalog.writing import SliceRow
from hsgdet.service.catalog.recording import CatalogRow


def encode_catalog_row(catalog_row: CatalogRow) -> dict[str, Any]:
    row, image = catalog_row.row, catalog_row.row.image
    footprints = {s: shapely.to_wkb(area) for s, area in image.footprints_by_source.items()}
    acquired_at = image.acquired_at and image.acquired_at.isoformat()
    return vars(row) | {
        "collection": catalog_row.collection,
        "patches": [list(patch) for patch in catalog_row.patches],
        "image": vars(image) | {"acquired_at": acquired_at, "footprints_by_source": footprints},
        "search": list(row.search),
        "searched_area": row.searched_area.wkb,
        "blocks": [
            (source, detections.tobytes(), is_from_adapter, attributes.tobytes(), *embeddings)
            for source, (attributes, *embeddings), detections, is_from_adapter in row.blocks
        ],
    }


def decode_catalog_row(message: dict[str, Any]) -> CatalogRow:
    fields, image = dict(message), dict(message["image"])
    image["acquired_at"] = image["acquired_at"] and datetime.fromisoformat(image["acquired_at"])
    image["footprints_by_source"] = {
        source: shapely.from_wkb(area) for source, area in image["footprints_by_source"].items()
    }
    fields["image"] = ImageDescription(**image)
    fields["search"] = AdapterSearch(*fields["search"])
    fields["searched_area"] = shapely.from_wkb(fields["searched_area"])
    fields["blocks"] = [
        NewBlock(
            source,
            BlockPredictions(np.frombuffer(attributes, PREDICTION_DTYPE), *embeddings),
            np.frombuffer(detections, DETECTION_DTYPE),
            is_from_adapter,
        )
        for source, detections, is_from_adapter, attributes, *embeddings in fields["blocks"]
    ]
    patches = [
        NewPatch(slice_index, width, tuple(bounds), envelope and Envelope(*envelope), *contents)
        for slice_index, width, bounds, envelope, *contents in fields.pop("patches")
    ]
    return CatalogRow(fields.pop("collection"), SliceRow(**fields), patches)
