"""The report of a `compress` folder. Its first screen is for the person who decides whether to deploy the model."""

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from lit_reason.analysis import plots
from lit_reason.analysis.baselines import flags_of
from lit_reason.analysis.comparison import Comparison
from lit_reason.analysis.examples import before_and_after
from lit_reason.analysis.frontier import Point, points_table
from lit_reason.analysis.names import START, TRAINED, plainly
from lit_reason.analysis.report import write_page
from lit_reason.analysis.report_tiles import Bill, missing_prices, premises, tiles
from lit_reason.analysis.runs import Run, read_metrics
from lit_reason.analysis.standing import DOES_AS_WELL
from lit_reason.analysis.verdict import Outcome
from lit_reason.analysis.wording import counted, margin_points, some_of, token_words
from lit_reason.tasks.agree import PROSE_SET
from lit_reason.tasks.instructions import SET_NAME

_STATES = {"held": "held", "harmed": "were harmed", "unresolved": "showed no clear loss, but are too few to prove it"}
_OTHER_SETS = {SET_NAME: "general instructions", PROSE_SET: "requests for prose, checked only for their form"}
# The running pass ratio is DeepCompress's, and its fall from 1 looks like a loss of accuracy.
_CURVES = ("accuracy", "tokens_per_problem", "reward", "truncated")


def write_decision(
    folder: Path,
    output: Path,
    result: Comparison,
    *,
    second: Comparison | None,
    tried: Sequence[Point],
    free: str,
    training: Sequence[str],
    judged: bool,
    bill: Bill,
) -> Path:
    """`tried` are the free alternatives, and `free` says how the model stands against them.

    Unless `judged`, the result is that of the validation set.
    """
    tried = plainly(tried)
    pictures = {"frontier": plots.frontier_plot(tried)} if len(tried) > 1 else {}
    metrics = {name: each for name, each in read_metrics(folder / "fit").items() if name.partition("/")[2] in _CURVES}
    if metrics:
        pictures["training"] = plots.training_plot([Run(TRAINED, {}, metrics, [], [], [])], result.measure)
    return write_page(
        "report_decision.html.jinja",
        output,
        pictures,
        title=_title(result),
        result=result,
        second=second,
        sides=(START, TRAINED),
        tiles=tiles(result, bill),
        premises=premises(result, bill.prices),
        missing_prices=missing_prices(bill.prices),
        checked=list(_checked(result, len(tried) - 1, judged)),
        not_checked=list(_not_checked(result, judged)),
        examples=before_and_after(result),
        free=free,
        free_is_enough=bool(result.standing and result.standing.standing in DOES_AS_WELL),
        tried=tried,
        tried_table=points_table(tried, tried[0]),
        tried_flags={each.name: flags_of(each, tried[0]) for each in tried[1:]},
        training=training,
    )


def _title(result: Comparison) -> str:
    settings, verdict = result.base.settings, result.verdict
    finding = token_words(verdict.token_ratio.value) if verdict.outcome is Outcome.SHOWN else result.outcome
    return f"{Path(settings.policy).name} on {some_of(list(settings.sets), 3)}: {finding}"


def _checked(result: Comparison, alternatives: int, judged: bool) -> Iterator[str]:
    asked = f"{result.measure.capitalize()} and tokens on {counted(len(result.pairs), 'problem')}"
    unseen = "that had no part in training or in choosing the model" if judged else "of the validation set"
    yield f"{asked} {unseen}. A loss of up to {margin_points(result.margin)} was allowed."
    own = [each for each in result.verdict.slices if each.whole.base.evaluation is result.base]
    if states := Counter(each.state for each in own):
        yield (
            f"{counted(len(own), 'slice')} of them, such as the hard ones and the long ones: {states['held']} held, "
            f"{states['harmed']} harmed, and {states['unresolved']} too small to tell."
        )
    for other in (each for each in result.verdict.slices if each.whole.base.evaluation is not result.base):
        name = other.name.removeprefix("set ")
        what = _OTHER_SETS.get(name, f"problems of {name}")
        state = "were likely harmed" if other.likely_harmed and not other.harmed else _STATES[other.state]
        yield f"Another skill: {len(other.members):,} {what}, which {state}."
    if alternatives:
        yield f"{counted(alternatives, 'way')} to save tokens without training."


def _not_checked(result: Comparison, judged: bool) -> Iterator[str]:
    if not judged:
        yield "The test set, as the validation set gave no reason to."
    if result.measure == "agreement":
        yield "Whether the replies are right. With no labels, they were only compared with the starting model's."
    yield from (f"{line[0].upper()}{line[1:]}." for line in result.verdict.not_checked)
    if result.verdict.outcome is Outcome.SHOWN:
        yield "The copy on your server, which quantising may change. The command “verify” repeats this test there."
