"""How estimates and evaluations are written, in the terminal and in the report alike."""

import json
import math
import re
from collections.abc import Callable, Sequence

from lit_reason.analysis.intervals import Estimate
from lit_reason.storage.evaluation import EvalSettings
from lit_reason.terminal import one_line

Table = list[list[str]]  # the first row is the header
# The settings that the free alternatives change, with their flags.
FREE_FLAGS = {
    "brief": "prompt.brief",
    "brief_text": "prompt.brief_text",
    "thinking": "prompt.thinking",
    "token_limit": "budget.eval_tokens",
    "force_answer": "budget.force_answer",
    "problems_per_prompt": "eval.problems_per_prompt",
}


def percent(estimate: Estimate) -> str:
    return _with_interval(estimate, lambda value: f"{100 * value:.1f}", "%")


def amount(estimate: Estimate) -> str:
    return _with_interval(estimate, lambda value: f"{value:.0f}" if estimate.value >= 1000 else f"{value:.1f}")


def money(estimate: Estimate) -> str:
    decimals = max(2, 2 - math.floor(math.log10(estimate.value))) if 0 < estimate.value < math.inf else 2
    return _with_interval(estimate, lambda value: f"{value:.{decimals}f}")


def points(change: Estimate) -> str:
    return _with_interval(change, lambda value: f"{100 * value:+z.1f}", " points")


def relative(ratio: Estimate) -> str:
    return _with_interval(ratio, lambda value: f"{100 * (value - 1):+z.1f}", "%")


def margin_words(margin: float) -> str:
    return f"the margin of {margin_points(margin)}"


def margin_points(margin: float) -> str:
    return f"{100 * margin:g} point{'' if margin == 0.01 else 's'}"


def token_words(ratio: float) -> str:
    """Whole percents, unless they would round a change to nothing or to everything."""
    change = abs(ratio - 1)
    size = f"{100 * change:.2g}%" if change < 0.01 else f"{change:.2%}" if ratio < 0.01 else f"{change:,.0%}"
    return f"{size} {'fewer' if ratio < 1 else 'more'} tokens"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def duration(seconds: float) -> str:
    for unit, length in (("days", 86400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:.1f} {unit}"
    return f"{seconds:.1f} seconds"


def describe_model(settings: EvalSettings) -> str:
    """The model, with any cheap alternative that was switched on."""
    parts = [settings.policy]
    parts += [f"step {settings.step}"] if settings.step else []
    parts += ["told to be brief"] if settings.brief else []
    parts += [f"told {one_line(settings.brief_text, 60)!r}"] if settings.brief_text else []
    parts += [] if settings.thinking else ["thinking off"]
    parts += ["answers forced"] if settings.force_answer else []
    return ", ".join(parts)


def describe_protocol(settings: EvalSettings) -> str:
    grading = ""
    if settings.lenient or is_maths(settings.task):
        grading = ", lenient grading" if settings.lenient else ", strict grading"
    return (
        f"task {one_line(settings.task)}, N = {settings.problems_per_prompt}, {counted(settings.samples, 'sample')} "
        f"per problem, temperature {settings.temperature:g}, top-p {settings.top_p:g}, "
        f"limit {settings.token_limit:,} tokens{grading}"
    )


def some_of(names: Sequence[str], most: int) -> str:
    listed = "; ".join(names[:most])
    return f"{listed}; and {len(names) - most:,} more" if len(names) > most else listed


def column_names(given: str | Sequence[str] | None) -> list[str]:
    """A list, or a text such as `topic,level` or `[topic, level]`."""
    names = [name.strip(" '\"") for name in given.strip("[]").split(",")] if isinstance(given, str) else given or ()
    return [name for name in names if name]


def is_maths(task: str) -> bool:
    return bool(re.match(r"(math|number)(?![\w.])", task))


def measure_of(task: str) -> str:
    """What the share of right replies is called, given an evaluation's `settings.task`. Logs have no golds."""
    return "agreement" if re.search(r"(?:^|, )agree(?![\w.])", task) else "accuracy"


def strict_json(value: object) -> str:
    """A dataclass becomes an object. Nan and infinity, which JSON does not have, become null."""
    return json.dumps(json.loads(json.dumps(value, default=vars), parse_constant=lambda _: None), indent=2)


def _with_interval(estimate: Estimate, write: Callable[[float], str], unit: str = "") -> str:
    if not math.isfinite(estimate.value):
        return "n/a"
    return f"{write(estimate.value)}{unit} [{write(estimate.low)}, {write(estimate.high)}]"
