"""The built-in sampler: it prepares a model, sizes the KV cache and runs the engine."""

import logging
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from lit_reason.errors import require
from lit_reason.kernels.devices import CPP, MAX_ROLLOUTS, Backend, backends, cache_memory, free_memory, release_memory
from lit_reason.kernels.kv_cache import BLOCK_SIZE, KVCache
from lit_reason.model.attention import plain_attention
from lit_reason.model.policy import Policy
from lit_reason.model.probe import MAX_GAP, probe_batch
from lit_reason.model.scorer import compute_in
from lit_reason.records import Rollout
from lit_reason.sampling.engine import Engine, Served, decode, group_by_expert, has_experts
from lit_reason.sampling.fallback import PADDED, UNPADDED, Batching, Fallback
from lit_reason.sampling.merged_copy import copy_bytes, merged_copy
from lit_reason.sampling.sampler import Request, Sampler, Sampling
from lit_reason.sampling.self_check import SAMPLING, Candidate, fastest_that_agrees, logprob_gap, trial_requests

log = logging.getLogger(__name__)

_GIB = 1 << 30
_AMPLE_CACHE = 64 * 4096  # tokens
FALLBACK_SHARE = 4  # `generate` needs about this many times the memory of its keys and values
_BLOCKS_TO_CHECK = 64  # the most that the check at start-up takes, whatever the flags say


class BuiltinSampler(Sampler):
    """Samples in the training process.

    Args:
        max_rollouts: The most rollouts decoded together; null is 64 on a CPU and 512 on a GPU.
        kv_gib: The most memory for keys and values, in GiB; null is up to 90% of what is free, and 70% on a CPU.
        merge: Sample from a copy with LoRA merged in. False makes no copy, which is slower and saves memory.
            Null merges, unless the KV cache needs the memory or the layers are fused (LoRA on a CPU).
        compile: Also put the decode step through torch.compile. CUDA graphs do not need it.
            Fused layers are compiled code already, so it applies only to a merged copy of them.
    """

    def __init__(
        self,
        max_rollouts: int | None = None,
        kv_gib: float | None = None,
        merge: bool | None = None,
        compile: bool = False,
    ) -> None:
        require(max_rollouts is None or max_rollouts >= 1, "--sampler.max_rollouts must be 1 or more")
        require(kv_gib is None or kv_gib > 0, "--sampler.kv_gib must be above 0")
        self.max_rollouts = max_rollouts
        self.kv_gib = kv_gib
        self.merge = merge
        self.compiled = None
        if compile:
            self.compiled = torch._dynamo.config.patch(recompile_limit=64)(torch.compile(decode, fullgraph=True))
        self._checked: dict[tuple[object, ...], Candidate] = {}  # what passed the check, for each set-up
        self._warned = False

    def cache_bytes(self, free: float, device_type: str) -> float:
        """What the KV cache may take, where `free` bytes are left beside the weights and any merged copy."""
        return self.kv_gib * _GIB if self.kv_gib else cache_memory(free, device_type)

    def affords_copy(self, size: float, free: float, bytes_per_token: int, device_type: str) -> bool:
        """Whether a merged copy of `size` bytes is small, or leaves an ample KV cache."""
        wanted = self.kv_gib * _GIB if self.kv_gib else _AMPLE_CACHE * bytes_per_token
        return size <= free / 10 or cache_memory(free - size, device_type) >= wanted

    def chooses_copy(
        self, fused: bool, sharded: bool, size: float, free: float, bytes_per_token: int, device_type: str
    ) -> bool:
        """Whether to sample from a merged copy. It takes plain numbers, so `check` can ask about any device."""
        if self.merge is not None:
            return self.merge
        if fused:  # its layers are faster as they are, but cannot be compiled
            return self.compiled is not None
        # Without a copy, sharded ranks would have to take the same number of passes.
        return sharded or self.affords_copy(size, free, bytes_per_token, device_type)

    def merges(self, policy: Policy) -> bool:
        sharded = any(isinstance(parameter, DTensor) for parameter in policy.parameters())
        free = free_memory(policy.device)
        per_token = KVCache.bytes_per_token(policy.model.config, policy.dtype)
        return self.chooses_copy(policy.fused, sharded, copy_bytes(policy), free, per_token, policy.device.type)

    @contextmanager
    def serving(self, policy: Policy) -> Iterator[None]:
        if policy.obstacle and not self._warned:
            log.warning("Sampling falls back to transformers' generate, which is slower: %s.", policy.obstacle)
            self._warned = True
        merged = self.merges(policy)
        self._policy = policy
        self._served = Served(
            merged_copy(policy, prepack=not policy.obstacle and not self.compiled) if merged else policy.model,
            torch.float32 if merged else policy.dtype,  # a merged copy has the compute type, and needs no autocast
            policy.scorer.scale,
            policy.scorer.cap,
        )
        try:
            if not policy.obstacle:
                group_by_expert(self._served.model)
            setup = (policy.source.base, policy.device, policy.dtype, policy.fused, merged)
            if setup not in self._checked:
                self._checked[setup] = self._check(self._candidates(fused=policy.fused and not merged))
            self._backend = self._checked[setup]
            yield
        finally:
            del self._policy, self._served
            release_memory(policy.device)  # so that learning does not allocate inside the cache's freed segments

    def sample(
        self, requests: Sequence[Request], sampling: Sampling, progress: Callable[[int], None]
    ) -> list[list[Rollout]]:
        if not requests:
            return []
        return self._sample(self._backend, requests, sampling, progress, self._most_rollouts(), self._blocks_that_fit())

    def stream(
        self, requests: Iterable[Request], sampling: Sampling, progress: Callable[[int], None]
    ) -> Iterator[tuple[int, list[Rollout]]]:
        if isinstance(self._backend, Batching):
            return super().stream(requests, sampling, progress)
        longest = min(self.workload.longest() or math.inf, self._policy.source.context_window)
        engine = self._engine(self._backend, sampling, self._most_rollouts(), int(longest), self._blocks_that_fit())
        return engine.run(requests, progress)

    def _most_rollouts(self) -> int:
        return self.max_rollouts or MAX_ROLLOUTS[self._policy.device.type]

    def _blocks_that_fit(self) -> int:
        memory = self.cache_bytes(free_memory(self._policy.device), self._policy.device.type)
        return KVCache.blocks_that_fit(self._policy.model.config, self._policy.dtype, memory)

    def _sample(
        self,
        backend: Candidate,
        requests: Sequence[Request],
        sampling: Sampling,
        progress: Callable[[int], None],
        max_rollouts: int,
        max_blocks: int,
    ) -> list[list[Rollout]]:
        rows = min(max_rollouts, sum(len(request.seeds) for request in requests))
        if isinstance(backend, Batching):
            tokens = max_blocks * BLOCK_SIZE // FALLBACK_SHARE
            fallback = Fallback(self._served.model, sampling, rows, tokens, self._policy.source, backend.pads)
            with compute_in(self._served.autocast, self._policy.device):
                return fallback.run(list(requests), progress)
        longest = max(len(request.prompt_tokens) + request.limit for request in requests)
        groups = dict(self._engine(backend, sampling, rows, longest, max_blocks).run(requests, progress))
        return [groups.get(index, []) for index in range(len(requests))]

    def _engine(self, backend: Backend, sampling: Sampling, rows: int, longest: int, max_blocks: int) -> Engine:
        policy = self._policy
        ever_used = rows * (1 + math.ceil(longest / BLOCK_SIZE))
        cache = KVCache(policy.model.config, min(max_blocks, ever_used), policy.dtype, policy.device)
        compiled = self.compiled if backend.compiled else None
        return Engine(self._served, cache, sampling, backend, rows, longest, compiled)

    def _candidates(self, fused: bool) -> Sequence[Candidate]:
        """From the fastest to the safest: the engine's back ends, or else how `generate` may be batched."""
        if self._policy.obstacle:
            return [PADDED, UNPADDED]
        found = backends(self._policy.device, self._policy.dtype, has_experts(self._served.model))
        if self.compiled and not fused:
            traceable = next(backend for backend in found if backend is not CPP)
            return [traceable._replace(name="torch.compile", compiled=True), *found]
        return found

    def _check(self, candidates: Sequence[Candidate]) -> Candidate:
        source = self._policy.source
        device = self._policy.device
        requests = trial_requests(probe_batch(source, device).tokens.tolist(), source.context_window)

        def gap_of(candidate: Candidate) -> float:
            groups = self._sample(candidate, requests, SAMPLING, lambda _: None, 4, _BLOCKS_TO_CHECK)
            return logprob_gap(requests, groups, self._plain_logits)

        return fastest_that_agrees(candidates, gap_of, MAX_GAP[self._policy.dtype])

    @torch.no_grad()
    def _plain_logits(self, tokens: list[int]) -> Tensor:
        """[tokens, vocabulary] from one forward pass, with no cache."""
        served = self._served
        device = self._policy.device
        ids, positions = torch.tensor([tokens], device=device), torch.arange(len(tokens), device=device)[None]
        with compute_in(served.autocast, device):
            if self._policy.obstacle:
                return served.model(input_ids=ids, use_cache=False).logits[0]
            return served.logits(served.hidden(ids, positions, plain_attention)[0])
