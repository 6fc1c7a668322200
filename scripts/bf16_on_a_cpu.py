"""Run lit-reason with bf16's rounding on a CPU that has no bf16 instructions, at a bearable speed.

    python scripts/bf16_on_a_cpu.py compress --trainer.precision=bf16-mixed ...

There, torch's own bf16 products are 5 to 30 times slower than float32's. Here each product takes its bf16 inputs to
float32 and rounds its result once, as a GPU does. Every tensor keeps its type.
"""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

from lit_reason.cli import main

_PRODUCTS = ("mm", "bmm", "addmm", "addmm_")
_ATTENTION = "_scaled_dot_product_flash_attention_for_cpu"
_frozen_weights = WeakIdKeyDictionary()


def widened(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.dtype != torch.bfloat16:
        return tensor
    whole = tensor if tensor._base is None else tensor._base
    if not isinstance(whole, torch.nn.Parameter) or whole.requires_grad or whole.storage_offset():
        return tensor.float()
    if whole not in _frozen_weights:
        _frozen_weights[whole] = whole.detach().float()
    return _frozen_weights[whole].as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def in_float32(name: str) -> Callable[..., Any]:
    kernel = torch.library.get_kernel(f"aten::{name}", "CPU")

    def run(keys: Any, *arguments: Any, **named: Any) -> Any:
        if arguments[0].dtype != torch.bfloat16:
            return kernel.call_boxed(keys, *arguments, **named)
        wide, named = tree_map_only(torch.Tensor, widened, (arguments, named))
        result = kernel.call_boxed(keys, *wide, **named)
        if name == "addmm_":
            return arguments[0].copy_(result)
        if name == _ATTENTION:  # its log-sum-exp stays float32
            return result[0].bfloat16(), result[1]
        return tree_map_only(torch.Tensor, torch.Tensor.bfloat16, result)

    return run


if __name__ == "__main__":
    warnings.filterwarnings("ignore", "Warning only once")
    library = torch.library.Library("aten", "IMPL")
    for operator in (*_PRODUCTS, _ATTENTION, f"{_ATTENTION}_backward"):
        library.impl(operator, in_float32(operator), "CPU", with_keyset=True)
    main()
