"""Attention in float32, on tensors of [batch, heads, tokens, width]."""

import ctypes
from typing import Any

import torch
from torch import Tensor

from lit_reason.kernels.causal import Causal
from lit_reason.kernels.library import empty, kernel


def _as_heads(*tensors: Tensor) -> ctypes.Array[ctypes.c_long]:
    """The `Heads` of attention.cpp, one after the other."""
    assert all(each.dtype is torch.float32 and each.is_cpu and len(each) == each.stride(3) == 1 for each in tensors)
    fields = [field for each in tensors for field in (each.data_ptr(), *each.shape[1:], *each.stride()[1:3])]
    return (ctypes.c_long * len(fields))(*fields)


def causal_attention(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
    """For queries that are the last tokens of one sequence."""
    assert key.shape == value.shape and 0 < query.shape[2] <= key.shape[2] and query.shape[3] == key.shape[3]
    return _Attention.apply(query, key, value, scale)


class FusedCausal(Causal):
    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        return causal_attention(query, key, value, scale)


def _by_token(like: Tensor, width: int | None = None) -> Tensor:
    """Laid out as the linear layers on either side want it, so that nothing is copied."""
    return empty(1, like.shape[2], like.shape[1], width or like.shape[3]).transpose(1, 2)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        output, normalisers = _by_token(query), _by_token(query, 2)
        kernel("attend", "ppf")(_as_heads(query, key, value, output), _as_heads(normalisers), scale)
        ctx.scale = scale
        ctx.save_for_backward(query, key, value, output, normalisers)
        return output

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        *inputs, output, normalisers = ctx.saved_tensors
        output_grad = grads[0] if grads[0].stride(3) == 1 else grads[0].contiguous()
        input_grads = [_by_token(tensor) for tensor in inputs]
        tensors = _as_heads(*inputs, output)
        all_grads = _as_heads(*input_grads, output_grad)
        kernel("attend_back", "ppfp")(tensors, _as_heads(normalisers), ctx.scale, all_grads)
        return *input_grads, None
