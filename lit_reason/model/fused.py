"""Decoder layers for LoRA on a CPU in float32, which store half the activations and no float32 copy of the weights."""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from lit_reason.kernels import library
from lit_reason.kernels.attention import FusedCausal
from lit_reason.kernels.decoding import DecoderLayer, FusedAttention
from lit_reason.kernels.rowwise import Rotation, rms_norm, swiglu, unchanged
from lit_reason.model.attention import Attend
from lit_reason.model.lora import is_plain_lora
from lit_reason.model.projections import Projections

FUSED_MODEL_TYPES = ("llama", "mistral", "qwen2", "qwen3", "smollm3")


def can_fuse(model: PreTrainedModel) -> bool:
    config = model.config
    slides = "sliding_attention" in (getattr(config, "layer_types", None) or ["sliding_attention"])
    windowed = slides and getattr(config, "sliding_window", None)
    if config.model_type not in FUSED_MODEL_TYPES or windowed or config.hidden_act != "silu":
        return False
    linear = (layer for name, layer in model.named_modules() if name.endswith(("_proj", "lm_head")))
    plain = all(type(layer) is nn.Linear or is_plain_lora(layer) for layer in linear)
    return plain and model.dtype in (torch.bfloat16, torch.float16) and library.is_available()


def fuse(model: PreTrainedModel) -> None:
    """Take over the forward pass of each layer, and of the head."""
    embedding = model.get_input_embeddings()
    head = Projections(unchanged, model.get_output_embeddings())
    embedding.register_forward_hook(lambda _, __, vectors: vectors.float())
    model.get_output_embeddings().forward = functools.partial(_logits, head)
    for layer in model.base_model.layers:
        layer.forward = _FusedLayer(layer)


def _logits(head: Projections, hidden: Tensor) -> Tensor:
    return head(hidden.flatten(0, -2).contiguous())[0].unflatten(0, hidden.shape[:-1])


class _FusedLayer:
    def __init__(self, layer: Any) -> None:
        attention, mlp = layer.self_attn, layer.mlp
        self.index = attention.layer_idx
        self.head_width = attention.head_dim
        self.scale = attention.scaling
        self.head_norms = (attention.q_norm, attention.k_norm) if hasattr(attention, "q_norm") else None
        self.rotates = getattr(attention, "use_rope", True)
        norms = (layer.input_layernorm, layer.post_attention_layernorm, *(self.head_norms or ()))
        self.norms = [norm.weight for norm in norms]
        self.epsilon = norms[0].variance_epsilon
        self.parts = (
            _normed(layer.input_layernorm, attention.q_proj, attention.k_proj, attention.v_proj),
            Projections(unchanged, attention.o_proj),
            _normed(layer.post_attention_layernorm, mlp.gate_proj, mlp.up_proj),
            Projections(swiglu, mlp.down_proj),
        )

    def __call__(self, hidden: Tensor, position_embeddings: tuple[Tensor, Tensor], attend: Attend, **_: Any) -> Tensor:
        if not self.rotates:  # some of SmolLM3's layers have no rotary embedding
            cosine, sine = position_embeddings
            position_embeddings = torch.ones_like(cosine), torch.zeros_like(sine)
        if isinstance(attend, FusedAttention):
            layer = DecoderLayer(self.index, [p.linears for p in self.parts], self.norms, self.epsilon, self.scale)
            return attend.decode_layer(layer, hidden, *position_embeddings)
        into_attention, out_of_attention, into_mlp, out_of_mlp = self.parts
        rows = hidden.flatten(0, 1)
        by_head = (*hidden.shape[:2], -1, self.head_width)
        query, key, value = (part.view(by_head) for part in into_attention(rows))
        if self.head_norms:
            query, key = self.head_norms[0](query), self.head_norms[1](key)
        query, key = (Rotation.apply(heads, *position_embeddings) for heads in (query, key))
        query, key, value = (part.transpose(1, 2) for part in (query, key, value))
        attended = attend(self.index, query, key, value, self.scale, FusedCausal())
        rows = out_of_attention(attended.transpose(1, 2).reshape(rows.shape[0], -1))[0].add_(rows)
        return out_of_mlp(*into_mlp(rows))[0].add_(rows).view(hidden.shape)


def _normed(norm: Any, *layers: nn.Module) -> Projections:
    return Projections(functools.partial(rms_norm, norm.weight, norm.variance_epsilon), *layers)
