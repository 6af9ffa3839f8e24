"""A model's `config.json`, readable without PyTorch."""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel, Field

from hsgdet.model.taxonomy import Taxonomy
from hsgdet.model.thresholds import Thresholds

CONFIG_FILE = "config.json"
WEIGHTS_FILE = "weights.safetensors"
EncoderKind = Literal["light", "clip"]
StemKind = Literal["backbone", "patch"]
TeacherName = Literal["base", "blob", "mser", "owl", "sam"]
AblationComponent = Literal["dhga", "scene", "cr2t", "cr2t-parent", "cr2t-scene"]


class ModelConfig(BaseModel, frozen=True):
    format: Literal[1, 2, 3] = 3
    taxonomy: Taxonomy
    encoder: EncoderKind = "light"
    backbone: str = Field("efficientnet_lite0.ra_in1k", pattern=r"^[\w.]+$")
    """The light encoder's timm model name. The pattern rejects the paths and URLs timm accepts."""
    stem: StemKind = "backbone"
    """`patch` replaces the light encoder's layers up to stride 4 with three plain convolutions."""
    pyramid_width: int = 96
    query_width: int = 128
    layers: int = 4
    queries: int = 1000
    proposal_floor: float = 0.13
    """At inference, a proposal whose ranking score is under this gets no query."""
    top_k: int = 5
    without: tuple[AblationComponent, ...] = ()
    """Components disabled for an ablation. Their weights are stored but unused."""
    attributes: tuple[str, ...] = ()
    """The attributes that VSAS selected for these classes."""
    class_precedence: dict[str, tuple[str, ...]] = {}
    """Each class that was trained without negatives of some earlier classes, and those classes."""
    thresholds: Thresholds = Thresholds()

    def save(self, directory: Path) -> None:
        (directory / CONFIG_FILE).write_text(self.model_dump_json(indent=1) + "\n", "utf-8")

    @property
    def has_refinement_heads(self) -> bool:
        """Whether the network predicts orientation, and its decoder a score for each class."""
        return self.format >= 3

    @property
    def side_multiple(self) -> int:
        """An input's width and height are multiples of this."""
        return 256 if self.encoder == "clip" else 32
