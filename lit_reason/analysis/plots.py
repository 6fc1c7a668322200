"""The report's plots, each as the bytes of a PNG file."""

import functools
import io
import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Self

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator, PercentFormatter

from lit_reason.analysis.frontier import Point, on_frontier
from lit_reason.analysis.intervals import Estimate
from lit_reason.analysis.metrics import Summary
from lit_reason.analysis.names import plainly
from lit_reason.analysis.runs import Run, ScalePoint, Series
from lit_reason.analysis.traces import LengthBins, Reflection
from lit_reason.analysis.wording import measure_of
from lit_reason.storage.ownership import PNG_METADATA
from lit_reason.terminal import one_line

_STYLE = {
    "text.parse_math": False,  # a dollar sign in a name is a dollar sign
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.titlesize": 11,
    "axes.formatter.useoffset": False,
    "grid.alpha": 0.3,
    "legend.frameon": False,
}
_CURVES = {  # title: the columns drawn solid and dashed, and whether they are shares
    "Reward": (["train/reward"], False),
    "{measure} (dashed: validation)": (["train/accuracy", "val/accuracy"], True),
    "Tokens per problem (dashed: validation)": (["train/tokens_per_problem", "val/tokens_per_problem"], False),
    "Entropy": (["train/entropy"], False),
    "Budget in tokens": (["budget/tokens"], False),
    "Truncated rollouts": (["train/truncated"], True),
    "Simple share (dashed: Hard)": (["pass_ratio/simple", "pass_ratio/hard"], True),
    "EMA of the pass ratio": (["pass_ratio/ema"], True),
    "Seconds a step": (["time/step"], False),
}
_STEADY = ("val/accuracy", "val/tokens_per_problem", "budget/tokens", "pass_ratio/ema")  # drawn without smoothing


@dataclass(frozen=True)
class ChangeAxis:
    """For the changes in accuracy that a page draws itself."""

    ticks: list[float]

    @classmethod
    def holding(cls, changes: Sequence[Estimate], margin: float) -> Self:
        ends = [end for each in changes for end in (each.low, each.value, each.high) if math.isfinite(end)]
        ends += [-margin, -0.01, 0.01]
        ticks = MaxNLocator(5, steps=[1, 2, 5, 10]).tick_values(min(ends), max(ends))
        return cls([round(float(tick), 9) for tick in ticks])

    def at(self, change: float) -> str:
        return f"{(change - self.ticks[0]) / (self.ticks[-1] - self.ticks[0]):.1%}"


def as_png(draw: Callable[..., Figure]) -> Callable[..., bytes]:
    @functools.wraps(draw)
    def render(*data: object) -> bytes:
        with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing")  # the page's tables spell such names out
            png = io.BytesIO()
            draw(*data).savefig(png, format="png", dpi=130, metadata=PNG_METADATA)
        return png.getvalue()

    return render


@as_png
def tradeoff_plot(summaries: Mapping[str, Mapping[str, Summary]], runs: Sequence[Run], measure: str) -> Figure:
    """A panel for each set and a point for each evaluation; an arrow joins a run's first and last."""
    sets = list(dict.fromkeys(name for by_set in summaries.values() for name in by_set))
    figure, panels = _panels(len(sets), list(summaries))
    for name, panel in zip(sets, panels, strict=True):
        places = {}
        for index, (label, by_set) in enumerate(summaries.items()):
            if name in by_set and not math.isnan(by_set[name].accuracy.value):
                tokens, accuracy = by_set[name].tokens, by_set[name].accuracy
                places[label] = (tokens.value, accuracy.value)
                panel.errorbar(*places[label], _errors([accuracy]), _errors([tokens]), **_look(index), capsize=3)
        for first, last in (pair for run in runs for pair in pairwise(run.evaluations)):
            if first in places and last in places:
                arrow = {"arrowstyle": "->", "color": "0.5", "shrinkA": 6, "shrinkB": 6}
                panel.annotate("", places[last], places[first], arrowprops=arrow)
        panel.set(title=_label(name, 40), xlabel="tokens per problem", ylabel=measure)
        panel.set_xlim(0, panel.get_xlim()[1] * 1.05)
        _as_shares(panel)
    return figure


@as_png
def frontier_plot(found: Sequence[Point]) -> Figure:
    """The names are in the legend, as points may lie on each other. Each trained model is a star."""
    known = [each for each in plainly(found) if not math.isnan(each.accuracy.value)]
    figure = Figure(figsize=(6.4, 4 + 0.22 * math.ceil(len(known) / 2)), layout="constrained")
    panel = figure.add_subplot()
    for index, each in enumerate(known):
        place = each.tokens.value, each.accuracy.value
        look = _look(index) | ({"markersize": 7} if each.free else {"marker": "*", "markersize": 15})
        panel.errorbar(*place, _errors([each.accuracy]), _errors([each.tokens]), color=look["color"], lw=0.8, alpha=0.5)
        panel.plot(*place, ls="", label=_label(each.name, 38), **look)
    free, best = on_frontier([each for each in found if each.free]), on_frontier(found)
    lines = {" the best without training": (free, "-")} if len(free) > 1 else {}
    lines |= {" the best of all": (best, "--")} if len(best) > 1 and not all(each.free for each in best) else {}
    for name, (line, dashes) in lines.items():
        places = [each.tokens.value for each in line], [each.accuracy.value for each in line]
        panel.plot(*places, dashes, color="0.45", label=name, zorder=1)
    panel.set(xlabel="tokens per problem", ylabel=measure_of(found[0].evaluation.settings.task))
    panel.set_xlim(0, panel.get_xlim()[1] * 1.05)
    _as_shares(panel)
    if known:
        figure.legend(loc="outside lower center", ncols=2, columnspacing=1, handletextpad=0.2)
    return figure


@as_png
def training_plot(runs: Sequence[Run], measure: str) -> Figure:
    logged = {title: how for title, how in _CURVES.items() if any(set(how[0]) & set(run.metrics) for run in runs)}
    figure, panels = _panels(len(logged), [run.name for run in runs], height=2.6)
    for (title, (columns, shares)), panel in zip(logged.items(), panels, strict=True):
        for index, run in enumerate(runs):
            for column, dashes in zip(columns, ("-", "--"), strict=False):
                if column in run.metrics:
                    _draw_series(panel, run.metrics[column], f"C{index}", dashes, smooth=column not in _STEADY)
        panel.set(title=title.format(measure=measure.capitalize()), xlabel="step")
        panel.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
        if shares:
            _as_shares(panel)
    return figure


@as_png
def scaling_plot(curve: Sequence[ScalePoint]) -> Figure:
    """Accuracy and tokens against N, and against the budget; a column is left out if its setting never varies."""
    axes: dict[str, tuple[Callable[[ScalePoint], int], Callable[[ScalePoint], str]]] = {
        "problems a prompt, N": (lambda point: point.problems_per_prompt, lambda point: f"budget {point.budget:,}"),
        "budget in tokens": (lambda point: point.budget, lambda point: f"N = {point.problems_per_prompt}"),
    }
    varied = [title for title, (x, _) in axes.items() if len(set(map(x, curve))) > 1] or list(axes)[:1]
    models = list(dict.fromkeys(point.model for point in curve))
    measure = measure_of(curve[0].scores.evaluation.settings.task)
    grey: Any = {"color": "0.3"} if len(models) > 1 else {}  # then colours stand for the models
    figure = Figure(figsize=(11, 7 + 0.25 * len(models)), layout="constrained")
    for title, (top, bottom) in zip(varied, figure.subplots(2, len(varied), squeeze=False).T, strict=True):
        x, other = axes[title]
        others = list(dict.fromkeys(map(other, curve)))
        for model, fixed in dict.fromkeys((point.model, other(point)) for point in curve):
            line = sorted((point for point in curve if (point.model, other(point)) == (model, fixed)), key=x)
            colour = others.index(fixed) if len(models) == 1 else models.index(model)
            look = _look(others.index(fixed)) | {"color": f"C{colour}", "capsize": 3, "elinewidth": 0.6}
            for panel, found in ((top, [point.accuracy for point in line]), (bottom, [point.tokens for point in line])):
                panel.errorbar(list(map(x, line)), [each.value for each in found], _errors(found), **look)
        keys = [Line2D([], [], ls="", **_look(index) | grey) for index in range(len(others))]
        top.legend(keys, others, ncols=min(len(others), 3), loc="lower center", bbox_to_anchor=(0.5, 1))
        for panel, name in ((top, measure), (bottom, "tokens per problem")):
            panel.set(xlabel=title, ylabel=name, xticks=sorted(set(map(x, curve))))
        bottom.set_ylim(bottom=0)
        _as_shares(top)
    lines = [Line2D([], [], color=f"C{index}" if len(models) > 1 else "none") for index in range(len(models))]
    figure.legend(lines, [_label(model, 110) for model in models], loc="outside lower center")
    return figure


@as_png
def length_plot(found: Mapping[str, LengthBins]) -> Figure:
    ks = sorted({each.k for each in found.values()} - {1})
    labels = [f"{label}, k = {each.k}" if len(ks) > 1 else label for label, each in found.items()]
    figure, panels = _panels(2 if ks else 1, labels)
    for index, each in enumerate(found.values()):
        panels[0].plot(each.z, each.pass_at_1, **_look(index))
        if each.k > 1:
            panels[1].plot(each.z, each.pass_at_k, **_look(index))
    for panel, title in zip(panels, ["pass@1", f"pass@{ks[0]}" if len(ks) == 1 else "pass@k"], strict=False):
        panel.set(title=title, xlabel="length, standardised within each problem")
        _as_shares(panel)
    return figure


@as_png
def reflection_plot(found: Mapping[str, Reflection]) -> Figure:
    figure, (panel,) = _panels(1, list(found))
    width = 0.8 / len(found)
    for index, each in enumerate(found.values()):
        places = np.arange(len(each.per_reply))
        panel.bar(places - 0.4 + (index + 0.5) * width, list(each.per_reply.values()), width, color=f"C{index}")
        panel.set_xticks(places, list(each.per_reply))
    panel.set(ylabel="marker phrases a reply")
    panel.grid(False, axis="x")
    return figure


def _panels(count: int, labels: Sequence[str], height: float = 3.8) -> tuple[Figure, list[Axes]]:
    """Two columns, so that a phone can show one. A single label needs no legend."""
    columns = min(count, 2)
    rows = math.ceil(count / columns)
    figure = Figure(figsize=(9, rows * height + 0.25 * math.ceil(len(labels) / 2)), layout="constrained")
    if len(labels) > 1:
        keys = [Line2D([], [], ls="", **_look(index)) for index in range(len(labels))]
        figure.legend(keys, [_label(label, 50) for label in labels], loc="outside lower center", ncols=2)
    return figure, [figure.add_subplot(rows, columns, index + 1) for index in range(count)]


def _draw_series(panel: Axes, series: Series, colour: str, dashes: str, smooth: bool) -> None:
    steps, values = list(series), np.array(list(series.values()))
    reach = len(values) // 20 if smooth else 0
    if reach:
        panel.plot(steps, values, color=colour, alpha=0.25, linewidth=0.8)
        window = np.ones(2 * reach + 1)
        values = np.convolve(values, window, "same") / np.convolve(np.ones(len(values)), window, "same")
    panel.plot(steps, values, dashes, color=colour, marker="." if len(values) <= 12 else None)


def _errors(estimates: Sequence[Estimate]) -> np.ndarray:
    """Bar lengths below and above. An unbounded interval gets no bar."""
    lengths = np.array([[each.value - each.low, each.high - each.value] for each in estimates])
    return np.where(np.isfinite(lengths).all(axis=1), lengths.clip(0).T, np.nan)


def _as_shares(panel: Axes) -> None:
    low, high = panel.get_ylim()
    panel.set_ylim(max(low, -0.02), min(high, 1.02))
    panel.yaxis.set_major_formatter(PercentFormatter(1))


def _look(index: int) -> dict[str, Any]:
    """Seven markers against ten colours: no pair repeats before the seventieth."""
    return {"color": f"C{index}", "marker": "os^DvPX"[index % 7]}


def _label(text: str, width: int) -> str:
    """Shortened in the middle, since names differ at their ends. Matplotlib hides labels that begin with `_`."""
    line = one_line(text)
    kept = (width - 1) // 2
    return " " + (line if len(line) <= width else f"{line[:kept]}…{line[-kept:]}")
