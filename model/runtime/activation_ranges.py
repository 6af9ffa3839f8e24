"""The calibrated ranges of a model's activations, which int8 inference needs."""

import logging
from typing import Literal, Self

from pydantic import BaseModel, ValidationError

from hsgdet.model.artifact import ModelFiles

_FILE_NAME = "activation_ranges.json"
log = logging.getLogger(__name__)


class ActivationRanges(BaseModel, frozen=True):
    format: Literal[1] = 1
    fingerprint: str
    """That of the calibrated weights, since training can reuse a model's directory."""
    ranges: dict[str, tuple[float, float]]
    """The minimum and the maximum of each quantized tensor, by its name in the ONNX export."""

    @classmethod
    def load(cls, files: ModelFiles) -> Self | None:
        """Return None unless the model's directory has valid ranges for its weights."""
        path = files.directory / _FILE_NAME
        try:
            loaded = cls.model_validate_json(path.read_bytes())
        except FileNotFoundError:
            return None
        except ValidationError:
            log.warning("%s is invalid, so the model runs in single precision", path)
            return None
        return loaded if loaded.fingerprint == files.fingerprint else None

    def save(self, files: ModelFiles) -> None:
        (files.directory / _FILE_NAME).write_text(self.model_dump_json(indent=1) + "\n", "utf-8")
