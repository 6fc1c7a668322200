"""What episodes cost in all: a model that thinks less may take more turns, and each pays for the prompt again."""

from dataclasses import replace
from typing import Any

import numpy as np

from lit_reason.analysis.cost import Prices
from lit_reason.analysis.intervals import Estimate
from lit_reason.analysis.pairing import Pairs
from lit_reason.analysis.scores import Scores
from lit_reason.analysis.verdict import ONLY_LOOK, Look, Outcome, Verdict, overruled
from lit_reason.analysis.wording import Table, amount, money, relative

TokenPrices = tuple[float, float]  # of a million prompt tokens, and of a million sampled ones

_COUNTS = {
    "turns": "turns per episode",
    "tool_calls": "tool calls per episode",
    "tool_errors": "failed calls per episode",
    "prompt_tokens": "prompt tokens per episode",
}


def stored_prices(baselines: dict[str, Any]) -> TokenPrices:
    """From the stored flags of --baselines."""
    return token_prices(Prices(input=baselines.get("input_price"), output=baselines.get("output_price")))


def token_prices(prices: Prices | None) -> TokenPrices:
    """With the default for each that the user has not given."""
    _, output, prompt, _ = (prices or Prices()).or_examples()
    return prompt, output


DEFAULT_PRICES = token_prices(None)


def has_episodes(pairs: Pairs) -> bool:
    return any(row.turns for side in (pairs.base, pairs.tuned) for row in side.rows.flat)


def judge_episodes(
    verdict: Verdict, pairs: Pairs, margin: float, prices: TokenPrices, look: Look = ONLY_LOOK
) -> Verdict:
    """A saving is shown only if whole episodes are shown to cost less, with tools that worked for both sides."""
    if not has_episodes(pairs):
        return verdict
    costs = costs_of(pairs.tuned, prices), costs_of(pairs.base, prices)
    bootstrap = pairs.bootstrap()
    cost = bootstrap.ratio(*costs)
    if verdict.outcome is not Outcome.WORSE and bootstrap.stricter(look.worse).ratio(*costs).low > 1:
        finding = f"Worse: an episode costs {cost.value - 1:.0%} more, with the prompt tokens of all its turns."
        verdict = replace(verdict, outcome=Outcome.WORSE, reasons=[finding, *verdict.doubts], problems_needed=None)
    if verdict.outcome is Outcome.SHOWN and not bootstrap.stricter(look.shown).ratio(*costs).high < 1:
        finding = "it writes fewer tokens, but with their prompt tokens its episodes are not shown to cost less"
        verdict = overruled(verdict, finding, "To settle it, add problems, or give your own prices.")
    if verdict.outcome is Outcome.SHOWN:
        verdict = _unless_outages(verdict, pairs, margin)
    solved = _cost_of_1000_solved(pairs, prices)
    if verdict.outcome is Outcome.SHOWN and solved["tuned"].value > solved["base"].value:
        finding = "an episode costs less, but so many fewer are solved that a solved one costs more"
        verdict = overruled(verdict, finding, "To settle it, train with a narrower --margin.")
    before, after = (side.mean("turns").mean() for side in (pairs.base, pairs.tuned))
    figures = (
        f"An episode takes {after:.2f} turns, from {before:.2f}, and its cost changed by {relative(cost)}, "
        f"at {prices[0]:g} for a million prompt tokens and {prices[1]:g} for a million sampled ones."
    )
    return replace(verdict, reasons=[*verdict.reasons, figures])


def why_costlier(pairs: Pairs, prices: TokenPrices) -> str | None:
    """For choosing what to judge. None if episodes measure cheaper, or there are none."""
    if not has_episodes(pairs) or costs_of(pairs.tuned, prices).sum() < costs_of(pairs.base, prices).sum():
        return None
    return "its episodes cost more with their prompt tokens"


def _unless_outages(verdict: Verdict, pairs: Pairs, margin: float) -> Verdict:
    """A service that was down only while the base ran would hide a loss, and its retries would pass for waste."""
    base, tuned = (np.mean([row.tool_outages > 0 for row in side.rows.flat]) for side in (pairs.base, pairs.tuned))
    if base - tuned <= margin + min(verdict.accuracy_change.low, 0):
        return verdict
    finding = (
        f"a tool timed out or could not connect in {base:.1%} of the base's episodes, and in {tuned:.1%} of the others"
    )
    cure = "To settle it, mend the tool or raise --task.timeout, and evaluate again with another --output."
    return overruled(verdict, finding, cure)


def episode_figures(pairs: Pairs, prices: TokenPrices) -> dict[str, Any]:
    """For `compare --json`. Each figure has both sides and their ratio."""
    base, tuned = pairs.base, pairs.tuned
    figures: dict[str, Any] = {"input_price": prices[0], "output_price": prices[1]}
    for name in _COUNTS:
        figures[name] = _both(pairs, base.mean(name), tuned.mean(name))
    costs = [1000 * costs_of(side, prices) for side in (base, tuned)]
    figures["cost_of_1000"] = _both(pairs, *costs)
    figures["cost_of_1000_solved"] = _cost_of_1000_solved(pairs, prices)
    return figures


def episode_rows(figures: dict[str, Any]) -> Table:
    """For the table of a comparison, from `episode_figures`."""

    def change(own: dict[str, Estimate]) -> str:
        before, after = own["base"].value, own["tuned"].value
        if not 0 < before < np.inf > after:
            return "n/a"
        return relative(own["ratio"]) if "ratio" in own else f"{after / before - 1:+z.1%}"

    titles = _COUNTS | {"cost_of_1000": "cost of 1,000 episodes", "cost_of_1000_solved": "cost of 1,000 solved"}
    rows = []
    for name, title in titles.items():
        write = amount if name == "prompt_tokens" else money
        sides = [figures[name][side] for side in ("base", "tuned")]
        rows.append([title, *(write(each) if each.value else "0" for each in sides), change(figures[name])])
    return rows


def costs_of(scores: Scores, prices: TokenPrices) -> np.ndarray:
    """Each problem's mean cost of a reply, or of an episode."""
    return (prices[0] * scores.mean("prompt_tokens") + prices[1] * scores.tokens) / 1e6


def _cost_of_1000_solved(pairs: Pairs, prices: TokenPrices) -> dict[str, Estimate]:
    """On the problems that were scored on both sides."""
    unscored = np.isnan(pairs.accuracy_change)
    return {
        name: side.bootstrap().ratio(1000 * costs_of(side, prices), np.where(unscored, np.nan, side.accuracy))
        for name, side in (("base", pairs.base), ("tuned", pairs.tuned))
    }


def _both(pairs: Pairs, base: np.ndarray, tuned: np.ndarray) -> dict[str, Estimate]:
    return {
        "base": pairs.base.bootstrap().ratio(base),
        "tuned": pairs.tuned.bootstrap().ratio(tuned),
        "ratio": pairs.bootstrap().ratio(tuned, base),
    }
