"""One version of the policy's weights, as the files that vLLM loads and the digests that it should then have."""

import hashlib
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from lit_reason.model.policy import Policy
from lit_reason.model.saving import naming_write_errors, save_adapter, save_merged
from lit_reason.model.shards import whole

# vLLM neither renames, fuses nor pads these, and tensor parallelism splits them by column.
_COMPARABLE = re.compile(r"\.(o_proj|down_proj)\.(base_layer\.)?weight$")
# PEFT's other ways to start an adapter, such as PiSSA, change the base too, and vLLM refuses them.
_PLAIN_STARTS = {"true", "false", "gaussian", "eva", "orthogonal", "mica", "lora_ga"}


@dataclass(frozen=True)
class Version:
    folder: Path
    adapter: bool  # else all the weights
    digests: dict[str, set[str]]  # by weight, the SHA-256 of the whole and of each shard that a server may hold

    @property
    def name(self) -> str:
        return self.folder.name

    @property
    def label(self) -> str:
        """vLLM's name for its base weights. An adapter needs the ones that it started with."""
        return "default" if self.adapter else self.name


def adapter_rank(policy: Policy) -> int:
    """0 where all the weights are sent. So they are if the adapter belongs to a base that no server has, as QLoRA's."""
    ours, stored = (hasattr(config, "quantization_config") for config in (policy.model.config, policy.source.config))
    lora = policy.lora_config
    if lora is None or (ours and not stored) or str(lora.init_lora_weights).lower() not in _PLAIN_STARTS:
        return 0
    return max([lora.r, *lora.rank_pattern.values()])


def comparable_base(policy: Policy) -> Iterator[tuple[str, Tensor]]:
    """The frozen weights under an adapter that have a digest."""
    for name, parameter in policy.model.named_parameters():
        if _COMPARABLE.search(name):
            yield name.replace(".base_layer.", "."), whole(parameter.detach())


def digests_of(weights: dict[str, Tensor], shard_counts: Collection[int]) -> dict[str, set[str]]:
    return {
        name: {_digest(shard) for count in {1, *shard_counts} for shard in weight.chunk(count, 1)}
        for name, weight in weights.items()
        if _COMPARABLE.search(name)
    }


def _digest(weight: Tensor) -> str:
    return hashlib.sha256(weight.contiguous().view(-1).view(torch.uint8).numpy().data).hexdigest()


def write(policy: Policy, weights: dict[str, Tensor], version: Version) -> None:
    with naming_write_errors(version.folder, "set --sampler.folder"):
        version.folder.mkdir(parents=True)
        (save_adapter if version.adapter else save_merged)(policy, weights, version.folder)
