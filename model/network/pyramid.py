"""Fuse an encoder's maps into a pyramid of one width, at strides 8, 16 and 32."""

from torch import Tensor, nn
from torch.nn import functional

from hsgdet.model.network.layers import make_conv_block


class Pyramid(nn.Module):
    def __init__(self, channels: list[int], width: int) -> None:
        super().__init__()
        self.detail = make_conv_block(channels[0], width, stride=2)
        self.lateral = nn.ModuleList(make_conv_block(inputs, width, 1) for inputs in channels[1:])
        self.top_down = nn.ModuleList(make_conv_block(width, width) for _ in range(3))
        self.shrink = nn.ModuleList(make_conv_block(width, width, stride=2) for _ in range(2))
        self.bottom_up = nn.ModuleList(make_conv_block(width, width) for _ in range(2))

    def forward(self, maps: list[Tensor]) -> list[Tensor]:
        fine, middle, coarse = (layer(x) for layer, x in zip(self.lateral, maps[1:], strict=True))
        coarse = self.top_down[2](coarse)
        middle = self.top_down[1](middle + functional.interpolate(coarse, scale_factor=2))
        fine = fine + self.detail(maps[0]) + functional.interpolate(middle, scale_factor=2)
        fine = self.top_down[0](fine)
        middle = self.bottom_up[0](middle + self.shrink[0](fine))
        coarse = self.bottom_up[1](coarse + self.shrink[1](middle))
        return [fine, middle, coarse]
