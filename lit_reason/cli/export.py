"""`lit-reason export`."""

from lit_reason.cli.parsing import call_with_flags
from lit_reason.workflows.export import export


def run(argv: list[str]) -> None:
    print(call_with_flags(export, argv).summary)
