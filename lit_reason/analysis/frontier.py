"""Several evaluations on the problems that they share: accuracy against tokens, and which are worth having."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from lit_reason.analysis.intervals import Estimate
from lit_reason.analysis.pairing import Pairs, pair
from lit_reason.analysis.scores import Scores, score
from lit_reason.analysis.wording import Table, amount, measure_of, percent, points, relative
from lit_reason.storage.evaluation import Evaluation


@dataclass(frozen=True)
class Point:
    """The points of one list hold the same problems in the same order."""

    name: str
    evaluation: Evaluation
    free: bool  # it needs no training
    scores: Scores
    accuracy: Estimate
    tokens: Estimate


def shared_points(free: Mapping[str, Evaluation], trained: Mapping[str, Evaluation]) -> list[Point]:
    named = [*free.items(), *trained.items()]
    shared, *others = every = [score(evaluation) for _, evaluation in named]
    for scores in others:
        shared = pair(shared, scores).base
    found = []
    for number, ((name, evaluation), whole) in enumerate(zip(named, every, strict=True)):
        scores = pair(shared, whole).tuned
        own = scores.bootstrap()
        estimates = own.share(scores.accuracy), own.ratio(scores.tokens)
        found.append(Point(name, evaluation, number < len(free), scores, *estimates))
    return found


def frontier(tokens: Sequence[float], accuracy: Sequence[float]) -> list[int]:
    """From the cheapest up: those that no other beats in both, nor any split of the requests between two others."""
    kept: list[int] = []
    known = [index for index, value in enumerate(accuracy) if not math.isnan(value)]
    for new in sorted(known, key=lambda index: (tokens[index], -accuracy[index])):
        if kept and accuracy[new] <= accuracy[kept[-1]]:
            continue
        while len(kept) > 1:
            first, middle = kept[-2:]
            mixed = np.interp(tokens[middle], [tokens[first], tokens[new]], [accuracy[first], accuracy[new]])
            if accuracy[middle] >= mixed:
                break
            kept.pop()
        kept.append(new)
    return kept


def on_frontier(found: Sequence[Point]) -> list[Point]:
    tokens, accuracy = [each.tokens.value for each in found], [each.accuracy.value for each in found]
    return [found[index] for index in frontier(tokens, accuracy)]


def points_table(found: Sequence[Point], base: Point) -> Table:
    """A star marks the frontier."""
    best = [id(each) for each in on_frontier(found)]
    measure = measure_of(base.evaluation.settings.task)
    counts = {"turns": "turns", "prompt_tokens": "prompt tokens"} if base.scores.mean("turns").any() else {}
    rows = [["* frontier", measure, "tokens per problem", *counts.values(), f"change in {measure}", "change in tokens"]]
    for each in found:
        accuracy, tokens = Pairs(base.scores, each.scores).changes()
        changed = ["", ""] if each is base else [points(accuracy), relative(tokens)]
        name = f"{each.name} *" if id(each) in best else each.name
        means = [f"{each.scores.mean(count).mean():,.1f}" for count in counts]
        rows.append([name, percent(each.accuracy), amount(each.tokens), *means, *changed])
    return rows
