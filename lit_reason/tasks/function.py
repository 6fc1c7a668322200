"""A reward function written for TRL or verl, as a task."""

import copy
import inspect
import math
import pkgutil
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any, NoReturn

from lit_reason.errors import UserError, require
from lit_reason.records import Message, Problem
from lit_reason.tasks.scoring import call_guarded, checked_score
from lit_reason.tasks.task import Completion, Task
from lit_reason.tasks.tool_calls import tool_calls, with_json_calls
from lit_reason.terminal import one_line

_REPLIES_A_CALL = 64  # enough for a function to batch its work, and few enough for one time limit to suit any step

Function = Callable[..., Any]


@dataclass(eq=False)
class FunctionTask(Task):
    """A function with a `solution_str` or `solution_strs` parameter is called as verl calls it, any other as TRL does.

    Args:
        function: The function, or its `module.name`, which is imported only when something is to be scored. Several
            may be given as a list, or as names with commas between them.
        weights: One for each function; None is 1 for each. The score is the weighted sum.
    """

    function: Function | str | Sequence[Function | str]
    weights: Sequence[float] | None = None

    reader_version = 2

    def __post_init__(self) -> None:
        super().__post_init__()
        given = self.function.split(",") if isinstance(self.function, str) else self.function
        self._given: list[Any] = list(given) if isinstance(given, Sequence) else [given]
        self._weights = [1.0] * len(self._given) if self.weights is None else self.weights
        is_list = isinstance(self._weights, Sequence) and all(isinstance(each, int | float) for each in self._weights)
        require(
            is_list and len(self._weights) == len(self._given) and 0 < max(self._weights, default=0) < math.inf,
            f"the task {self.name} needs one weight for each function, and one above 0: correct --task.args.weights",
        )

    @property
    def name(self) -> str:
        return ",".join(map(_name_of, self._given))

    @property
    def own_settings(self) -> dict[str, Any]:
        return {} if self.weights is None else {"weights": list(self.weights)}

    @property
    def functions(self) -> list[Function]:
        return [import_named(each.strip()) if isinstance(each, str) else each for each in self._given]

    def check(self, problems: Sequence[Problem]) -> None:
        for function in self.functions:
            given = _arguments(function, [Completion(problem, "", None) for problem in problems[:1000]])
            given |= {"environments": []} if self.tool_use and self.tool_use.environment else {}
            try:
                inspect.signature(function).bind(**_accepted(function, given))
            except TypeError as error:
                raise UserError(
                    f"the task {_name_of(function)} cannot be called ({error}): "
                    f"it is given {one_line(', '.join(given), 300)}, so rename the parameter or the column"
                ) from error

    def score_all(self, completions: Sequence[Completion]) -> Sequence[Any]:
        columns = [self._scores(function, completions) for function in self.functions]
        is_plain = len(columns) == 1 and self.weights is None
        return columns[0] if is_plain else list(map(self._weighted, zip(*columns, strict=True)))

    def _weighted(self, results: Sequence[Any]) -> dict[str, Any] | None:
        """The mean says what is correct, since a reward for the format alone would bring the sum to the pass score."""
        scores = (checked_score(self.name, result, self.pass_score)[0] for result in results)
        given = [(weight, score) for weight, score in zip(self._weights, scores, strict=True) if not math.isnan(score)]
        total = sum(weight * score for weight, score in given)
        due = self.pass_score * sum(max(weight, 0) for weight, _ in given)
        return {"score": total, "acc": total >= due} if given else None

    def _scores(self, function: Function, completions: Sequence[Completion]) -> list[Any]:
        """The lower of a reply's scores without its thinking and with it, so that thinking can cost but never earn."""
        size = 1 if _takes(function, "solution_str") else _REPLIES_A_CALL
        scores: list[Any] = []
        for start in range(0, len(completions), size):
            whole = list(completions[start : start + size])
            bare = [replace(each, text=_without_thoughts(each)) for each in whole]
            has_thinking = any(one.text != other.text for one, other in zip(whole, bare, strict=True))
            results = [self._call(function, part) for part in ([bare, whole] if has_thinking else [whole])]
            scores += [min(own, key=self._merit) for own in zip(*results, strict=True)]
        return scores

    def _merit(self, result: Any) -> tuple[bool, bool, float]:
        score, correct = checked_score(self.name, result, self.pass_score)
        return not math.isnan(score), correct, score

    def _call(self, function: Function, completions: Sequence[Completion]) -> Sequence[Any]:
        name = _name_of(function)
        given = call_guarded(name, self.timeout, function, **_accepted(function, _arguments(function, completions)))
        given = [given] if _takes(function, "solution_str") else given.tolist() if hasattr(given, "tolist") else given
        require(
            isinstance(given, list | tuple) and len(given) == len(completions),
            f"the task {name} gave {one_line(repr(given), 60)} for {len(completions)} completions: "
            "return a list with one score for each",
        )
        return given

    def _answer_in(self, said: str, question: str, finished: bool) -> str | None:
        """As in TRL and verl, the function says what a reply that was cut off is worth."""
        return said


def _name_of(function: Function | str) -> str:
    if isinstance(function, str):
        return function
    named: Any = getattr(function, "func", function)  # of a functools.partial
    return f"{named.__module__}.{getattr(named, '__qualname__', type(named).__qualname__)}"


def _without_thoughts(completion: Completion) -> str:
    """An ellipsis stands for each thought. The tags and the spaces by them stay, for rewards that check the format."""
    parts = ["", *re.split("(</?think>)", completion.text), ""]
    for place in range(1, len(parts), 2):
        if parts[place - 1] == "<think>" or parts[place + 1] == "</think>" or completion.answer is None:
            parts[place] = re.sub(r"(?s)\S(?:.*\S)?", "…", parts[place])
    return "".join(parts)


def _takes(function: Function, parameter: str) -> bool:
    return parameter in inspect.signature(function).parameters


def _arguments(function: Function, completions: Sequence[Completion]) -> dict[str, Any]:
    if _takes(function, "solution_str"):
        return _as_verl_calls(completions[0])
    if _takes(function, "solution_strs"):
        each_call = list(map(_as_verl_calls, completions))
        names = ("data_source", "solution_str", "ground_truth", "extra_info")
        return {f"{name}s": [given[name] for given in each_call] for name in names}
    return _as_trl_calls(completions)


def _accepted(function: Function, arguments: dict[str, Any]) -> dict[str, Any]:
    """Copies, so that a function which changes its arguments does not change the data."""
    parameters = inspect.signature(function).parameters
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    taken = {name: value for name, value in arguments.items() if takes_any or name in parameters}
    return {name: value if name == "environments" else copy.deepcopy(value) for name, value in taken.items()}


def import_named(name: str) -> Any:
    try:
        return pkgutil.resolve_name(name)
    except (Exception, SystemExit) as error:
        raise UserError(
            f"cannot import the task {name} ({one_line(repr(error), 200)}): set --task to the module.name of a "
            "function or a Task in the working folder, or in Python pass it as task="
        ) from error


def _as_verl_calls(completion: Completion) -> dict[str, Any]:
    problem, row = completion.problem, dict(completion.problem.row)
    truth = row["reward_model"] if isinstance(row.get("reward_model"), dict) else row
    return row | {
        "data_source": row.get("data_source", problem.source),
        "solution_str": completion.text,
        "ground_truth": truth.get("ground_truth", problem.gold),
        "extra_info": row.get("extra_info", row),
    }


def _as_trl_calls(completions: Sequence[Completion]) -> dict[str, Any]:
    rows, first = [each.problem.row for each in completions], completions[0]
    columns = {name: [row.get(name) for row in rows] for name in dict.fromkeys(name for row in rows for name in row)}
    if first.environment is not None:
        columns["environments"] = [each.environment for each in completions]
    chats = [each.problem.messages if each.episode else list(each.problem.chat) for each in completions]
    return columns | {
        "prompts": [chat or each.problem.question for chat, each in zip(chats, completions, strict=True)],
        "completions": list(map(_completion, completions)),
        "completion_ids": list(map(_ids, completions)),
        "trainer_state": SimpleNamespace(global_step=first.step, max_steps=first.max_steps, epoch=first.epoch),
        **dict.fromkeys(("log_extra", "log_metric"), lambda *_, **__: None),
    }


def _ids(completion: Completion) -> "list[int] | _UnseenIds":
    ids = list(map(int, completion.tokens))
    return _UnseenIds(len(ids)) if -1 in ids or (completion.text and not ids) else ids


@dataclass
class _UnseenIds:
    """A reply that came as text has at most a count of tokens. Made-up ids would change a reward in silence."""

    count: int

    def __len__(self) -> int:
        return self.count or self[0]

    def __getitem__(self, _: object) -> NoReturn:
        raise LookupError("it reads completion_ids, which a server's or a file's text lacks: use the built-in sampler")


def _completion(completion: Completion) -> list[Message] | str:
    if completion.episode:
        return completion.episode.messages
    return [_message(completion)] if completion.problem.chat else completion.text


def _message(completion: Completion) -> Message:
    """TRL leaves the thinking in the content, unless the model has tools: then it parses the reply."""
    if not completion.problem.tools:
        return {"role": "assistant", "content": completion.text}
    said = with_json_calls(completion.answer or "", completion.problem.tools)
    calls = tool_calls(said)
    called = {"tool_calls": [{"type": "function", "function": call} for call in calls]} if calls else {}
    return {"role": "assistant", "content": said.partition("<tool_call>")[0].strip(), **called}
