"""Sampling through transformers' `generate`, for architectures that the engine cannot serve exactly."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import GenerationConfig, PreTrainedModel

from lit_reason.model.source import ModelSource
from lit_reason.records import Rollout
from lit_reason.sampling.drawing import draw
from lit_reason.sampling.sampler import Request, Sampling
from lit_reason.sampling.scheduler import Sequence

_FIRST_ROUND = 1024  # tokens


class Batching(NamedTuple):
    name: str
    pads: bool  # if not, only sequences of one length share a batch


PADDED = Batching("padded batches", pads=True)
UNPADDED = Batching("batches of one prompt length", pads=False)  # for a model whose state takes in the padding


@dataclass
class Fallback:
    """Batches across prompts, in rounds. Each starts from the tokens so far, without the rollouts that have ended."""

    model: PreTrainedModel
    sampling: Sampling
    max_rollouts: int
    max_tokens: int  # whose keys and values fit in memory
    source: ModelSource
    pads: bool

    def run(self, requests: list[Request], progress: Callable[[int], None]) -> list[list[Rollout]]:
        groups = [Sequence.group(request, index) for index, request in enumerate(requests)]
        sequences = [sequence for group in groups for sequence in group]
        while waiting := [sequence for sequence in sequences if sequence.remaining]:
            batch = [each for each in waiting if self._may_share_a_batch(each, waiting[0])][: self.max_rollouts]
            longest = max(sequence.length for sequence in batch)
            # A round doubles the length, so that computing the earlier tokens again costs little in all.
            steps = min(max(longest, _FIRST_ROUND), max(sequence.remaining for sequence in batch))
            # It ends at the context window, as finished rows grow with the others, and at LongRoPE's switch, which
            # makes the cached keys wrong.
            edges = (self.source.context_window, (self.source.rope_switch or 0) + 1)
            end = min([longest + steps, *(edge for edge in edges if edge > longest)])
            batch = batch[: max(1, self.max_tokens // end)]
            self._generate(batch, end - longest, lambda: progress(sum(not each.remaining for each in sequences)))
        return [[sequence.rollout() for sequence in group] for group in groups]

    def _may_share_a_batch(self, one: Sequence, other: Sequence) -> bool:
        switch = self.source.rope_switch or 0  # a whole batch gets the rotary frequencies of its longest row
        return (one.length > switch) == (other.length > switch) if self.pads else one.length == other.length

    def _generate(self, batch: list[Sequence], steps: int, tick: Callable[[], None]) -> None:
        """We draw each token, so seeds mean what they do in the engine."""
        sampling = self.sampling
        device = self.model.device
        longest = max(sequence.length for sequence in batch)

        def force_our_draw(_: Tensor, logits: Tensor) -> Tensor:
            uniforms = torch.tensor([sequence.rng.random() for sequence in batch], dtype=torch.float64, device=device)
            tokens, logprobs = draw(logits, uniforms, sampling.temperature, sampling.top_p)
            for sequence, token, logprob in zip(batch, tokens.tolist(), logprobs.tolist(), strict=True):
                sequence.extend([token], [logprob], sampling)
            tick()
            return logits.fill_(-torch.inf).scatter_(1, tokens[:, None], 0.0)

        ids = torch.tensor([[-1] * (longest - each.length) + each.all_tokens() for each in batch], device=device)
        self.model.generate(
            input_ids=ids.clamp(min=0),
            attention_mask=(ids >= 0).long(),
            generation_config=GenerationConfig(max_new_tokens=steps),
            logits_processor=[force_our_draw],
            stopping_criteria=[lambda *_, **__: torch.tensor([not each.remaining for each in batch], device=device)],
        )
