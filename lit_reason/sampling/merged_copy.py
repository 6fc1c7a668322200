"""A plain model for sampling: the policy's weights, whole and with LoRA merged. The policy itself is never changed."""

import math
from collections.abc import Container
from typing import NamedTuple

import torch
from torch import nn
from transformers import PreTrainedModel

from lit_reason.kernels.devices import cache_memory
from lit_reason.kernels.linear import PackedLinear
from lit_reason.model.loading import skeleton
from lit_reason.model.lora import round_stochastically
from lit_reason.model.policy import Policy

_AMPLE_CACHE = 64 * 4096  # tokens
_LEAST_KEPT = 0.75  # the share of a smaller cache that a copy must leave
_LONG_ROLLOUT = 40_960  # tokens with its prompt, for which a copy must leave room too


class Room(NamedTuple):
    """The memory beside the policy, and what a merged copy would do to it."""

    free: float  # bytes
    device_type: str
    copy_bytes: float
    token_bytes: int  # in the KV cache
    copy_token_bytes: int  # in that of the copy, which may be in float16

    def affords_copy(self, cache_bytes: float | None) -> bool:
        """`cache_bytes` is the size that the user has set for the KV cache, if any."""
        left = cache_memory(self.free - self.copy_bytes, self.device_type)
        if cache_bytes:
            return self.copy_bytes <= self.free / 10 or left >= cache_bytes
        tokens_without = cache_memory(self.free, self.device_type) / self.token_bytes
        wanted = max(min(_AMPLE_CACHE, _LEAST_KEPT * tokens_without), min(_LONG_ROLLOUT, tokens_without))
        return left / self.copy_token_bytes >= wanted


def copy_bytes(policy: Policy, dtype: torch.dtype | None = None) -> int:
    """The memory that a merged copy takes. It shares the weights that need no change."""
    return copied_bytes(policy.model, dtype or policy.dtype)


def copied_bytes(model: nn.Module, dtype: torch.dtype, also: Container[str] = ()) -> int:
    """It takes a model on the meta device too. `also` names more weights that cannot be shared."""
    count = 0
    for name, weight in model.named_parameters():
        if quantised := getattr(weight, "quant_state", None):
            count += math.prod(quantised.shape)
        elif ".lora_" not in name and (".base_layer." in name or weight.dtype != dtype or name in also):
            count += weight.numel()
    return count * dtype.itemsize


def merged_copy(policy: Policy, prepack: bool, dtype: torch.dtype | None = None) -> PreTrainedModel:
    """`dtype` is the policy's, or float16 for a policy in float32."""
    dtype = dtype or policy.dtype
    model = skeleton(policy.model.config, dtype)
    prepack &= PackedLinear.suits(policy.device, dtype)
    for name, _ in list(model.named_buffers()):
        owner, _, leaf = name.rpartition(".")
        setattr(model.get_submodule(owner), leaf, policy.model.get_buffer(name))
    aliases: dict[nn.Parameter, list[str]] = {}  # tied weights have two names
    for name, parameter in policy.model.named_parameters(remove_duplicate=False):
        aliases.setdefault(parameter, []).append(name.replace(".base_layer.", "."))
    names_of = {names[0]: names for names in aliases.values()}
    for first_name, weight in policy.merged_weights(policy.dtype):
        if dtype != policy.dtype and weight.dim() == 2:
            weight = round_stochastically(weight.float(), dtype, first_name)
        parameter = nn.Parameter(weight.to(dtype), requires_grad=False)
        for owner, _, leaf in (name.rpartition(".") for name in names_of[first_name]):
            setattr(layer := model.get_submodule(owner), leaf, parameter)
            # Packing each layer as soon as it is whole means that only one is ever held twice.
            if prepack and isinstance(layer, nn.Linear) and not any(p.is_meta for p in layer.parameters()):
                model.set_submodule(owner, PackedLinear(layer.weight, layer.bias))
    return model.eval()
