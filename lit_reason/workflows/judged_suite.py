"""The suite that `compress` judged a model on, from the evaluation that it stored."""

import copy
import json
from collections.abc import Iterable
from dataclasses import fields, replace

from lit_reason.analysis.folders import TEST_SET
from lit_reason.config import Config
from lit_reason.errors import UserError, require
from lit_reason.evaluation.suite import Suite
from lit_reason.grading.prompt_format import PromptEncoder
from lit_reason.records import EvalSample, Problem
from lit_reason.settings import EvalProtocol
from lit_reason.step.collector import Collector
from lit_reason.step.fingerprints import reads_rows
from lit_reason.storage.evaluation import Evaluation
from lit_reason.tasks import MathTask, Task
from lit_reason.tasks.agree import PROSE_SET, StillProseTask
from lit_reason.tasks.instructions import SET_NAME, InstructionsTask, instruction_problems
from lit_reason.terminal import one_line

_CURE = "run `verify` in the folder where `compress` ran, or name the files in --data.train, --data.val or --data.test"


def judged_suite(judged: Evaluation, part: str, config: Config, encoder: PromptEncoder) -> Suite:
    """`part` is the folder that holds the evaluation. The run's data is read only if the stored rows lack something."""
    if SET_NAME in judged.sets or PROSE_SET in judged.sets:
        prose = [_problem_of(row, PROSE_SET) for row in judged.sets.get(PROSE_SET, ()) if not row.sample]
        general = {SET_NAME: InstructionsTask(), PROSE_SET: StillProseTask()}
        return _suite(judged, config, [*instruction_problems(), *prose], general)
    rows = ((name, row) for name, own in judged.sets.items() for row in own if not row.sample)
    tasks = dict.fromkeys(judged.sets, config.task)
    suite = _suite(judged, config, [_problem_of(row, name) for name, row in rows], _as_asked(tasks, part, config))
    if _is_whole(suite, judged, Collector(encoder, config.sampler, suite.task, tasks=suite.tasks)):
        return suite
    data = config.data
    data.task = config.task
    data.starting_replies = lambda problems, _: [["0"]] * len(problems)  # the stored golds take their place
    try:
        sets = (
            [data.read_training(), data.read_sets(data.val)[0]] if part == TEST_SET else [data.read_sets(data.test)[0]]
        )
    except UserError as error:
        raise UserError(f"this task needs the run's data, which cannot be read ({error}): {_CURE}") from error
    problems = [problem for named in sets for own in named.values() for problem in own]
    return _suite(judged, config, problems, _as_asked(data.tasks, part, config))


def _suite(judged: Evaluation, config: Config, problems: Iterable[Problem], tasks: dict[str, Task]) -> Suite:
    """The evaluation decides which of the problems are asked, in which order, and with which golds."""
    known: dict[tuple[str, str], Problem] = {}
    for problem in problems:
        known.setdefault((problem.question, problem.context), problem)

    def found(row: EvalSample) -> Problem:
        problem = known.get((row.question, row.context))
        require(problem, f"the data no longer has the test problem {one_line(row.question, 60)!r}: {_CURE}")
        return replace(known[row.question, row.context], gold=row.gold)

    sets = {name: [found(row) for row in rows if not row.sample] for name, rows in judged.sets.items()}
    for name, facts in judged.checks.problems.items():
        sets[name] = [replace(problem, cluster=own.cluster) for problem, own in zip(sets[name], facts, strict=True)]
    settings = judged.settings
    protocol = EvalProtocol(**{each.name: getattr(settings, each.name) for each in fields(EvalProtocol)})
    steps = config.trainer["max_steps"]
    return Suite(sets, config.task, tasks, protocol, settings.seed, config.own_parts, steps=steps)


def _problem_of(row: EvalSample, source: str) -> Problem:
    given = json.loads(row.context or "[]")
    turns = [each for each in given if "role" in each]
    if turns and turns[-1]["role"] == "tool":  # the context is then the whole chat
        chat = turns
    else:
        chat = [*turns, {"role": "user", "content": row.question}] if given else []
    tools = tuple(each for each in given if "role" not in each)
    return Problem(row.question, row.gold, row.difficulty, tuple(chat), tools, source=source)


def _is_whole(suite: Suite, judged: Evaluation, collector: Collector) -> bool:
    """A stored row has no other columns, no task of its source's own, and only the trimmed text of its question."""
    if reads_rows(suite.task) or suite.task.description != judged.settings.task:
        return False
    stored = {
        (name, row.prompt): round(row.prompt_tokens * row.prompt_size)
        for name, own in judged.sets.items()
        for row in own
    }
    return all(
        stored[each.set_name, each.index] in (0, len(collector.encoder.encode(collector.chat(each.prompt.problems))))
        for each in suite.prompts()
    )


def _as_asked(tasks: dict[str, Task], part: str, config: Config) -> dict[str, Task]:
    """A set of --data.test is asked without the run's instruction, unless both are maths."""
    asked = {name: copy.copy(task) for name, task in tasks.items()}
    for task in asked.values() if part != TEST_SET else ():
        task.own_prompt = not (isinstance(config.task, MathTask) and isinstance(task, MathTask))
    return asked
