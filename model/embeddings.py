"""Arithmetic on embeddings."""

import numpy as np

from hsgdet.model.arrays import FloatArray

CLIP_WIDTH = 512
APPEARANCE_WIDTH = 256
EMBEDDING_WIDTH = CLIP_WIDTH + APPEARANCE_WIDTH
"""An object's embedding is its semantic embedding followed by its appearance embedding."""


def l2_normalize(vectors: FloatArray) -> FloatArray:
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-9)


def centre_embeddings(embeddings: FloatArray, mean: FloatArray) -> FloatArray:
    """Subtract `mean` and normalize, since raw CLIP embeddings of aerial images are similar."""
    return l2_normalize(embeddings.astype(np.float32) - mean)


def compute_softmax(logits: FloatArray) -> FloatArray:
    weights = np.exp(logits - logits.max(axis=-1, keepdims=True))
    return weights / weights.sum(axis=-1, keepdims=True)


def get_semantic_embedding(embeddings: FloatArray) -> FloatArray:
    """Return CR2T's output, which is compared with text embeddings in CLIP's centred space."""
    return embeddings[..., :CLIP_WIDTH]


def get_appearance_embedding(embeddings: FloatArray) -> FloatArray:
    """Return the unit-length appearance embedding, which is compared between objects."""
    return l2_normalize(embeddings[..., -APPEARANCE_WIDTH:])
