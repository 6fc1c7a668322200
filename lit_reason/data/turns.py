"""One form for a chat's turns and tools, whether they come from a file or a request: the one that templates take."""

import json
import re
from collections.abc import Iterable
from typing import Any

from lit_reason.records import Message
from lit_reason.tasks.json_reading import decoded

SHAREGPT_KEYS = {"from": "role", "value": "content"}
_ROLES = {"human": "user", "developer": "system"} | dict.fromkeys(("gpt", "model", "ai", "bot"), "assistant")
_ROLES |= dict.fromkeys(("observation", "tool_response", "function", "function_call_output"), "tool")
_CALLS = ("function_call", "tool_call")  # as a role, or as the type of an item or a part
_PARTS = dict.fromkeys(("text", "input_text", "output_text"), "content")
_PARTS |= dict.fromkeys(("reasoning", "thinking"), "reasoning_content")
_AROUND_CALLS = re.compile(r"(?s)\s*(<think>.*?</think>)?(.*)")


def standard_turns(turns: Iterable[Message]) -> list[Message]:
    """OpenAI's, ShareGPT's, LLaMA-Factory's or ms-swift's turns in one form. Nothing in them is changed in place.

    A turn's `content` is text, unless it has a part such as an image. Calls are the `tool_calls` of an assistant's
    turn, each with an `id` and with its arguments as an object. Their results are `tool` turns with a `tool_call_id`.
    """
    chat: list[Message] = []
    for given in turns:
        turn = _standard_turn(given)
        if role_of(given) in _CALLS and "tool_calls" in turn and chat and chat[-1]["role"] == "assistant":
            chat[-1]["tool_calls"] = chat[-1].get("tool_calls", []) + turn["tool_calls"]  # they were made at once
        else:
            chat.append(turn)
    unanswered: list[str] = []
    for place, turn in enumerate(chat):
        if calls := turn.get("tool_calls"):
            # Mistral's templates want ids of nine characters.
            unanswered = [call.setdefault("id", f"c{place:05}{number:03}") for number, call in enumerate(calls)]
        elif turn["role"] == "tool" and unanswered:
            answered = turn.setdefault("tool_call_id", unanswered[0])
            unanswered = [each for each in unanswered if each != answered]
    return chat


def standard_tools(tools: Iterable[dict[str, Any]]) -> tuple[dict[str, Any], ...]:
    """Each function's schema as a server hands it to the template."""
    return tuple(
        {"type": "function", "function": {key: tool[key] for key in tool if key != "type"}}
        if "name" in tool and "function" not in tool
        else tool
        for tool in tools
    )


def role_of(turn: Message) -> str:
    """As it was written. OpenAI's Responses API gives a call and its result a type, and no role."""
    kind = turn.get("type") if turn.get("type") in ("function_call", "function_call_output") else ""
    role = turn.get("role") or turn.get("from") or kind
    return role.strip().lower() if isinstance(role, str) else ""


def _standard_turn(given: Message) -> Message:
    role = role_of(given)
    if not (given.get("role") or given.get("from")):
        is_call = role in _CALLS
        given = {"tool_calls": [given]} if is_call else {"content": given.get("output"), "tool_call_id": _id(given)}
    keys = {} if given.get("role") else SHAREGPT_KEYS
    turn = {keys.get(key, key): value for key, value in given.items() if value is not None}
    turn = {"role": "", "content": ""} | turn | {"role": "assistant" if role in _CALLS else _ROLES.get(role, role)}
    calls = _calls_in(turn.pop("tool_calls", None) or turn.pop("function_call", None))
    content = turn["content"]
    if isinstance(content, list) and all(map(_is_known, content)):
        calls += [call for part in content if part["type"] in _CALLS for call in _calls_in(_text(part))]
        for name in ("content", "reasoning_content"):
            if texts := [_text(part) for part in content if _PARTS.get(part["type"]) == name]:
                turn[name] = "\n".join(texts)
        turn["content"] = "" if turn["content"] is content else turn["content"]
    elif role in _CALLS and not calls:
        thought, said = _AROUND_CALLS.findall(content)[0] if isinstance(content, str) else ("", content)
        calls = _calls_in(said)
        turn["content"] = thought if calls else content
    elif turn["role"] == "tool" and not isinstance(content, str):
        turn["content"] = json.dumps(content, ensure_ascii=False, default=str)
    return turn | ({"tool_calls": calls} if calls else {})


def _is_known(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") in (*_PARTS, *_CALLS) and isinstance(_text(part), str)


def _text(part: dict[str, Any]) -> Any:
    return next((part[key] for key in ("text", "value", "thinking") if part.get(key) is not None), None)


def _id(call: dict[str, Any]) -> Any:
    return call.get("call_id") or call.get("id")


def _calls_in(value: Any) -> list[dict[str, Any]]:
    calls = []
    for call in map(decoded, listed if isinstance(listed := decoded(value), list | tuple) else [listed]):
        function = call.get("function") or call if isinstance(call, dict) else None
        if isinstance(function, dict) and "name" in function:
            arguments = decoded(function.get("arguments") or function.get("parameters") or {})
            standard = {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
            calls.append(({"id": _id(call)} if _id(call) else {}) | standard)
        elif function and "type" in call:  # no function's call: the template or the server may know it
            calls.append(dict(call))
    return calls
