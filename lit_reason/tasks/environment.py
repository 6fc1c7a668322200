"""A task whose episodes are scored by their environment."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from lit_reason.errors import require
from lit_reason.records import Problem
from lit_reason.tasks.function import FunctionTask
from lit_reason.tasks.maths import MathTask
from lit_reason.tasks.packing import MISSING, Piece
from lit_reason.tasks.task import Completion, Task
from lit_reason.tasks.tool_use import ToolUse


class EnvironmentTask(Task):
    """It adds nothing to the environment's `get_reward`."""

    name = "environment"

    def read(self, text: str, count: int, **how: Any) -> tuple[list[Piece], bool]:
        """An agent that has done its work need say nothing more."""
        [piece], _ = super().read(text, count, **how)
        if piece.error != MISSING:
            return [piece], not piece.error
        return [replace(piece, answer="", error=None)], True

    def score_all(self, completions: Sequence[Completion]) -> list[None]:
        """As in TRL, the environment also says what an episode that was cut off is worth."""
        return [None] * len(completions)

    def check(self, problems: Sequence[Problem]) -> None:
        cure = "name a class that has one in --task.environment, or set --task to what scores the last reply"
        require(self.tool_use and self.tool_use.gives_rewards, f"there is no environment with `get_reward`: {cure}")


def with_tools(task: Task, tool_use: ToolUse) -> Task:
    """A copy whose replies are episodes. An environment that gives rewards takes the place of the default task."""
    if type(task) is MathTask and tool_use.gives_rewards:
        task = EnvironmentTask(pass_score=task.pass_score, timeout=task.timeout)
    task = copy.copy(task)
    task.tool_use = tool_use
    return task


def needs_environment(task: Task) -> bool:
    """Whether an episode's score can depend on the state that it left its environment in."""
    tool_use = task.tool_use
    return bool(tool_use and tool_use.environment and (tool_use.gives_rewards or isinstance(task, FunctionTask)))
