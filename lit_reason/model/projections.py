"""Frozen linear layers with their LoRA adapters, and their prelude, as one node of autograd's graph.

The node keeps the prelude's inputs and does it again in the backward pass, so its output is never stored.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lit_reason.kernels.linear import Adapter, Linears
from lit_reason.kernels.rowwise import Prelude
from lit_reason.model.lora import is_plain_lora


class Projections:
    """Layers that all read one prelude's result. Each is an `nn.Linear`, or PEFT's plain LoRA around one."""

    def __init__(self, prelude: Prelude, *layers: Any) -> None:
        self.prelude = prelude
        bases = [getattr(layer, "base_layer", layer) for layer in layers]
        weights, biases = [base.weight for base in bases], [base.bias for base in bases]
        adapters = [_adapters_of(layer) for layer in layers]
        # All layers switch together, to one adapter or to none.
        self._switch = next(filter(is_plain_lora, layers), None)
        self._linears: dict[tuple[str, ...], Linears] = {(): Linears(weights, biases, [None] * len(layers))}
        for name in set().union(*adapters):
            self._linears[name,] = Linears(weights, biases, [named.get(name) for named in adapters])

    @property
    def linears(self) -> Linears:
        """With the adapter that is active."""
        return self._linears[() if self._switch is None else tuple(self._switch.active_adapters)]

    def __call__(self, *inputs: Tensor) -> Sequence[Tensor]:
        return _Node.apply(self.prelude, self.linears, *inputs, *self.linears.trained)


def _adapters_of(layer: Any) -> dict[str, Adapter]:
    names = layer.lora_A if is_plain_lora(layer) else ()
    return {name: Adapter(layer.lora_A[name].weight, layer.lora_B[name].weight, layer.scaling[name]) for name in names}


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, prelude: Prelude, linears: Linears, *tensors: Tensor) -> tuple[Tensor, ...]:
        """`tensors` are the prelude's inputs, and then the adapters' matrices, for autograd to see."""
        inputs = tensors[: len(tensors) - len(linears.trained)]
        outputs, bottlenecks = linears.forward(prelude(*inputs)[0])
        ctx.prelude = prelude
        ctx.linears = linears
        ctx.save_for_backward(bottlenecks, *inputs)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        bottlenecks, *inputs = ctx.saved_tensors
        rows, prelude_backward = ctx.prelude(*inputs)
        rows_grad, adapter_grads = ctx.linears.backward(rows, bottlenecks, grads)
        return None, None, *prelude_backward(rows_grad), *adapter_grads
