"""Attention over whole sequences in plain torch, for training and prefill. Tensors are [1, heads, tokens, width]."""

import functools
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

_MAX_MASK_ENTRIES = 1 << 20
_QUERY_CHUNK = 512
_MAX_SCORES = 1 << 26  # where they are held in memory. A few float32 copies must fit beside a full KV cache
_NOT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]  # it plans for each length


@dataclass(frozen=True)
class Causal:
    """One layer's kind of attention. It is called with queries that are the last tokens of the sequence."""

    window: int | None = None  # the most tokens that a query sees, its own included
    cap: float | None = None  # scores become cap * tanh(score / cap)
    sinks: Tensor | None = None  # [heads] a further score in each softmax, which has no value

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        total = key.shape[2]
        window = self.window or key.shape[2]
        if window >= total and not self.cap and self.sinks is None:
            return causal_attention(query, key, value, scale)
        # A chunk of queries at a time, made again in the backward pass, so that memory grows only with the length.
        outputs = []
        end = total - query.shape[2]
        size = _QUERY_CHUNK
        if self.cap or self.sinks is not None:
            size = min(size, max(1, _MAX_SCORES // (query.shape[1] * min(total, window + size))))
        for chunk in query.split(size, 2):
            seen = slice(max(0, end + 1 - window), end + chunk.shape[2])
            end = seen.stop
            inputs = (chunk, key[:, :, seen], value[:, :, seen], scale)
            outputs.append(checkpoint(self._masked, *inputs, use_reentrant=False, preserve_rng_state=False))
        return torch.cat(outputs, 2)

    def _masked(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        places = torch.arange(key.shape[2], device=key.device)
        distances = places[-query.shape[2] :, None] - places
        key, value = _for_each_head(query, key, value)
        if self.cap or self.sinks is not None:
            return self.softmax((query @ key.mT).float() * scale, distances).to(value.dtype) @ value
        with sdpa_kernel(_NOT_CUDNN):
            return F.scaled_dot_product_attention(query, key, value, ~self._unseen(distances), scale=scale)

    def softmax(self, scores: Tensor, distances: Tensor) -> Tensor:
        """Of [batch, heads, queries, keys] scores, given how far each key lies before its query."""
        scores = (scores / self.cap).tanh() * self.cap if self.cap else scores
        scores = scores.masked_fill(self._unseen(distances), -torch.inf)
        if self.sinks is None:
            return scores.softmax(3)
        return torch.cat([scores, self.sinks[:, None, None].expand(*scores.shape[:3], 1)], 3).softmax(3)[..., :-1]

    def _unseen(self, distances: Tensor) -> Tensor:
        return (distances < 0) | (distances >= self.window) if self.window else distances < 0


@sdpa_kernel(_NOT_CUDNN)
def causal_attention(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
    own, total = query.shape[2], key.shape[2]
    before = total - own
    masked = own < before and own * total <= _MAX_MASK_ENTRIES
    # Of a GPU's kernels with linear memory only flash attention shares KV heads, and it cannot take these.
    if not value.is_cpu and (masked or value.dtype == torch.float32 or value.shape[3] > 256):
        key, value = _for_each_head(query, key, value)
    if masked:
        mask = _causal_mask(own, total, value.dtype, value.device)
        return F.scaled_dot_product_attention(query, key, value, mask, scale=scale, enable_gqa=True)
    # Blank queries for the earlier tokens make the square case, whose kernels need no mask in memory.
    query = F.pad(query, (0, 0, before, 0))
    output = F.scaled_dot_product_attention(query, key, value, is_causal=True, scale=scale, enable_gqa=True)
    return output[:, :, before:]


def _for_each_head(query: Tensor, *shared: Tensor) -> list[Tensor]:
    return [tensor.repeat_interleave(query.shape[1] // tensor.shape[1], 1) for tensor in shared]


@functools.lru_cache(maxsize=16)
@torch.inference_mode(False)
def _causal_mask(own: int, total: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """One for all layers: each would keep its own until the backward pass."""
    return torch.full((own, total), -torch.inf, dtype=dtype, device=device).triu_(total - own + 1)
