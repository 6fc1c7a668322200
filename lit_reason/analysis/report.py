"""One self-contained HTML page for one or more runs, and its plots as PNG files."""

import base64
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2

from lit_reason.analysis import comparison, plots, scaling, wording
from lit_reason.analysis.examples import before_and_after, on_their_own
from lit_reason.analysis.frontier import Point, points_table, shared_points
from lit_reason.analysis.metrics import summarise, summary_tables
from lit_reason.analysis.names import START, plainly
from lit_reason.analysis.pairing import Unpaired
from lit_reason.analysis.ranking import against_free, rank
from lit_reason.analysis.runs import Run
from lit_reason.analysis.scores import score
from lit_reason.analysis.traces import length_bins, reflection
from lit_reason.errors import require
from lit_reason.storage.evaluation import Evaluation
from lit_reason.storage.files import replace_file
from lit_reason.storage.ownership import PNG_MARK, require_own
from lit_reason.terminal import printable

PAGE = "report.html"
_TEMPLATES = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).parent),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    finalize=lambda value: printable(value) if type(value) is str else value,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.globals.update(comparison=comparison, plots=plots, scaling=scaling, wording=wording)
_TEMPLATES.globals.update(worse_listed=50, slices_listed=20)
Contrasts = dict[tuple[str, str], comparison.Comparison]  # by the labels of base and tuned


def write_report(runs: list[Run], output: Path, margin: float, columns: Sequence[str] = ()) -> Path:
    """Write the page and its plots into `output`, and return the page's path."""
    evaluations = {label: evaluation for run in runs for label, evaluation in run.evaluations.items()}
    summaries = {label: summarise(evaluation) for label, evaluation in evaluations.items()}
    scores = {label: score(evaluation) for label, evaluation in evaluations.items()}
    bins = {label: found for label, each in scores.items() if (found := length_bins(each.rows.tolist()))}
    reflections = {label: reflection(list(each.rows.flat)) for label, each in scores.items()}
    offered = [run for run in runs if run.baselines]
    require(len(offered) <= 1, "two folders of `baselines` were given: give the one of the starting model")
    free = offered[0].baselines if offered else {}
    contrasts, notes = _contrasts(runs, evaluations, free, margin, columns)
    points, choice = _frontier(runs, free, margin, columns)
    points = points and plainly(points)
    measure = wording.measure_of(", ".join(each.settings.task for each in (*evaluations.values(), *free.values())))
    shown: dict[tuple[str, ...], Any] = {labels: before_and_after(result) for labels, result in contrasts.items()}
    alone = [label for label in evaluations if not any(label in labels for labels in contrasts)]
    shown |= {(label,): on_their_own(evaluations[label]) for label in alone}

    pictures = {"frontier": plots.frontier_plot(points)} if points else {}
    if evaluations:
        by_set = {label: sets for label, (_, sets) in summaries.items()}
        pictures["accuracy-tokens"] = plots.tradeoff_plot(by_set, runs, measure)
    if trained := [run for run in runs if {"train/reward", "train/accuracy"} & run.metrics.keys()]:
        pictures["training"] = plots.training_plot(trained, measure)
    scaled = {f"task-scaling-{index}": run for index, run in enumerate((run for run in runs if run.curve), 1)}
    pictures |= {name: plots.scaling_plot(run.curve) for name, run in scaled.items()}
    if bins:
        pictures["length-bins"] = plots.length_plot(bins)
    if any(found.replies_with_any for found in reflections.values()):
        pictures["reflection"] = plots.reflection_plot(reflections)

    return write_page(
        "report.html.jinja",
        output,
        pictures,
        title=", ".join(run.name for run in runs),
        measure=measure,
        notes=[note for run in runs for note in run.notes] + notes,
        contrasts=contrasts,
        evaluations=evaluations,
        tables={label: summary_tables(*summary) for label, summary in summaries.items()},
        scaled=scaled,
        frontier=points and points_table(points, points[0]),
        choice=choice,
        advice=[line for run in offered for line in run.advice if line],
        reflections=[[label, *found.cells()] for label, found in reflections.items()],
        examples=shown,
    )


def write_page(template: str, output: Path, pictures: dict[str, bytes], **values: object) -> Path:
    encoded = {name: base64.b64encode(png).decode() for name, png in pictures.items()}
    page = _TEMPLATES.get_template(template).render(pictures=encoded, **values)
    _require_own_files(output, list(pictures))
    for name, png in pictures.items():
        replace_file(output / f"{name}.png", png)
    replace_file(output / PAGE, page)
    return output / PAGE


def _require_own_files(output: Path, pictures: list[str]) -> None:
    """An earlier release's plots bear no mark, but its page holds them."""
    require_own(output / PAGE, b"<title>lit-reason: ")
    earlier = (output / PAGE).read_bytes() if (output / PAGE).is_file() else b""
    for path in (output / f"{name}.png" for name in pictures):
        if not (path.is_file() and base64.b64encode(path.read_bytes()) in earlier):
            require_own(path, PNG_MARK)


def _frontier(
    runs: list[Run], free: dict[str, Evaluation], margin: float, columns: Sequence[str]
) -> tuple[list[Point], comparison.Comparison | None]:
    """The points on the problems that all share, and if one of several runs must be chosen, the verdict on it."""
    ends = [list(run.evaluations.items()) for run in runs if run.evaluations]
    if not (free or len(ends) > 1):
        return [], None
    base = ends[0][0] if not free or _starts_with_base(runs, free) else ("base", free["base"])
    tuned = {label: each for label, each in (own[-1] for own in ends) if each is not base[1]}
    try:
        choice = rank(base, tuned, free, margin, columns).comparison if len(tuned) > 1 else None
        return shared_points(free or dict([base]), tuned), choice
    except Unpaired:  # they share no problem, which the notes on their contrasts say
        return shared_points(free, {}) if free else [], None


def _starts_with_base(runs: list[Run], free: dict[str, Evaluation]) -> bool:
    """As in `compare`, a first run that is the model of the free alternatives is the base, and no trained one."""
    latest = [list(run.evaluations.values())[-1] for run in runs if run.evaluations]
    return len(latest) > 1 and comparison.same_model(latest[0], free["base"])


def _contrasts(
    runs: list[Run],
    evaluations: dict[str, Evaluation],
    free: dict[str, Evaluation],
    margin: float,
    columns: Sequence[str],
) -> tuple[Contrasts, list[str]]:
    """Each later run against the first, then each run's start against its end: what `compare` would say."""
    labels = [list(run.evaluations) for run in runs if run.evaluations]
    wanted = [(labels[0][-1], later[-1]) for later in labels[1:]] + [(own[0], own[1]) for own in labels if len(own) > 1]
    if free:  # their base serves a run that has no start of its own
        evaluations = evaluations | {START: free["base"]}
        wanted += [(START, own[0]) for own in labels if len(own) == 1 and not _starts_with_base(runs, free)]
    contrasts, notes = {}, []
    for base, tuned in wanted:
        try:
            contrasts[base, tuned] = comparison.compare(evaluations[base], evaluations[tuned], margin, columns=columns)
            contrasts[base, tuned] = against_free(contrasts[base, tuned], free)
        except Unpaired:
            other = "the free alternatives" if (base, tuned) in contrasts else base
            notes.append(f"{other} and {tuned} share no problem, so they are not compared.")
    return contrasts, notes
