"""The generated lexicon, as the service and the trainer read it."""

import json
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file, save

from hsgdet.model.arrays import BoolArray, FloatArray
from hsgdet.model.embeddings import centre_embeddings, compute_softmax
from hsgdet.model.errors import ModelError
from hsgdet.model.taxonomy import ROOT, NamePath

LEXICON_DIRECTORY_NAME = "lexicon"
SHIPPED_LEXICON_DIRECTORY = Path(__file__).parents[1] / "assets" / LEXICON_DIRECTORY_NAME
_MIN_BROAD_WORD_COUNT = 20


@dataclass(frozen=True)
class Word:
    name: str
    path: NamePath
    """From the root down to the word itself."""
    is_ground: bool = False
    """Whether it is a background word. The field name is a key in `words.json`."""
    prior: float = 1
    """The relative prior probability that this word is the correct name."""
    is_site: bool = False
    """Whether it is an area that holds smaller objects, such as a golf course."""


@dataclass(frozen=True)
class Lexicon:
    words: list[Word]
    text_embeddings: FloatArray
    """CLIP text embeddings, one row per word, not centred."""
    attributes: list[str]
    attribute_embeddings: FloatArray
    """A row for each attribute, centred on their own mean."""
    large_text_embeddings: FloatArray | None = None
    """As `text_embeddings`, from the large CLIP model."""

    @classmethod
    def load(cls, directory: Path = SHIPPED_LEXICON_DIRECTORY) -> "Lexicon":
        """Read the files that `save` writes. Raises ModelError if one is missing or invalid."""
        try:
            rows = json.loads((directory / "words.json").read_bytes())
            words = [Word(**row | {"path": tuple(row["path"])}) for row in rows]
            attributes = json.loads((directory / "attributes.json").read_bytes())
            arrays = load_file(directory / "embeddings.safetensors")
            text, embeddings = (arrays[key].astype(np.float32) for key in ("text", "attributes"))
            large_text = arrays["large_text"].astype(np.float32) if "large_text" in arrays else None
            word_counts = {len(words), len(text), len(text if large_text is None else large_text)}
            if len(word_counts) > 1 or len(attributes) != len(embeddings):
                raise ValueError("the embeddings do not match the word and attribute counts")
        except (OSError, ValueError, KeyError, TypeError, SafetensorError) as error:
            raise ModelError(f"cannot read the lexicon in {directory}: {error}") from error
        return cls(words, text, attributes, embeddings, large_text)

    def save(self, directory: Path) -> None:
        directory.mkdir(parents=True, exist_ok=True)
        rows = ",\n".join(json.dumps(asdict(word)) for word in self.words)
        (directory / "words.json").write_text(f"[\n{rows}\n]\n", encoding="utf-8")
        (directory / "attributes.json").write_text(json.dumps(self.attributes, indent=0), "utf-8")
        arrays = {"text": self.text_embeddings, "attributes": self.attribute_embeddings}
        if self.large_text_embeddings is not None:
            arrays["large_text"] = self.large_text_embeddings
        float16_arrays = {key: array.astype(np.float16) for key, array in arrays.items()}
        (directory / "embeddings.safetensors").write_bytes(save(float16_arrays))

    def with_large_embeddings(self) -> "Lexicon":
        """Return a copy whose `text_embeddings` are `large_text_embeddings`, which must exist."""
        assert self.large_text_embeddings is not None
        return replace(self, text_embeddings=self.large_text_embeddings)

    @cached_property
    def text_mean(self) -> FloatArray:
        return self.text_embeddings.mean(axis=0)

    @cached_property
    def centred_embeddings(self) -> FloatArray:
        return centre_embeddings(self.text_embeddings, self.text_mean)

    @cached_property
    def word_indices(self) -> dict[str, int]:
        return {word.name: row for row, word in enumerate(self.words)}

    @cached_property
    def broad_words(self) -> frozenset[str]:
        """The words with many hyponyms, such as "building"."""
        counts = {word.name: self.get_descendant_mask(word.name).sum() for word in self.words}
        return frozenset(name for name, count in counts.items() if count >= _MIN_BROAD_WORD_COUNT)

    def get_descendant_mask(self, name: str) -> BoolArray:
        """Mark the word `name` and its hyponyms."""
        return self._descendant_masks.get(name, np.zeros(len(self.words), dtype=bool))

    @cached_property
    def _descendant_masks(self) -> dict[str, BoolArray]:
        names = {name for word in self.words for name in word.path}
        return {name: np.array([name in word.path for word in self.words]) for name in names}

    def get_path(self, name: str) -> NamePath:
        """Return the is-a path of `name`. A name outside the lexicon is a child of the root."""
        return (
            self.words[self.word_indices[name]].path if name in self.word_indices else (ROOT, name)
        )

    def compute_background_probability(
        self, image_embeddings: FloatArray, logit_scale: float
    ) -> FloatArray:
        """Sum the background words' probabilities, for each centred image embedding."""
        cosines = image_embeddings @ self.centred_embeddings.T
        return compute_softmax(logit_scale * cosines) @ np.array([w.is_ground for w in self.words])
