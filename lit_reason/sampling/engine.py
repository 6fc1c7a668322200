"""Continuous batching: finished rollouts leave the batch, and waiting ones enter."""

import functools
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from lit_reason.kernels.decoding import DecodeStep
from lit_reason.records import Rollout
from lit_reason.rl.micro_batches import shared_start
from lit_reason.sampling.drawing import draw, through_stop
from lit_reason.sampling.sampler import Request, Sampling
from lit_reason.sampling.store import DecodeAttention, Seating, Shelf, attend_prefill


@dataclass
class _Row:
    """A rollout being sampled."""

    request: int
    member: int
    rng: np.random.Generator
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)


def decode(
    model: PreTrainedModel,
    fused: bool,
    prompts: Shelf,
    own: Shelf,
    seating: Seating,
    widths: tuple[int, int],
    tokens: Tensor,
    lengths: Tensor,
    uniforms: Tensor,
    temperature: float,
    top_p: float,
) -> tuple[Tensor, Tensor]:
    """The next token of each row, and its log-prob. Unless `fused`, it compiles whole and waits for no device."""
    attend = (
        DecodeStep(prompts, own, seating.slot, seating.prompt_length, lengths)
        if fused
        else DecodeAttention(prompts, own, seating, lengths, widths)
    )
    positions = (seating.prompt_length + lengths)[:, None]
    hidden = model.base_model(input_ids=tokens[:, None], position_ids=positions, attend=attend, use_cache=False)[0]
    return draw(model.get_output_embeddings()(hidden[:, 0]), uniforms, temperature, top_p)


class Engine:
    """Samples one list of requests.

    A prompt's last token is left out of its prefill and fed to each rollout as its first input, so that every sampled
    token comes from the same decode step.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        fused: bool,
        requests: Sequence[Request],
        sampling: Sampling,
        prompts: Shelf,
        own: Shelf,
        burst: int,
        compiled: Callable[..., tuple[Tensor, Tensor]] | None,
    ) -> None:
        self.model, self.fused, self.requests, self.sampling = model, fused, requests, sampling
        self.prompts, self.own, self.burst, self.compiled = prompts, own, burst, compiled
        self.device = own.keys[0].device
        self.waiting = deque(
            _Row(index, member, np.random.default_rng(seed))
            for index, request in enumerate(requests)
            for member, seed in enumerate(request.seeds)
        )
        self.running: list[_Row] = []  # a row's place here is its slot on the `own` shelf
        self.slots: dict[int, int] = {}  # from a request to its slot on the `prompts` shelf
        self.finished: list[dict[int, Rollout]] = [{} for _ in requests]
        self.group_size = max(len(request.seeds) for request in requests)
        self.shared = shared_start([request.prompt_tokens[:-1] for request in requests])

    def run(self, progress: Callable[[int], None]) -> list[list[Rollout]]:
        total = len(self.waiting)
        self._prefill_shared_start()
        while self.waiting or self.running:
            self._admit()
            self._collect(*self._decode_burst())
            progress(total - len(self.waiting) - len(self.running))
        return [[group[member] for member in sorted(group)] for group in self.finished]

    def _prefill_shared_start(self) -> None:
        """The instructions and the worked example open every prompt, so they are computed once for all."""
        self.prompts.open(self.prompts.slots, self.prompts.capacity)
        self._prefill(self.requests[0].prompt_tokens[: self.shared], slot=0, start=0)
        for slot in range(1, self.prompts.slots):
            self.prompts.copy(0, slot, self.shared)

    def _prefill(self, tokens: np.ndarray, slot: int, start: int) -> None:
        if len(tokens):
            self.model.base_model(
                input_ids=torch.tensor(tokens, dtype=torch.long, device=self.device)[None],
                position_ids=torch.arange(start, start + len(tokens), device=self.device)[None],
                attend=functools.partial(attend_prefill, self.prompts, slot, start),
                use_cache=False,
            )

    def _admit(self) -> None:
        while self.waiting and len(self.running) < self.own.slots:
            request = self.waiting[0].request
            if request not in self.slots:
                free = set(range(self.prompts.slots)) - set(self.slots.values())
                if not free:
                    return
                self.slots[request] = min(free)
                self._prefill(self.requests[request].prompt_tokens[self.shared : -1], min(free), self.shared)
            self.running.append(self.waiting.popleft())

    def _decode_burst(self) -> tuple[list[list[int]], list[list[float]]]:
        """Decode several tokens before the host looks. What a row samples after its stop token is thrown away."""
        steps = min(self.burst, *(self.requests[row.request].limit - len(row.tokens) for row in self.running))
        state = np.array([self._state_of(row) for row in self.running])
        uniforms = np.stack([row.rng.random(steps) for row in self.running], 1)
        occupant = np.zeros((self.prompts.slots, self.group_size), dtype=np.int64)
        occupant[state[:, 0], state[:, 1]] = np.arange(len(state))
        widths = (max(1, int(state[:, 2].max())), int(state[:, 3].max()) + steps)
        if self.compiled:  # a few fixed shapes, with idle rows to fill them
            idle = min(_power_of_two(len(state)), self.own.slots) - len(state)
            state, uniforms = np.pad(state, ((0, idle), (0, 0))), np.pad(uniforms, ((0, 0), (0, idle)))
            widths = (self.prompts.capacity, min(_power_of_two(max(widths[1], 256)), self.own.capacity))
        else:
            occupant = occupant[: state[:, 0].max() + 1]
        if not self.fused:  # the kernel reads no place that is not in use
            self.own.open(len(state), widths[1])

        # Through lists, so that strides are always the same: another stride would be another compiled graph.
        slot, member, prompt_length, lengths, tokens = (torch.tensor(c, device=self.device) for c in state.T.tolist())
        seating = Seating(slot, member, prompt_length, torch.tensor(occupant, device=self.device))
        step = functools.partial(
            self.compiled or decode, self.model, self.fused, self.prompts, self.own, seating, widths
        )
        drawn, logprobs = [], []
        for offset, shares in enumerate(torch.tensor(uniforms.tolist(), dtype=torch.float64, device=self.device)):
            tokens, logprob = step(tokens, lengths + offset, shares, self.sampling.temperature, self.sampling.top_p)
            tokens = tokens.clone()  # a CUDA graph writes its outputs to the same memory each time
            drawn.append(tokens)
            logprobs.append(logprob.clone())
        return torch.stack(drawn, 1).tolist(), torch.stack(logprobs, 1).tolist()

    def _state_of(self, row: _Row) -> tuple[int, int, int, int, int]:
        prompt = self.requests[row.request].prompt_tokens
        last = row.tokens[-1] if row.tokens else int(prompt[-1])
        return self.slots[row.request], row.member, len(prompt) - 1, len(row.tokens), last

    def _collect(self, tokens: list[list[int]], logprobs: list[list[float]]) -> None:
        for place in reversed(range(len(self.running))):
            row, new = self.running[place], tokens[place]
            stop = through_stop(new, self.sampling.stop_ids)
            row.tokens += new[:stop]
            row.logprobs += logprobs[place][:stop]
            if stop or len(row.tokens) == self.requests[row.request].limit:
                self._retire(place, stopped=stop is not None)

    def _retire(self, place: int, stopped: bool) -> None:
        row, last = self.running[place], self.running.pop()
        if row is not last:  # keep the running rows at the front of the shelf
            self.own.copy(len(self.running), place, len(last.tokens))
            self.running[place] = last
        group = self.finished[row.request]
        group[row.member] = Rollout(np.array(row.tokens, np.int32), np.array(row.logprobs, np.float32), stopped)
        if len(group) == len(self.requests[row.request].seeds):
            del self.slots[row.request]


def _power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()
