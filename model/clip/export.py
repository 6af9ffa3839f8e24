"""Export CLIP's image encoder to ONNX, so that the worker needs no PyTorch."""

import warnings

import torch

from hsgdet.model.clip.encoder import ImageEncoder, load_clip
from hsgdet.model.clip.files import ClipSize
from hsgdet.model.clip.quantization import Int8Block
from hsgdet.model.image_ops import CLIP_SIDE

_OPSET = 18


class ImageEncoderExporter:
    """For a child process: it changes global state, and needs up to 3.2 GB of memory."""

    def export(self, path: str, size: ClipSize, is_quantized: bool) -> None:
        """Write `ImageEncoder` to `path`, with int8 matrix products if `is_quantized`."""
        torch.backends.mha.set_fastpath_enabled(False)  # its fused operator has no ONNX form
        encoder = ImageEncoder(load_clip(size))
        if is_quantized:
            transformer = encoder.visual.transformer
            transformer.resblocks = torch.nn.ModuleList(map(Int8Block, transformer.resblocks))
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(
                encoder.eval(),
                (torch.zeros(1, CLIP_SIDE, CLIP_SIDE, 3, dtype=torch.uint8),),
                path,
                input_names=["pixels"],
                dynamic_axes={"pixels": {0: "batch"}},
                opset_version=_OPSET,
                dynamo=False,
                autograd_inlining=False,
            )
