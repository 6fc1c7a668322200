"""Float32 products with matrices that may stay in the 16 bits they were published in. Widening them is exact."""

import ctypes
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from ctypes import byref, c_float, c_long, c_void_p
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn

from lit_reason.kernels.library import address, addresses, empty, kernel

_TYPES = (torch.float32, torch.bfloat16, torch.float16)
_USUAL_ROWS = 32


def _matrix(tensor: Tensor) -> ctypes.Array[c_long]:
    """The `Matrix` of vector.h."""
    assert tensor.is_cpu and tensor.numel() and 1 in tensor.stride()
    return (c_long * 6)(tensor.data_ptr(), *tensor.shape, *tensor.stride(), _TYPES.index(tensor.dtype))


class _Layer(ctypes.Structure):
    _fields_ = (
        *((name, c_long * 6) for name in ("weight", "down", "up")),
        *(("bias", c_void_p), ("place", c_long), ("scale", c_float)),
    )


class _Layers(ctypes.Structure):
    _fields_ = (("first", ctypes.POINTER(_Layer)), ("count", c_long), ("inputs", c_long), ("ranks", c_long))


def multiply(out: Tensor, left: Tensor, right: Tensor, add: bool = False, scale: float = 1) -> Tensor:
    """out = scale * left @ right, or with `add` out += that. Only `right` may have 16 bits."""
    assert out.dtype is left.dtype is torch.float32 and out.stride(1) == 1
    assert out.shape == (left.shape[0], right.shape[1]) and left.shape[1] == right.shape[0]
    kernel("multiply", "pppfb")(_matrix(out), _matrix(left), _matrix(right), scale, add)
    return out


@contextmanager
def in_integers() -> Iterator[None]:
    """Inside the block, products of several rows with 16-bit weights are rounded as in integers.h."""
    kernel("use_integers", "b")(True)
    try:
        yield
    finally:
        kernel("use_integers", "b")(False)


def matmul(out: Tensor, left: Tensor, right: Tensor, add: bool = False) -> None:
    """Like `multiply`, on any device. The product has `left`'s type, and `out` is float32."""
    if left.dtype != torch.float32:
        (out.add_ if add else out.copy_)(left @ right)
    elif right.dtype == torch.float32:
        out.addmm_(left, right, beta=int(add))
    else:  # only fused models keep weights that are narrower than their arithmetic
        multiply(out, left, right, add)


class PackedLinear(nn.Module):
    """A linear layer in oneDNN's own layout, which on a CPU is faster for the few rows of a decode step."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self.packed = torch.ops.mkldnn._reorder_linear_weight(weight, _USUAL_ROWS)
        self.bias = bias

    def forward(self, inputs: Tensor) -> Tensor:
        return torch.ops.mkldnn._linear_pointwise(inputs, self.packed, self.bias, "none", [], "")

    @staticmethod
    def suits(device: torch.device, dtype: torch.dtype) -> bool:
        return device.type == "cpu" and dtype == torch.float32 and torch.backends.mkldnn.is_available()


class Adapter(NamedTuple):
    down: Tensor  # [rank, inputs]
    up: Tensor  # [outputs, rank]
    scale: float


class Linears:
    """Frozen [outputs, inputs] weights that read the same rows, each with or without a bias and a LoRA adapter."""

    def __init__(
        self, weights: Sequence[Tensor], biases: Sequence[Tensor | None], adapters: Sequence[Adapter | None]
    ) -> None:
        self._weights = weights
        self._biases = biases
        self._adapters = adapters
        self.trained = [matrix for adapter in adapters if adapter for matrix in (adapter.down, adapter.up)]
        self._widths = [len(weight) for weight in weights]
        self._tensors = [tensor for tensor in (*weights, *biases, *self.trained) if tensor is not None]
        self._described_at = [0]

    def __reduce__(self) -> tuple[type[Self], tuple[object, ...]]:
        """A copy describes its own matrices: ctypes cannot copy pointers."""
        return type(self), (self._weights, self._biases, self._adapters)

    def forward(self, rows: Tensor) -> tuple[list[Tensor], Tensor]:
        """Each layer's output, and the adapters' [tokens, ranks] bottlenecks side by side."""
        layers = self.described()
        tokens, inputs = rows.shape
        assert inputs == layers.inputs
        outputs = [empty(tokens, width) for width in self._widths]
        bottlenecks = empty(tokens, layers.ranks)
        kernel("project", "pnppp")(byref(layers), tokens, address(rows), address(bottlenecks), addresses(outputs))
        return outputs, bottlenecks

    def backward(self, rows: Tensor, bottlenecks: Tensor, grads: Sequence[Tensor]) -> tuple[Tensor, list[Tensor]]:
        """The gradient of the rows, and those of the `trained` matrices."""
        rows_grad, adapter_grads = empty(*rows.shape), []
        parts = bottlenecks.split([len(adapter.down) if adapter else 0 for adapter in self._adapters], dim=1)
        for index, grad in enumerate(map(Tensor.contiguous, grads)):
            multiply(rows_grad, grad, self._weights[index], add=index > 0)
            if adapter := self._adapters[index]:
                down, up, scale = adapter
                bottleneck = parts[index]
                bottleneck_grad = multiply(empty(*bottleneck.shape), grad, up, scale=scale)
                multiply(rows_grad, bottleneck_grad, down, add=True)
                adapter_grads.append(multiply(empty(*down.shape), bottleneck_grad.T, rows))
                adapter_grads.append(multiply(empty(*up.T.shape), bottleneck.T, grad, scale=scale).T)
        return rows_grad, adapter_grads

    def described(self) -> _Layers:
        """Describing takes longer than a decode step's smaller products, so it is done only when a tensor has moved."""
        places = [tensor.data_ptr() for tensor in self._tensors]
        if places != self._described_at:
            layers = (_Layer * len(self._weights))()
            ranks = 0
            for layer, weight, bias, adapter in zip(layers, self._weights, self._biases, self._adapters, strict=True):
                layer.weight = _matrix(weight)
                layer.place = ranks
                layer.bias = None if bias is None else address(bias)
                if adapter:
                    layer.down, layer.up, layer.scale = _matrix(adapter.down), _matrix(adapter.up), adapter.scale
                    ranks += len(adapter.down)
            self._layers = _Layers(layers, len(layers), self._weights[0].shape[1], ranks)
            self._described_at = places
        return self._layers
