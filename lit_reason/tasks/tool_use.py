"""What makes a task's replies episodes: tools and environments, as TRL takes them."""

import functools
import inspect
import json
import pkgutil
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from lit_reason.errors import UserError, require
from lit_reason.records import Problem
from lit_reason.seeds import derive_seed
from lit_reason.terminal import one_line

Function = Callable[..., Any]
Factory = Callable[[], Any]

NOT_PACKABLE = (
    "episodes with tools cannot share a prompt: set --data.problems_per_prompt and --eval.problems_per_prompt to 1"
)
_RESERVED = ("reset", "get_reward")
_ROWS_A_PROMPT = 10  # with this many on average, the prompt is a preamble, and the environment sets the task


@dataclass(eq=False)
class ToolUse:
    """The arguments are those of `TaskSettings`, as names or as the objects themselves. Names are imported late."""

    tools: Sequence[Function | str] | Function | str | None = None
    environment: Mapping[str, Factory] | Factory | str | None = None
    max_turns: int | None = None
    concurrency: int = 256

    def __post_init__(self) -> None:
        require(self.tools or self.environment, "an episode needs tools: set --task.tools or --task.environment")
        require(self.max_turns is None or self.max_turns >= 1, "--task.max_turns must be 1 or more")
        require(self.concurrency >= 1, "--task.concurrency must be 1 or more")

    @property
    def settings(self) -> dict[str, Any]:
        """As flags would give them."""
        given = self.environment.values() if isinstance(self.environment, Mapping) else _listed(self.environment)
        return {
            "tools": list(map(_name_of, _listed(self.tools))) or None,
            "environment": ", ".join(map(_name_of, given)) or None,
            "max_turns": self.max_turns,
            "concurrency": self.concurrency,
        }

    @functools.cached_property
    def functions(self) -> list[Function]:
        found = [function for each in _listed(self.tools) for function in _listed(_imported(each, "tools"))]
        require(all(map(inspect.isroutine, found)), "--task.tools must name functions, or a list of them")
        return found

    @functools.cached_property
    def factories(self) -> dict[str | None, Factory]:
        """By the `environment` column of the rows that they serve, or under None for all rows."""
        found = _imported(self.environment, "environment")
        factories: Any = dict(found) if isinstance(found, Mapping) else {None: found} if found else {}
        require(all(map(callable, factories.values())), "--task.environment must name a class, and not its instance")
        return factories

    @functools.cached_property
    def classes(self) -> dict[Factory, type]:
        """What each factory makes."""
        classes = {factory: _class_made_by(factory) for factory in self.factories.values()}
        for each in classes.values():
            require(hasattr(each, "reset"), f"the environment {each.__name__} has no method `reset`: add one")
        return classes

    @property
    def code(self) -> list[Any]:
        """All that the user wrote, to tell when it has changed."""
        return [*self.functions, *self.factories.values(), *self.classes.values()]

    @property
    def gives_rewards(self) -> bool:
        return any(hasattr(each, "get_reward") for each in self.classes.values())

    def factory(self, problem: Problem) -> Factory | None:
        if None in self.factories or not self.factories:
            return self.factories.get(None)
        name = str(problem.row.get("environment"))
        known = ", ".join(map(str, self.factories))
        require(name in self.factories, f"a row's `environment` is {one_line(name, 40)}: set it to one of {known}")
        return self.factories[name]

    def offered(self, problem: Problem, environment: Any = None) -> dict[str, Function]:
        """The tools by name. The environment's public methods are among them, and are bound if it is given."""
        tools = {function.__name__: function for function in self.functions}
        if factory := self.factory(problem):
            for name, method in inspect.getmembers(self.classes[factory], inspect.isfunction):
                if name not in _RESERVED and not name.startswith("_"):
                    tools[name] = method if environment is None else getattr(environment, name)
        return tools

    def told_apart(self, problems: list[Problem]) -> list[Problem]:
        """Where a few prompts fill all the rows, each row is a task of its own, and no copy of another."""
        prompts = {(problem.question, problem.context) for problem in problems}
        if not self.environment or _ROWS_A_PROMPT * len(prompts) > max(len(problems), _ROWS_A_PROMPT):
            return problems
        seen = Counter[str]()
        found = []
        for problem in problems:
            cells = json.dumps(dict(problem.row), default=str)
            seen[cells] += 1
            # Digits of a fixed width, so that no slice by words or by length comes of it.
            found.append(replace(problem, instance=f"{derive_seed(cells, seen[cells]):020d}"))
        return found


def _listed(given: Any) -> list[Any]:
    return list(given) if isinstance(given, list | tuple) else [given] if given else []


def _name_of(given: Any) -> str:
    named = getattr(given, "func", given)  # of a functools.partial
    return given if isinstance(given, str) else f"{named.__module__}.{getattr(named, '__qualname__', 'unnamed')}"


def _imported(given: Any, flag: str) -> Any:
    try:
        return pkgutil.resolve_name(given) if isinstance(given, str) else given
    except (Exception, SystemExit) as error:
        raise UserError(
            f"cannot import {given} ({one_line(repr(error), 200)}): set --task.{flag} to a module.name in the working "
            "folder, or in Python pass tools= or environment_factory="
        ) from error


def _class_made_by(factory: Factory) -> type:
    """An instance may be costly, so one is made only where nothing else tells."""
    if inspect.isclass(named := getattr(factory, "func", factory)):
        return named
    try:
        return type(factory())
    except Exception as error:
        raise UserError(f"{_name_of(factory)} raised {one_line(repr(error), 300)}: mend it") from error
