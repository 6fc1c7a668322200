"""`lit-reason compare`."""

import math
import sys
from pathlib import Path

from lit_reason.analysis import comparison
from lit_reason.analysis.folders import rank_folders
from lit_reason.analysis.frontier import points_table
from lit_reason.analysis.verdict import Outcome
from lit_reason.analysis.wording import column_names
from lit_reason.errors import require
from lit_reason.storage.files import replace_file
from lit_reason.storage.ownership import PNG_MARK, require_own
from lit_reason.terminal import table


def compare(
    runs: list[str],
    *,
    margin: float | None = None,
    slices: str | None = None,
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
            alternatives too. A folder of `compress` is given alone.
        margin: The loss of accuracy that you accept, as a share. By default 0.02, which is two points, or the
            margin of the `compress` run.
        slices: More columns to slice by, with commas between them.
        input_price: The price of a million prompt tokens, to show the cost of 1,000 correct answers.
            Episodes with tools are judged at these prices.
        output_price: The price of a million sampled tokens.
        worse: How many of the problems that got worse to list.
        json: Print one JSON object with the verdict, its reasons and the figures, in place of the text.
        plot: A PNG file to draw accuracy against tokens in, with the frontier.
    """
    require(worse >= 0, f"--worse is {worse}: give 0 or more")
    require((input_price is None) == (output_price is None), "give both --input_price and --output_price")
    prices = None if input_price is None or output_price is None else (input_price, output_price)
    require(not prices or (min(prices) >= 0 and 0 < sum(prices) < math.inf), "prices must not be negative or both 0")
    require(plot is None or plot.lower().endswith(".png"), f"--plot is {plot}: give a file name that ends in .png")
    if plot:
        require_own(Path(plot).expanduser(), PNG_MARK)
    ranking = rank_folders(runs, margin, column_names(slices), prices)
    result = ranking.comparison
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
