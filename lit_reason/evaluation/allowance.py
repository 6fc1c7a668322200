"""An evaluation that may sample only so many tokens. Its first prompts show whether the rest will fit."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from lit_reason.records import EvalPrompt

Tokens = Mapping[tuple[str, int], float]  # by set and problem, over all of its samples
_TRIAL = 0.1  # of the problems
_SURPRISE = 2.0  # prompts go to the sampler together only if there is room for this many times what they should take


@dataclass(frozen=True)
class Allowance:
    """`expected` is a first guess at what each problem samples, and `reused` is what it holds but does not sample."""

    tokens: float
    expected: Tokens
    reused: Tokens

    def spent(self, saved: Tokens) -> float:
        return sum(max(tokens - self.reused.get(key, 0), 0) for key, tokens in saved.items())

    def next_part(self, pending: Sequence[EvalPrompt], saved: Tokens) -> Sequence[EvalPrompt]:
        """The prompts to sample now. There are none if the whole evaluation would not fit."""
        spent, guessed = self.spent(saved), sum(self.expected[key] for key in saved)
        left, rate = self.tokens - spent, spent / guessed if guessed else 1
        rest = rate * sum(tokens for key, tokens in self.expected.items() if key not in saved)
        if _SURPRISE * rest <= left:
            return pending
        costs = rate * np.cumsum([sum(self.expected[p.set_name, n] for n in p.problem_indices) for p in pending])
        trial = min(math.ceil(_TRIAL * len(self.expected) / len(pending[0].problem_indices)), len(pending))
        if not guessed:
            return pending[:trial] if costs[trial - 1] <= left else []
        return pending[: max(trial, int((_SURPRISE * costs <= left).sum()))] if rest <= left else []
