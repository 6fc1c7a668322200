"""The sizes of a policy's weights and activations, from the model's config alone."""

from dataclasses import dataclass

import torch
from transformers import PreTrainedConfig

from lit_reason.kernels.kv_cache import KVCache
from lit_reason.kernels.linear import PackedLinear
from lit_reason.model import adapters, loading
from lit_reason.model.attention import why_not_served
from lit_reason.model.fused import can_fuse
from lit_reason.model.policy import freeze_untrained
from lit_reason.model.source import ModelSource
from lit_reason.sampling.merged_copy import copied_bytes
from lit_reason.settings import PolicySettings

_IN_4_BITS = 0.5 + 4 / 64  # bytes for a weight: each block of 64 has a float32 scale


@dataclass(frozen=True)
class Weights:
    """Of the whole model, unsharded."""

    count: int  # without the adapter
    trained: int
    head: int
    layer: int  # in the largest decoder layer
    matrix: int  # in the largest of its matrices
    held_bytes: float
    copy_bytes: int  # of the sampler's merged copy
    converted_bytes: int  # in the files, of the weights that are not used as they are stored
    stays_mapped: bool  # some others are, so on a CPU the files stay in memory
    tied: bool  # the head is the embedding
    fused: bool


def count_weights(
    source: ModelSource, settings: PolicySettings, dtype: torch.dtype, device: torch.device, sharded: bool
) -> Weights:
    """It takes a model without values through the steps by which `Policy` loads the real one."""
    stored = source.config.dtype or torch.float32
    adapted = settings.lora_rank > 0
    model = loading.skeleton(source.config, stored)
    served = why_not_served(source.config) is None
    count = sum(weight.numel() for weight in model.parameters())
    head = model.get_output_embeddings().weight
    layers = [[weight.numel() for weight in layer.parameters()] for layer in loading.decoder_layers(model) or [model]]
    linear = {layer.weight for layer in model.modules() if adapters.is_inner_linear(layer, model)}
    quantised = linear if settings.nf4 or source.quantisation.get("load_in_4bit") else set()
    with torch.device("meta"):
        if adapted and source.adapter:
            adapters.outline_adapter(model, source)
        elif adapted:
            adapters.new_adapter(model, settings)
    freeze_untrained(model)
    plain_on_cpu = device.type == "cpu" and not sharded and not quantised
    fused = adapted and served and plain_on_cpu and dtype == torch.float32 and can_fuse(model)
    loading.place(model, dtype, None, merge=False, widen=True, keep_matrices=fused)
    named = dict(model.named_parameters())
    prepacked = linear | {head} if PackedLinear.suits(device, dtype) else set()
    unshared = {name for name, p in named.items() if sharded or p in quantised or (served and p in prepacked)}
    converted = sum(p.numel() for n, p in named.items() if ".lora_" not in n and (p.dtype != stored or p in quantised))
    return Weights(
        count=count,
        trained=sum(p.numel() for p in named.values() if p.requires_grad),
        head=head.numel(),
        layer=max(map(sum, layers)),
        matrix=max(map(max, layers)),
        held_bytes=sum(p.numel() * _IN_4_BITS if p in quantised else p.nbytes for p in named.values()),
        copy_bytes=copied_bytes(model, dtype, unshared),
        converted_bytes=converted * stored.itemsize,
        stays_mapped=converted < count and not sharded,
        tied=head is model.get_input_embeddings().weight,
        fused=fused,
    )


@dataclass(frozen=True)
class Widths:
    """The numbers that one token has in each part of a layer."""

    layers: int
    hidden: int
    queries: int
    keys: int
    inner: int  # of the MLP, or of the experts that a token goes to
    routed: int  # the copies of the token that those experts get
    vocabulary: int


def widths_of(config: PreTrainedConfig) -> Widths:
    text = config.get_text_config()
    hidden = text.hidden_size
    layers = text.num_hidden_layers
    heads = getattr(text, "num_attention_heads", 1)
    experts = getattr(text, "num_experts_per_tok", None) or 0
    keys = KVCache.bytes_per_token(config, torch.int8) // (2 * layers)
    queries = keys * heads // (getattr(text, "num_key_value_heads", None) or heads)
    inner = getattr(text, "intermediate_size", None) or 4 * hidden
    inner = experts * (getattr(text, "moe_intermediate_size", None) or inner) if experts else inner
    return Widths(layers, hidden, queries, keys, inner, experts * hidden, text.vocab_size)


def stored_by_layer(widths: Widths, size: int, frozen: bool, fused: bool) -> int:
    """The bytes that a layer keeps of one token for the backward pass, where a number has `size` bytes."""
    attention = size * (3 * widths.queries + 2 * widths.keys)  # its inputs, its output, and a packed copy of that
    if fused:
        return attention + size * (2 * widths.hidden + 2 * widths.inner)
    # Each norm keeps its input in float32, and its output for the products after it. A norm on the heads is assumed.
    norms = (4 + size) * 2 * widths.hidden + 4 * (widths.queries + widths.keys)
    if not frozen:  # the norms' own weights need their inputs too, and under autocast each product casts its own
        norms += 8 * widths.hidden + size * (widths.queries + widths.keys + 3 * widths.hidden * (size < 4))
    return attention + norms + size * (4 * widths.inner + 2 * widths.routed)
