"""Markdown tables that are printed a row at a time, so that a part which runs out of time leaves what it found."""

import traceback
from collections.abc import Callable, Sequence

FAILED = "FAILED"


def print_header(title: str, *columns: str) -> None:
    print(f"\n## {title}\n\n| {' | '.join(columns)} |\n{'|---' * len(columns)}|")


def print_row(labels: Sequence[str], measure: Callable[..., list[str]], *arguments: object) -> bool:
    """Says if the row passed. One that raises does not stop the others."""
    try:
        cells = measure(*arguments)
    except (Exception, SystemExit) as error:
        traceback.print_exc()
        cells = [type(error).__name__, FAILED]
    print(f"| {' | '.join([*labels, *cells])} |")
    return FAILED not in cells


def verdict(passed: bool) -> str:
    return "passed" if passed else FAILED
