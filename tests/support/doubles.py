"""A detector of coloured blocks, which replaces the network in service tests."""

import functools
import io
from contextlib import closing, contextmanager

import cv2
import numpy as np
import shapely
from fastapi.testclient import TestClient
from PIL import Image

from hsgdet.graph_store.vectors import unpack_vector
from hsgdet.model.boxes import boxes_to_polygons, polygons_to_boxes
from hsgdet.model.embeddings import (
    EMBEDDING_WIDTH,
    get_appearance_embedding,
    get_semantic_embedding,
    l2_normalize,
)
from hsgdet.model.polygons import scale_polygons
from hsgdet.model.runtime.interface import RawOutputs
from hsgdet.service.api.app import create_app
from hsgdet.service.detection.pipeline import Pipeline
from hsgdet.service.inference.batcher import Batcher
from hsgdet.service.settings import Settings
from hsgdet.service.stores import open_stores
from hsgdet.service.vocabulary_cache import VocabularyCache

RED, GREEN, BLUE = (255, 0, 0), (0, 255, 0), (0, 0, 255)
KINDS = {"lighthouse": BLUE, "silo": (40, 0, 255), "pond": (80, 0, 255)}


ADAPTER_SCORE = 0.8


def get_word_vector(files, name):
    return files.lexicon.centred_embeddings[[word.name for word in files.lexicon.words].index(name)]


def _rotate_vectors(vectors):
    """Apply a fixed signed permutation: cosines are preserved, in an unrelated basis."""
    permutation, signs = _draw_signed_permutation(vectors.shape[-1])
    return vectors[..., permutation] * signs


@functools.cache
def _draw_signed_permutation(width):
    rng = np.random.default_rng(0)
    return rng.permutation(width), rng.choice(np.float32([-1, 1]), width)


def make_object_embedding(files, semantic_embedding):
    """Append an appearance embedding, which is comparable only with other appearance embeddings.

    A Householder reflection keeps that of "lighthouse" at the value stored in tests/fixtures.
    """
    stored = get_appearance_embedding(get_word_vector(files, "lighthouse"))
    normal = l2_normalize(_rotate_vectors(stored) - stored)
    rotated = _rotate_vectors(get_appearance_embedding(semantic_embedding))
    appearance_embedding = rotated - 2 * (rotated @ normal) * normal
    return np.concatenate([semantic_embedding, appearance_embedding])


class BlockRuntime:
    """Red blocks are airplanes, green ones ships, and blue ones are unknowns from `KINDS`."""

    backend, device, concurrency = "onnx", "cpu", 1

    def __init__(self, files):
        self.files = files
        self.batch_sizes = []

    def run(self, batch):
        self.batch_sizes.append(len(batch))
        return [self._compute_outputs(pixels) for pixels in batch]

    def with_adapter(self, adapter):
        return AdaptedBlockRuntime(self)

    def _compute_outputs(self, pixels):
        taxonomy, count = self.files.config.taxonomy, self.files.config.queries
        polygons, objectness = np.zeros((count, 4, 2), "f"), np.zeros(count, "f")
        confidence = np.zeros((count, len(taxonomy.names)), "f")
        embeddings = np.zeros((count, EMBEDDING_WIDTH), "f")
        row, planes = 0, cv2.split(pixels)
        is_saturated = planes[0].astype("u2") + planes[1] + planes[2] < 400
        for plane, name in zip(planes, ["airplane", "ship", "object"], strict=True):
            if not (mask := (plane > 200) & is_saturated).any():
                continue
            _, components, stats, _ = cv2.connectedComponentsWithStats(mask.astype("u1"))
            for index, (x, y, w, h, _) in enumerate(stats[1:][: count - row], 1):
                outline = self._outline_block(components[y : y + h, x : x + w] == index)
                polygons[row], objectness[row] = outline + np.array([x, y]), 0.9
                if name == "object":  # like the network, predict tight boxes for unknowns
                    growth = self.files.config.thresholds.unknown_growth
                    polygons[row] = scale_polygons(polygons[row], 1 / growth)
                confidence[row, taxonomy.get_node_path(taxonomy.names.index(name))] = 1
                semantic_embedding = get_word_vector(
                    self.files, _get_class_name(pixels[y + h // 2, x + w // 2])
                )
                embeddings[row] = make_object_embedding(self.files, semantic_embedding)
                row += 1
        boxes, scores = polygons_to_boxes(polygons), confidence[:, taxonomy.leaves]
        # Undo the model's calibration, so that a block of a trained class is returned with 0.9.
        expected = scores * objectness[:, None]
        shifted = expected * np.exp(-self.files.config.thresholds.known_logit_offset).astype("f")
        class_scores = shifted / (shifted + 1 - expected)
        columns = boxes, objectness, confidence, embeddings, boxes, scores, polygons, class_scores
        # Like the real runtimes, drop unused queries. Comparing their boxes would be slow.
        return RawOutputs(*(column[: max(row, 1)] for column in columns))

    def _outline_block(self, mask):
        return boxes_to_polygons(np.array([[0, 0, *mask.shape[::-1]]]))[0]


class AdaptedBlockRuntime:
    """Whatever its weights, the adapter detects every blue block as its first class."""

    def __init__(self, base):
        self._base = base

    def run(self, batch):
        return [self._add_adapter_outputs(outputs) for outputs in self._base.run(batch)]

    def _add_adapter_outputs(self, outputs):
        rows = (outputs.objectness > 0) & (outputs.class_scores.max(axis=1) == 0)
        growth = self._base.files.config.thresholds.unknown_growth
        return outputs._replace(
            adapter_polygons=scale_polygons(outputs.polygons[rows], growth),
            adapter_scores=np.full(rows.sum(), ADAPTER_SCORE, "f"),
            adapter_channels=np.zeros(rows.sum(), "f"),
            adapter_embeddings=outputs.embeddings[rows],
        )


class RotatedBlockRuntime(BlockRuntime):
    """Gives each block its minimum-area rectangle."""

    def _outline_block(self, mask):
        pixel_centres = np.argwhere(mask)[:, ::-1].astype("f") + 0.5
        centre, (width, height), angle = cv2.minAreaRect(pixel_centres)
        return cv2.boxPoints((centre, (width + 0.5, height + 0.5), angle))


def make_rectangle(x, y, length, width, orientation_deg):
    """(4, 2) corners about (x, y). The long side is `orientation_deg` clockwise from up."""
    return cv2.boxPoints(((x, y), (width, length), orientation_deg)).astype(float)


def draw_polygons(pixels, polygons, colour=RED):
    """Fill the pixels whose centres are inside any of `polygons`, in place."""
    for polygon in polygons:
        left, top = np.maximum(polygon.min(axis=0), 0).astype(int)
        right, bottom = polygon.max(axis=0).astype(int) + 1
        region = pixels[top:bottom, left:right]
        y, x = np.indices(region.shape[:2]) + 0.5
        region[shapely.contains_xy(shapely.Polygon(polygon), x + left, y + top)] = colour
    return pixels


def _get_class_name(colour):
    return min(KINDS, key=lambda kind: abs(KINDS[kind][0] - int(colour[0])))


def make_tile(seed, kind="lighthouse"):
    """An unknown block and an airplane on a random background that depends on `seed`."""
    background = make_image(32, 32, [], seed=seed).repeat(8, axis=0).repeat(8, axis=1) * [2, 2, 1]
    background[40:60, 100:140] = KINDS[kind]
    background[200:220, 20:60] = RED
    return background.astype(np.uint8)


def make_image(width=256, height=256, blocks=((100, 40, 140, 60),), colour=RED, seed=0):
    pixels = np.random.default_rng(seed).integers(40, 100, (height, width, 3), dtype=np.uint8)
    for x1, y1, x2, y2 in blocks:
        pixels[y1:y2, x1:x2] = colour
    return pixels


def encode_image(pixels, kind="PNG", **options):
    file = io.BytesIO()
    (pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)).save(
        file, kind, **options
    )
    return file.getvalue()


@contextmanager
def open_block_service(files, runtime=None, **options):
    settings = Settings(**options)
    store, buffer = open_stores(settings, files)
    batcher = Batcher(
        runtime or BlockRuntime(files), settings.max_batch, settings.max_wait_ms / 1000
    )
    with closing(batcher), VocabularyCache(store, files) as vocabulary:
        pipeline = Pipeline(settings, files, batcher, store, buffer, vocabulary)
        with TestClient(create_app(pipeline), base_url="http://localhost") as client:
            yield client, pipeline
    store.close()


class FixedClipEmbedder:
    """A CLIP crop embedder that returns the embedding of `word` for every crop."""

    def __init__(self, files, word):
        self.vector = get_word_vector(files, word)

    def __call__(self, sightings):
        return np.tile(self.vector, (len(sightings), 1))


def embed_as_network(sightings):
    """A CLIP crop embedder whose output has a cosine of about 0.9 with the semantic embedding."""
    semantic_embeddings = np.stack(
        [get_semantic_embedding(unpack_vector(sighting.embedding)) for sighting in sightings]
    )
    return l2_normalize(semantic_embeddings + 0.5 * _rotate_vectors(semantic_embeddings))
