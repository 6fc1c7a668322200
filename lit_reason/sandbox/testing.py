"""A program against its tests. The tests and the expected results never enter the program's sandbox."""

import enum
import math
import os
import re
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any

from lit_reason.sandbox import inside
from lit_reason.sandbox.bubblewrap import BrokenSandbox, Limits, OutOfTime, OverLimit, Sandbox
from lit_reason.sandbox.values import encode

_TOLERANCE = 1e-6
_DECIMAL = re.compile(r"\d\.\d")


class Outcome(enum.Enum):
    PASSED = enum.auto()
    FAILED = enum.auto()
    TIMED_OUT = enum.auto()
    UNFIT = enum.auto()  # the tests need more than data to pass between them and the program


@dataclass(frozen=True)
class Calls:
    """Python that calls the program, and raises if it is wrong."""

    tests: str
    names: tuple[str, ...]  # what the tests take from the program
    before: str = ""  # run first, beside the tests
    given: str = ""  # run first, beside the program
    cases: Any = None  # the tests' variable `cases`
    in_place: bool = False  # the tests see a changed argument even if the call returns something

    def run(self, program: str, limits: Limits) -> Outcome:
        tests = {"before": self.before, "names": self.names, "tests": self.tests, "cases": encode(self.cases, id)}
        tests["in_place"] = self.in_place
        with ExitStack() as running:
            with ExitStack() as ours:  # with our ends closed, each side learns when the other has gone
                ends = [*os.pipe(), *os.pipe()]
                for end in ends:
                    ours.callback(os.close, end)
                job = {"sources": [self.given, program], "in_place": self.in_place}
                tested = running.enter_context(Sandbox(job, limits, "", ends[::3]))
                tester = running.enter_context(Sandbox({"tests": tests}, limits, "", ends[2:0:-1]))
            status = tester.wait(tested)
        return {inside.PASSED: Outcome.PASSED, inside.UNFIT: Outcome.UNFIT}.get(status, Outcome.FAILED)


@dataclass(frozen=True)
class Pairs:
    """Standard input, and the output that is due. Each pair gets a new sandbox, and its own time."""

    pairs: tuple[tuple[str, str], ...]
    given: str = ""  # run before the program

    def run(self, program: str, limits: Limits) -> Outcome:
        has_decimals = any(_DECIMAL.search(due) for _, due in self.pairs)
        for given, due in self.pairs:
            with Sandbox({"sources": [self.given, program]}, limits, given) as sandbox:
                if sandbox.wait() or not same_output(sandbox.output.decode(errors="replace"), due, has_decimals):
                    return Outcome.FAILED
        return Outcome.PASSED


Tests = Calls | Pairs


def run_tests(program: str, tests: Tests, limits: Limits) -> Outcome:
    try:
        with suppress(BrokenSandbox):  # a scheduler's signal reaches every process once, and the step must still end
            return tests.run(program, limits)
        return tests.run(program, limits)
    except OutOfTime:
        return Outcome.TIMED_OUT
    except OverLimit:
        return Outcome.FAILED


def same_output(printed: str, due: str, has_decimals: bool = False) -> bool:
    """Word by word. A number may be near a decimal that is due. In a row that has decimals, 2.0 may stand for 2."""
    words, wanted = printed.split(), due.split()
    return len(words) == len(wanted) and all(
        a == b or (("." in b or (has_decimals and "." in a)) and _near(a, b))
        for a, b in zip(words, wanted, strict=True)
    )


def _near(word: str, due: str) -> bool:
    with suppress(ValueError):
        return math.isclose(float(word), float(due), rel_tol=_TOLERANCE, abs_tol=_TOLERANCE)
    return False
