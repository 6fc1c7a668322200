"""What a layer does to each token by itself.

A prelude is the cheap work before linear layers. It gives its [tokens, width] result, and a function from the result's
gradient, which it may overwrite, to its inputs' gradients.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lit_reason.kernels.library import address, empty, kernel

PreludeResult = tuple[Tensor, Callable[[Tensor], tuple[Tensor, ...]]]
Prelude = Callable[..., PreludeResult]


def unchanged(rows: Tensor) -> PreludeResult:
    return rows, lambda grad: (grad,)


def rms_norm(weight: Tensor, epsilon: float, rows: Tensor) -> PreludeResult:
    def run(name: str, result: Tensor) -> Tensor:
        kernel(name, "nnppfp")(*rows.shape, address(rows), address(weight), epsilon, address(result))
        return result

    return run("rms_norm", empty(*rows.shape)), lambda grad: (run("rms_norm_back", grad),)


def swiglu(gate: Tensor, up: Tensor) -> PreludeResult:
    def backward(grad: Tensor) -> tuple[Tensor, ...]:
        gate_grad = empty(*gate.shape)
        kernel("swiglu_back", "npppp")(gate.numel(), address(gate), address(up), address(grad), address(gate_grad))
        return gate_grad, grad

    result = empty(*gate.shape)
    kernel("swiglu", "nppp")(gate.numel(), address(gate), address(up), address(result))
    return result, backward


class Rotation(torch.autograd.Function):
    """Rotary positions for [batch, tokens, heads, width], from transformers' [batch, tokens, width] tables."""

    @staticmethod
    def forward(ctx: Any, heads: Tensor, cos: Tensor, sin: Tensor, direction: int = 1) -> Tensor:
        batch, tokens, count, width = heads.shape
        result = empty(*heads.shape)
        assert cos.shape == (batch, tokens, width)
        inputs = map(address, (heads, cos, sin))
        kernel("rotate", "nnnpppfp")(batch * tokens, count, width, *inputs, direction, address(result))
        ctx.back = cos, sin, -direction
        return result

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return Rotation.apply(grads[0].contiguous(), *ctx.back), None, None, None
