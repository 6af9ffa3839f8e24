"""The appearance embedding, by which objects are clustered and matched."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from hsgdet.model.embeddings import APPEARANCE_WIDTH, CLIP_WIDTH


class AppearanceHead(nn.Module):
    """A projection of CR2T's embedding together with its inputs, fitted after training.

    CR2T's embedding alone has a rank of a few dozen, and does not separate sports fields.
    """

    mean: Tensor
    projection: Tensor

    def __init__(self, input_widths: list[int]) -> None:
        super().__init__()
        width = sum(input_widths)
        self.register_buffer("mean", torch.zeros(width))
        # Until it is fitted, it selects the last APPEARANCE_WIDTH dimensions of the embedding.
        identity_projection = torch.eye(width)[
            :, CLIP_WIDTH - APPEARANCE_WIDTH : CLIP_WIDTH
        ].clone()
        self.register_buffer("projection", identity_projection)

    def forward(self, parts: list[Tensor]) -> Tensor:
        """Unit vectors, (batch, n, 256)."""
        features = torch.cat([part.float() for part in parts], dim=-1)
        return functional.normalize(((features - self.mean) @ self.projection).float(), dim=-1)
