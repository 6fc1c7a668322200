"""What the free alternatives show: their table and the advice."""

import shlex
from collections.abc import Iterator, Sequence
from dataclasses import astuple
from pathlib import Path

from lit_reason.analysis.choosing import best_on_half, choosing_half, unseen
from lit_reason.analysis.cost import Cost, Plan, Prices, training_cost
from lit_reason.analysis.episodes import TokenPrices, judge_episodes, token_prices, why_costlier
from lit_reason.analysis.frontier import Point, points_table, shared_points
from lit_reason.analysis.pairing import Pairs
from lit_reason.analysis.plots import frontier_plot
from lit_reason.analysis.runs import ADVICE_FILE, read_baselines
from lit_reason.analysis.verdict import Outcome, is_guessing, judge
from lit_reason.analysis.wording import FREE_FLAGS, counted, margin_words, measure_of, points, relative
from lit_reason.storage.evaluation import EvalSettings
from lit_reason.storage.files import replace_csv, replace_file
from lit_reason.terminal import one_line, printable, table

_ACTIONS = {"brief": "use this prompt", "no": "turn thinking off", "forced": "force at this limit", "packed": "pack"}


def conclude_baselines(folder: Path, margin: float, plan: Plan, seconds: float, prices: Prices | None) -> str:
    """Write the table, the plot and the advice, and give their text."""
    base, *others = found = write_table(folder)
    cost = training_cost(base.scores, plan, seconds)
    advice = "\n".join(map(printable, advise(found, cost, margin, prices)))
    replace_file(folder / ADVICE_FILE, advice + "\n")
    flags = "\n".join(f"{each.name:<16}{printable(flags_of(each, base))}" for each in others)
    return "\n\n".join(filter(None, [table(points_table(found, base)), flags, advice]))


def write_table(folder: Path) -> list[Point]:
    """As a CSV file and as a plot."""
    found = shared_points(read_baselines(folder), {})
    replace_csv(folder / "baselines.csv", _csv_rows(found))
    replace_file(folder / "baselines.png", frontier_plot(found))
    return found


def flags_of(point: Point, base: Point, dashes: str = "--") -> str:
    """What turns the base into this alternative, in `validate` and in `predict`."""

    def spelled(settings: EvalSettings, name: str) -> str:
        value = getattr(settings, name)
        return str(value).lower() if isinstance(value, bool) else shlex.quote(str(value))

    own, plain = point.evaluation.settings, base.evaluation.settings
    changed = [name for name in FREE_FLAGS if spelled(own, name) != spelled(plain, name)]
    return " ".join(f"{dashes}{FREE_FLAGS[name]}={spelled(own, name)}" for name in changed)


def advise(found: Sequence[Point], cost: Cost, margin: float, prices: Prices | None) -> Iterator[str]:
    base, *others = found
    measure = measure_of(base.evaluation.settings.task)
    if is_guessing(base.scores):
        yield f"The model is at or near zero {measure}, or no better than chance, so no saving means anything."
        yield "Advice: check --task, the golds and --budget.eval_tokens with `lit-reason check`, or use a better model."
        return
    free, proven, lines = _best_free(base, others, margin, token_prices(prices))
    yield from lines
    yield from ("", f"Training, by estimate: {cost}", cost.payback((free or base).tokens.value, prices), "")
    if not free:
        yield f"Advice: only training can save tokens here. Use `compress`, or train with: {cost.plan.command}"
        return
    yield f"Advice: {_ACTIONS[free.name.partition('_')[0]]}: {flags_of(free, base)}"
    if not proven:
        yield f"Its {measure} is not proven, so evaluate it on more problems before you rely on it."
    yield f"Training may save more. Use `compress`, or train with: {cost.plan.command}"


def _best_free(
    base: Point, others: Sequence[Point], margin: float, prices: TokenPrices
) -> tuple[Point | None, bool, list[str]]:
    """The alternative to advise, whether its saving is shown, and why."""
    half = choosing_half(base.scores)
    within = f"within {margin_words(margin)} on the {counted(len(half), 'problem')} used to choose"
    cheaper = [each for each in others if not why_costlier(Pairs(base.scores, each.scores), prices)]
    if not (best := best_on_half(base, cheaper, margin)):
        return None, False, [f"No free alternative is cheaper and {within}."]
    lines = [f"The cheapest free alternative that is {within} is {best.name}."]
    if not len(rest := unseen(Pairs(base.scores, best.scores), half)):
        return best, False, [*lines, "No problem is left to check it on."]
    verdict = judge_episodes(judge(rest, margin), rest, margin, prices)
    measure = measure_of(base.evaluation.settings.task)
    changes = f"{measure} {points(verdict.accuracy_change)}, tokens {relative(verdict.token_ratio)}"
    lines += [f"On the other {len(rest):,}: {changes}.", one_line(" ".join(verdict.reasons))]
    return None if verdict.outcome is Outcome.WORSE else best, verdict.outcome is Outcome.SHOWN, lines


def _csv_rows(found: Sequence[Point]) -> Iterator[list[object]]:
    measures = [name + end for name in ("accuracy", "tokens_per_problem") for end in ("", "_low", "_high")]
    yield ["name", *measures, "problems", "unscored", "settings"]
    for each in found:
        values = [f"{value:.6g}" for estimate in (each.accuracy, each.tokens) for value in astuple(estimate)]
        settings = printable(flags_of(each, found[0], dashes=""))  # a spreadsheet would take a dash for a formula
        yield [each.name, *values, len(each.scores), each.scores.unscored, settings]
