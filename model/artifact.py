"""A model directory: its configuration, weights, lexicon and fingerprint. Needs no PyTorch."""

import hashlib
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from pydantic import ValidationError
from safetensors import SafetensorError, safe_open

from hsgdet.model.arrays import FloatArray
from hsgdet.model.config import CONFIG_FILE, WEIGHTS_FILE, ModelConfig
from hsgdet.model.errors import ModelError
from hsgdet.model.lexicon.lexicon import LEXICON_DIRECTORY_NAME, Lexicon

SHIPPED_MODELS_DIRECTORY = Path(__file__).parent / "assets" / "models"


@dataclass(frozen=True)
class ModelFiles:
    directory: Path
    config: ModelConfig

    @classmethod
    def find(cls, name: str | Path) -> "ModelFiles":
        """Open a shipped model by name, or a directory written by `hsgdet train`."""
        shipped = sorted(directory.name for directory in SHIPPED_MODELS_DIRECTORY.glob("*"))
        directory = SHIPPED_MODELS_DIRECTORY / name if name in shipped else Path(name).resolve()
        if not ((directory / CONFIG_FILE).is_file() and (directory / WEIGHTS_FILE).is_file()):
            raise ModelError(
                f"model '{name}' is neither a shipped model ({', '.join(shipped)}) "
                f"nor a directory with {CONFIG_FILE} and {WEIGHTS_FILE}"
            )
        try:
            return cls(
                directory, ModelConfig.model_validate_json((directory / CONFIG_FILE).read_bytes())
            )
        except ValidationError as error:
            raise ModelError(
                f"this release cannot read {directory / CONFIG_FILE}: {error}"
            ) from error

    @property
    def weights_path(self) -> Path:
        return self.directory / WEIGHTS_FILE

    @cached_property
    def lexicon(self) -> Lexicon:
        """The directory's own lexicon, or the shipped one if it has none."""
        directory = self.directory / LEXICON_DIRECTORY_NAME
        return Lexicon.load(directory) if directory.exists() else Lexicon.load()

    @cached_property
    def fingerprint(self) -> str:
        """SHA-256 of the embeddings' inputs: the weights, the lexicon and both centring means."""
        digest = hashlib.sha256(self.weights_path.read_bytes())
        digest.update(self.lexicon.text_embeddings.tobytes())
        return digest.hexdigest()

    @property
    def model_id(self) -> str:
        return f"{self.directory.name}@{self.fingerprint[:12]}"

    def load_tensor(self, name: str) -> FloatArray:
        try:
            with safe_open(self.weights_path, framework="numpy") as weights:
                return weights.get_tensor(name).astype("float32")
        except SafetensorError as error:
            raise ModelError(
                f"{self.weights_path} is truncated or corrupt; copy it again"
            ) from error
