"""What cannot work with episodes, found before any weights are loaded."""

import inspect
from collections.abc import Sequence

from lit_reason.errors import UserError, require
from lit_reason.records import Problem
from lit_reason.step.collector import Collector
from lit_reason.step.episodes.dialogue import Dialogue
from lit_reason.step.replies import ReplyReader
from lit_reason.terminal import one_line


def check_episodes(collector: Collector, problems: Sequence[Problem], stop_ids: frozenset[int]) -> None:
    """Of one set."""
    tool_use = collector.task_of(problems[0]).tool_use
    cure = "set --task.environment to the class whose `reset` gives the task"
    require(problems[0].question or (tool_use and tool_use.environment), f"the problems have no question: {cure}")
    if not tool_use:
        return
    reader = ReplyReader(collector.encoder, stop_ids, lenient=False)
    for factory, problem in {tool_use.factory(each): each for each in problems}.items():
        Dialogue(collector.chat([problem]), reader).check()
        if not factory:
            continue
        columns = dict.fromkeys(problem.row.keys() - (set() if None in tool_use.factories else {"environment"}))
        try:
            inspect.signature(tool_use.classes[factory].reset).bind(None, **columns)  # type: ignore[attr-defined]
        except TypeError as error:
            raise UserError(
                f"the environment's reset cannot be called ({error}): it is given the columns "
                f"{one_line(', '.join(sorted(columns)) or 'of an empty row', 300)}, so add **kwargs or the column"
            ) from error
