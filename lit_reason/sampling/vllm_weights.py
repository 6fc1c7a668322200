"""One version of the policy's weights, as the files that vLLM loads and the digests that it should then have."""

import copy
import hashlib
import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor
from transformers import AutoModelForCausalLM, GenerationConfig

from lit_reason.errors import UserError
from lit_reason.model.policy import Policy
from lit_reason.model.shards import whole

# vLLM neither renames, fuses nor pads these, and tensor parallelism splits them by column.
_COMPARABLE = re.compile(r"\.(o_proj|down_proj)\.(base_layer\.)?weight$")


@dataclass(frozen=True)
class Version:
    folder: Path
    adapter: bool  # else all the weights
    digests: dict[str, set[str]]  # by weight, the SHA-256 of the whole and of each shard that a server may hold

    @property
    def name(self) -> str:
        return self.folder.name


def adapter_rank(policy: Policy) -> int:
    """0 where all the weights are sent. QLoRA's are, because its adapter belongs to a base that no server has."""
    ours, stored = (hasattr(config, "quantization_config") for config in (policy.model.config, policy.source.config))
    if policy.lora_config is None or (ours and not stored):
        return 0
    return max([policy.lora_config.r, *policy.lora_config.rank_pattern.values()])


def comparable_base(policy: Policy) -> Iterator[tuple[str, Tensor]]:
    """The frozen weights under an adapter that have a digest."""
    for name, parameter in policy.model.named_parameters():
        if _COMPARABLE.search(name):
            yield name.replace(".base_layer.", "."), whole(parameter.detach())


def on_host(weights: Iterable[tuple[str, Tensor]], dtype: torch.dtype, keep: bool) -> dict[str, Tensor]:
    """A rank that keeps nothing still goes through them, since sharded weights are gathered on the way."""
    return {name: weight.to(dtype).cpu().contiguous() for name, weight in weights if keep}


def digests_of(weights: dict[str, Tensor], shard_counts: Collection[int]) -> dict[str, set[str]]:
    return {
        name: {_digest(shard) for count in {1, *shard_counts} for shard in weight.chunk(count, 1)}
        for name, weight in weights.items()
        if _COMPARABLE.search(name)
    }


def _digest(weight: Tensor) -> str:
    return hashlib.sha256(weight.contiguous().view(-1).view(torch.uint8).numpy().data).hexdigest()


def write(policy: Policy, weights: dict[str, Tensor], version: Version) -> None:
    try:
        version.folder.mkdir(parents=True)
        (_write_adapter if version.adapter else _write_model)(policy, weights, version.folder)
        for file in version.folder.iterdir():
            file.chmod(version.folder.stat().st_mode & 0o666)  # safetensors lets only the owner read
    except (OSError, SafetensorError) as error:
        cause = getattr(error, "strerror", None) or error
        raise UserError(f"cannot write {version.folder} ({cause}): make room, or set --sampler.folder") from error


def _write_adapter(policy: Policy, weights: dict[str, Tensor], folder: Path) -> None:
    config: Any = policy.lora_config
    config.save_pretrained(folder)
    named = {f"base_model.model.{name}": weight for name, weight in weights.items()}
    save_file(named, folder / "adapter_model.safetensors", metadata={"format": "pt"})


def _write_model(policy: Policy, weights: dict[str, Tensor], folder: Path) -> None:
    """Through transformers, which gives back the checkpoint's own names to weights that it renamed or fused."""
    config = copy.deepcopy(policy.source.config)
    vars(config).pop("quantization_config", None)
    with torch.device("meta"):
        skeleton = AutoModelForCausalLM.from_config(config)
    stored = skeleton.state_dict()
    buffers = {name: buffer.cpu() for name, buffer in policy.model.named_buffers() if name in stored}
    skeleton.generation_config = GenerationConfig()
    skeleton.save_pretrained(folder, state_dict=weights | buffers)
