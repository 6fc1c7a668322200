"""The `code` task: the reply's program is run against the row's tests, in a sandbox."""

import logging
import math
import os
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

from lit_reason.errors import require
from lit_reason.records import Message, Problem
from lit_reason.sandbox.bubblewrap import Limits, find_bubblewrap
from lit_reason.sandbox.testing import Calls, Outcome, Tests, run_tests
from lit_reason.tasks.code_rows import BadTests, harness_imports, request_of, shows_all_its_tests, tests_of
from lit_reason.tasks.programs import program_in
from lit_reason.tasks.task import Audit, Completion, Task
from lit_reason.terminal import one_line

log = logging.getLogger(__name__)

_MOST_WORKERS, _AUDITED_ROWS = 8, 32
_SCORES = {Outcome.PASSED: 1.0, Outcome.FAILED: 0.0, Outcome.TIMED_OUT: 0.0, Outcome.UNFIT: None}


@dataclass(kw_only=True, eq=False)
class CodeTask(Task):
    """Right if the program in the reply's fenced blocks passes all the row's tests. Only scoring needs bubblewrap.

    Args:
        seconds: Processor time for one program, or for one input of a program that reads standard input.
        memory_mb: Memory for one program.
        workers: The programs that run at once; None is one a core, up to 8.
    """

    seconds: float = 5.0
    memory_mb: int = 1024
    workers: int | None = None

    name = "code"
    golds = "tests"
    rules = "the program in the blocks passes every test"
    fenced = True
    answer_opening, answer_tokens, answer_extent = "```python\n", 512, re.compile(r"(?s).*?```")

    def __post_init__(self) -> None:
        super().__post_init__()
        require(0 < self.seconds < math.inf, "--task.args.seconds must be a number above 0")
        require(type(self.memory_mb) is int and self.memory_mb >= 64, "--task.args.memory_mb must be 64 or more")
        require(self.workers is None or self.workers >= 1, "--task.workers must be 1 or more")

    @property
    def description(self) -> str:
        shown = {name: getattr(self, name) for name in ("seconds", "memory_mb", "pass_score")}
        own = [f"{name}={value:g}" for name, value in shown.items() if value != getattr(CodeTask, name)]
        return f"{self.name}({', '.join(own)})" if own else self.name

    def messages(self, problem: Problem) -> list[Message]:
        return problem.messages if problem.chat else [{"role": "user", "content": request_of(problem)}]

    def answer(self, reply: str) -> str | None:
        return program_in(reply)

    def gradable(self, problem: Problem) -> bool:
        return not isinstance(_tests(problem), BadTests)

    def check(self, problems: Sequence[Problem]) -> None:
        if bad := [(problem, tests) for problem in problems if isinstance(tests := _tests(problem), BadTests)]:
            first = one_line(f"in {one_line(bad[0][0].question, 40)!r}, {bad[0][1]}", 250)
            require(len(bad) < len(problems), f"no row has tests that can be run ({first}): mend the rows")
            log.warning(
                f"{len(bad):,} of {len(problems):,} rows have no tests that can be run, and get no score: {first}."
            )
        if shown := sum(map(shows_all_its_tests, problems)):
            cause = "the prompt shows it, so a program can pass by just returning that result"
            log.warning(f"{shown:,} of {len(problems):,} rows have only one assertion: {cause}. Add more.")
        (outcome,) = self._run([("def f(): return 1", Calls("assert f() == 1", ("f",)))])
        require(
            outcome is Outcome.PASSED,
            "even a trivial program fails: raise --task.args.seconds or --task.args.memory_mb",
        )

    def score_all(self, completions: Sequence[Completion]) -> Sequence[Any]:
        problems = {id(each.problem): each.problem for each in completions}  # equal questions may differ in tests
        found = {key: own for key, problem in problems.items() if not isinstance(own := _tests(problem), BadTests)}
        keys = [(each.answer, id(each.problem)) for each in completions]
        jobs = {(answer, key): (answer, found[key]) for answer, key in keys if answer and key in found}
        outcomes: dict[Any, Outcome] = dict(zip(jobs, self._run(list(jobs.values())), strict=True))
        ran = [outcomes[key] for key in keys if key in outcomes]
        if late := ran.count(Outcome.TIMED_OUT):
            self.grader.failures += late
            log.warning(f"{late} of {len(ran)} programs ran out of time, and score 0.")
        if unfit := ran.count(Outcome.UNFIT):
            log.warning(f"{unfit} programs get no score, since their tests exchange more with them than data.")
        return [_SCORES[outcomes.get(key, Outcome.FAILED)] if key[1] in found else None for key in keys]

    def audit(self, problems: Sequence[Problem], replies: Sequence[tuple[str, Problem]]) -> Audit:
        """Training would find a row that one fixed answer passes."""
        rows = list(filter(self.gradable, problems[:: math.ceil(len(problems) / _AUDITED_ROWS)]))
        jobs = [(_constant(value, tests), tests) for tests in map(tests_of, rows) for value in (None, True, 0)]
        weak = [rows[n // 3] for n, outcome in enumerate(self._run(jobs)) if outcome is Outcome.PASSED]
        weak = list({id(row): row for row in weak}.values())
        table = [["rows tried", str(len(rows))], ["passed by always giving None, True or 0", str(len(weak))]]
        warnings = [
            f"one fixed answer passes the tests of {one_line(row.question, 60)!r}: add tests" for row in weak[:3]
        ]
        return Audit("The tests", table, warnings)

    def _run(self, jobs: Sequence[tuple[str, Tests]]) -> list[Outcome]:
        find_bubblewrap()
        limits = Limits(self.seconds, max(self.timeout, 2 * self.seconds), self.memory_mb)
        with ThreadPoolExecutor(self.workers or min(len(os.sched_getaffinity(0)), _MOST_WORKERS)) as pool:
            return list(pool.map(lambda job: run_tests(*_completed(*job), limits), jobs))


def _tests(problem: Problem) -> Tests | BadTests:
    try:
        return tests_of(problem)
    except BadTests as fault:
        return fault


def _completed(program: str, tests: Tests) -> tuple[str, Tests]:
    """An indented block is the body of the function that the question began."""
    if isinstance(tests, Calls) and tests.given and program.lstrip("\r\n")[:1].isspace():
        return f"{tests.given.removesuffix(' ...')}\n{program}", replace(tests, given="")
    return program, replace(tests, given=harness_imports(program, tests) + tests.given)


def _constant(value: object, tests: Tests) -> str:
    if isinstance(tests, Calls):
        return "".join(f"def {name}(*_, **__): return {value}\n" for name in tests.names if name != "Solution")
    return f"print({value})"
