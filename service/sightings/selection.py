"""Choose which of an image's unknown objects go to the buffer."""

import math
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime

import numpy as np

from hsgdet.graph_store.sightings.sighting import Sighting
from hsgdet.graph_store.vectors import pack_vector
from hsgdet.graph_store.vocabulary.snapshot import Vocabulary
from hsgdet.model.arrays import BoolArray, FloatArray, IntArray
from hsgdet.model.artifact import ModelFiles
from hsgdet.model.boxes import MIN_PART_AREA_FRACTION, compute_box_sizes
from hsgdet.model.embeddings import get_appearance_embedding
from hsgdet.model.imagery.errors import ImageError
from hsgdet.model.imagery.scene import Scene
from hsgdet.model.imagery.source import SceneSource
from hsgdet.model.polygons import find_overlaps
from hsgdet.model.predictions import Predictions
from hsgdet.service.sightings.context_crops import encode_context_crop
from hsgdet.service.sightings.sampling import sample_by_novelty

_MIN_SIDE = 16
_MAX_PER_THOUSAND_COLUMNS = 24
_CANDIDATES_PER_SIGHTING = 4
_SIMILAR_PER_ROUND = 6
_BORDER = 2
_SAME_OBJECT_FRACTION = 0.5


def select_sightings(
    scene: Scene,
    source: SceneSource,
    row: Predictions,
    vocabulary: Vocabulary,
    files: ModelFiles,
    settled_support: int,
) -> Iterator[Sighting]:
    """Yield the highest-scoring uncut, non-nested unknown objects of one row of slices."""
    thresholds, node_names = files.config.thresholds.selection, files.config.taxonomy.names
    # A low-confidence known prediction may belong to a subclass or to a novel class.
    is_weak = row.is_known & (row.scores < thresholds.weak_confidence * row.objectness)
    is_candidate = np.where(is_weak, row.objectness, row.scores) >= thresholds.min_score
    candidates, is_novel = row[is_candidate], (is_weak | ~row.is_known)[is_candidate]
    max_count = _MAX_PER_THOUSAND_COLUMNS * max(1, round(scene.width * scene.scale[0] / 1000))
    is_usable = is_novel & (
        (compute_box_sizes(candidates.boxes) * scene.scale).max(axis=1) >= _MIN_SIDE
    )
    is_usable &= ~_mark_border_boxes(candidates.boxes, scene)
    rows = np.flatnonzero(is_usable)[: _CANDIDATES_PER_SIGHTING * max_count]
    order = _order_by_diversity(candidates.embeddings[rows], thresholds.similar_appearance)
    rows = np.sort(rows[order[:max_count]])
    if vocabulary.fingerprint == files.fingerprint:
        embeddings = candidates.embeddings[rows]
        rows = rows[sample_by_novelty(embeddings, vocabulary, thresholds, settled_support)]
    # Drop candidates that lie inside a higher-scoring prediction.
    selected = candidates[rows[~_mark_parts(candidates, rows)]]
    for index, location in enumerate(compute_locations(scene, selected.boxes)):
        parent_id, embedding = (
            vocabulary.seed_ids[node_names[selected.nodes[index]]],
            pack_vector(selected.embeddings[index]),
        )
        with suppress(ImageError):  # the context crop may overlap an unreadable slice
            box, score = selected.boxes[index], selected.scores[index]
            yield make_sighting(scene, source, box, location, score, parent_id, embedding)


def compute_locations(scene: Scene, boxes: FloatArray) -> FloatArray:
    """Each box's longitude, latitude and size in metres; NaN where `scene` lacks the metadata."""
    locations = np.full((len(boxes), 3), np.nan)
    if (centres := scene.to_lon_lat((boxes[:, :2] + boxes[:, 2:]) / 2)) is not None:
        locations[:, :2] = centres
    if (sizes := scene.measure_box_sizes(boxes)) is not None:
        locations[:, 2] = sizes.max(axis=1)
    return locations


def make_sighting(
    scene: Scene,
    source: SceneSource,
    box: FloatArray,
    location: FloatArray,
    score: float,
    parent_id: int,
    embedding: bytes,
) -> Sighting:
    crop, crop_box, crop_scale = encode_context_crop(scene, box)
    longitude, latitude, size = (value if math.isfinite(value) else None for value in location)
    file, file_box = source.locate_box(box)
    return Sighting(
        source=file.digest,
        filename=file.name,
        box=file_box.tolist(),
        score=score,
        parent_id=parent_id,
        embedding=embedding,
        window=crop,
        window_box=crop_box,
        window_scale=crop_scale,
        seen_at=datetime.now(UTC),
        longitude=longitude,
        latitude=latitude,
        size_metres=size,
    )


def _order_by_diversity(embeddings: FloatArray, similarity: float) -> IntArray:
    """Order rows round-robin by appearance, so that a frequent class cannot fill the quota."""
    appearance_embeddings = get_appearance_embedding(embeddings)
    better_similar_counts = np.tril(
        appearance_embeddings @ appearance_embeddings.T > similarity, k=-1
    ).sum(axis=1)
    return np.argsort(better_similar_counts // _SIMILAR_PER_ROUND, kind="stable")


def _mark_parts(candidates: Predictions, rows: IntArray) -> BoolArray:
    """Mark each of `rows` that lies mostly inside a candidate of a lower index.

    Inside a far larger unknown object, such as a roof, it is a separate object.
    """
    pairs = find_overlaps(candidates.polygons[rows], candidates.polygons, _SAME_OBJECT_FRACTION)
    is_part = (pairs.second < rows[pairs.first]) & (pairs.first_coverage > _SAME_OBJECT_FRACTION)
    is_large = pairs.first_areas > MIN_PART_AREA_FRACTION * pairs.second_areas
    is_part &= is_large | candidates.is_known[pairs.second]
    return np.isin(np.arange(len(rows)), pairs.first[is_part])


def _mark_border_boxes(boxes: FloatArray, scene: Scene) -> BoolArray:
    """Mark boxes at the border, unless they span half of both image sides, as in a chip."""
    limits = np.array([scene.width, scene.height])
    is_touching = (boxes[:, :2] < _BORDER) | (boxes[:, 2:] > limits - _BORDER)
    return is_touching.any(axis=1) & (compute_box_sizes(boxes) < limits / 2).any(axis=1)
