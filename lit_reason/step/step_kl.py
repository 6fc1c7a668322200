"""How far a step has moved the policy: the KL of a rollout from the step's starting weights to the new ones."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from lit_reason.model.policy import Policy
from lit_reason.ranks import Ranks
from lit_reason.rl.micro_batches import FILLER, TrainingSample, pack

_MEASURED_ONE_IN = 4  # micro-batches are scored again
_MOST_CHANGE = 3.0  # of a token's log-prob, so that one rare token cannot decide the measure
# bf16's rounding alone reads as about 0.002 nats per token, which is more than a step moves a long rollout. So there
# the step is magnified until it reads near this. Much further, and the KL would no longer grow as the step's square.
_READABLE = 0.02
_NEAR = 2.0  # a reading may be this many times above or below it
_MOST_READINGS = 8


class StepKL:
    """Make it before a step's first update. All ranks call each method together."""

    def __init__(self, policy: Policy, temperature: float, ranks: Ranks) -> None:
        self.policy = policy
        self.temperature = temperature
        self.ranks = ranks
        self._before = policy.copy_of_trained() if policy.dtype == torch.bfloat16 else None
        self._kept: list[tuple[list[TrainingSample], Tensor]] = []

    def keep(self, number: int, samples: list[TrainingSample], logprobs: Tensor) -> None:
        """Offer this rank's micro-batches of the first update. The same ones are kept on any number of ranks."""
        if (number * self.ranks.size + self.ranks.rank) % _MEASURED_ONE_IN == 0:
            self._kept.append((samples, logprobs.detach().cpu()))

    @torch.no_grad()
    def measure(self, expected: float | None) -> float:
        """In nats per rollout. `expected` is a guess, which saves passes."""
        kept = [each for own in self.ranks.gather(self._kept) for each in own]
        lengths = [sample.length for samples, _ in kept for sample in samples if sample.key]
        if self._before is None:
            return self._total(kept) / len(lengths)
        readable = _READABLE * sum(lengths)
        wanted = math.sqrt(readable / (expected * len(lengths))) if expected else 1.0
        for _ in range(_MOST_READINGS):
            scale = max(wanted, 1.0)
            with self._magnified(self._before, scale):
                total = self._total(kept)
            clear = total >= readable / _NEAR and (total <= readable * _NEAR or scale == 1)
            if clear or not math.isfinite(total):
                break
            wanted = scale * math.sqrt(readable / max(total, readable / 100))
        return total / scale**2 / len(lengths)

    def _total(self, kept: list[tuple[list[TrainingSample], Tensor]]) -> float:
        """Few ranks hold the kept micro-batches, so they are dealt again."""
        filler = [([FILLER], torch.zeros(1))] * (-len(kept) % self.ranks.size)
        total = 0.0
        for samples, old in self.ranks.share(kept + filler):
            new, _ = self.policy.scorer(pack(samples, self.policy.device), self.temperature)
            if samples[0].key:
                change = (new - old.to(new)).abs().clamp(max=_MOST_CHANGE)
                total += (change.square() / 2).sum().item()
        return sum(self.ranks.gather(total))

    @contextmanager
    def _magnified(self, before: list[Tensor], scale: float) -> Iterator[None]:
        weights = self.policy.copy_of_trained()
        for weight, start in zip(weights, before, strict=True):
            weight.lerp_(start, 1 - scale)
        with self.policy.trained_set_to(weights):
            yield
