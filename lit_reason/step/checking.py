"""The end of an evaluation: storing what a verdict needs besides the replies."""

import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from numbers import Real
from typing import Any

from lit_reason.records import Problem
from lit_reason.step.collector import Collector
from lit_reason.storage.evaluation import Checks, EvaluationWriter, ProblemFacts
from lit_reason.tasks.environment import needs_environment
from lit_reason.tasks.probing import Findings, Probe
from lit_reason.terminal import one_line

log = logging.getLogger(__name__)

_LONGEST_CELL = 80  # characters: a longer one is a text, and no category


def finish_evaluation(
    writer: EvaluationWriter, sets: Mapping[str, list[Problem]], collector: Collector, slices: Sequence[str] = ()
) -> None:
    """Call it on rank 0, once every row is saved. `slices` are the columns that the user named."""
    facts, doubts = {}, []
    failures = collector.task.grader.failures
    for name, problems in sets.items():
        rows = sorted(writer.whole_prompts(name), key=lambda row: (row.problem, row.sample))
        task = collector.task_of(problems[0])
        probe = Probe(task, problems, rows, collector.progress, collector.sampler.workload.folder)
        found = Findings() if needs_environment(task) else probe.run()  # a made-up reply has no environment
        facts[name] = [
            ProblemFacts(problem.cluster, _columns(problem, slices), found.faults.get(index))
            for index, problem in enumerate(problems)
        ]
        if found.doubt:
            doubts.append(one_line(found.doubt))
            log.warning(f"On {one_line(name)}: {doubts[-1]}")
    collector.task.grader.failures = failures  # that metric counts the model's replies only
    unscored = max(collector.task_of(problems[0]).unscored_traffic for problems in sets.values())
    writer.finish(Checks(scorer_doubts=doubts, slices=list(slices), problems=facts, unscored_traffic=unscored))


def _columns(problem: Problem, named: Sequence[str]) -> dict[str, str | float]:
    """The cells that could mark a slice."""
    found: dict[str, str | float] = {}
    for name, cell in _cells(problem.row):
        if cell is None or (isinstance(cell, float) and not math.isfinite(cell)) or not (text := str(cell).strip()):
            continue
        is_scalar = not isinstance(cell, list | tuple | Mapping)
        if name in named or (is_scalar and len(text) <= _LONGEST_CELL and text != problem.question):
            found[name] = float(cell) if isinstance(cell, Real) and not isinstance(cell, bool) else text
    return found


def _cells(row: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """An object's fields are columns too, as in `extra_info.topic`."""
    for name, cell in row.items():
        yield str(name), cell
        if isinstance(cell, Mapping):
            yield from ((f"{name}.{key}", value) for key, value in cell.items())
