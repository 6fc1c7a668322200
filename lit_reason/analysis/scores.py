"""An evaluation as one number for each problem: the form that every statistic starts from."""

import json
import math
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np

from lit_reason.analysis.intervals import Bootstrap
from lit_reason.data.clusters import clustered
from lit_reason.grading.choices import options_of
from lit_reason.records import EvalSample, Problem, copy_key
from lit_reason.storage.evaluation import Evaluation, ProblemFacts

_PER_LABEL = 5  # golds are labels if there are this many problems for each, on average


@dataclass(frozen=True)
class Scores:
    """Arrays of shape [problems]. Measurements are means over the problem's samples."""

    evaluation: Evaluation  # that they are part of
    rows: np.ndarray  # [problems, samples] of EvalSample
    facts: np.ndarray  # of ProblemFacts
    set_name: np.ndarray
    prompt: np.ndarray  # numbered across sets
    copy: np.ndarray  # equal for the copies of one problem, across sets too
    cluster: np.ndarray  # equal for related problems, and so for copies
    position: np.ndarray
    difficulty: np.ndarray  # nan where unknown
    chance: np.ndarray  # the accuracy that guessing gives
    scored: np.ndarray  # the share of its samples that were scored
    accuracy: np.ndarray  # over those samples; nan if there is none
    tokens: np.ndarray

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, chosen: np.ndarray) -> "Scores":
        return Scores(**{name: each if name == "evaluation" else each[chosen] for name, each in vars(self).items()})

    def with_rows(self, rows: np.ndarray) -> "Scores":
        """The same problems, measured on some of their samples."""
        return replace(self, rows=rows, **_measured(rows))

    @property
    def samples(self) -> int:
        return self.rows.shape[1]

    @property
    def unscored(self) -> int:
        return round((1 - self.scored).sum() * self.samples)

    def mean(self, column: str) -> np.ndarray:
        """Each problem's mean of a column of the rows."""
        return by_problem(self.rows, lambda row: getattr(row, column))

    def pass_at(self, k: int) -> np.ndarray:
        grades = ([row.correct for row in samples if row.scored] for samples in self.rows)
        return np.array([pass_at_k(len(correct), sum(correct), k) for correct in grades])

    def blocks(self) -> np.ndarray:
        """Problems that share a prompt are not independent, and nor are related ones."""
        return linked(self.prompt, self.cluster)

    def bootstrap(self) -> Bootstrap:
        return Bootstrap(self.blocks(), self.set_name)

    def by_set(self) -> dict[str, "Scores"]:
        return {name: self[self.set_name == name] for name in dict.fromkeys(self.set_name)}


def score(evaluation: Evaluation) -> Scores:
    samples = evaluation.settings.samples
    rows = np.array([row for rows in evaluation.sets.values() for row in rows], dtype=object).reshape(-1, samples)
    firsts = [(name, row) for name, rows in evaluation.sets.items() for row in rows[::samples]]
    prompts = {key: number for number, key in enumerate(sorted({(name, row.prompt) for name, row in firsts}))}
    stored = evaluation.checks.problems or _facts_of_rows(evaluation)
    facts = [each for name in evaluation.sets for each in stored[name]]
    copy = _numbered([copy_key(row.question, row.context) for _, row in firsts])
    return Scores(
        evaluation=evaluation,
        rows=rows,
        facts=np.array(facts, dtype=object),
        set_name=np.array([name for name, _ in firsts], dtype=object),
        prompt=np.array([prompts[name, row.prompt] for name, row in firsts]),
        copy=copy,
        cluster=linked(copy, _numbered([each.cluster or index for index, each in enumerate(facts)])),
        position=np.array([row.position for _, row in firsts]),
        difficulty=np.array([row.difficulty for _, row in firsts], dtype=float),
        chance=np.concatenate([_chance(rows[::samples]) for rows in evaluation.sets.values()]),
        **_measured(rows),
    )


def _measured(rows: np.ndarray) -> dict[str, Any]:
    return {
        "scored": by_problem(rows, lambda row: row.scored),
        "accuracy": by_problem(rows, lambda row: row.correct, scored=True),
        "tokens": by_problem(rows, lambda row: row.tokens),
    }


def _numbered(keys: Sequence[Hashable]) -> np.ndarray:
    numbers: dict[Hashable, int] = {}
    return np.array([numbers.setdefault(key, len(numbers)) for key in keys])


def _facts_of_rows(evaluation: Evaluation) -> dict[str, list[ProblemFacts]]:
    """An older evaluation stored no clusters, but its rows show which problems are related."""
    samples = evaluation.settings.samples
    sets = clustered({name: list(map(_problem_of, rows[::samples])) for name, rows in evaluation.sets.items()})
    return {name: [ProblemFacts(problem.cluster) for problem in problems] for name, problems in sets.items()}


def _problem_of(row: EvalSample) -> Problem:
    if not row.context:
        return Problem(row.question, row.gold)
    turns = [{"role": "system", "content": row.context}]
    with suppress(ValueError, TypeError):
        turns = [each if "role" in each else {"role": "tools", "content": each} for each in json.loads(row.context)]
    return Problem(row.question, row.gold, chat=(*turns, {"role": "user", "content": row.question}))


def levels(values: np.ndarray, parts: int = 5, most: int = 10) -> dict[str, np.ndarray]:
    """Which problems are at each level, from the lowest up. More than `most` distinct values are cut into `parts`."""
    known = np.isfinite(values)
    edges = np.unique(values[known])
    if len(edges) > most:
        edges = np.unique(np.quantile(values[known], np.arange(1, parts + 1) / parts, method="lower"))
    found = {}
    for low, high in pairwise([-math.inf, *edges]):
        own = (low < values) & (values <= high)
        lowest = values[own].min()
        # A date such as 20240131 keeps all its digits, or two levels would have one name.
        ends = (f"{end:.0f}" if abs(end) >= 1e5 else f"{end:g}" for end in (lowest, high))
        found[" to ".join(dict.fromkeys(ends))] = own
    return found | ({} if known.all() else {"unknown": ~known})


def _chance(problems: list[EvalSample]) -> list[float]:
    """Picking one of a question's options, or always giving the commonest gold where a set's golds are a few labels."""
    labels = Counter(row.gold.strip().casefold() for row in problems)
    commonest = max(labels.values()) / len(problems) if 2 <= len(labels) <= len(problems) / _PER_LABEL else 0.0
    options = (len(options_of(row.question)) for row in problems)
    return [max(commonest, 1 / count if count else 0.0) for count in options]


def linked(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Given two groupings of the problems, number the smallest groups that split none of either."""
    if len(np.unique(second)) == len(second):  # the usual case, which spares a slow loop
        return first
    parent = {group: group for group in first.tolist()}

    def root(group: int) -> int:
        while parent[group] != group:
            parent[group] = parent[parent[group]]
            group = parent[group]
        return group

    met: dict[int, int] = {}  # for each second group, a first group that it overlaps
    for one, other in zip(first.tolist(), second.tolist(), strict=True):
        parent[root(one)] = root(met.setdefault(other, one))
    return np.array([root(group) for group in first.tolist()])


def by_problem(rows: np.ndarray, measure: Callable[[EvalSample], float], scored: bool = False) -> np.ndarray:
    """Each problem's mean over all its samples, or over the scored ones."""
    values = [measure(row) if row.scored or not scored else math.nan for row in rows.flat]
    return known_mean(np.array(values, dtype=float).reshape(rows.shape))


def known_mean(values: np.ndarray) -> np.ndarray:
    """The mean along the last axis of all that is not nan. Unlike `np.nanmean`, it does not warn if that is nothing."""
    with np.errstate(invalid="ignore"):
        return np.nansum(values, axis=-1) / (~np.isnan(values)).sum(axis=-1)


def pass_at_k(samples: int, correct: int, k: int) -> float:
    """The unbiased chance that k of the samples, drawn without replacement, include a correct one; nan with fewer."""
    return 1 - math.comb(samples - correct, k) / math.comb(samples, k) if k <= samples else math.nan
