"""The study's plots. An arm has the same colour in each."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from lit_reason.analysis.scores import Scores
from studying.arms import ARMS
from studying.folder import Study
from studying.measures import PARTS, Results, forcing_curve
from studying.task import LEVELS

_PALETTE = "k C0 C1 C2 C4 C5 C6 C8 C9 navy darkslategrey tan lightsteelblue #637939 orchid teal olive grey gold crimson"
_PLOTTED = [arm for arm in ARMS if not arm.startswith("brevity_")]
_COLOURS = dict(zip(_PLOTTED, _PALETTE.split(), strict=True))
_MARKERS = dict(zip(_PLOTTED, "XosDv^<Pp>hd8HosDvP*", strict=True))
_FAMILIES = {
    "on GRPO": ("grpo", "hard_cap", "length_penalty", "bcr", "shorter_wins", "on_policy_sft", "brevity"),
    "on DAPO": ("dapo", "fixed_penalty", "fixed_bonus", "deepcompress", "dler", "dot"),
}
_CURVES = {"train/accuracy": "accuracy", "train/tokens_per_problem": "tokens a problem", "train/entropy": "entropy"}


def draw_plots(results: Results, study: Study) -> None:
    results = {arm: runs for arm, runs in results.items() if arm in _PLOTTED}
    figures = {"tradeoff": _tradeoff(results, study), "training": _training(results), "scaling": _scaling(results)}
    for name, figure in (figures | {"forcing": _forcing(study)}).items():
        for panel in figure.axes:
            panel.grid(alpha=0.3)
            panel.set_axisbelow(True)
            panel.spines[["top", "right"]].set_visible(False)
        figure.savefig(study.folder / f"{name}.png", dpi=110)


def _tradeoff(results: Results, study: Study) -> Figure:
    figure = Figure((11, 4.8), layout="constrained")
    panels = figure.subplots(1, 2)
    for panel, levels, title in zip(panels, (LEVELS, LEVELS[-1:]), ("All levels", "The hardest level"), strict=True):
        for arm, runs in results.items():
            seeds = np.array([_point(run.scores, levels) for run in runs.values()])
            style = {"color": _COLOURS[arm], "marker": _MARKERS[arm], "linestyle": ""}
            panel.plot(*seeds.T, markersize=3, alpha=0.3, **style)
            panel.plot(*seeds.mean(0), markersize=15 if arm == "recommended" else 8, label=arm, **style)
        panel.autoscale_view()
        panel.set_autoscale_on(False)  # the forcing curve falls far below the trained arms
        panel.plot(*_forced(study, levels), "k:", label="budget forcing")
        panel.set(title=f"{title}: means, and each seed faintly", xlabel="tokens a problem", ylabel="accuracy, %")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside right center", frameon=False, fontsize="small")
    return figure


def _forcing(study: Study) -> Figure:
    figure = Figure((6.5, 3.6), layout="constrained")
    panel = figure.subplots()
    for level in LEVELS:
        panel.plot(*_forced(study, [level]), marker="o", markersize=4, label=f"level {level}")
    panel.set(title="The starting model, forced to answer", xlabel="tokens a problem", ylabel="accuracy, %")
    _legend(panel)
    return figure


def _point(scores: Scores, levels: Sequence[int]) -> tuple[float, float]:
    own = scores[np.isin(scores.difficulty, levels)]
    return own.tokens.mean(), 100 * own.accuracy.mean()


def _forced(study: Study, levels: Sequence[int]) -> np.ndarray:
    """[2, limits]."""
    return np.array([_point(each, levels) for each in forcing_curve(study)]).T


def _training(results: Results) -> Figure:
    figure = Figure((11.5, 6), layout="constrained")
    shares = 100 * (np.arange(PARTS) + 0.5) / PARTS
    rows = figure.subplots(2, 3, sharex=True, sharey="col")
    for panels, (family, arms) in zip(rows, _FAMILIES.items(), strict=True):
        for panel, (column, title) in zip(panels, _CURVES.items(), strict=True):
            for arm in (arm for arm in arms if arm in results):
                _band(panel, arm, shares, np.array([run.curve(column) for run in results[arm].values()]))
            panel.set_title(f"{title}, {family}")
        _legend(panels[-1])
    figure.supxlabel("% of the training tokens. Lines are means over seeds, and bands their range", fontsize="medium")
    return figure


def _scaling(results: Results) -> Figure:
    figure = Figure((8.5, 3.3), layout="constrained")
    accuracy, tokens = figure.subplots(1, 2)
    for arm, runs in results.items():
        if curves := [run.by_size for run in runs.values() if run.by_size]:
            sizes = np.array(list(curves[0]))
            _band(accuracy, arm, sizes, np.array([[100 * at.accuracy.mean() for at in c.values()] for c in curves]))
            _band(tokens, arm, sizes, np.array([[at.tokens.mean() for at in c.values()] for c in curves]))
    for panel, label in ((accuracy, "accuracy, %"), (tokens, "tokens a problem")):
        panel.set(xlabel="N, problems a prompt", ylabel=label, xticks=range(1, 6))
    tokens.set_ylim(0)
    _legend(tokens)
    return figure


def _band(panel: Axes, arm: str, places: np.ndarray, by_seed: np.ndarray) -> None:
    panel.plot(places, by_seed.mean(0), color=_COLOURS[arm], marker=_MARKERS[arm], markersize=4, label=arm)
    panel.fill_between(places, by_seed.min(0), by_seed.max(0), color=_COLOURS[arm], alpha=0.12, linewidth=0)


def _legend(panel: Axes) -> None:
    if panel.lines:
        panel.legend(loc="center left", bbox_to_anchor=(1, 0.5), frameon=False)
