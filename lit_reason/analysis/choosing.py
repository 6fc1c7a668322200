"""Every choice of a winner. The best of many is flattered by luck, so it is judged on problems that had no say."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from lit_reason.analysis.episodes import DEFAULT_PRICES, why_costlier
from lit_reason.analysis.frontier import Point, frontier
from lit_reason.analysis.intervals import Estimate
from lit_reason.analysis.pairing import Pairs
from lit_reason.analysis.scores import Scores, known_mean
from lit_reason.analysis.verdict import is_guessing
from lit_reason.records import copy_key

_ABOUT_AS_CHEAP = 1.2  # times the trained model's tokens


@dataclass(frozen=True)
class _Saver:
    """A candidate that measures fewer tokens than the base."""

    index: int
    accuracy_change: Estimate
    token_ratio: Estimate


def _savers(candidates: Sequence[Pairs]) -> list[_Saver]:
    """The cheapest first."""
    found = [_Saver(index, *pairs.changes()) for index, pairs in enumerate(candidates)]
    return sorted((each for each in found if each.token_ratio.value < 1), key=lambda each: each.token_ratio.value)


def is_within(change: float, margin: float) -> bool:
    return change >= -margin - 1e-12  # a change of exactly the margin must not depend on rounding


def best_on_half(base: Point, candidates: Sequence[Point], margin: float) -> Point | None:
    """The cheapest that measures within the margin, on the half of the problems that chooses."""
    choosing = among(base.scores, choosing_half(base.scores))
    savers = _savers([Pairs(base.scores, each.scores)[choosing] for each in candidates])
    return next((candidates[each.index] for each in savers if is_within(each.accuracy_change.value, margin)), None)


def safest_first(candidates: Sequence[Pairs], margin: float) -> list[int]:
    """Those that clearly save and measure within the margin, less any that a safer one undercuts."""
    order = []
    cheapest = 1.0
    for each in sorted(_savers(candidates), key=lambda each: -each.accuracy_change.low):
        clearly_saves = each.token_ratio.high < 1 and each.token_ratio.value < cheapest
        if clearly_saves and is_within(each.accuracy_change.value, margin):
            order.append(each.index)
            cheapest = each.token_ratio.value
    return order


def likeliest_rival(base: Point, others: Sequence[Point], trained_tokens: float, margin: float) -> Point | None:
    """The free alternative that is likeliest to do as well as a trained model. None if no alternative could."""
    others = [each for each in others if not has_collapsed(base, each)]
    others = [each for each in others if not why_costlier(Pairs(base.scores, each.scores), DEFAULT_PRICES)]
    savers = _savers([Pairs(base.scores, each.scores) for each in others])
    # A validation set is small, so an alternative is out only if it is clearly beyond the margin.
    possible = [others[each.index] for each in savers if is_within(each.accuracy_change.high, margin)]
    accurate = [others[each.index] for each in savers if is_within(each.accuracy_change.value, margin)]
    cheap = [each for each in accurate or possible if each.tokens.value <= _ABOUT_AS_CHEAP * trained_tokens]
    if accurate and not cheap:
        return accurate[0]
    return max(cheap or possible, key=lambda each: each.accuracy.value, default=None)


def has_collapsed(base: Point, other: Point) -> bool:
    """A wide margin can reach down to zero accuracy, which is no alternative."""
    return is_guessing(other.scores) and not is_guessing(base.scores)


def at_equal_tokens(free: Sequence[Point], choosing: np.ndarray, spent: float) -> list[tuple[Point, float]]:
    """The place on the frontier that spends as much: between two alternatives, each serves a share of the requests."""
    tokens = [float(each.scores.tokens[choosing].mean()) for each in free]
    best = frontier(tokens, [float(known_mean(each.scores.accuracy[choosing])) for each in free])
    if not best:
        return []
    place = round(float(np.interp(spent, [tokens[index] for index in best], range(len(best)))), 2)
    shares = {best[math.floor(place)]: round(1 - place % 1, 2)} | {best[math.ceil(place)]: round(place % 1, 2) or 1.0}
    return [(free[index], share) for index, share in shares.items()]


def choosing_half(scores: Scores) -> set[str]:
    """Each set's first half, in the shuffled order that every N cuts into prompts, so that few prompts are split.

    Related problems go to one half, or the choice would be confirmed on the problems that made it.
    """
    order = np.lexsort((scores.position, scores.prompt))
    firsts = order[np.sort(np.unique(scores.cluster[order], return_index=True)[1])]
    clusters = set()
    for name in set(scores.set_name):
        members = firsts[scores.set_name[firsts] == name]
        clusters |= set(scores.cluster[members[: (len(members) + 1) // 2]])
    return {key for key, cluster in zip(_keys(scores), scores.cluster, strict=True) if cluster in clusters}


def among(scores: Scores, half: Collection[str]) -> np.ndarray:
    return np.array([key in half for key in _keys(scores)], dtype=bool)


def apart(blocks: np.ndarray, choosing: np.ndarray) -> np.ndarray:
    """The problems that had no say in the choice. One that shares a prompt across the divide has had one."""
    return ~np.isin(blocks, blocks[choosing])


def unseen(pairs: Pairs, half: Collection[str]) -> Pairs:
    return pairs[apart(pairs.blocks(), among(pairs.base, half))]


def _keys(scores: Scores) -> list[str]:
    return [copy_key(row.question, row.context) for row in scores.rows[:, 0]]
