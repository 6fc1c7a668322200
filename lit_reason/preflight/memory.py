"""A run's memory on each device, if every rollout runs to its limit. It needs neither the weights nor the device."""

import copy
import math
from dataclasses import dataclass, field, replace
from typing import Any, Self

import torch

from lit_reason.callbacks.budget import BudgetEnforcer
from lit_reason.kernels.devices import MAX_ROLLOUTS
from lit_reason.kernels.kv_cache import BLOCK_SIZE, KVCache
from lit_reason.model.attention import why_not_served
from lit_reason.model.logprobs import tile_size
from lit_reason.model.source import ModelSource
from lit_reason.preflight.sizes import Weights, count_weights, stored_by_layer, widths_of
from lit_reason.sampling.builtin import FALLBACK_SHARE, BuiltinSampler
from lit_reason.sampling.merged_copy import Room
from lit_reason.sampling.sampler import Sampler
from lit_reason.settings import OptimSettings, PolicySettings

GIB = 1 << 30
CUDA_BYTES = 0.75 * GIB  # its context, its kernels and cuBLAS's workspace
USABLE = 15 / 16  # of a card's named size: some keep the rest for error correction
HEADROOM = 0.9  # the share of a device that learning may fill, since freed memory comes back in pieces
_PREFILLED = 4096  # tokens in one pass


@dataclass(frozen=True)
class Hardware:
    device: torch.device
    memory: float  # bytes, for each rank
    libraries: float  # bytes of that which are gone before a weight is loaded
    dtype: torch.dtype
    ranks: int = 1
    lacks_bf16: bool = False


@dataclass(frozen=True)
class Run:
    """All that decides a run's memory."""

    source: ModelSource
    policy: PolicySettings
    optim: OptimSettings
    sampler: Sampler
    budget: BudgetEnforcer
    hardware: Hardware
    sharded: bool
    reference: bool
    prompt_tokens: int  # of the longest
    prompts: int  # of a step, on one rank
    group_size: int
    evaluated: int  # the most rollouts that one rank samples under the evaluation limit
    _weights: dict[object, Weights] = field(default_factory=dict)  # shared with the runs that `with_flags` makes

    def with_flags(self, flags: dict[str, Any]) -> Self:
        run = self
        for flag, value in flags.items():
            if flag == "trainer.strategy":
                run = replace(run, sharded=value == "fsdp")
            else:
                group, name = flag.split(".")
                setattr(part := copy.copy(getattr(run, group)), name, value)
                run = replace(run, **{group: part})
        return run

    @property
    def weights(self) -> Weights:
        if (key := (self.policy.lora_rank, self.policy.nf4, self.sharded)) not in self._weights:
            hardware = self.hardware
            self._weights[key] = count_weights(self.source, self.policy, hardware.dtype, hardware.device, self.sharded)
        return self._weights[key]

    @property
    def trained_length(self) -> int:
        """A rollout with its prompt. A budget that is not calibrated yet may come out as high as the evaluation's."""
        unknown = self.budget.tokens == "follow" or (self.budget.tokens == "auto" and self.budget.needs_calibration)
        return self.prompt_tokens + (self.budget.eval_limit(self.prompt_tokens) if unknown else self.budget.start)

    @property
    def evaluated_length(self) -> int:
        return self.prompt_tokens + self.budget.eval_limit(self.prompt_tokens) if self.evaluated else 0


@dataclass(frozen=True)
class Estimate:
    always: dict[str, float]
    stages: dict[str, dict[str, float]]  # what each adds to that
    blocks: int | None = None  # that the KV cache has room for; None where another program samples
    most_rollouts: int = 0

    def peak(self, stage: str | None = None) -> float:
        added = (sum(parts.values()) for name, parts in self.stages.items() if stage in (None, name))
        return sum(self.always.values()) + max(added, default=0)

    def together(self, length: int) -> int:
        """The rollouts that decode together when each has this many tokens, and none shares its prompt."""
        return min(self.most_rollouts, (self.blocks or 0) // math.ceil(length / BLOCK_SIZE))


def estimate(run: Run) -> Estimate:
    weights = run.weights
    hardware = run.hardware
    shards = hardware.ranks if run.sharded else 1
    always = {
        "libraries": hardware.libraries,
        "weights": weights.held_bytes / shards,
        "optimiser": weights.trained * (2 if run.optim.eight_bit else 8) / shards,
        "DDP's buckets": weights.trained * 4 * (hardware.ranks > shards),
    }
    if run.reference and not run.policy.lora_rank:
        always["reference"] = weights.count * (hardware.dtype.itemsize if run.sharded else 4) / shards
    mapped = weights.converted_bytes * (hardware.device.type == "cpu")
    always["mapped files"] = mapped * weights.stays_mapped
    whole = mapped * (not weights.stays_mapped) + (weights.held_bytes - always["weights"]) * run.policy.nf4
    # The optimiser's state is made later, so loading has that room as well.
    loading = {"unconverted or unsharded weights": max(0, whole - always["optimiser"])}
    found = Estimate(always, {"loading": loading, "learning": _learning(run, shards)})
    return _with_sampling(found, run, run.sampler) if isinstance(run.sampler, BuiltinSampler) else found


def _learning(run: Run, shards: int) -> dict[str, float]:
    weights = run.weights
    widths = widths_of(run.source.config)
    size = run.hardware.dtype.itemsize
    frozen = run.policy.lora_rank > 0
    longest = run.trained_length
    most = run.prompts * (run.prompt_tokens + run.group_size * (longest - run.prompt_tokens))
    tokens = longest if why_not_served(run.source.config) else max(longest, min(run.optim.micro_batch_tokens, most))
    autocast = size < 4 and not frozen and not run.sharded  # then a layer keeps its weights' bf16 copies too
    layer = tokens * stored_by_layer(widths, size, frozen, weights.fused) + weights.layer * size * autocast
    # Each rollout attends over its own copy of the prompt's keys and values, with blank queries for them.
    rollouts = (tokens - run.prompt_tokens) // max(longest - run.prompt_tokens, 1)
    layer += rollouts * run.prompt_tokens * size * 2 * (widths.keys + widths.queries * (not weights.fused))
    backward = tokens * size * (2 * widths.inner + 2 * widths.hidden) + weights.matrix * (4 + size) * (not frozen)
    rows, columns = tile_size(run.hardware.device)
    head = tokens * widths.hidden * (12 + 2 * size) + 12 * min(rows, tokens) * min(columns, widths.vocabulary)
    if run.policy.activation_checkpointing:
        kept = widths.layers * tokens * widths.hidden * (4 if autocast else size)
        backward = backward + layer
    else:
        kept = widths.layers * layer
    in_place = run.hardware.device.type == "cpu" and not run.sharded and weights.tied
    return {
        # The head's new gradient and the embedding's are whole tensors until they are added to the old one.
        "gradients": weights.trained * 4 / shards + weights.head * 8 * (not frozen and not in_place),
        "activations": kept + max(backward, head),
        # The head and the embedding, a layer and the next one, and the float32 gradients of one of each.
        "gathered layers": (weights.head + weights.layer) * (2 * size + 4 * (not frozen)) * run.sharded,
    }


def _with_sampling(found: Estimate, run: Run, sampler: BuiltinSampler) -> Estimate:
    """The sampler's own functions share out what is free."""
    weights = run.weights
    config = run.source.config
    dtype = run.hardware.dtype
    kind = run.hardware.device.type
    free = run.hardware.memory - sum(found.always.values())
    copy_type = sampler.copy_type(dtype, run.hardware.lacks_bf16)
    copy_bytes = weights.copy_bytes if copy_type == dtype else weights.count * copy_type.itemsize
    token_bytes, copy_token_bytes = (KVCache.bytes_per_token(config, each) for each in (dtype, copy_type))
    beside = Room(free, kind, copy_bytes, token_bytes, copy_token_bytes)
    merges = sampler.chooses_copy(weights.fused, run.sharded, beside)
    dtype, copy_bytes = (copy_type, copy_bytes) if merges else (dtype, 0)
    per_token = KVCache.bytes_per_token(config, dtype)
    most = sampler.max_rollouts or MAX_ROLLOUTS[kind]
    room = KVCache.blocks_that_fit(config, dtype, sampler.cache_bytes(max(0, free - copy_bytes), kind))
    batches = [(run.prompts * run.group_size, run.trained_length), (run.evaluated, run.evaluated_length)]
    batches = [(min(count, most), length) for count, length in batches]
    tokens = BLOCK_SIZE * min(room, max(count * (1 + math.ceil(length / BLOCK_SIZE)) for count, length in batches))
    widths = widths_of(config)
    rows = max(count for count, _ in batches)
    prefill = min(_PREFILLED, run.trained_length) * dtype.itemsize * (3 * widths.inner + 4 * widths.hidden)
    # Plain torch's attention gathers one layer's keys in float32.
    gathered = tokens * widths.keys * 8 * (kind == "cpu" and (merges or not weights.fused))
    sampling: dict[str, float] = {
        "merged copy": copy_bytes,
        "KV cache": tokens * per_token,
        "logits and prefill": max(prefill, gathered) + rows * widths.vocabulary * 8,
    }
    blocks = room // FALLBACK_SHARE if why_not_served(config) else room
    return replace(found, stages=found.stages | {"sampling": sampling}, blocks=blocks, most_rollouts=most)


def shortfall(run: Run) -> str | None:
    """Why the run does not fit, or None if it does."""
    found = estimate(run)
    memory = run.hardware.memory
    for stage in sorted(found.stages, key=found.peak, reverse=True):
        limit = memory if stage == "sampling" else HEADROOM * memory  # the sampler leaves its own margin
        if found.peak(stage) > limit:
            return f"{stage} needs about {in_units(found.peak(stage))}, and has room for {in_units(limit)}"
    longest = max(run.trained_length, run.evaluated_length)
    if found.blocks is not None and not found.together(longest):
        return f"the KV cache holds {found.blocks * BLOCK_SIZE:,} tokens, and one rollout may need {longest:,}"
    return None


def in_units(size: float) -> str:
    return f"{size / GIB:.2f} GiB" if size >= GIB else f"{size / (1 << 20):.1f} MiB"
