"""The task-scaling curve, and the cheapest setting on it that keeps its accuracy."""

from __future__ import annotations

import csv
import io
from dataclasses import astuple, dataclass
from pathlib import Path

import numpy as np

from lit_reason.analysis.evaluation import EvalSettings, folders_below, read_evaluation, replace_file
from lit_reason.analysis.intervals import Bootstrap, Estimate
from lit_reason.analysis.pairing import Pairs, pair
from lit_reason.analysis.scores import Scores, score
from lit_reason.analysis.verdict import Outcome, Verdict, check_margin, judge
from lit_reason.analysis.wording import Table, amount, counted, describe_model, percent, points, relative
from lit_reason.errors import require
from lit_reason.terminal import one_line, table


@dataclass(frozen=True)
class ScalePoint:
    """One model at one N and one budget."""

    model: str
    problems_per_prompt: int
    budget: int
    scores: Scores
    accuracy: Estimate
    tokens: Estimate
    truncated: Estimate

    def __str__(self) -> str:
        return f"{self.model} at N = {self.problems_per_prompt} with a budget of {self.budget:,}"


@dataclass(frozen=True)
class Recommendation:
    reference: ScalePoint
    candidate: ScalePoint | None  # the cheapest within the margin on the choosing half
    chosen_on: int
    confirmed_on: int = 0
    verdict: Verdict | None = None

    @property
    def setting(self) -> ScalePoint:
        confirmed = self.verdict and self.verdict.outcome is Outcome.SHOWN
        return self.candidate if self.candidate and confirmed else self.reference


def conclude_scaling(run_folder: Path, margin: float) -> str:
    """Write `scale.csv` and `scale.png` from the evaluations in `scale/`; return the table and the recommendation."""
    from lit_reason.analysis.plots import scaling_plot

    curve = read_curve(run_folder)
    require(curve, f"{run_folder / 'scale'} holds no evaluation: make them with `lit-reason scale`")
    advice = recommendation_lines(recommend(curve, margin), margin)
    replace_file(run_folder / "scale.csv", _as_csv(curve))
    (run_folder / "scale.png").write_bytes(scaling_plot(curve))
    return "\n".join([table(curve_table(curve)), "", *map(one_line, advice)])


def read_curve(run_folder: Path) -> list[ScalePoint]:
    evaluations = [read_evaluation(folder) for folder in folders_below(run_folder / "scale")]
    names, curve = _model_names([evaluation.settings for evaluation in evaluations]), []
    for name, evaluation in zip(names, evaluations, strict=True):
        settings, scores = evaluation.settings, score(evaluation)
        own = Bootstrap(scores.prompt, scores.set_name)
        estimates = own.share(scores.accuracy), own.ratio(scores.tokens), own.share(scores.truncated)
        curve.append(ScalePoint(name, settings.problems_per_prompt, settings.token_limit, scores, *estimates))
    return curve


def recommend(curve: list[ScalePoint], margin: float) -> Recommendation:
    """Choose on one half of the problems and confirm on the other: the best of many settings is flattered by luck."""
    check_margin(margin)
    first_model = [point for point in curve if point.model == curve[0].model]
    reference = min(first_model, key=lambda point: (point.problems_per_prompt, -point.budget))
    choosing = _first_halves(reference.scores)
    passing: list[tuple[float, ScalePoint, Pairs]] = []
    for point in curve:
        pairs = pair(reference.scores, point.scores)
        require(
            len(pairs) == len(reference.scores) == len(point.scores),
            f"{point} was measured on other problems than {reference}: run `lit-reason scale` into a new folder",
        )
        half = pairs[choosing]
        if half.tuned.tokens.sum() < half.base.tokens.sum() and half.accuracy_change.mean() >= -margin - 1e-12:
            passing.append((half.tuned.tokens.sum(), point, pairs))
    if not passing:
        return Recommendation(reference, None, int(choosing.sum()))
    _, candidate, pairs = min(passing, key=lambda found: found[0])
    blocks = pairs.blocks()
    unseen = pairs[~np.isin(blocks, blocks[choosing])]  # a prompt across the divide has had a say in the choice
    verdict = judge(unseen, margin) if len(unseen) else None
    return Recommendation(reference, candidate, int(choosing.sum()), len(unseen), verdict)


def recommendation_lines(found: Recommendation, margin: float) -> list[str]:
    lines = [f"Reference: {found.reference}."]
    within = f"within {100 * margin:g} points of it on the {counted(found.chosen_on, 'problem')} used to choose"
    if found.candidate is None:
        return [*lines, f"No cheaper setting is {within}.", "Recommendation: keep the reference."]
    lines.append(f"The cheapest setting {within}: {found.candidate}.")
    if found.verdict is None:
        lines.append("No whole prompt is left to confirm it on: use more problems.")
    else:
        changes = f"accuracy {points(found.verdict.accuracy_change)}, tokens {relative(found.verdict.token_ratio)}"
        lines += [f"On {counted(found.confirmed_on, 'other problem')}: {changes}.", *found.verdict.reasons]
        if found.verdict.problems_needed:
            lines.append(f"Half go to choosing, so run `scale` on about {2 * found.verdict.problems_needed:,}.")
    if found.setting is found.reference:
        return [*lines, "Recommendation: keep the reference, as the cheaper setting is not confirmed."]
    return [*lines, f"Recommendation: {found.setting}, confirmed."]


def curve_table(curve: list[ScalePoint]) -> Table:
    rows = [["model", "N", "budget", "accuracy", "tokens a problem", "truncated"]]
    for point in curve:
        measured = [percent(point.accuracy), amount(point.tokens), percent(point.truncated)]
        rows.append([point.model, str(point.problems_per_prompt), f"{point.budget:,}", *measured])
    return rows


def _model_names(settings: list[EvalSettings]) -> list[str]:
    """Two runs from one base, stopped at the same step, differ only in their checkpoints."""
    names = [describe_model(each) for each in settings]
    models = set(zip(names, (each.checkpoint for each in settings), strict=True))
    shared = {name for name, _ in models if sum(name == other for other, _ in models) > 1}
    return [
        f"{name} ({each.checkpoint})" if name in shared and each.checkpoint else name
        for name, each in zip(names, settings, strict=True)
    ]


def _first_halves(scores: Scores) -> np.ndarray:
    """Each set's first half, in the shuffled order that every N cuts into prompts, so that few prompts are split."""
    chosen = np.zeros(len(scores), dtype=bool)
    order = np.lexsort((scores.position, scores.prompt))
    for name in set(scores.set_name):
        members = order[scores.set_name[order] == name]
        chosen[members[: (len(members) + 1) // 2]] = True
    return chosen


def _as_csv(curve: list[ScalePoint]) -> str:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    measures = [name + end for name in ("accuracy", "tokens_per_problem", "truncated") for end in ("", "_low", "_high")]
    writer.writerow(["model", "problems_per_prompt", "budget", "problems", *measures])
    for point in curve:
        model = one_line(point.model)
        model = "'" + model if model.startswith(("=", "+", "-", "@")) else model  # a spreadsheet would run it
        values = [
            f"{value:.6g}" for found in (point.accuracy, point.tokens, point.truncated) for value in astuple(found)
        ]
        writer.writerow([model, point.problems_per_prompt, point.budget, len(point.scores), *values])
    return text.getvalue()
