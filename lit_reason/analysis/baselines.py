"""What the free alternatives show: their table, the forecast and the advice."""

import shlex
from collections.abc import Iterator, Sequence
from dataclasses import astuple
from pathlib import Path

from lit_reason.analysis.choosing import best_on_half, choosing_half, unseen
from lit_reason.analysis.forecast import Forecast, Plan, Prices, forecast, forecast_lines
from lit_reason.analysis.frontier import Point, points_table, shared_points
from lit_reason.analysis.pairing import Pairs
from lit_reason.analysis.plots import frontier_plot
from lit_reason.analysis.runs import ADVICE_FILE, read_baselines
from lit_reason.analysis.verdict import Outcome, is_guessing, judge
from lit_reason.analysis.wording import FREE_FLAGS, counted, margin_words, points, relative, strict_json
from lit_reason.storage.evaluation import EvalSettings
from lit_reason.storage.files import replace_csv, replace_file
from lit_reason.terminal import one_line, printable, table

FORMAT_VERSION = 1  # of forecast.json
_WORTH_TRAINING = 0.8  # of the tokens that are spent without it
_ACTIONS = {"brief": "use this prompt", "no": "turn thinking off", "forced": "force at this limit", "packed": "pack"}


def conclude_baselines(folder: Path, margin: float, plan: Plan, seconds: float, prices: Prices | None) -> str:
    """Write the table, the plot, the forecast and the advice, and give their text."""
    base, *others = found = shared_points(read_baselines(folder), {})
    forced = [each.scores for each in others if each.name.startswith("forced")]
    expected = forecast(base.scores, forced, plan, seconds)
    advice = "\n".join(map(printable, advise(found, expected, margin, plan, prices)))
    replace_csv(folder / "baselines.csv", _csv_rows(found))
    replace_file(folder / "baselines.png", frontier_plot(found))
    replace_file(folder / "forecast.json", strict_json({"version": FORMAT_VERSION, "forecast": expected}))
    replace_file(folder / ADVICE_FILE, advice + "\n")
    flags = "\n".join(f"{each.name:<16}{printable(flags_of(each, base))}" for each in others)
    return "\n\n".join(filter(None, [table(points_table(found, base)), flags, advice]))


def flags_of(point: Point, base: Point, dashes: str = "--") -> str:
    """What turns the base into this alternative, in `validate` and in `predict`."""

    def spelled(settings: EvalSettings, name: str) -> str:
        value = getattr(settings, name)
        return str(value).lower() if isinstance(value, bool) else shlex.quote(str(value))

    own, plain = point.evaluation.settings, base.evaluation.settings
    changed = [name for name in FREE_FLAGS if spelled(own, name) != spelled(plain, name)]
    return " ".join(f"{dashes}{FREE_FLAGS[name]}={spelled(own, name)}" for name in changed)


def advise(
    found: Sequence[Point], expected: Forecast | None, margin: float, plan: Plan, prices: Prices | None
) -> Iterator[str]:
    base, *others = found
    if not expected or is_guessing(base.scores):
        yield "The model is at or near zero accuracy, or no better than chance, so no saving means anything."
        yield "Advice: check --task, the golds and --budget.eval_tokens with `lit-reason check`, or use a better model."
        return
    free, proven, lines = _best_free(base, others, margin)
    yield from lines
    rival = free or base
    yield from ("", "Forecast (an estimate):")
    yield from (f"- {line}" for line in forecast_lines(expected, plan, (rival.name, rival.tokens.value), prices))
    yield ""
    use = free and f"{_ACTIONS[free.name.partition('_')[0]]}: {flags_of(free, base)}"
    caution = "Its accuracy is not proven, so evaluate it on more problems before you rely on it."
    if expected.tokens_per_problem < _WORTH_TRAINING * rival.tokens.value:
        yield f"Advice: train with this command: {plan.command}"
        yield from [f"Until then, {use}", *[caution] * (not proven)] if free else ()
    elif free:
        yield from [f"Advice: {use}", *[caution] * (not proven)]
        yield f"Training is not forecast to save much more, but it may raise accuracy: {plan.command}"
    else:
        yield "Advice: keep the model as it is. Nothing here suggests that its right replies can be much shorter."
        yield f"Only training can tell for sure: {plan.command}"


def _best_free(base: Point, others: Sequence[Point], margin: float) -> tuple[Point | None, bool, list[str]]:
    """The alternative to advise, whether its saving is shown, and why."""
    half = choosing_half(base.scores)
    within = f"within {margin_words(margin)} on the {counted(len(half), 'problem')} used to choose"
    if not (best := best_on_half(base, others, margin)):
        return None, False, [f"No free alternative is cheaper and {within}."]
    lines = [f"The cheapest free alternative that is {within} is {best.name}."]
    if not len(rest := unseen(Pairs(base.scores, best.scores), half)):
        return best, False, [*lines, "No problem is left to check it on."]
    verdict = judge(rest, margin)
    changes = f"accuracy {points(verdict.accuracy_change)}, tokens {relative(verdict.token_ratio)}"
    lines += [f"On the other {len(rest):,}: {changes}.", one_line(" ".join(verdict.reasons))]
    return None if verdict.outcome is Outcome.WORSE else best, verdict.outcome is Outcome.SHOWN, lines


def _csv_rows(found: Sequence[Point]) -> Iterator[list[object]]:
    measures = [name + end for name in ("accuracy", "tokens_per_problem") for end in ("", "_low", "_high")]
    yield ["name", *measures, "problems", "unscored", "settings"]
    for each in found:
        values = [f"{value:.6g}" for estimate in (each.accuracy, each.tokens) for value in astuple(estimate)]
        settings = printable(flags_of(each, found[0], dashes=""))  # a spreadsheet would take a dash for a formula
        yield [each.name, *values, len(each.scores), each.scores.unscored, settings]
