"""Transformer blocks that export to ONNX with int8 matrix products.

ONNX Runtime's quantizer needs 6 GB for ViT-L/14, and gives each activation tensor one scale. A few
of that model's tokens are far larger than the rest, and would leave those almost no int8 levels.
"""

from typing import Any

import torch
from open_clip.transformer import ResidualAttentionBlock
from torch import Tensor, nn
from torch.nn import functional

_MAX_WEIGHT_LEVEL = 63  # with 127, the products saturate on a CPU that lacks VNNI


class _Int8MatMul(torch.autograd.Function):
    @staticmethod
    def forward(_: object, tokens: Tensor, levels: Tensor, scales: Tensor) -> Tensor:
        return tokens @ (levels * scales)

    @staticmethod
    def symbolic(graph: Any, *inputs: torch.Value) -> torch.Value:  # noqa: ANN401
        """The type of `graph` is private to PyTorch."""
        product = graph.op("com.microsoft::DynamicQuantizeMatMul", *inputs)
        return product.setType(inputs[0].type().with_sizes([None] * 3))


class _Int8Linear(nn.Module):
    """Each output channel has its own weight scale, and each token its own activation scale."""

    def __init__(self, weight: Tensor, bias: Tensor) -> None:
        super().__init__()
        self.scales = nn.Buffer(weight.abs().amax(dim=1).clamp(min=1e-8) / _MAX_WEIGHT_LEVEL)
        self.levels = nn.Buffer((weight.T / self.scales).round_().to(torch.int8).contiguous())
        self.bias = nn.Buffer(bias)

    def forward(self, tokens: Tensor) -> Tensor:
        token_scales = tokens.abs().amax(dim=-1, keepdim=True).clamp(min=1e-8)
        product = _Int8MatMul.apply(tokens / token_scales, self.levels, self.scales)
        return product * token_scales + self.bias


class Int8Block(nn.Module):
    """Approximates `block`, for (batch, tokens, width) inputs with no attention mask."""

    def __init__(self, block: ResidualAttentionBlock) -> None:
        super().__init__()
        attention, mlp = block.attn, block.mlp
        self.head_count = attention.num_heads
        self.attention_input = nn.Sequential(
            block.ln_1, _Int8Linear(attention.in_proj_weight, attention.in_proj_bias)
        )
        self.attention_output = _Int8Linear(attention.out_proj.weight, attention.out_proj.bias)
        self.mlp = nn.Sequential(
            block.ln_2,
            _Int8Linear(mlp.c_fc.weight, mlp.c_fc.bias),
            mlp.gelu,
            _Int8Linear(mlp.c_proj.weight, mlp.c_proj.bias),
        )

    def forward(self, tokens: Tensor, attn_mask: None = None) -> Tensor:
        heads = self.attention_input(tokens).reshape(*tokens.shape[:2], 3 * self.head_count, -1)
        attended = functional.scaled_dot_product_attention(*heads.transpose(1, 2).chunk(3, dim=1))
        tokens = tokens + self.attention_output(attended.transpose(1, 2).flatten(2))
        return tokens + self.mlp(tokens)
