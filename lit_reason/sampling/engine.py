"""Continuous batching over a paged KV cache: finished rollouts leave the batch, and waiting ones enter."""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from lit_reason.errors import require
from lit_reason.kernels.cuda_graphs import GraphedStep, Step
from lit_reason.kernels.devices import BURST, Backend
from lit_reason.kernels.kv_cache import KVCache
from lit_reason.kernels.paged import PrefillAttention
from lit_reason.model.loading import has_experts
from lit_reason.model.scorer import compute_in
from lit_reason.records import Rollout
from lit_reason.sampling.decode_step import Served, compiled_step, plain_step
from lit_reason.sampling.sampler import Request, Sampling
from lit_reason.sampling.scheduler import BlockManager, Prefill, Scheduler, Sequence

_PREFILL_CHUNK = 4096  # tokens


def group_by_expert(model: PreTrainedModel) -> None:
    """Left to choose, transformers copies an expert for each row of a small batch, and the cache leaves no room."""
    if has_experts(model):
        model.get_decoder().set_experts_implementation("grouped_mm")


class Engine:
    """Call `add_request` at any time, and `step` until every request has come back.

    `longest` bounds a prompt and its limit together.
    """

    def __init__(
        self,
        served: Served,
        cache: KVCache,
        sampling: Sampling,
        backend: Backend,
        max_rollouts: int,
        longest: int,
    ) -> None:
        self.served = served
        self.cache = cache
        self.sampling = sampling
        self.backend = backend
        self.scheduler = Scheduler(BlockManager(cache.blocks, cache.block_size), max_rollouts)
        self.longest = min(longest, cache.blocks * cache.block_size)
        self.burst = BURST[cache.device.type]
        self.groups: dict[int, list[Sequence]] = {}  # of the requests that have not ended, by index
        self.finished = 0
        self._indices = itertools.count()
        self._attention = backend.attention()
        self._no_grad = torch.no_grad if backend.compiled else torch.inference_mode
        self._tensor = functools.partial(torch.tensor, device=cache.device)
        make_step = compiled_step if backend.compiled else plain_step
        step = make_step(served, sampling, self._attention, cache)
        self._decode: Step = GraphedStep(step) if backend.graphs else step

    def add_request(self, request: Request) -> int:
        """Gives the request's index."""
        require(
            (needed := len(request.prompt_tokens) + request.limit) <= self.longest,
            f"the KV cache holds {self.longest} tokens, and one rollout with its prompt may need {needed}: "
            "lower --budget.tokens or --budget.eval_tokens, raise --sampler.kv_gib, or set --sampler.merge=false",
        )
        index = next(self._indices)
        self.groups[index] = Sequence.group(request, index)
        self.scheduler.waiting.extend(sequence for sequence in self.groups[index] if sequence.remaining)
        return index

    def step(self) -> list[tuple[int, list[Rollout]]]:
        """Admit what fits and decode a few tokens. Gives the index and the rollouts of each request that has ended."""
        device = self.cache.device
        scheduler = self.scheduler
        if not scheduler.unfinished:
            return []
        # Triton and CUDA graphs work on the current device, whichever one the tensors are on.
        with self._no_grad(), compute_in(self.served.autocast, device), torch.accelerator.device_index(device.index):
            for prefill in scheduler.schedule(self.burst):
                self.prefill(prefill)
            tokens, logprobs = (part.tolist() for part in self.decode_burst(scheduler.running))
        for row, sequence in enumerate(scheduler.running):
            sequence.extend(tokens[row], logprobs[row], self.sampling)
        retired = scheduler.retire()
        self.finished += len(retired)
        ended = sorted({each.index for each in retired if not any(s.remaining for s in self.groups[each.index])})
        return [(index, [sequence.rollout() for sequence in self.groups.pop(index)]) for index in ended]

    def run(self, requests: Iterable[Request], progress: Callable[[int], None]) -> Iterator[tuple[int, list[Rollout]]]:
        """Requests are drawn as there is room for them."""
        pending = iter(requests)
        scheduler = self.scheduler
        while True:
            while scheduler.unfinished < scheduler.max_rollouts and (request := next(pending, None)):
                self.add_request(request)
            if not scheduler.unfinished:
                return
            yield from self.step()
            progress(self.finished)

    def sample(self, requests: Iterable[Request], progress: Callable[[int], None]) -> list[list[Rollout]]:
        """Each request's rollouts. Those that are `ahead` must come last, and are not waited for."""
        groups = [self.groups[self.add_request(request)] for request in requests]
        unfinished = [sequence for group in groups for sequence in group if not sequence.request.ahead]
        total = len(unfinished)
        while unfinished := [sequence for sequence in unfinished if sequence.remaining]:
            progress(total - len(unfinished))
            self.step()
        progress(total)
        return [[sequence.rollout() for sequence in group] for group in groups]

    def prefill(self, prefill: Prefill) -> None:
        """Put all but a sequence's last token into the cache, so that every sampled token comes from a decode step."""
        if prefill.copy:
            self.cache.copy(*prefill.copy)
        ids = prefill.sequence.all_tokens()[:-1]
        for start in range(prefill.cached, len(ids), _PREFILL_CHUNK):
            chunk = ids[start : start + _PREFILL_CHUNK]
            attend = PrefillAttention(self.cache, self._tensor(prefill.sequence.block_table), start, len(chunk))
            self.served.hidden(self._tensor([chunk]), attend.positions[None], attend)

    def decode_burst(self, running: list[Sequence]) -> tuple[Tensor, Tensor]:
        """[rows, steps] tokens and log-probs. Each step's tokens feed the next without leaving the device."""
        steps = min(self.burst, *(sequence.remaining for sequence in running))
        tokens, uniforms, positions, *tables = map(self._tensor, self._decode_inputs(running, steps))
        all_tokens, all_logprobs = [], []
        for step in range(steps):
            tokens, logprobs = self._decode(tokens, uniforms[step], positions + step, *tables)
            all_tokens.append(tokens)
            all_logprobs.append(logprobs)
        return torch.stack(all_tokens, 1), torch.stack(all_logprobs, 1)

    def _decode_inputs(self, running: list[Sequence], steps: int) -> list[np.ndarray]:
        """Each row's last token, random numbers, position and block table, and then the back end's plan."""
        rows, columns = len(running), max(len(sequence.block_table) for sequence in running)
        if self.backend.graphs:  # a graph has fixed shapes. Idle rows keep their zeros, so they use only block 0
            rows = min(1 << (rows - 1).bit_length(), self.scheduler.max_rollouts)
            columns = math.ceil(self.longest / self.cache.block_size)
        if self.backend.compiled:  # a size of 1 would be compiled apart
            rows, columns = max(rows, 2), max(columns, 2)
        tokens, positions = np.zeros((2, rows), np.int64)
        uniforms = np.zeros((steps, rows))
        block_table = np.zeros((rows, columns), np.int64)
        for row, sequence in enumerate(running):
            tokens[row] = sequence.last_token
            positions[row] = sequence.length - 1
            uniforms[:, row] = sequence.rng.random(steps)
            block_table[row, : len(sequence.block_table)] = sequence.block_table
        return [tokens, uniforms, positions, block_table, *self._attention.plan(block_table)]
