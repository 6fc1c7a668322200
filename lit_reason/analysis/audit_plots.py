"""The plots of `audit`."""

from collections.abc import Mapping, Sequence
from itertools import islice

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, NullFormatter, PercentFormatter, StrMethodFormatter

from lit_reason.analysis.plots import as_png
from lit_reason.terminal import one_line

_ROUTES_DRAWN = 12
_COLOURS = ("0.7", "#e16f24", "#0969da")


@as_png
def routes_plot(amounts: Mapping[str, Sequence[float]], parts: Sequence[str], unit: str) -> Figure:
    """A bar for each of the first routes, with a stretch for each part."""
    drawn = dict(islice(amounts.items(), _ROUTES_DRAWN))
    figure = Figure(figsize=(7.5, 1.3 + 0.35 * len(drawn)), layout="constrained")
    panel = figure.add_subplot()
    widths = np.array(list(drawn.values()), dtype=float).T
    for part, width, left, colour in zip(parts, widths, widths.cumsum(0) - widths, _COLOURS, strict=True):
        panel.barh(range(len(drawn)), width, left=left, color=colour, label=part)
    panel.set_yticks(range(len(drawn)), [one_line(name, 30) for name in drawn])
    panel.set(xlabel=unit, ylim=(len(drawn) - 0.4, -0.6))
    panel.xaxis.set_major_formatter(EngFormatter(sep="") if unit == "tokens" else StrMethodFormatter("{x:,g}"))
    panel.grid(False, axis="y")
    figure.legend(loc="outside upper right", ncols=len(parts))
    return figure


@as_png
def tail_plot(lengths: Mapping[int, int]) -> Figure:
    """For each length, the share of the requests that write as much or more, and their share of the tokens."""
    figure = Figure(figsize=(7.5, 3.6), layout="constrained")
    panel = figure.add_subplot()
    places = np.array(sorted(lengths), dtype=float)
    requests = np.array([lengths[length] for length in sorted(lengths)], dtype=float)
    edges = np.array([0.8 * max(places[0], 1), *places.clip(1), 1.25 * max(places[-1], 1)])
    for name, weights, colour in (("requests", requests, "0.45"), ("written tokens", requests * places, _COLOURS[1])):
        shares = weights[::-1].cumsum()[::-1] / (weights.sum() or 1)
        panel.step(edges, [1, *shares, 0], color=colour, label=f"share of the {name}")
    panel.set(xscale="log", xlabel="in requests that write at least this many tokens", ylim=(0, 1.03))
    panel.xaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    panel.xaxis.set_minor_formatter(NullFormatter() if edges[-1] > 10 * edges[0] else StrMethodFormatter("{x:,g}"))
    panel.yaxis.set_major_formatter(PercentFormatter(1))
    panel.legend(loc="lower left")
    return figure
