"""`lit-reason report`."""

from pathlib import Path

from lit_reason.analysis.folders import is_one_compress
from lit_reason.analysis.runs import read_runs
from lit_reason.analysis.verdict import DEFAULT_MARGIN, check_margin
from lit_reason.analysis.wording import column_names
from lit_reason.terminal import one_line


def report(
    runs: list[str], *, output: str | None = None, margin: float | None = None, slices: str | None = None
) -> None:
    """Write one self-contained HTML page, and its plots as PNG files, for one or more runs.

    Args:
        runs: Folders written by fit, validate, scale or baselines. The others are compared with the first. A folder
            of `compress` is given alone.
        output: The folder to write to. By default, report/ in the last run.
        margin: The loss of accuracy that the verdicts accept, as a share. By default 0.02, which is two points,
            or the margin of the `compress` run.
        slices: More columns to slice by, with commas between them.
    """
    check_margin(margin or 0)
    folders = [Path(run).expanduser() for run in runs]
    target = Path(output).expanduser() if output else folders[-1] / "report"
    # Matplotlib is slow to load, so bad input is refused first.
    if is_one_compress(folders):
        from lit_reason.compression.findings import read_findings

        page = read_findings(folders[0], margin, column_names(slices)).write_report(target)
    else:
        found = read_runs(folders)

        from lit_reason.analysis.report import write_report

        page = write_report(found, target, DEFAULT_MARGIN if margin is None else margin, column_names(slices))
    print(f"Report: {one_line(str(page))}")
