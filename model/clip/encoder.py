"""Frozen CLIP. ViT-B/32 defines the space of text and region embeddings; ViT-L/14 names classes."""

import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import open_clip
import torch
from safetensors.torch import load_file

from hsgdet.model.arrays import FloatArray, ImageArray
from hsgdet.model.clip.files import (
    CONFIG_FILE,
    WEIGHTS_FILE,
    ClipSize,
    find_clip_directory,
)
from hsgdet.model.errors import ModelError

_BATCH_SIZE = 32


def load_clip(size: ClipSize = "base") -> open_clip.CLIP:
    """The weights are memory-mapped, so a tower that is never run takes no memory."""
    directory = Path(str(find_clip_directory(size)))
    try:
        config = json.loads((directory / CONFIG_FILE).read_bytes())["model_cfg"]
        with torch.device("meta"):
            network = open_clip.CLIP(**config)
        network.load_state_dict(load_file(directory / WEIGHTS_FILE), assign=True)
    except (KeyError, OSError, RuntimeError, TypeError, ValueError) as error:
        raise ModelError(
            f"cannot load CLIP from {directory}; see HSGDET_CLIP_DIR ({error})"
        ) from error
    network.attn_mask = torch.nn.Transformer.generate_square_subsequent_mask(network.context_length)
    return network.float().eval().requires_grad_(False)


class ImageEncoder(torch.nn.Module):
    """Maps (n, 224, 224, 3) uint8 crops to unit-length embeddings."""

    def __init__(self, network: open_clip.CLIP) -> None:
        super().__init__()
        self.visual = network.visual
        self.mean = torch.nn.Buffer(torch.tensor(open_clip.OPENAI_DATASET_MEAN) * 255)
        self.std = torch.nn.Buffer(torch.tensor(open_clip.OPENAI_DATASET_STD) * 255)

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        images = ((pixels.float() - self.mean) / self.std).permute(0, 3, 1, 2)
        return torch.nn.functional.normalize(self.visual(images), dim=1)


class ClipModel:
    """Unit-length CLIP embeddings of crops and of text."""

    def __init__(self, device: str = "cpu", size: ClipSize = "base") -> None:
        self._network = load_clip(size).to(device)
        self._device = device
        self._image_encoder = ImageEncoder(self._network).to(device)

    @torch.inference_mode()
    def embed_images(self, crops: Sequence[ImageArray]) -> FloatArray:
        """Embed 224 px crops."""
        pixels = torch.from_numpy(np.stack(crops)).to(self._device)
        batch_embeddings = [self._image_encoder(batch) for batch in pixels.split(_BATCH_SIZE)]
        return torch.cat(batch_embeddings).cpu().numpy()

    @torch.inference_mode()
    def embed_texts(self, texts: Sequence[str]) -> FloatArray:
        tokens = open_clip.tokenize(list(texts)).to(self._device)
        # Attention is causal, so the padding after the last end token changes nothing.
        length = int(tokens.argmax(dim=1).max()) + 1
        network = self._network
        states = network.token_embedding(tokens[:, :length]) + network.positional_embedding[:length]
        states = network.transformer(states, attn_mask=network.attn_mask[:length, :length])
        end_states = network.ln_final(states[torch.arange(len(tokens)), tokens.argmax(dim=1)])
        return (
            torch.nn.functional.normalize(end_states @ network.text_projection, dim=1).cpu().numpy()
        )
