"""What training would cost, and when it would pay back. How much it will save cannot be told beforehand."""

import math
from dataclasses import dataclass

import numpy as np

from lit_reason.analysis.scores import Scores
from lit_reason.analysis.wording import counted, duration
from lit_reason.errors import require

_STEP_OVER_SAMPLING = 2.0  # learning is taken to last as long as sampling
_EXAMPLE_HOUR = 3.0
_EXAMPLE_OUTPUT = 2.0
_INPUT_OVER_OUTPUT = 0.25
_EXAMPLE_REQUESTS = 1e6


@dataclass(frozen=True)
class Plan:
    """The run that `fit` would make with the same flags."""

    steps: int
    rollouts: int  # of one step
    problems_per_prompt: int
    budget: int | None  # None is the median length
    command: str


@dataclass(frozen=True)
class Prices:
    """The user's, in any one currency. None is a figure that they have not given."""

    hour: float | None = None  # of the machine that trains
    output: float | None = None  # of a million sampled tokens in production
    input: float | None = None  # of a million prompt tokens
    monthly_requests: float | None = None

    def __post_init__(self) -> None:
        require(self.input is None or 0 <= self.input < math.inf, "the price of prompt tokens must be 0 or more")
        require(
            all(each is None or 0 < each < math.inf for each in (self.hour, self.output, self.monthly_requests)),
            "the prices and the monthly requests must be numbers above 0",
        )

    def or_examples(self) -> tuple[float, float, float, float]:
        """The fields in order, with examples for the missing ones. Whoever shows a result must say which they are."""
        output = self.output or _EXAMPLE_OUTPUT
        prompt = output * _INPUT_OVER_OUTPUT if self.input is None else self.input
        return self.hour or _EXAMPLE_HOUR, output, prompt, self.monthly_requests or _EXAMPLE_REQUESTS


@dataclass(frozen=True)
class Cost:
    """Of all the steps, if replies stay as long as they start."""

    plan: Plan
    tokens: float
    seconds: float

    def __str__(self) -> str:
        return (
            f"{counted(self.plan.steps, 'step')} of {self.plan.rollouts:,} rollouts would sample up to about "
            f"{_rounded(self.tokens):,} tokens, and take up to about {duration(self.seconds)} at this sampler's speed."
        )

    def payback(self, served: float, prices: Prices | None) -> str:
        """`served` is the tokens per problem of what would be served without training."""
        saved = max(served / 2, 1e-9)
        if not (prices and prices.hour and prices.output):
            return (
                f"If it halves the {served:,.1f} tokens per problem, it saves as many as it sampled after about "
                f"{_rounded(self.tokens / saved):,} requests. Add --baselines.hour_price and --baselines.output_price "
                "for the payback in money."
            )
        money = self.seconds / 3600 * prices.hour
        requests = _rounded(money / (saved * prices.output / 1e6))
        return (
            f"At your prices that costs {money:,.2f}. If it halves the {served:,.1f} tokens per problem, it pays back "
            f"in about {requests:,} requests."
        )


def training_cost(base: Scores, plan: Plan, seconds: float) -> Cost:
    """`seconds` is what the rollouts of `base` took to sample."""
    tokens = np.array([row.tokens for rows in base.rows for row in rows])
    lengths = tokens * plan.problems_per_prompt
    sampled = plan.steps * plan.rollouts * float(np.minimum(lengths, plan.budget or np.median(lengths)).mean())
    return Cost(plan, sampled, _STEP_OVER_SAMPLING * sampled / max(float(tokens.sum()), 1) * seconds)


def _rounded(number: float) -> int:
    """To two digits: an estimate has no more."""
    return math.ceil(float(f"{number:.2g}"))
