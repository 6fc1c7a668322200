"""Frozen linear layers with their LoRA adapters, and their prelude, as one node of autograd's graph.

A prelude is the cheap work before the layers: a norm or an activation. The node keeps its inputs and does it again in
the backward pass, so its output is never stored.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lit_reason.model.frozen import FrozenLinear
from lit_reason.model.lora import is_plain_lora

# A prelude gives its [tokens, width] result, and a function from the result's gradient, which it may overwrite, to
# its inputs' gradients.
PreludeResult = tuple[Tensor, Callable[[Tensor], tuple[Tensor, ...]]]
Prelude = Callable[..., PreludeResult]


def unchanged(rows: Tensor) -> PreludeResult:
    return rows, lambda grad: (grad,)


def rms_norm(weight: Tensor, epsilon: float, rows: Tensor) -> PreludeResult:
    scale = torch.linalg.vecdot(rows, rows).div_(rows.shape[1]).add_(epsilon).rsqrt_().unsqueeze(1)

    def backward(grad: Tensor) -> tuple[Tensor, ...]:
        along = torch.linalg.vecdot(grad.mul_(weight), rows).unsqueeze(1) * scale**2 / rows.shape[1]
        return (grad.addcmul_(rows, along, value=-1).mul_(scale),)

    return (rows * scale).mul_(weight), backward


def swiglu(gate: Tensor, up: Tensor) -> PreludeResult:
    activated = F.silu(gate)

    def backward(grad: Tensor) -> tuple[Tensor, ...]:
        return torch.ops.aten.silu_backward(grad * up, gate), grad.mul_(activated)

    return activated * up, backward


class _Adapter(NamedTuple):
    layer: int
    down: Tensor  # [rank, inputs]
    up: Tensor  # [outputs, rank]
    scale: float


class Projections:
    """Layers that all read one prelude's result. Each is an `nn.Linear`, or PEFT's plain LoRA around one."""

    def __init__(self, prelude: Prelude, *layers: Any) -> None:
        self.prelude = prelude
        self.linears = [FrozenLinear(getattr(layer, "base_layer", layer)) for layer in layers]
        self._adapted: list[tuple[Any, dict[str, _Adapter]]] = [
            (layer, _adapters_of(layer, index)) for index, layer in enumerate(layers) if is_plain_lora(layer)
        ]

    def __call__(self, *inputs: Tensor) -> Sequence[Tensor]:
        adapters = [named[name] for layer, named in self._adapted for name in layer.active_adapters if name in named]
        if not torch.is_grad_enabled():
            return self.outputs(inputs, adapters)[0]
        return _Node.apply(self, adapters, *inputs, *(matrix for a in adapters for matrix in (a.down, a.up)))

    def outputs(self, inputs: Sequence[Tensor], adapters: list[_Adapter]) -> tuple[list[Tensor], list[Tensor]]:
        """Each layer's output, and each adapter's [tokens, rank] bottleneck."""
        rows = self.prelude(*inputs)[0]
        outputs = [linear(rows) for linear in self.linears]
        bottlenecks = [F.linear(rows, adapter.down) for adapter in adapters]
        for adapter, bottleneck in zip(adapters, bottlenecks, strict=True):
            outputs[adapter.layer].addmm_(bottleneck, adapter.up.T, alpha=adapter.scale)
        return outputs, bottlenecks


def _adapters_of(layer: Any, index: int) -> dict[str, _Adapter]:
    return {
        name: _Adapter(index, layer.lora_A[name].weight, layer.lora_B[name].weight, layer.scaling[name])
        for name in layer.lora_A
    }


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, projections: Projections, adapters: list[_Adapter], *tensors: Tensor) -> tuple[Tensor, ...]:
        """`tensors` are the prelude's inputs, and then the adapters' matrices, for autograd to see."""
        inputs = tensors[: len(tensors) - 2 * len(adapters)]
        outputs, bottlenecks = projections.outputs(inputs, adapters)
        ctx.projections, ctx.adapters = projections, adapters
        ctx.save_for_backward(*bottlenecks, *inputs)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        saved, count = ctx.saved_tensors, len(ctx.adapters)
        rows, prelude_backward = ctx.projections.prelude(*saved[count:])
        rows_grad, adapter_grads = torch.zeros_like(rows), []
        for adapter, bottleneck in zip(ctx.adapters, saved[:count], strict=True):
            grad = grads[adapter.layer]
            bottleneck_grad = (grad @ adapter.up).mul_(adapter.scale)
            adapter_grads += [bottleneck_grad.T @ rows, (grad.T @ bottleneck).mul_(adapter.scale)]
            rows_grad.addmm_(bottleneck_grad, adapter.down)
        for grad, linear in zip(grads, ctx.projections.linears, strict=True):
            linear.add_input_gradient(rows_grad, grad)
        return None, None, *prelude_backward(rows_grad), *adapter_grads
