"""The task-scaling curve, and the cheapest setting on it that keeps its accuracy."""

import re
from collections.abc import Iterator
from dataclasses import astuple
from pathlib import Path

import numpy as np

from lit_reason.analysis.choosing import among, choosing_half, safest_first, unseen
from lit_reason.analysis.pairing import Pairs, pair
from lit_reason.analysis.plots import scaling_plot
from lit_reason.analysis.runs import ADVICE_FILE, ScalePoint, read_curve
from lit_reason.analysis.verdict import Outcome, judge
from lit_reason.analysis.wording import Table, amount, counted, margin_words, percent, points, relative
from lit_reason.errors import require
from lit_reason.storage.files import replace_csv, replace_file
from lit_reason.terminal import one_line, table


def conclude_scaling(run_folder: Path, margin: float) -> str:
    """Write `scale.csv`, `scale.png` and the advice from the evaluations in `scale/`; return the table and advice."""
    curve = read_curve(run_folder)
    require(curve, f"{run_folder / 'scale'} holds no evaluation: make them with `lit-reason scale`")
    advice = "\n".join(map(one_line, advise(curve, margin)))
    replace_csv(run_folder / "scale.csv", _csv_rows(curve))
    replace_file(run_folder / ADVICE_FILE, advice + "\n")
    replace_file(run_folder / "scale.png", scaling_plot(curve))
    return f"{table(curve_table(curve))}\n\n{advice}"


def advise(curve: list[ScalePoint], margin: float) -> Iterator[str]:
    """Choose on one half of the problems and confirm on the other: the best of many settings is flattered by luck.

    Candidates are tried in a fixed order and the first failure ends the search, so the chance of confirming a bad one
    is that of a single verdict.
    """
    first_model = [point for point in curve if point.model == curve[0].model]
    reference = min(first_model, key=lambda point: (point.problems_per_prompt, -point.budget))
    half, best = choosing_half(reference.scores), None
    choosing = among(reference.scores, half)
    candidates = _candidates(reference, curve, choosing, margin)
    yield f"Reference: {reference}."
    within = f"cheaper and within {margin_words(margin)} on the {counted(choosing.sum(), 'problem')} used to choose"
    if not candidates:
        yield from (f"No setting is clearly {within}.", "Recommendation: keep the reference.")
        return
    yield f"These settings are {within}. Each is judged on the rest, the safest first, until one fails."
    while candidates:
        point, pairs = candidates[0]
        if not len(rest := unseen(pairs, half)):
            break
        del candidates[0]
        verdict = judge(rest, margin)
        changes = f"accuracy {points(verdict.accuracy_change)}, tokens {relative(verdict.token_ratio)}"
        tried = f"- {point}, on {counted(len(rest), 'problem')}: {changes}."
        if verdict.outcome is not Outcome.SHOWN:
            needed = verdict.problems_needed
            more = [f"Half of the problems go to choosing, so give `scale` about {2 * needed:,}."] if needed else []
            yield " ".join([tried, "Not confirmed.", *verdict.reasons, *more])
            break
        best = point
        yield f"{tried} Confirmed."
    yield from (f"- {point}: not tried." for point, _ in candidates)
    yield f"Recommendation: {best or 'keep the reference, as no cheaper setting is confirmed'}."


def _candidates(
    reference: ScalePoint, curve: list[ScalePoint], choosing: np.ndarray, margin: float
) -> list[tuple[ScalePoint, Pairs]]:
    paired = [pair(reference.scores, point.scores) for point in curve]
    for point, pairs in zip(curve, paired, strict=True):
        require(
            len(pairs) == len(reference.scores) == len(point.scores),
            f"{point} was measured on other problems than {reference}: run `lit-reason scale` into a new folder",
        )
    return [(curve[index], paired[index]) for index in safest_first([pairs[choosing] for pairs in paired], margin)]


def curve_table(curve: list[ScalePoint]) -> Table:
    rows = [["model", "N", "budget", "accuracy", "tokens per problem", "truncated", "unscored"]]
    for point in curve:
        measured = [percent(point.accuracy), amount(point.tokens), percent(point.truncated), str(point.scores.unscored)]
        rows.append([point.model, str(point.problems_per_prompt), f"{point.budget:,}", *measured])
    return rows if any(point.scores.unscored for point in curve) else [row[:-1] for row in rows]


def _csv_rows(curve: list[ScalePoint]) -> Iterator[list[object]]:
    measures = [name + end for name in ("accuracy", "tokens_per_problem", "truncated") for end in ("", "_low", "_high")]
    yield ["model", "problems_per_prompt", "budget", "problems", *measures, "unscored"]
    for point in curve:
        model = re.sub("^(?=[-=+@])", "'", one_line(point.model))  # a spreadsheet would run it
        values = [f"{value:.6g}" for each in (point.accuracy, point.tokens, point.truncated) for value in astuple(each)]
        yield [model, point.problems_per_prompt, point.budget, len(point.scores), *values, point.scores.unscored]
