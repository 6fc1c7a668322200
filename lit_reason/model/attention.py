"""Our own attention inside an unmodified Hugging Face model.

A model loaded with `attn_implementation=IMPLEMENTATION` hands each layer's queries, keys and values to the `attend`
function given to its forward call. Training, prefill and decoding each bring their own.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface, PreTrainedConfig

from lit_reason.records import MicroBatch

IMPLEMENTATION = "lit_reason"
SERVED_MODEL_TYPES = ("llama", "mistral", "olmo2", "qwen2", "qwen3")
_MAX_MASK_ENTRIES = 1 << 20
_CPU_KEY_BLOCK = 512  # the CPU's causal kernel skips only whole blocks of keys

# (layer, query, key, value, scale) -> output. Tensors are [batch, heads, tokens, width].
Attend = Callable[[int, Tensor, Tensor, Tensor, float], Tensor]


def why_not_served(config: PreTrainedConfig) -> str | None:
    """What keeps our attention from being exact for this model, if anything."""
    if config.model_type not in SERVED_MODEL_TYPES:
        return f"the {config.model_type} architecture is not among {', '.join(SERVED_MODEL_TYPES)}"
    if getattr(config, "sliding_window", None) and "sliding_attention" in (
        getattr(config, "layer_types", None) or ["sliding_attention"]
    ):
        return "the model has sliding-window attention"
    if config.rope_parameters["rope_type"] in ("dynamic", "longrope"):
        return "the model's rotary frequencies change with the length"
    return None


def causal_attention(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
    """Attention for queries that are the last tokens of the sequence."""
    own, total = query.shape[2], key.shape[2]
    before = total - own
    if value.dtype == torch.float32 and not value.is_cpu:  # there, shared KV heads would take the quadratic kernel
        key, value = (tensor.repeat_interleave(query.shape[1] // tensor.shape[1], 1) for tensor in (key, value))
    mask_is_cheaper = own < before or (before and value.is_cpu and total <= _CPU_KEY_BLOCK)
    if mask_is_cheaper and own * total <= _MAX_MASK_ENTRIES:
        mask = torch.ones(own, total, dtype=torch.bool, device=query.device).tril(before)
        return F.scaled_dot_product_attention(query, key, value, mask, scale=scale, enable_gqa=True)
    # Blank queries for the earlier tokens make the square case, whose kernels need no mask in memory.
    padded = F.pad(query, (0, 0, before, 0))
    return F.scaled_dot_product_attention(padded, key, value, is_causal=True, scale=scale, enable_gqa=True)[
        :, :, before:
    ]


def attend_packed(batch: MicroBatch, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
    """Each run of a micro-batch attends to itself and its ancestors."""
    queries, keys, values = (tensor.split(batch.run_lengths, dim=2) for tensor in (query, key, value))
    outputs = []
    for run, ancestors in enumerate(batch.ancestors):
        seen_keys, seen_values = (torch.cat([parts[i] for i in (*ancestors, run)], 2) for parts in (keys, values))
        outputs.append(causal_attention(queries[run], seen_keys, seen_values, scale).transpose(1, 2))
    return torch.cat(outputs, 1).transpose(1, 2)


def _dispatch(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: None, scaling: float, attend: Attend, **_: Any
) -> tuple[Tensor, None]:
    layer: Any = module.layer_idx
    return attend(layer, query, key, value, scaling).transpose(1, 2), None


AttentionInterface.register(IMPLEMENTATION, _dispatch)
