"""The two image encoders. Each gives feature maps at strides 4, 8, 16 and 32."""

from typing import Self

import timm
import torch
from open_clip import OPENAI_DATASET_MEAN, OPENAI_DATASET_STD
from timm.layers import resample_abs_pos_embed
from torch import Tensor, nn

from hsgdet.model.clip.encoder import load_clip
from hsgdet.model.config import ModelConfig, StemKind
from hsgdet.model.network.layers import make_conv_block

_PATCH_STEM_WIDTH = 48


class Encoder(nn.Module):
    channels: list[int]
    mean: Tensor
    std: Tensor

    def __init__(self, mean: tuple[float, ...], std: tuple[float, ...]) -> None:
        super().__init__()
        self.register_buffer("mean", torch.tensor(mean).view(3, 1, 1) * 255, persistent=False)
        self.register_buffer("std", torch.tensor(std).view(3, 1, 1) * 255, persistent=False)

    def forward(self, pixels: Tensor) -> list[Tensor]:
        """From (batch, height, width, 3) uint8."""
        return self.encode(self.normalize(pixels))

    def normalize(self, pixels: Tensor) -> Tensor:
        return (pixels.permute(0, 3, 1, 2).to(self.mean.dtype) - self.mean) / self.std

    def encode(self, images: Tensor) -> list[Tensor]:
        raise NotImplementedError


class LightEncoder(Encoder):
    """A small pretrained CNN of timm's EfficientNet family."""

    def __init__(self, name: str, stem: StemKind, *, pretrained: bool) -> None:
        backbone = timm.create_model(
            name, pretrained=pretrained, features_only=True, out_indices=(1, 2, 3, 4)
        )
        super().__init__(backbone.pretrained_cfg["mean"], backbone.pretrained_cfg["std"])
        self.backbone = backbone
        self.channels = backbone.feature_info.channels()
        if stem == "patch":
            backbone.conv_stem, backbone.bn1 = _make_patch_stem(self.channels[0]), nn.Identity()
            backbone.blocks[0], backbone.blocks[1] = nn.Identity(), nn.Identity()
        # The pretrained stem is frozen: its features are generic, and it doubles the backward pass.
        self._frozen = list(self.get_stem()) if stem == "backbone" else []
        for module in self._frozen:
            module.requires_grad_(False)

    def get_stem(self) -> nn.Sequential:
        """The layers that give the feature map at stride 4."""
        return nn.Sequential(self.backbone.conv_stem, self.backbone.bn1, *self.backbone.blocks[:2])

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for module in self._frozen:
            module.eval()
        return self

    def encode(self, images: Tensor) -> list[Tensor]:
        return self.backbone(images)


def _make_patch_stem(channels: int) -> nn.Sequential:
    width = _PATCH_STEM_WIDTH
    return nn.Sequential(
        nn.Conv2d(3, width, 4, 4, bias=False),
        nn.BatchNorm2d(width),
        nn.ReLU(inplace=True),
        make_conv_block(width, width),
        nn.Conv2d(width, channels, 1),
    )


class ClipEncoder(Encoder):
    """The paper's frozen CLIP, run in windows near its native size, and a thin fine branch."""

    _LAYERS = 8
    _PATCH = 32
    positions: Tensor

    def __init__(self, window: int) -> None:
        super().__init__(OPENAI_DATASET_MEAN, OPENAI_DATASET_STD)
        self.clip = load_clip().visual
        self.clip.transformer.resblocks = self.clip.transformer.resblocks[: self._LAYERS]
        self._side = window // self._PATCH
        positions = resample_abs_pos_embed(self.clip.positional_embedding[None], [self._side] * 2)
        self.register_buffer("positions", positions, persistent=False)
        self.fine = nn.ModuleList(
            [
                nn.Sequential(make_conv_block(3, 16, stride=2), make_conv_block(16, 32, stride=2)),
                nn.Sequential(make_conv_block(32, 64, stride=2), make_conv_block(64, 64)),
                make_conv_block(64, 96, stride=2),
            ]
        )
        self.channels = [32, 64, 96, positions.shape[-1]]

    def encode(self, images: Tensor) -> list[Tensor]:
        maps = [images]
        for stage in self.fine:
            maps.append(stage(maps[-1]))
        return [*maps[1:], self._encode_windows(images)]

    def _encode_windows(self, images: Tensor) -> Tensor:
        patches, side = self.clip.conv1(images), self._side
        batch, width, rows, columns = patches.shape
        windows = patches.reshape(batch, width, rows // side, side, columns // side, side)
        tokens = windows.permute(0, 2, 4, 3, 5, 1).reshape(-1, side * side, width)
        class_token = self.clip.class_embedding.expand(tokens.shape[0], 1, -1)
        tokens = self.clip.ln_pre(torch.cat([class_token, tokens], dim=1) + self.positions)
        tokens = self.clip.ln_post(self.clip.transformer(tokens)[:, 1:])
        windows = tokens.reshape(batch, rows // side, columns // side, side, side, width)
        return windows.permute(0, 5, 1, 3, 2, 4).reshape(batch, width, rows, columns)


def make_encoder(config: ModelConfig, *, pretrained: bool) -> Encoder:
    if config.encoder == "clip":
        return ClipEncoder(config.side_multiple)
    return LightEncoder(config.backbone, config.stem, pretrained=pretrained)
