"""Our own attention inside an unmodified Hugging Face model.

A model whose attention is set to `register_attention()` hands each layer's queries, keys and values to the
`attend` function given to its forward call. Training, prefill and decoding each bring their own.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, PreTrainedConfig

from lit_reason.kernels.causal import Causal
from lit_reason.model.shared_prefix import SharedPrefix
from lit_reason.records import MicroBatch

# These pass their window, cap and sinks to the attention function. Others may hide a window in a mask that we ignore.
SERVED_MODEL_TYPES = (
    *("cohere", "cohere2", "exaone4", "gemma", "gemma2", "gemma3_text", "gemma4_text", "glm4", "glm4_moe", "gpt_oss"),
    *("granite", "hyperclovax", "llama", "ministral", "ministral3", "mistral", "mixtral", "olmo2", "olmo3", "olmoe"),
    *("phi", "phi3", "qwen2", "qwen3", "qwen3_moe", "seed_oss", "smollm3"),
)

# (layer, query, key, value, scale, the layer's own attention), on tensors of [batch, heads, tokens, width]
Attend = Callable[[int, Tensor, Tensor, Tensor, float, Causal], Tensor]


def why_not_served(config: PreTrainedConfig) -> str | None:
    """What keeps our attention from being exact for this model, if anything."""
    text = config.get_text_config()
    if text.model_type not in SERVED_MODEL_TYPES:
        return f"the engine does not serve the {text.model_type} architecture"
    ropes = (text.rope_parameters, *text.rope_parameters.values())  # some models have a set for each type of layer
    if any(isinstance(rope, dict) and rope.get("rope_type") in ("dynamic", "longrope") for rope in ropes):
        return "the model's rotary frequencies change with the length"
    return None


def plain_attention(layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, causal: Causal) -> Tensor:
    """For one whole sequence."""
    return causal(query, key, value, scale)


def packed_attention(batch: MicroBatch, prefix: SharedPrefix | None) -> Attend:
    """Each sequence of a micro-batch attends to itself and its ancestors. A prefix stands in for the first one."""
    first = 0 if prefix is None else 1

    def attend(layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, causal: Causal) -> Tensor:
        queries, keys, values = (tensor.split(batch.sequence_lengths[first:], 2) for tensor in (query, key, value))
        if prefix is not None:
            keys, values = (prefix.keys[layer], *keys), (prefix.values[layer], *values)
        outputs = []
        for index, own in enumerate(queries, first):
            seen = [_join([parts[i] for i in (*batch.ancestors[index], index)], 2) for parts in (keys, values)]
            outputs.append(causal(own, seen[0], seen[1], scale).transpose(1, 2))
        return _join(outputs, 1).transpose(1, 2)

    return attend


def _join(parts: list[Tensor], dim: int) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim)  # torch would copy a single part


def register_attention() -> str:
    """Make our attention known to transformers, and give its name."""
    AttentionInterface.register("lit_reason", _dispatch)
    return "lit_reason"


def _dispatch(*args: Any, compiled: bool = False, **kind: Any) -> tuple[Tensor, None]:
    """A compiled layer pauses here. Else each layer's index, and each way to pack a row, would be compiled apart."""
    return (_attend_uncompiled if compiled else _attend)(*args, **kind)


def _attend(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: None, scaling: float, attend: Attend, **kind: Any
) -> tuple[Tensor, None]:
    causal = Causal(kind.get("sliding_window"), kind.get("softcap"), kind.get("s_aux"))
    return attend(module.layer_idx, query, key, value, scaling, causal).transpose(1, 2), None


@torch.compiler.disable
def _attend_uncompiled(*args: Any, **kind: Any) -> tuple[Tensor, None]:
    return _attend(*args, **kind)[0].contiguous(), None  # one layout, however the row is packed
