"""LoRA that keeps a small update in bf16: a layer's forward pass, and the rounding of a merged weight.

Early in a run the adapter's part is far below the spacing of bf16 numbers. Added to an output or a weight that is
already in bf16, it would be rounded away again.
"""

import functools
import zlib
from typing import Any

import numpy as np
import torch
from peft.tuners.lora import Linear, LoraLayer
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

_DROPPED_BITS = {torch.bfloat16: 16, torch.float16: 13}  # of a float32's fraction


def fuse_adapters(model: nn.Module) -> None:
    """Replace PEFT's forward pass. The frozen weights must have the compute type by the first call."""
    # Stop cuBLAS from rounding a product's partial sums to bf16 before it adds the adapter's part.
    torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False
    for layer in model.modules():
        plain = isinstance(layer, LoraLayer) and not layer.lora_variant and not any(layer.lora_bias.values())
        if plain and (type(layer.base_layer) in (nn.Linear, Conv1D) or hasattr(layer.base_layer, "quant_state")):
            layer.__class__ = _with_our_forward(type(layer))  # type: ignore[arg-type]


@functools.cache
def _with_our_forward(kind: type) -> type:
    """With a `forward` set on each object, torch.compile would compile every layer apart."""
    return type(kind.__name__, (kind,), {"forward": _forward})


def is_plain_lora(layer: Any) -> bool:
    around_linear = type(layer) is Linear and type(layer.base_layer) is nn.Linear
    return around_linear and not layer.lora_variant and not any(layer.lora_bias.values())


def _forward(layer: LoraLayer, inputs: Tensor) -> Tensor:
    """The frozen product is accumulated onto the adapter's in float32, so their sum is rounded only once.

    There is no dropout, as the policy is always in eval mode.
    """
    base = layer.base_layer
    in_4_bits = hasattr(layer.base_layer, "quant_state")
    rows = inputs.flatten(0, -2).to(base.compute_dtype if in_4_bits else base.weight.dtype)
    if layer.active_adapters:
        [name] = layer.active_adapters
        down, up = (part[name].weight.to(rows.dtype) for part in (layer.lora_A, layer.lora_B))
        output = rows @ down.T @ up.T
        scale = layer.scaling[name]
    else:  # the reference takes the same kernel, so that KL starts at exactly 0
        output = rows.new_zeros(len(rows), layer.out_features)
        scale = 1.0
    if in_4_bits:
        output = _AddProductIn4Bits.apply(output, rows, base, scale)
    else:
        output.addmm_(rows, base.weight if type(base) is Conv1D else base.weight.T, beta=scale)
    if base.bias is not None:  # last, or the adapter's part would be rounded onto it
        output.add_(base.bias)
    return output.unflatten(0, inputs.shape[:-1])


class _AddProductIn4Bits(torch.autograd.Function):
    """The weight is dequantised again in the backward pass, where autograd would have kept it."""

    @staticmethod
    def forward(ctx: Any, output: Tensor, rows: Tensor, base: Any, scale: float) -> Tensor:
        ctx.base = base
        ctx.scale = scale
        ctx.mark_dirty(output)
        return output.addmm_(rows, dequantised(base.weight, base).to(rows.dtype).T, beta=scale)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        [grad] = grads
        base = ctx.base
        rows_grad = grad @ dequantised(base.weight, base).to(grad.dtype) if ctx.needs_input_grad[1] else None
        return grad * ctx.scale, rows_grad, None, None


def dequantised(weight: Tensor, layer: Any) -> Tensor:
    """The scales are read from the layer, since FSDP drops those on the weight."""
    from bitsandbytes.functional import dequantize_4bit

    return dequantize_4bit(weight.data, layer.quant_state)


def round_merged(weight: Tensor, dtype: torch.dtype, name: str) -> Tensor:
    """A float32 matrix in `dtype`, rounded stochastically if that is bf16."""
    return round_stochastically(weight, dtype, name) if dtype == torch.bfloat16 else weight.to(dtype)


def round_stochastically(weight: Tensor, dtype: torch.dtype, name: str) -> Tensor:
    """A float32 matrix in 16 bits, which on average keeps a change of any size.

    The noise depends on `name` alone, so every step, rank and resumed run makes the same copy of the same weights.
    A number that `dtype` can hold never changes.
    """
    spacing = 1 << _DROPPED_BITS[dtype]
    rng = np.random.default_rng(zlib.crc32(name.encode()))
    rows, columns = (weight.new_tensor(rng.integers(spacing, size=size), dtype=torch.int32) for size in weight.shape)
    # Any two entries of this noise are independent. A carry out of the dropped bits rounds up.
    bits = (rows[:, None] ^ columns).add_(weight.view(torch.int32))
    return bits.bitwise_and_(-spacing).view(torch.float32).to(dtype)
