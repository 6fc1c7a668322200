"""The C++ back end of a decode step, which runs attention, or the whole of a fused layer, in one call."""

import ctypes
from collections.abc import Sequence
from ctypes import addressof, byref, c_long, c_void_p
from typing import NamedTuple

from torch import Tensor

from lit_reason.kernels.causal import Causal
from lit_reason.kernels.library import address, addresses, empty, kernel
from lit_reason.kernels.linear import Linears
from lit_reason.kernels.paged import PagedAttention


class _Decoding(ctypes.Structure):
    _fields_ = (
        *((name, c_long) for name in ("rollouts", "columns", "kv_heads", "block_size", "width")),
        *((name, c_void_p) for name in ("block_table", "positions")),
    )


class DecoderLayer(NamedTuple):
    depth: int  # how many layers come before it
    parts: Sequence[Linears]  # into attention, out of it, into the MLP and out of it
    norms: Sequence[Tensor]  # before attention and before the MLP; then the queries' and the keys', if it has them
    epsilon: float
    scale: float  # of attention's scores


class FusedAttention(PagedAttention):
    """For a float32 cache. It reads only the places that are in use."""

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, causal: Causal) -> Tensor:
        if causal.window or causal.cap or causal.sinks is not None:
            return super().__call__(layer, query, key, value, scale, causal)
        rows, heads, _, width = query.shape
        step, stores = self._described(layer)
        assert key.shape == value.shape == (step.rollouts, step.kv_heads, 1, step.width) and width == step.width
        inputs = [part.contiguous() for part in (query, key, value)]
        output = empty(rows, heads, 1, width)
        kernel("attend_new_tokens", "pnpppfpp")(
            byref(step), heads, *map(address, inputs), scale, stores, address(output)
        )
        return output

    def decode_layer(self, layer: DecoderLayer, hidden: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        """From [rollouts, 1, width] hidden states to the next layer's."""
        step, stores = self._described(layer.depth)
        assert len(hidden) == step.rollouts and cos.shape == (step.rollouts, 1, step.width)
        parts = (c_void_p * 4)(*(addressof(part.described()) for part in layer.parts))
        norms = (c_void_p * 4)(*map(address, layer.norms))
        output = empty(*hidden.shape)
        tensors = (stores, *map(address, (cos, sin, hidden, output)))
        kernel("decode_layer", "pppffppppp")(byref(step), parts, norms, layer.epsilon, layer.scale, *tensors)
        return output

    def _described(self, layer: int) -> tuple[_Decoding, ctypes.Array[c_void_p]]:
        """The step, and the layer's keys and values."""
        table, positions = numbers = (self.block_table, self.positions)
        keys, values = self.cache.keys[layer], self.cache.values[layer]
        if layer == 0:  # the kernel checks no bounds, and the constructor has checked the positions
            assert all(tensor.is_contiguous() and tensor.itemsize == ctypes.sizeof(c_long) for tensor in numbers)
            assert len(table) == len(positions) and table.min() >= 0 and table.max() < len(keys)
        return _Decoding(*table.shape, *keys.shape[1:], *map(Tensor.data_ptr, numbers)), addresses([keys, values])
