"""95% bootstrap intervals. Problems that shared a prompt succeed and fail together, so whole prompts are resampled.

The plain percentile bootstrap is too narrow on small sets and has no width on an all-correct one. So shares use a
Bayesian bootstrap with a prior, and token counts, which are skewed, use a studentised bootstrap of their logarithm.
"""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, wraps
from statistics import NormalDist

import numpy as np

RESAMPLES = 4000
TAIL = 0.025
NORMAL_QUANTILE = 1.96
WORST_CASE_TAIL = 0.04  # leaves room under 5% for the noise of resampling
MIN_PROMPTS = 5  # fewer say nothing about the spread of a token count
_POWER = (NORMAL_QUANTILE + 0.84) ** 2  # a limit is cleared four times in five if distance ** 2 > this * variance
_UNSEEN = -math.log(WORST_CASE_TAIL)  # n prompts without a loss rule out a rate of this / n
MAX_BLOCKS = 1000  # more prompts are merged at random, which keeps the variance and bounds the work


@dataclass(frozen=True)
class Estimate:
    value: float
    low: float
    high: float


def prompts_needed(variance: float, room: float, rare_losses: bool = True) -> float:
    """How many it takes, four times in five, to clear a limit that is `room` away. `variance` is one prompt's."""
    return _POWER * variance / room**2 + (_UNSEEN / room if rare_losses else 0)


def room_needed(variance: float, prompts: int) -> float:
    """The inverse of `prompts_needed`."""
    return (_UNSEEN + math.sqrt(_UNSEEN**2 + 4 * prompts * _POWER * variance)) / (2 * prompts)


def p_value_of_loss(changes: np.ndarray, blocks: np.ndarray, margin: float) -> float:
    """One-sided, against a mean change of at least -margin. Resampling could not reach such far tails."""
    deviate = deviate_of_loss(changes, blocks, margin)
    return math.erfc(deviate / math.sqrt(2)) / 2 if deviate > 0 and len(np.unique(blocks)) >= MIN_PROMPTS else 1.0


def deviate_of_loss(changes: np.ndarray, blocks: np.ndarray, margin: float) -> float:
    """By how many standard errors the mean change lies below -margin, on the normal scale.

    It is a t test on whole blocks, with the prior of `Bootstrap.share_change`.
    """
    block = np.unique(blocks, return_inverse=True)[1]
    totals, sizes = np.bincount(block, changes), np.bincount(block)
    usual_size = (sizes**2).sum() / len(changes)  # a few large blocks are worth fewer than their number
    freedom = len(changes) / usual_size
    mean = totals.sum() / (len(changes) + usual_size)
    reach = np.abs(totals / sizes).max() or 1.0
    squares = ((totals - mean * sizes) ** 2).sum() + usual_size**2 * (reach**2 + mean**2)
    t_squared = ((mean + margin) * (len(changes) + usual_size)) ** 2 / (squares * (freedom + 1) / freedom)
    # Wallace's (1959) normal deviate for Student's t, which spares importing SciPy.
    deviate = (8 * freedom + 1) / (8 * freedom + 3) * math.sqrt(freedom * math.log1p(t_squared / freedom))
    return math.copysign(deviate, -margin - mean)


def _without_nan(interval: Callable[..., Estimate]) -> Callable[..., Estimate]:
    """Leave out the problems that have a nan, such as the accuracy of one that was not scored."""

    @wraps(interval)
    def of_the_known(self: "Bootstrap", *values: np.ndarray) -> Estimate:
        known = ~np.isnan(values).any(axis=0)
        if not known.any():
            return Estimate(math.nan, math.nan, math.nan)
        rest = self if known.all() else Bootstrap(self._prompt[known], self._set[self._prompt][known])
        return interval(rest.stricter(self._errors), *(each[known] for each in values))

    return of_the_known


class Bootstrap:
    """Intervals for values of shape [problems], given each problem's prompt and set. Always the same draws."""

    def __init__(self, prompt: np.ndarray, set_name: np.ndarray) -> None:
        _, first, self._prompt = np.unique(prompt, return_index=True, return_inverse=True)
        self.prompts = len(first)
        self._sizes = np.bincount(self._prompt).astype(float)
        self._set = np.unique(set_name[first].astype(str), return_inverse=True)[1]
        self._errors = 1.0

    def stricter(self, errors: float) -> "Bootstrap":
        """Its intervals and bounds miss the truth only this share as often."""
        other = copy.copy(self)
        other._errors = errors
        return other

    @property
    def _tails(self) -> tuple[float, float]:
        return TAIL * self._errors, 1 - TAIL * self._errors

    @_without_nan
    def share(self, values: np.ndarray) -> Estimate:
        """The mean of values in [0, 1]; for plain counts, Jeffreys' interval.

        The prior is half a prompt on each side, as far out as the furthest prompt and at least half the range.
        """
        mean = float(values.mean())
        reach = max(self._reach(values - mean), 0.5)
        return self._bounded_mean(values, prior=(max(mean - reach, 0.0), min(mean + reach, 1.0)), limits=(0.0, 1.0))

    @_without_nan
    def share_change(self, changes: np.ndarray) -> Estimate:
        """The mean of paired changes in [-1, 1]. The prior is half a prompt each way, as far as any prompt moved."""
        reach = self._reach(changes)
        return self._bounded_mean(changes, prior=(-reach, reach), limits=(-1.0, 1.0))

    def worst_share_change(self, changes: np.ndarray) -> float:
        """A lower bound that allows for a rare, total loss that the set happened to miss.

        It adds one prompt that went from all right to all wrong. For plain counts this is Clopper and Pearson's bound.
        """
        means = self._weighted_means(self._totals(changes), prior=(-1.0,), prior_weight=1.0)
        return float(np.quantile(means, WORST_CASE_TAIL * self._errors))

    @_without_nan
    def ratio(self, top: np.ndarray, bottom: np.ndarray | None = None) -> Estimate:
        """`top.sum() / bottom.sum()` for values that are not negative; without `bottom`, the mean of `top`."""
        tops, bottoms = self._totals(top), self._sizes if bottom is None else self._totals(bottom)
        if not bottoms.any():
            return Estimate(math.inf if tops.any() else math.nan, 0.0, math.inf)
        value = float(tops.sum() / bottoms.sum())
        if self.prompts < MIN_PROMPTS or not value:
            return Estimate(value, 0.0, math.inf)
        tops, bottoms = tops / tops.sum(), bottoms / bottoms.sum()
        tops, bottoms = self._blocks(bottoms + self._within_sets(tops - bottoms)), self._blocks(bottoms)
        error = float(np.linalg.norm(tops - bottoms))
        if error < 1e-12:
            return Estimate(value, value, value)
        low, high = np.quantile(_studentised_log_ratios(tops, bottoms, error), self._tails, method="nearest")
        # Two or three prompts that differ look like a skew, and would pull one end in: keep the normal interval too.
        normal = NormalDist().inv_cdf(self._tails[1])
        low, high = min(low, -normal), max(high, normal)
        with np.errstate(over="ignore"):
            return Estimate(value, float(value * np.exp(-high * error)), float(value * np.exp(-low * error)))

    def variance(self, top: np.ndarray, bottom: np.ndarray | None = None) -> float:
        """The variance of `top.sum() / bottom.sum()`, to first order."""
        tops, bottoms = self._totals(top), self._sizes if bottom is None else self._totals(bottom)
        residuals = self._within_sets(tops - bottoms * tops.sum() / bottoms.sum())
        return float((residuals**2).sum() / bottoms.sum() ** 2 * self.prompts / max(self.prompts - 1, 1))

    def _bounded_mean(self, values: np.ndarray, prior: tuple[float, float], limits: tuple[float, float]) -> Estimate:
        value = float(values.mean())
        totals = value * self._sizes + self._within_sets(self._totals(values) - value * self._sizes)
        low, high = np.clip(np.quantile(self._weighted_means(totals, prior, prior_weight=0.5), self._tails), *limits)
        return Estimate(value, min(float(low), value), max(float(high), value))

    def _weighted_means(self, totals: np.ndarray, prior: tuple[float, ...], prior_weight: float) -> np.ndarray:
        """Means under Dirichlet weights on the prompts and on made-up prompts with the values in `prior`."""
        prompts = np.column_stack([self._blocks(totals), self._blocks(self._sizes)])
        made_up = self._sizes.mean() * np.array([[value, 1] for value in prior])
        weights = np.random.default_rng(1).standard_gamma(prior_weight, (RESAMPLES, len(prior)))
        sums = _dirichlet_weights(len(prompts)) @ prompts + weights @ made_up
        return sums[:, 0] / sums[:, 1]

    def _reach(self, deviations: np.ndarray) -> float:
        """The largest of any prompt's. Where there is none, nothing says that one would be small."""
        return float(np.abs(self._totals(deviations) / self._sizes).max()) or 1.0

    def _totals(self, values: np.ndarray) -> np.ndarray:
        return np.bincount(self._prompt, values)

    def _within_sets(self, residuals: np.ndarray) -> np.ndarray:
        """The sets' sizes are chosen, not drawn, so differences between sets are no source of error."""
        counts = np.bincount(self._set)
        if len(counts) == 1 or counts.min() < MIN_PROMPTS:
            return residuals
        centred = residuals - (np.bincount(self._set, residuals) / counts)[self._set]
        return centred * np.sqrt(counts / (counts - 1) * (self.prompts - 1) / self.prompts)[self._set]

    def _blocks(self, totals: np.ndarray) -> np.ndarray:
        if self.prompts <= MAX_BLOCKS:
            return totals
        return np.bincount(np.random.default_rng(0).permutation(self.prompts) % MAX_BLOCKS, totals)


@lru_cache(maxsize=1)
def _dirichlet_weights(prompts: int) -> np.ndarray:
    """[RESAMPLES, prompts], not normalised."""
    return np.random.default_rng(0).standard_exponential((RESAMPLES, prompts))


@lru_cache(maxsize=1)
def _times_drawn(prompts: int) -> np.ndarray:
    """[RESAMPLES, prompts]: how often each resample holds each prompt."""
    drawn = np.random.default_rng(0).integers(prompts, size=(RESAMPLES, prompts))
    drawn += prompts * np.arange(RESAMPLES)[:, None]
    return np.bincount(drawn.ravel(), minlength=drawn.size).reshape(drawn.shape).astype(float)


def _studentised_log_ratios(tops: np.ndarray, bottoms: np.ndarray, error: float) -> np.ndarray:
    """log(ratio) / its standard error in each resample, for columns that each sum to 1."""
    sums = _times_drawn(len(tops)) @ np.column_stack([tops, bottoms, tops**2, tops * bottoms, bottoms**2])
    top, bottom, top2, both, bottom2 = sums.T
    with np.errstate(divide="ignore", invalid="ignore"):
        variance = top2 / top**2 - 2 * both / (top * bottom) + bottom2 / bottom**2
        # Where most prompts are alike, as at a limit, a resample can have no spread at all.
        studentised = np.log(top / bottom) / np.sqrt(np.maximum(variance, (error / 4) ** 2))
    return np.where(np.isnan(studentised), np.where(top > bottom, np.inf, -np.inf), studentised)
