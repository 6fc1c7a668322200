"""The `json` task: equal values, and tool calls."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lit_reason.errors import UserError, require
from lit_reason.records import Problem
from lit_reason.tasks.task import Task
from lit_reason.terminal import one_line

_OPENING = re.compile(r"[{\[]")
_FENCE = re.compile(r"\A```\w*|```\Z")


@dataclass(kw_only=True, eq=False)
class JsonTask(Task):
    """Right if the reply's last JSON value equals the gold's, or if it makes the gold's tool calls in any order.

    Args:
        schema: A JSON Schema that the value must fit as well, or the path of one.
    """

    schema: dict[str, Any] | str | None = None

    name = "json"
    golds = "whole"

    def __post_init__(self) -> None:
        import jsonschema

        super().__post_init__()
        try:  # read now, so that a checkpoint and an export hold the schema and not its path
            self.schema = json.loads(Path(self.schema).read_bytes()) if isinstance(self.schema, str) else self.schema
            validator = jsonschema.validators.validator_for(self.schema or {})
            validator.check_schema(self.schema or {})
        except (OSError, ValueError, TypeError, jsonschema.SchemaError) as error:
            raise UserError(f"--task.schema is no JSON Schema ({one_line(str(error), 150)}): correct it") from error
        self._fits = validator(self.schema or {}).is_valid

    def answer(self, reply: str) -> str | None:
        calls, values = tool_calls(reply), list(_values(reply))
        return json.dumps(calls if len(calls) > 1 else values[-1], ensure_ascii=False) if values else None

    def score(self, answer: str, problem: Problem) -> float:
        value = json.loads(answer)
        if wanted := tool_calls(problem.gold):
            same = sorted(map(_canonical, tool_calls(answer))) == sorted(map(_canonical, wanted))
        else:
            same = [_canonical(value)] == list(map(_canonical, _values(problem.gold)))[-1:]
        return float(same and self._fits(value))

    def gradable(self, problem: Problem) -> bool:
        return any(self._fits(value) for value in _values(problem.gold))

    def check(self, problems: Sequence[Problem]) -> None:
        cure = "name the gold column with --data.answer_column, or use --task=exact"
        require(
            any(map(self.gradable, problems)),
            f"no gold is JSON{' that fits --task.schema' * bool(self.schema)}: {cure}",
        )


def tool_calls(text: str) -> list[dict[str, Any]]:
    """The name and arguments of each call, as OpenAI's API and Hermes', Qwen's and Llama's chats spell them."""
    calls = []
    for value in _values(text):
        value = value.get("tool_calls", value) if isinstance(value, dict) else value
        for item in value if isinstance(value, list) else [value]:
            call = item.get("function", item) if isinstance(item, dict) else None
            if isinstance(call, dict) and set(call) - {"id", "type"} in ({"name", "arguments"}, {"name", "parameters"}):
                arguments = call.get("arguments", call.get("parameters"))
                arguments = next(_values(arguments), arguments) if isinstance(arguments, str) else arguments
                calls.append({"name": call["name"], "arguments": arguments})
    return calls


def _values(text: str) -> Iterator[Any]:
    """The text if all of it is one value, and otherwise the objects and arrays in it. A broken one gives no parts."""
    with suppress(ValueError, RecursionError):
        yield json.loads(_FENCE.sub("", text.strip()))
        return
    decoder, place = json.JSONDecoder(), 0
    while opening := _OPENING.search(text, place):
        try:
            value, place = decoder.raw_decode(text, opening.start())
            yield value
        except json.JSONDecodeError as error:
            place = max(error.pos, opening.end())
        except (ValueError, RecursionError):
            return


def _canonical(value: Any) -> str:
    """1.0 is 1 and true is not, and the order of keys does not matter."""
    whole = json.loads(json.dumps(value), parse_float=lambda text: int(n) if (n := float(text)).is_integer() else n)
    return json.dumps(whole, sort_keys=True)
