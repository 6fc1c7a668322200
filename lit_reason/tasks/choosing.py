"""From what a user names to a task, and from a task to the settings that build it again."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from lit_reason.errors import UserError, require
from lit_reason.tasks import (
    AgreeTask,
    ChoiceTask,
    CodeTask,
    ExactTask,
    FunctionTask,
    JsonTask,
    JudgeTask,
    LabelTask,
    MathTask,
    NumberTask,
    Task,
)
from lit_reason.tasks.environment import EnvironmentTask, with_tools
from lit_reason.tasks.function import import_named
from lit_reason.tasks.tool_use import ToolUse

BUILT_IN: dict[str, type[Task]] = {
    task.name: task for task in (MathTask, NumberTask, ChoiceTask, LabelTask, ExactTask, JsonTask, CodeTask, JudgeTask)
}
BUILT_IN |= {AgreeTask.name: AgreeTask, EnvironmentTask.name: EnvironmentTask}
FUNCTION = "function:"  # before a stored name: there is no need to import it to prompt the model or to read a reply


@dataclass
class TaskSettings:
    """How a problem is put to the model, and how its reply is scored.

    Args:
        name: math, number, choice, label, exact, json, code, judge, agree, or the module.name of a reward function or a
            Task. --task sets this. null is agree for a log, and otherwise math.
        pass_score: The score from which a reply counts as correct.
        timeout: Seconds for one call of your own scoring code or of the judge, for a program that waits, or for a tool.
        schema: For json: a JSON Schema that replies must fit, or the path of one.
        args: Other arguments: labels for label, seconds and memory_mb for code, rubric and max_tokens for judge,
            weights for several functions, or your own class's.
        url: For judge and agree: the judge's server, as in http://localhost:8000/v1. Its key is read from
            LIT_REASON_JUDGE_API_KEY.
        model: For judge: the server's name for it; null is the only model that it serves.
        workers: For code: the programs that run at once; null is one a core, up to 8. For judge: requests; null is 16.
        tools: The module.name of a list of functions, as TRL takes them. The model calls them until it answers.
        environment: The module.name of an environment's class, as TRL takes it. Its methods are tools, and its
            get_reward takes the place of math.
        max_turns: The most replies of the model in an episode; null leaves only the limit on its tokens.
        concurrency: The episodes that run at once, each with its own thread and environment.
    """

    name: str | None = None
    pass_score: float = 1.0
    timeout: float = 60.0
    schema: dict[str, Any] | str | None = None
    args: dict[str, Any] | None = None
    url: str | None = None
    model: str | None = None
    workers: int | None = None
    tools: list[str] | str | None = None
    environment: str | None = None
    max_turns: int | None = None
    concurrency: int = ToolUse.concurrency


AnyTask = Task | TaskSettings | Mapping[str, Any] | Callable[..., Any] | Sequence[Callable[..., Any]] | str


def make_task(given: AnyTask, **tool_use: Any) -> Task:
    """`tool_use` holds arguments of `ToolUse`, which replace those in the task's settings."""
    if tool_use and isinstance(given, Mapping):
        return make_task({**given, **tool_use})
    if tool_use:
        return with_tools(make_task(given), ToolUse(**tool_use))
    if isinstance(given, Task):
        return given
    if isinstance(given, Sequence) and not isinstance(given, str):
        return FunctionTask(given)
    if callable(given):
        return given() if isinstance(given, type) and issubclass(given, Task) else FunctionTask(given)
    settings = {"name": given} if isinstance(given, str) else given if isinstance(given, Mapping) else vars(given)
    defaults = vars(TaskSettings())
    options: Any = {key: value for key, value in settings.items() if key not in defaults or value != defaults[key]}
    if tool_use := {key: options.pop(key) for key in ToolUse.__dataclass_fields__ if key in options}:
        return with_tools(make_task(options), ToolUse(**tool_use))
    name = options.pop("name", "math")
    if "," in name and not name.startswith(FUNCTION):
        name = FUNCTION + name
    options |= options.pop("args", {})
    require("." in name or name in BUILT_IN, f"there is no task {name!r}: use {', '.join(BUILT_IN)} or a module.name")
    found = name.removeprefix(FUNCTION) if name.startswith(FUNCTION) else BUILT_IN.get(name) or import_named(name)
    try:
        if isinstance(found, type) and issubclass(found, Task):
            common = {key: options.pop(key) for key in ("pass_score", "timeout") if key in options}
            found, options = found(**options), common  # its own __init__ need not take the common ones
        if isinstance(found, Task):
            vars(found).update(options)
            Task.__post_init__(found)
            return found
        require(
            callable(found) or name.startswith(FUNCTION),
            f"the task {name} is neither a function nor a Task: name one of those in --task",
        )
        return FunctionTask(name.removeprefix(FUNCTION), **options)
    except TypeError as error:
        raise UserError(f"the task {name} cannot be built ({error}): correct the --task flags") from error


def stored_settings(task: Task) -> dict[str, Any]:
    own = task.own_settings
    name, schema = FUNCTION * isinstance(task, FunctionTask) + task.name, own.pop("schema", None)
    # A user's class may have arguments with these names, which an export must keep among its `args`.
    flags = {key: own.pop(key, None) for key in ("url", "model", "workers") if name in BUILT_IN}
    stored = {"name": name, "pass_score": task.pass_score, "timeout": task.timeout, "schema": schema}
    stored |= task.tool_use.settings if task.tool_use else {}
    return stored | {"args": own or None} | {key: value for key, value in flags.items() if value is not None}
