"""The `json` task: equal values, and tool calls."""

import json
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lit_reason.errors import UserError, require
from lit_reason.records import Problem
from lit_reason.tasks.json_reading import committed_values, decoded
from lit_reason.tasks.task import Completion, Task
from lit_reason.tasks.tool_calls import calls_in, functions_of, with_json_calls
from lit_reason.terminal import one_line

log = logging.getLogger(__name__)

_MESSAGE_KEYS = {"tool_calls", "role", "content", "refusal", "annotations", "audio", "function_call"}
_MESSAGE_KEYS |= {"reasoning", "reasoning_content", "thinking"}
_UNSPACED = str.maketrans("'", '"', " ,./-_*^")


@dataclass(kw_only=True, eq=False)
class JsonTask(Task):
    """Right if the reply's JSON value equals the gold's, or if it makes the gold's tool calls in any order.

    Args:
        schema: A JSON Schema that the value must fit as well, or the path of one.
    """

    schema: dict[str, Any] | str | None = None

    name = "json"
    golds = "whole"
    reader_version = 2

    def __post_init__(self) -> None:
        import jsonschema
        import referencing

        super().__post_init__()
        try:  # read now, so that a checkpoint and an export hold the schema and not its path
            self.schema = json.loads(Path(self.schema).read_bytes()) if isinstance(self.schema, str) else self.schema
            validator = jsonschema.validators.validator_for(self.schema or {})
            validator.check_schema(self.schema or {})
        except (OSError, ValueError, TypeError, jsonschema.SchemaError) as error:
            raise UserError(f"--task.schema is no JSON Schema ({one_line(str(error), 150)}): correct it") from error
        self._validator = validator(self.schema or {}, registry=referencing.Registry())  # which fetches nothing

    def _fits(self, value: Any) -> bool:
        from referencing.exceptions import Unresolvable

        try:
            return self._validator.is_valid(value)
        except Unresolvable as error:
            raise UserError(f"--task.schema refers to {one_line(error.ref, 100)}: put that part in it") from error

    def answer(self, reply: str) -> str | None:
        values = committed_values(with_json_calls(reply))
        calling = list(filter(calls_in, values))
        if len(calling) > 1:
            return json.dumps([call for value in calling for call in calls_in(value)], ensure_ascii=False)
        return json.dumps((calling or values)[-1], ensure_ascii=False) if values else None

    def score_all(self, completions: Sequence[Completion]) -> Sequence[Any]:
        scores = zip(super().score_all(completions), completions, strict=True)
        return [score if self.gradable(each.problem) else None for score, each in scores]

    def score(self, answer: str, problem: Problem) -> float:
        value, gold = json.loads(answer), json.loads(self.answer(problem.gold) or "null")
        if wanted := calls_in(gold):
            same = sorted(map(_canonical, calls_in(value))) == sorted(map(_canonical, wanted))
            same &= not _beside_calls(gold) or _canonical(_beside_calls(value)) == _canonical(_beside_calls(gold))
        else:
            same = _canonical(value) == _canonical(gold) or _makes_allowed_calls(value, gold, problem)
        return float(same and self._fits(value))

    def gradable(self, problem: Problem) -> bool:
        return any(map(self._fits, committed_values(with_json_calls(problem.gold))))

    def check(self, problems: Sequence[Problem]) -> None:
        lacking = sum(not self.gradable(problem) for problem in problems)
        wanted = "JSON that fits --task.schema" if self.schema else "JSON"
        cure = "name the gold column with --data.answer_column, or use --task=exact"
        require(lacking < len(problems), f"no gold is {wanted}: {cure}")
        if lacking:
            log.warning(
                f"No reply can be right on {lacking:,} of {len(problems):,} rows, whose golds are not {wanted}. "
                "They get no score. To score prose, put them in a source with --task=judge."
            )


def _beside_calls(value: Any) -> dict[str, Any]:
    """What an object with `tool_calls` holds that is no part of a chat message."""
    has_calls = isinstance(value, dict) and "tool_calls" in value
    return {key: value[key] for key in value.keys() - _MESSAGE_KEYS} if has_calls else {}


def _makes_allowed_calls(value: Any, gold: Any, problem: Problem) -> bool:
    """BFCL's gold is `[{tool: {argument: [allowed values]}}]`. Each of its calls needs one of the reply's."""
    wanted, calls = _keyed_calls(gold), calls_in(value) or _keyed_calls(value)
    if not (0 < len(wanted) == len(calls) and all(each["name"] in functions_of(problem.tools) for each in wanted)):
        return False
    unused = {tuple(sorted(map(_canonical, calls)))}  # what each way of pairing them has left
    for each in wanted:
        names = [each["name"], each["name"].replace(".", "_")]  # OpenAI's API allows no dot in a name
        allowed = {"name": names, "arguments": [each["arguments"]]}
        fitting = {_canonical(call) for call in calls if call["name"] in names and _is_allowed(call, allowed)}
        unused = {left[:n] + left[n + 1 :] for left in unused for n, call in enumerate(left) if call in fitting}
    return bool(unused)


def _keyed_calls(value: Any) -> list[dict[str, Any]]:
    if not (isinstance(value, list) and all(isinstance(item, dict) and len(item) == 1 for item in value)):
        return []
    return [{"name": name, "arguments": decoded(arguments)} for item in value for name, arguments in item.items()]


def _is_allowed(value: Any, allowed: Any) -> bool:
    """An object lists the allowed values of each key, with "" if it may be left out. Text is compared as in BFCL."""
    if isinstance(allowed, dict) and isinstance(value, dict):
        options = {key: own if isinstance(own, list) else [own] for key, own in allowed.items()}
        has_all = all(key in value or "" in own for key, own in options.items())
        return has_all and all(any(_is_allowed(value[key], each) for each in options.get(key, ())) for key in value)
    if isinstance(allowed, list) and isinstance(value, list):
        return len(value) == len(allowed) and all(map(_is_allowed, value, allowed))
    if isinstance(allowed, str) and isinstance(value, str):
        return value.lower().translate(_UNSPACED) == allowed.lower().translate(_UNSPACED)
    return _canonical(value) == _canonical(allowed)


def _canonical(value: Any) -> str:
    """1.0 is 1 and true is not, and the order of keys does not matter."""
    whole = json.loads(json.dumps(value), parse_float=lambda text: int(n) if (n := float(text)).is_integer() else n)
    return json.dumps(whole, sort_keys=True)
