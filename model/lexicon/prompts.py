"""Embed names with aerial prompts."""

from collections.abc import Sequence

import numpy as np

from hsgdet.model.arrays import FloatArray
from hsgdet.model.clip.encoder import ClipModel
from hsgdet.model.embeddings import l2_normalize

PROMPT_TEMPLATES = (
    "a satellite photo of {}.",
    "an aerial view of {}.",
    "{} seen from directly above.",
    "overhead satellite imagery of {}.",
    "a low resolution aerial photo of {}.",
)


def embed_names(
    clip: ClipModel, names: Sequence[str], templates: Sequence[str] = PROMPT_TEMPLATES
) -> FloatArray:
    """Return the normalized mean embedding over `templates`."""
    prompted = clip.embed_texts([template.format(name) for template in templates for name in names])
    return l2_normalize(np.mean(np.split(prompted, len(templates)), axis=0))
