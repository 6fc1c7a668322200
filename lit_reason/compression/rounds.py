"""The rounds in which a test grows, and each one's share of the errors that a verdict may make."""

import math
from collections import defaultdict
from dataclasses import dataclass

from lit_reason.analysis.pairing import Pairs
from lit_reason.compression.sizes import Size, problems_needed

# Each round's share of the whole test's replies, and of a false "shown". No round has fewer replies than the margin
# needs, so that is the first. Many slices can seldom be cleared with less than half of the test.
_ROUNDS = {0: 0.1, 0.4: 0.1, 0.5: 0.1, 0.65: 0.1, 1: 0.6}
_EARLY_WORSE = 0.1  # each earlier round's share of a false "worse": a loss that is worth stopping for is large
# With less, a round could say nothing of the slices. Difficulty is sorted by one sample and measured by another.
_FEWEST_PROBLEMS = 400
_FEWEST_SAMPLES = 2
_FEWEST_REPLIES = 800
_MOST_OF_THE_WHOLE = 0.75  # a larger round would save too little to be worth its share


@dataclass(frozen=True)
class Round:
    """It holds all the replies of the rounds before it."""

    problems: int
    samples: int
    shown: float  # as in `Look`
    worse: float


def disagreement(pairs: Pairs) -> float:
    """The share of paired replies of which only one is right. Laplace's rule keeps a small set from saying none."""
    replies = zip(pairs.base.rows.flat, pairs.tuned.rows.flat, strict=True)
    return (sum(base.correct != tuned.correct for base, tuned in replies) + 1) / (pairs.base.rows.size + 2)


def plan_rounds(fewest: Size, most: Size, margin: float, disagreeing: float) -> list[Round]:
    """The shares add up to 1, so the errors of all rounds add up to no more than those of one test."""
    problems = min(max(fewest.problems, _FEWEST_PROBLEMS), most.problems)
    fewest = Size(problems, min(max(fewest.samples, _FEWEST_SAMPLES), most.samples))
    needed = max(_replies_needed(fewest, most, margin, disagreeing), _FEWEST_REPLIES)
    shares = defaultdict[Size, float](float)
    for part, share in _ROUNDS.items():
        size = _grown(fewest, most, min(max(part * most.replies, needed), most.replies))
        shares[size if size.replies <= _MOST_OF_THE_WHOLE * most.replies else most] += share
    last_worse = 1 - _EARLY_WORSE * (len(shares) - 1)
    return [
        Round(size.problems, size.samples, round(share, 9), last_worse if size == most else _EARLY_WORSE)
        for size, share in shares.items()
    ]


def _replies_needed(fewest: Size, most: Size, margin: float, disagreeing: float) -> int:
    for samples in range(fewest.samples, most.samples + 1):
        if (problems := problems_needed(margin, samples, disagreeing)) <= most.problems:
            return samples * (problems if samples == fewest.samples else most.problems)
    return most.replies


def _grown(fewest: Size, most: Size, replies: float) -> Size:
    """Problems come first, as a new problem tells more than another sample."""
    problems = min(max(math.ceil(replies / fewest.samples), fewest.problems), most.problems)
    return Size(problems, min(max(math.ceil(replies / problems), fewest.samples), most.samples))
