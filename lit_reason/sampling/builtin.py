"""The built-in sampler: it prepares a model, sizes the KV cache and runs the engine."""

import itertools
import logging
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from lit_reason.errors import require
from lit_reason.kernels.compiler import compiles
from lit_reason.kernels.devices import (
    CPP,
    MAX_ROLLOUTS,
    Backend,
    backends,
    cache_memory,
    free_memory,
    lacks_bf16,
    release_memory,
)
from lit_reason.kernels.kv_cache import BLOCK_SIZE, KVCache
from lit_reason.kernels.linear import in_integers
from lit_reason.model.attention import plain_attention
from lit_reason.model.loading import has_experts, is_traceable
from lit_reason.model.policy import Policy
from lit_reason.model.probe import MAX_GAP, probe_batch
from lit_reason.model.scorer import compute_in
from lit_reason.records import Rollout
from lit_reason.sampling.decode_step import Served
from lit_reason.sampling.engine import Engine, group_by_expert
from lit_reason.sampling.fallback import PADDED, UNPADDED, Batching, Fallback
from lit_reason.sampling.merged_copy import Room, copy_bytes, merged_copy
from lit_reason.sampling.sampler import Request, Sampler, Sampling
from lit_reason.sampling.self_check import (
    OTHER_DRAWS,
    SAMPLING,
    Candidate,
    fastest_that_agrees,
    logprob_gap,
    trial_requests,
)

log = logging.getLogger(__name__)

_GIB = 1 << 30
FALLBACK_SHARE = 4  # `generate` needs about this many times the memory of its keys and values
_BLOCKS_TO_CHECK = 64  # the most that the check at start-up takes, whatever the flags say


class BuiltinSampler(Sampler):
    """Samples in the training process.

    Args:
        max_rollouts: The most rollouts decoded together; null is 64 on a CPU and 512 on a GPU.
        kv_gib: The most memory for keys and values, in GiB; null is up to 90% of what is free, and 70% on a CPU.
        merge: Sample from a copy with LoRA merged in. False makes no copy, which is slower and saves memory. Null
            merges, unless that costs over a quarter of a scarce KV cache or the layers are fused (LoRA on a CPU).
        compile: Put the decode step through torch.compile; null is true on a GPU. With fused layers or 4-bit weights
            it applies only to a merged copy, and never to a mixture of experts.
        float16: Keep the merged copy of a float32 policy, and its KV cache, in float16; null is true on a GPU that
            has no bf16. Learning stays in float32.
        int16: Round the products of fused layers (LoRA on a CPU) to 16-bit integers, which is faster with AVX2 and
            finer than bf16. Learning stays in float32.
    """

    fills_tail = True

    def __init__(
        self,
        max_rollouts: int | None = None,
        kv_gib: float | None = None,
        merge: bool | None = None,
        compile: bool | None = None,
        float16: bool | None = None,
        int16: bool = False,
    ) -> None:
        require(max_rollouts is None or max_rollouts >= 1, "--sampler.max_rollouts must be 1 or more")
        require(kv_gib is None or kv_gib > 0, "--sampler.kv_gib must be above 0")
        require(not float16 or merge is not False, "--sampler.float16 needs a merged copy: leave --sampler.merge out")
        self.max_rollouts = max_rollouts
        self.kv_gib = kv_gib
        self.merge = merge
        self.compile = compile
        self.float16 = float16
        self.int16 = int16
        self._checked: dict[tuple[object, ...], Candidate] = {}  # what passed the check, for each set-up
        self._fits_float16: dict[str, bool] = {}  # by model
        self._warned = False

    def cache_bytes(self, free: float, device_type: str) -> float:
        """What the KV cache may take, where `free` bytes are left beside the weights and any merged copy."""
        return self.kv_gib * _GIB if self.kv_gib else cache_memory(free, device_type)

    def copy_type(self, dtype: torch.dtype, without_bf16: bool) -> torch.dtype:
        """The type of a merged copy of a policy that computes in `dtype`."""
        wanted = without_bf16 if self.float16 is None else self.float16
        return torch.float16 if wanted and dtype == torch.float32 else dtype

    def chooses_copy(self, fused: bool, sharded: bool, room: Room) -> bool:
        """Whether to sample from a merged copy. It takes plain numbers, so `check` can ask about any device."""
        if self.merge is not None or self.float16:
            return self.merge is not False
        if fused:  # its layers are faster as they are, but cannot be compiled
            return bool(self.compile)
        # Without a copy, sharded ranks would have to take the same number of passes.
        return sharded or room.affords_copy(self.kv_gib and self.kv_gib * _GIB)

    def merges(self, policy: Policy) -> bool:
        sharded = any(isinstance(parameter, DTensor) for parameter in policy.parameters())
        dtype = self._copy_type(policy)
        room = Room(
            free=free_memory(policy.device),
            device_type=policy.device.type,
            copy_bytes=copy_bytes(policy, dtype),
            token_bytes=KVCache.bytes_per_token(policy.model.config, policy.dtype),
            copy_token_bytes=KVCache.bytes_per_token(policy.model.config, dtype),
        )
        return self.chooses_copy(policy.fused, sharded, room)

    def _copy_type(self, policy: Policy) -> torch.dtype:
        fits = self._fits_float16.get(policy.source.base, True)
        return self.copy_type(policy.dtype, lacks_bf16(policy.device)) if fits else policy.dtype

    @contextmanager
    def serving(self, policy: Policy) -> Iterator[None]:
        if policy.obstacle and not self._warned:
            log.warning("Sampling falls back to transformers' generate, which is slower: %s.", policy.obstacle)
            self._warned = True
        self._policy = policy
        try:
            merged = self._load()
            if self._dtype == torch.float16 and not self._check_float16():
                self._unload()
                merged = self._load()
            setup = (policy.source.base, policy.device, self._dtype, policy.fused, merged)
            if setup not in self._checked:
                self._checked[setup] = self._check(self._candidates(fused=policy.fused and not merged))
            self._backend = self._checked[setup]
            with in_integers() if self.int16 and policy.fused else nullcontext():
                yield
        finally:
            self._unload()
            del self._policy

    def _load(self) -> bool:
        """Gives whether the served model is a merged copy."""
        policy = self._policy
        merged = self.merges(policy)
        self._dtype = self._copy_type(policy) if merged else policy.dtype
        self._served = Served(
            merged_copy(policy, not policy.obstacle and not self.compile, self._dtype) if merged else policy.model,
            torch.float32 if merged else policy.dtype,  # a merged copy has the compute type, and needs no autocast
            policy.scorer.scale,
            policy.scorer.cap,
        )
        if not policy.obstacle:
            group_by_expert(self._served.model)
        return merged

    def _unload(self) -> None:
        vars(self).pop("_served", None)
        release_memory(self._policy.device)  # so that learning does not allocate inside the cache's freed segments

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
        return KVCache.blocks_that_fit(self._policy.model.config, self._dtype, memory)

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
        if isinstance(backend, Batching):  # its rounds have no tail to fill
            tokens = max_blocks * BLOCK_SIZE // FALLBACK_SHARE
            fallback = Fallback(self._served.model, sampling, rows, tokens, self._policy.source, backend.pads)
            with compute_in(self._served.autocast, self._policy.device):
                groups = iter(fallback.run([request for request in requests if not request.ahead], progress))
            return [[] if request.ahead else next(groups) for request in requests]
        longest = max(len(request.prompt_tokens) + request.limit for request in requests)
        return self._engine(backend, sampling, rows, longest, max_blocks).sample(requests, progress)

    def _engine(self, backend: Backend, sampling: Sampling, rows: int, longest: int, max_blocks: int) -> Engine:
        policy = self._policy
        ever_used = rows * (1 + math.ceil(longest / BLOCK_SIZE))
        cache = KVCache(policy.model.config, min(max_blocks, ever_used), self._dtype, policy.device)
        return Engine(self._served, cache, sampling, backend, rows, longest)

    def _candidates(self, fused: bool) -> Sequence[Candidate]:
        """From the fastest to the safest: the engine's back ends, or else how `generate` may be batched."""
        if self._policy.obstacle:
            return [PADDED, UNPADDED]
        model, device = self._served.model, self._policy.device
        found = backends(device, self._dtype, has_experts(model))
        if compiles(self.compile, device.type) and not fused and is_traceable(model):
            traceable = next(backend for backend in found if backend is not CPP)
            return [traceable._replace(name="torch.compile", compiled=True), *found]
        return found

    @torch.no_grad()
    def _check_float16(self) -> bool:
        """Some models, such as Gemma's, have activations that are too large for float16."""
        policy = self._policy
        if policy.source.base not in self._fits_float16:
            probe = probe_batch(policy.source, policy.device)
            logprobs = self._plain_logits(probe.tokens.tolist())[probe.logit_indices].float().log_softmax(1)
            gap = (logprobs.gather(1, probe.targets[:, None])[:, 0] - policy(probe, 1.0)[0]).abs().mean().item()
            self._fits_float16[policy.source.base] = gap <= MAX_GAP[torch.float16]
            if not self._fits_float16[policy.source.base]:
                log.warning(f"Sampling uses float32, which is slower, since float16's log-probs are off by {gap:.2g}.")
        return self._fits_float16[policy.source.base]

    def _check(self, candidates: Sequence[Candidate]) -> Candidate:
        source = self._policy.source
        device = self._policy.device
        requests = trial_requests(probe_batch(source, device).tokens.tolist(), source.context_window)

        def gap_of(candidate: Candidate) -> float:
            samplings = [SAMPLING]
            if isinstance(candidate, Backend) and candidate.compiled:
                log.info("Compiling the decode step, which may take minutes. --sampler.compile=false skips it.")
                samplings += OTHER_DRAWS
            groups = [
                self._sample(candidate, requests, each, lambda _: None, 4, _BLOCKS_TO_CHECK) for each in samplings
            ]
            return logprob_gap(requests * len(groups), list(itertools.chain(*groups)), self._plain_logits)

        return fastest_that_agrees(candidates, gap_of, MAX_GAP[self._dtype])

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
