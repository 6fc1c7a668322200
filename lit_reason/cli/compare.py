"""`lit-reason compare`."""

import math
import sys
from pathlib import Path

from lit_reason.analysis import comparison
from lit_reason.analysis.frontier import points_table
from lit_reason.analysis.ranking import rank
from lit_reason.analysis.runs import holds_baselines, read_baselines, short_names, unfinished_baselines
from lit_reason.analysis.verdict import DEFAULT_MARGIN, Outcome, check_margin
from lit_reason.errors import require
from lit_reason.storage.evaluation import Evaluation, read_evaluation, read_first_and_last, skipped_note
from lit_reason.storage.files import replace_file
from lit_reason.terminal import table


def compare(
    runs: list[str],
    *,
    margin: float = DEFAULT_MARGIN,
    input_price: float | None = None,
    output_price: float | None = None,
    worse: int = 10,
    json: bool = False,
    plot: str | None = None,
) -> None:
    """Say whether TUNED spends fewer tokens than BASE without losing more accuracy than the margin allows.

    It exits with 0 if the saving is shown, 3 if TUNED is worse, 4 if the result is inconclusive, and 2 on bad input.

    Args:
        runs: BASE and one or more TUNED, each a run folder or an eval/step-* folder. If you give only one run, its
            first evaluation is compared with its last. Add the folder that `baselines` wrote to compare with the free
            alternatives too.
        margin: The loss of accuracy that you accept, as a share: 0.02 is two points.
        input_price: The price of a million prompt tokens, to show the cost of 1,000 correct answers.
        output_price: The price of a million sampled tokens.
        worse: How many of the problems that got worse to list.
        json: Print one JSON object with the verdict, its reasons and the figures, in place of the text.
        plot: A PNG file to draw accuracy against tokens in, with the frontier.
    """
    check_margin(margin)
    require(worse >= 0, f"--worse is {worse}: give 0 or more")
    require((input_price is None) == (output_price is None), "give both --input_price and --output_price")
    prices = None if input_price is None or output_price is None else (input_price, output_price)
    require(not prices or (min(prices) >= 0 and 0 < sum(prices) < math.inf), "prices must not be negative or both 0")
    require(plot is None or plot.lower().endswith(".png"), f"--plot is {plot}: give a file name that ends in .png")
    folders = [Path(run).expanduser() for run in runs]
    others, baselines = ([each for each in folders if holds_baselines(each) is kind] for kind in (False, True))
    require(len(baselines) <= 1, "two folders of `baselines` were given: give the one of the starting model")
    require(others, f"{runs[0]} holds only the free alternatives: add a run, or compare two folders in its baselines/")
    free = read_baselines(baselines[0]) if baselines else {}
    read = list(map(read_evaluation, others))
    latest = dict(zip(short_names(others), read, strict=True))
    notes = [note for path, evaluation in zip(others, read, strict=True) for note in skipped_note(path, evaluation)]
    base, tuned = _sides(others, latest, free)
    for evaluation in tuned.values() or [base[1]]:
        refusal = f"both sides are {base[1].folder}: give two evaluations, or a run that has finished two."
        require(not base[1].folder.samefile(evaluation.folder), " ".join([refusal, *notes]))
    ranking = rank(base, tuned, free, margin)
    result = ranking.comparison
    result.notes.extend([*notes, *(note for folder in baselines for note in unfinished_baselines(folder, free))])
    if plot:
        from lit_reason.analysis.plots import frontier_plot  # matplotlib is slow to load

        replace_file(Path(plot).expanduser(), frontier_plot(ranking.points))
    if json:
        print(comparison.comparison_json(result, prices, ranking.points))
    else:
        overview = [table(points_table(ranking.points, ranking.base))] if len(ranking.points) > 2 else []
        print("\n\n".join([*overview, comparison.comparison_text(result, prices, worse)]))
    if result.verdict.outcome is not Outcome.SHOWN:
        sys.exit(result.verdict.outcome.value)


def _sides(
    folders: list[Path], latest: dict[str, Evaluation], free: dict[str, Evaluation]
) -> tuple[tuple[str, Evaluation], dict[str, Evaluation]]:
    """The base with its name, and the tuned ones. The baselines' own base serves where no other is given."""
    (name, first), *later = latest.items()
    if len(folders) == 1 and ((start := read_first_and_last(folders[0])[0]).folder != first.folder or not free):
        return (f"{name}, step {start.settings.step}", start), latest
    if free and not (later and comparison.same_model(first, free["base"])):
        return ("base", free["base"]), latest
    return (name, first), dict(later)
