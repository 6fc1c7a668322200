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


def rotated(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotary positions for [batch, tokens, heads, width], from transformers' [batch, tokens, width] tables."""
    return _Rotation.apply(heads, cos, sin) if heads.requires_grad else _rotated(heads, cos, sin, 1)


def _rotated(heads: Tensor, cos: Tensor, sin: Tensor, direction: int) -> Tensor:
    batch, tokens, count, width = heads.shape
    assert cos.shape == (batch, tokens, width)
    result = empty(*heads.shape)
    kernel("rotate", "nnnpppfp")(
        batch * tokens, count, width, address(heads), address(cos), address(sin), direction, address(result)
    )
    return result


class _Rotation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.tables = cos, sin
        return _rotated(heads, cos, sin, 1)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin = ctx.tables
        return _rotated(grads[0].contiguous(), cos, sin, -1), None, None
