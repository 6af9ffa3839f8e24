"""Embed single class names with one loaded CLIP model."""

from hsgdet.model.arrays import FloatArray
from hsgdet.model.clip.encoder import ClipModel
from hsgdet.model.lexicon.prompts import embed_names


class NameEncoder:
    def __init__(self) -> None:
        self._clip = ClipModel()

    def embed_name(self, name: str) -> FloatArray:
        return embed_names(self._clip, [name])[0]
