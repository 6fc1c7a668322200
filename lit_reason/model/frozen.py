"""Float32 products with a frozen matrix that stays in the 16 bits it was published in."""

import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

_BLOCK_ENTRIES = 1 << 20
_local = threading.local()


def can_prepack() -> bool:
    kept = all(hasattr(torch.ops.quantized, name) for name in ("linear_prepack_fp16", "linear_dynamic_fp16"))
    return kept and torch.backends.quantized.engine in ("x86", "fbgemm")  # torch is retiring its quantisation


class FrozenLinear:
    """A block of the weight at a time is widened, which is exact, into a buffer that stays in the CPU's cache."""

    def __init__(self, layer: nn.Linear) -> None:
        self.weight, self.bias = layer.weight, layer.bias
        self.prepacked: list[Any] = []
        self._height = _BLOCK_ENTRIES // layer.in_features

    def prepack(self) -> None:
        """For the few rows of a decode step. FBGEMM widens float16 as it multiplies, and so reads memory only once.

        Float16 holds a bf16 weight exactly from 2**-17 to 65,280, and a smaller one to within 3e-8.
        """
        self.prepacked = [torch.ops.quantized.linear_prepack_fp16(block, None) for block in self._blocks()]

    def __call__(self, rows: Tensor) -> Tensor:
        if self.prepacked:
            parts = [torch.ops.quantized.linear_dynamic_fp16.default(rows, block) for block in self.prepacked]
        else:
            parts = [rows @ block.T for block in self._blocks()]
        output = parts[0] if len(parts) == 1 else torch.cat(parts, 1)
        return output if self.bias is None else output.add_(self.bias)

    def add_input_gradient(self, total: Tensor, output_grad: Tensor) -> None:
        for block, part in zip(self._blocks(), output_grad.split(self._height, 1), strict=True):
            total.addmm_(part, block)

    def _blocks(self) -> Iterator[Tensor]:
        """Each overwrites the one before."""
        return map(_widened, self.weight.split(self._height))


def _widened(block: Tensor) -> Tensor:
    if torch.compiler.is_compiling():
        return block.float()
    if not hasattr(_local, "buffer"):
        with torch.inference_mode(False):  # training writes to it too
            _local.buffer = torch.empty(_BLOCK_ENTRIES, dtype=torch.float32)
    return _local.buffer[: block.numel()].view(block.shape).copy_(block)
