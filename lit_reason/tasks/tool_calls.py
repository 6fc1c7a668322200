"""Tool calls, in the spellings of APIs and of models."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from lit_reason.tasks.json_reading import committed_values, decoded, json_values

Json = dict[str, Any]

# Qwen3.5, Llama, gpt-oss and Mistral name the function first, and then give its arguments.
_NAMED = re.compile(r"(?:(?:<tool_call>\s*)?<function=|(?:<\|channel\|>\w+ )?\bto=functions\.|\[TOOL_CALLS\])([\w.-]+)")
_PARAMETER = re.compile(r"(?s)<parameter=([^>\n]+)>\n?(.*?)\n?(?:</parameter>|\Z)")
_CONSTANTS = {"True": "true", "False": "false", "None": "null"}  # Qwen3.5's template writes them as Python does
_SCHEMA_TYPES = {list: '"array"', dict: '"object"', type(None): '"null"'}
_BOOKKEEPING = {"id", "call_id", "type", "index", "status"}


def tool_calls(text: str) -> list[Json]:
    """The `name` and `arguments` of each call that a text makes."""
    return [call for value in committed_values(with_json_calls(text)) for call in calls_in(value)]


def calls_in(value: Any) -> list[Json]:
    """Of a call, a list of calls, or a message that has them."""
    value = value.get("tool_calls", value) if isinstance(value, dict) else value
    calls = []
    for item in value if isinstance(value, list) else [value]:
        call = item.get("function", item) if isinstance(item, dict) else None
        if isinstance(call, dict) and set(call) - _BOOKKEEPING in ({"name", "arguments"}, {"name", "parameters"}):
            arguments = decoded(call.get("arguments", call.get("parameters")))
            calls.append({"name": call["name"], "arguments": arguments or {}})
    return calls


def functions_of(tools: Sequence[Json]) -> dict[str, Json]:
    described = (tool.get("function", tool) for tool in tools)
    return {str(each.get("name")): each for each in described if isinstance(each, dict)}


def with_json_calls(text: str, tools: Sequence[Json] = (), tokenizer: Any = None) -> str:
    """The text with the calls after its thinking as JSON in `<tool_call>` tags, whatever the model's own syntax."""
    thinking, closing, said = text.rpartition("</think>")
    content, calls = _parsed_by(tokenizer, said, tools) or _named_first(said, tools)
    tagged = (f"\n<tool_call>\n{json.dumps(call, ensure_ascii=False)}\n</tool_call>" for call in calls)
    return thinking + closing + content + "".join(tagged)


def _parsed_by(tokenizer: Any, said: str, tools: Sequence[Json]) -> tuple[str, list[Json]] | None:
    if getattr(tokenizer, "response_template", None):
        with suppress(ValueError, LookupError, TypeError, RecursionError):  # the model wrote a broken call
            message = tokenizer.parse_response(said, prefix="", tools=list(tools))
            return (message.get("content", ""), calls) if (calls := calls_in(message)) else None
    return None


def _named_first(said: str, tools: Sequence[Json]) -> tuple[str, list[Json]]:
    content, *parts = _NAMED.split(said)
    if content.count("{") > content.count("}"):  # the mark is only text inside a JSON value
        return said, []
    calls = []
    for name, body in zip(parts[::2], parts[1::2], strict=True):
        body = body.partition("</function>")[0]
        if "<parameter=" in body or body.strip() == ">":
            schemas = (functions_of(tools).get(name, {}).get("parameters") or {}).get("properties") or {}
            arguments: Any = {key: _typed(value, schemas.get(key)) for key, value in _PARAMETER.findall(body)}
        else:
            arguments = next(iter(json_values(body)), body)
        calls.append({"name": name, "arguments": arguments})
    return content, calls


def _typed(written: str, schema: Any) -> Any:
    """Only the tool's schema can tell the text 7 from the number."""
    with suppress(ValueError, RecursionError):
        value = json.loads(_CONSTANTS.get(written.strip(), written))
        types = json.dumps([schema.get(key) for key in ("type", "anyOf")]) if isinstance(schema, dict) else ""
        if "string" not in types or _SCHEMA_TYPES.get(type(value), "?") in types:
            return value
    return written
