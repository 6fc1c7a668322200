"""The free alternatives in plain words. Their short names are those of their folders."""

from collections.abc import Sequence
from dataclasses import replace

from lit_reason.analysis.frontier import Point
from lit_reason.analysis.wording import counted
from lit_reason.storage.evaluation import EvalSettings
from lit_reason.terminal import one_line

START, TRAINED = "starting model", "trained model"


def plainly(points: Sequence[Point]) -> list[Point]:
    """Renamed by what each changes of the one called `base`. A run keeps the name of its folder."""
    base = next((each.evaluation.settings for each in points if each.name == "base"), None)
    if not base:
        return list(points)
    names = [(each.free and plain_name(each.evaluation.settings, base)) or each.name for each in points]
    fixed = {"base": START, "trained": TRAINED}
    return [replace(each, name=fixed.get(name, name)) for each, name in zip(points, names, strict=True)]


def plain_name(own: EvalSettings, base: EvalSettings) -> str:
    if own.force_answer and not base.force_answer:
        return f"made to answer after {counted(own.token_limit, 'token')}"
    if own.problems_per_prompt != base.problems_per_prompt:
        return f"{counted(own.problems_per_prompt, 'question')} in one prompt"
    if own.brief_text != base.brief_text:
        return f"told “{one_line(own.brief_text.removeprefix(base.brief_text), 50)}”"
    if own.thinking != base.thinking:
        return "thinking turned off"
    return "told to be brief" if own.brief != base.brief else ""
