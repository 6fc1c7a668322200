"""A logged response as replies and counts of tokens, whichever API it came from."""

import json
import re
from contextlib import suppress
from typing import Any, NamedTuple

from lit_reason.data.cells import NOBODY, Unusable, unpack
from lit_reason.grading.thinking import ThinkingMarks

FAILED = "failed"
PARTIAL = "ended before the reply did"

_FAILURES = ("failed", "failure", "error")
_NO_ERROR = NOBODY | {"false", "0"}  # as a CSV file has it
_UNFINISHED = ("cancelled", "in_progress", "queued", "abort")
_CUT = ("length", "max_tokens", "max_output_tokens", "content_filter", "incomplete")
_OWN_ITEMS = (None, "message", "reasoning", "function_call")  # any other is a call of a tool that the provider runs
_RESPONSE_KEYS = ("choices", "usage", "status_code", "object", "output")
_WRAPPER_KEYS = {"body", "headers", "status", "statusCode", "time", "response_time"}
_GROUPED = re.compile(r"[1-9]\d{0,2}(?:[,.\s]\d{3})+")
_MOST_TOKENS = 10**9
_MARKS = ThinkingMarks.of(None)


class Reply(NamedTuple):
    text: str
    thinking: str
    calls: list[Any]  # as they were logged
    is_cut: bool
    used_hosted_tool: bool = False


class Usage(NamedTuple):
    prompt: int
    completion: int  # with the thinking
    thinking: int  # 0 where it was not counted
    cached: int  # of the prompt


def parsed(cell: Any) -> Any:
    """Exports flatten an object to JSON, some of them twice. Parquet gives a map as a list of pairs."""
    while isinstance(cell, str) and cell.startswith('"'):
        try:
            cell = json.loads(cell)
        except ValueError:
            break
    if isinstance(cell, str) and cell.startswith(("{", "[")):
        with suppress(ValueError):
            return json.loads(cell)
        return unpack(cell)
    return dict(cell) if isinstance(cell, list) and cell and isinstance(cell[0], tuple) else cell


def require_success(record: dict[str, Any]) -> None:
    """Of a row, a response, or what wraps one."""
    status = str(record.get("status_code") or record.get("statusCode") or record.get("status") or "").lower()
    error = parsed(record.get("error"))
    has_error = error and str(error).lower() not in _NO_ERROR
    if has_error or status in _FAILURES or (status.isdecimal() and int(status) >= 400):
        raise Unusable(FAILED)
    if status in _UNFINISHED:
        raise Unusable(PARTIAL)


def whole(cell: Any) -> Any:
    """The response itself, out of its wrapper or joined from the chunks of its stream. Bare text becomes a message."""
    response = parsed(cell)
    if isinstance(response, str) and response.startswith(("data: {", "event: ")):
        response = [json.loads(line[5:]) for line in response.splitlines() if line.startswith("data: {")]
    if isinstance(response, list) and response and isinstance(last := response[-1], dict):
        if str(last.get("type")).startswith("response."):  # the Responses API ends a stream with the whole response
            response = last.get("response") or {"status": "in_progress"}
        elif "choices" in last:
            response = _joined(response)
    if not response or (isinstance(response, list) and all(map(_is_item, response))):
        return response
    if not _is_response(response):  # a reply in JSON may have keys such as `status` too
        is_array = isinstance(response, list) and isinstance(cell, str)  # and so no list of a message's parts
        return {"role": "assistant", "content": cell if is_array else response}
    if "body" in response:
        require_success(response)
        return whole(response["body"])
    if not response.get("role"):
        require_success(response)
    return response


def replies_in(response: Any) -> list[Reply]:
    """Of what `whole` gives: one for each choice. A gateway may have kept only the message or the items."""
    if not response:
        return []
    if isinstance(response, list):
        are_choices = not any(item.get("type") for item in response)
        return [_items([item], False) for item in response] if are_choices else [_items(response, False)]
    if choices := response.get("choices"):
        return list(map(_choice, choices))
    if items := response.get("output"):
        return [_items(items, response.get("status") in _CUT)]
    return [_items([response], response.get("stop_reason") in _CUT)] if _is_item(response) else []


def usage_in(counts: Any) -> Usage | None:
    """In the words of Chat Completions or of the Responses API. None if nothing was counted."""
    if not counts:
        return None
    prompt = count(counts.get("prompt_tokens") or counts.get("input_tokens"))
    completion = count(counts.get("completion_tokens") or counts.get("output_tokens"))
    written = counts.get("completion_tokens_details") or counts.get("output_tokens_details") or counts
    read = counts.get("prompt_tokens_details") or counts.get("input_tokens_details") or counts
    thinking = count(written.get("reasoning_tokens"))
    # Some providers count the thinking beside the completion, and not within it.
    if thinking > completion or count(counts.get("total_tokens")) == prompt + completion + thinking:
        completion += thinking
    cached = min(count(read.get("cached_tokens")), prompt)
    return Usage(prompt, completion, thinking, cached) if prompt or completion else None


def count(cell: Any) -> int:
    if isinstance(cell, str) and _GROUPED.fullmatch(cell):  # as a spreadsheet writes it
        cell = re.sub(r"\D", "", cell)
    number = cell if type(cell) is int else float(cell or 0)
    if not 0 <= number <= _MOST_TOKENS:
        raise Unusable("have a count of tokens that cannot be right")
    return int(number)


def text_in(content: Any, kinds: tuple[str, ...] = ("text", "input_text", "output_text", "refusal")) -> str:
    """A message's content, or its parts of these kinds."""
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        return "" if content is None else json.dumps(content, ensure_ascii=False, default=str)
    parts = (part for part in content if isinstance(part, dict) and part.get("type") in kinds)
    return "\n".join(part.get("text") or part.get(part["type"]) or "" for part in parts)


def _is_response(value: Any) -> bool:
    if not isinstance(value, dict):
        return False
    is_error = "error" in value and value.keys() <= {"error", "type", "status", "request_id"}
    is_wrapper = "body" in value and value.keys() <= _WRAPPER_KEYS
    return is_wrapper or is_error or not value.keys().isdisjoint(_RESPONSE_KEYS) or _is_item(value)


def _is_item(value: Any) -> bool:
    if not isinstance(value, dict):
        return False
    kind = str(value.get("type"))
    is_call = kind.endswith("_call") and ("call_id" in value or "id" in value or "arguments" in value)
    return value.get("role") == "assistant" or is_call or (kind == "reasoning" and "summary" in value)


def _choice(choice: dict[str, Any]) -> Reply:
    ending = choice.get("finish_reason", "stop")
    if ending in _FAILURES:
        raise Unusable(FAILED)
    if ending is None or ending in _UNFINISHED:
        raise Unusable(PARTIAL)
    return _items([choice.get("message") or {"content": choice["text"]}], ending in _CUT)


def _items(items: list[dict[str, Any]], is_cut: bool) -> Reply:
    text = thinking = ""
    calls: list[Any] = []
    used_hosted_tool = False
    for item in items:
        kind, content = item.get("type"), item.get("content")
        is_cut |= item.get("status") == "incomplete"
        used_hosted_tool |= kind not in _OWN_ITEMS
        if kind == "reasoning":  # its summary is not the thinking, and says nothing of its length
            thinking += text_in(content, ("reasoning_text",))
        elif kind == "function_call":
            calls.append(item)
        else:
            text += text_in(content) or item.get("refusal") or ""
            parts = content if isinstance(content, list) else []
            apart = item.get("reasoning_content") or item.get("reasoning") or item.get("thinking")
            thinking += apart or text_in(parts, ("thinking",))
            calls += [part | {"arguments": part["input"]} for part in parts if part.get("type") == "tool_use"]
            calls += item.get("tool_calls") or ([item["function_call"]] if item.get("function_call") else ())
    thought, text = _without_thinking(text)
    return Reply(text, thinking + thought, calls, is_cut, used_hosted_tool)


def _without_thinking(text: str) -> tuple[str, str]:
    """A server with no reasoning parser leaves it in the text. The template may have opened it."""
    if "<" not in text and "[" not in text:
        return "", text
    tagged = _MARKS.standardised(text)
    thought, closing, said = tagged.rpartition("</think>")
    if closing or tagged.lstrip().startswith("<think>"):
        return (thought + closing, said.strip()) if closing else (tagged, "")
    return "", text


def _joined(chunks: list[dict[str, Any]]) -> dict[str, Any]:
    choices: dict[int, dict[str, Any]] = {}
    calls: dict[tuple[int, int], dict[str, str]] = {}
    for chunk in chunks:
        require_success(chunk)
        for part in chunk.get("choices") or ():
            index, delta = part.get("index", 0), part.get("delta") or {}
            choice = choices.setdefault(index, {"message": {"tool_calls": []}, "finish_reason": None})
            choice["finish_reason"] = part.get("finish_reason") or choice["finish_reason"]
            _append(choice["message"], delta, ("content", "refusal", "reasoning", "reasoning_content"))
            for call in delta.get("tool_calls") or ():
                if (key := (index, call.get("index", 0))) not in calls:
                    choice["message"]["tool_calls"].append({"function": calls.setdefault(key, {})})
                _append(calls[key], call.get("function") or {}, ("name", "arguments"))
    usage = next((chunk["usage"] for chunk in reversed(chunks) if chunk.get("usage")), None)
    return {"model": chunks[0].get("model"), "choices": list(choices.values()), "usage": usage}


def _append(joined: dict[str, Any], delta: dict[str, Any], names: tuple[str, ...]) -> None:
    for name in names:
        joined[name] = joined.get(name, "") + (delta.get(name) or "")
