"""LoRA's forward pass in two products. PEFT's own makes three more tensors of the output's size for each layer."""

import functools
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch.nn.functional as F
from peft.tuners.lora import Linear
from torch import Tensor, nn


def fuse_adapters(model: nn.Module) -> None:
    for layer in model.modules():
        if is_plain_lora(layer):
            layer.forward = functools.partial(_forward, layer)


def is_plain_lora(layer: Any) -> bool:
    around_linear = type(layer) is Linear and type(layer.base_layer) is nn.Linear
    return around_linear and not layer.lora_variant and not any(layer.lora_bias.values())


def _forward(layer: Linear, inputs: Tensor) -> Tensor:
    """With no dropout: the policy is always in eval mode."""
    rows = inputs.flatten(0, -2)
    output = F.linear(rows, layer.base_layer.weight, layer.base_layer.bias)
    for name in layer.active_adapters:
        narrow = F.linear(rows, layer.lora_A[name].weight)
        output.addmm_(narrow, layer.lora_B[name].weight.T.to(output.dtype), alpha=layer.scaling[name])
    return output.unflatten(0, inputs.shape[:-1])


@contextmanager
def without_needless_bitsandbytes() -> Iterator[None]:
    """PEFT imports it only to look for quantised layers, and there are none if it has not been imported yet.

    The import takes 40 MB, and on some CPUs asks the Hub for a kernel.
    """
    with ExitStack() as patches:
        if "bitsandbytes" not in sys.modules:
            for name in ("is_bnb_available", "is_bnb_4bit_available"):
                patches.enter_context(mock.patch(f"peft.tuners.lora.model.{name}", lambda: False, create=True))
        yield
