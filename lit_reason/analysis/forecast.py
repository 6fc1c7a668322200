"""What training might save and cost, estimated from the rollouts that `baselines` sampled."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from lit_reason.analysis.scores import Scores
from lit_reason.analysis.wording import counted, duration

_STEP_OVER_SAMPLING = 2.0  # learning is taken to last as long as sampling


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
    hour: float  # of the machine that trains
    million_tokens: float  # sampled in production


@dataclass(frozen=True)
class Forecast:
    """Tokens are for one problem, but for `training_tokens`."""

    right: float  # the mean right reply
    shortest_right: float  # each problem's shortest
    earliest_cut: float  # or its earliest forced answer that stays right, if that is shorter
    tokens_per_problem: float  # after training
    training_tokens: float
    training_hours: float


def forecast(base: Scores, forced: Sequence[Scores], plan: Plan, seconds: float) -> Forecast | None:
    """`forced` are cuts of the rollouts of `base`, the lowest limit first, and `seconds` is what those took to sample.

    Every reply is taken to shrink as far as the right ones could. None if no reply is right.
    """
    tokens, right = _grid(base, "tokens"), _grid(base, "correct") > 0
    if not (solved := right.any(1)).any():
        return None
    earliest, still_right = tokens, right
    for cut in reversed(forced):
        still_right = still_right & (_grid(cut, "correct") > 0)
        earliest = np.where(still_right, np.minimum(earliest, _grid(cut, "tokens")), earliest)
    of_right = np.where(right, tokens, np.nan)[solved]
    mean, shortest = np.nanmean(of_right, 1).mean(), np.nanmin(of_right, 1).mean()
    cut_short = np.nanmin(np.where(right, earliest, np.nan)[solved], 1).mean()
    lengths = tokens * plan.problems_per_prompt
    budget = plan.budget or np.median(lengths)
    first, last = (np.minimum(lengths * share, budget).mean() for share in (1, cut_short / mean))
    training = plan.steps * plan.rollouts * (first + last) / 2
    hours = _STEP_OVER_SAMPLING * training / tokens.sum() * seconds / 3600
    return Forecast(*map(float, (mean, shortest, cut_short, tokens.mean() * cut_short / mean, training, hours)))


def forecast_lines(found: Forecast, plan: Plan, rival: tuple[str, float], prices: Prices | None) -> Iterator[str]:
    """`rival` is the name and the tokens a problem of what would be served without training."""
    shortest = f", and a problem's shortest takes {found.shortest_right:,.1f}" * (found.shortest_right < found.right)
    cut = f" If it is forced to answer as early as it stays right, it takes {found.earliest_cut:,.1f}."
    yield f"A right reply takes {found.right:,.1f} tokens{shortest}." + cut * (
        found.earliest_cut < found.shortest_right
    )
    yield (
        f"So training might reach about {found.tokens_per_problem:,.0f} tokens a problem, or far fewer if the model "
        "learns a new style. It may change accuracy too."
    )
    yield (
        f"{counted(plan.steps, 'step')} of {plan.rollouts:,} rollouts would sample about "
        f"{_rounded(found.training_tokens):,} tokens, and take about {duration(3600 * found.training_hours)} at this "
        "sampler's speed."
    )
    if (saved := rival[1] - found.tokens_per_problem) <= 0:
        yield f"At that length it would never pay back against {rival[0]}, which spends {rival[1]:,.1f} tokens."
    elif prices:
        cost = found.training_hours * prices.hour
        requests = _rounded(cost / (saved * prices.million_tokens / 1e6))
        payback = f"against {rival[0]} it pays back in about {requests:,} requests"
        yield f"At your prices it costs {cost:,.2f}, and {payback}."
    else:
        yield (
            f"Against {rival[0]} it saves as many tokens as it sampled after about "
            f"{_rounded(found.training_tokens / saved):,} requests. Add --baselines.hour_price and "
            "--baselines.output_price for the payback in money."
        )


def _grid(scores: Scores, column: str) -> np.ndarray:
    """[problems, samples]."""
    return np.array([[getattr(row, column) for row in rows] for rows in scores.rows], dtype=float)


def _rounded(number: float) -> int:
    """To two digits: an estimate has no more."""
    return math.ceil(float(f"{number:.2g}"))
