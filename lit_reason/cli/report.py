"""`lit-reason report`."""

from pathlib import Path

from lit_reason.analysis.cost import Prices
from lit_reason.analysis.folders import is_one_compress
from lit_reason.analysis.runs import read_runs
from lit_reason.analysis.verdict import DEFAULT_MARGIN, check_margin
from lit_reason.analysis.wording import column_names
from lit_reason.errors import require
from lit_reason.terminal import one_line


def report(
    runs: list[str],
    *,
    output: str | None = None,
    margin: float | None = None,
    slices: str | None = None,
    monthly_requests: float | None = None,
    output_price: float | None = None,
    input_price: float | None = None,
    hour_price: float | None = None,
) -> None:
    """Write one self-contained HTML page, and its plots as PNG files, for one or more runs.

    Args:
        runs: Folders written by fit, validate, scale or baselines. The others are compared with the first. A folder
            of `compress` is given alone.
        output: The folder to write to. By default, report/ in the last run.
        margin: The loss of accuracy that the verdicts accept, as a share. By default 0.02, which is two points,
            or the margin of the `compress` run.
        slices: More columns to slice by, with commas between them.
        monthly_requests: For a folder of `compress`: the requests that you serve in a month. This and the three prices
            are by default those of the run's --baselines flags, or else examples.
        output_price: The price of a million sampled tokens, in any currency.
        input_price: The price of a million prompt tokens.
        hour_price: The price of an hour on the machine that ran `compress`.
    """
    check_margin(margin or 0)
    prices = Prices(hour_price, output_price, input_price, monthly_requests)
    folders = [Path(run).expanduser() for run in runs]
    target = Path(output).expanduser() if output else folders[-1] / "report"
    # Matplotlib is slow to load, so bad input is refused first.
    if is_one_compress(folders):
        from lit_reason.compression.findings import read_findings

        page = read_findings(folders[0], margin, column_names(slices), prices=prices).write_report(target)
    else:
        require(prices == Prices(), "only the report of a `compress` folder has money: give prices to `compare`")
        found = read_runs(folders)

        from lit_reason.analysis.report import write_report

        page = write_report(found, target, DEFAULT_MARGIN if margin is None else margin, column_names(slices))
    print(f"Report: {one_line(str(page))}")
