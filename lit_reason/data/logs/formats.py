"""A row of any known log as exchanges. Each row is known by its own keys, so a file may mix formats."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from lit_reason.data import names
from lit_reason.data.cells import Unusable, id_of
from lit_reason.data.chats import turns_of
from lit_reason.data.logs.responses import (
    FAILED,
    Reply,
    Usage,
    count,
    parsed,
    replies_in,
    require_success,
    usage_in,
    whole,
)
from lit_reason.data.rows import Row

UNKNOWN = "are in no known format"
MISSHAPEN = (AttributeError, LookupError, TypeError, ValueError, RecursionError)  # any key of a row may hold anything

_REQUESTS = ("request", "req", "request_body", "requestBody", "body", "kwargs")
_RESPONSES = ("response", "resp", "response_body", "responseBody", "completion", "output")
_ASKING = ("messages", "conversations", "input", "prompt", "question")
_CONVERSATIONS = ("conversation_id", "session_id", "sessionId", "thread_id", "trace_id", "traceId")
_SWITCHES = ("reasoning_effort", "effort", "enable_thinking", "thinking", "think", "type")
_HOLDING_SWITCHES = ("reasoning", "thinking", "chat_template_kwargs", "extra_body")
_LESS_THINKING = ("false", "disabled", "none", "minimal", "low")
_GOLDS = frozenset().union(*names.ANSWER[:5])
_CHAT_CALLS = ("completion", "responses", "messages")  # LiteLLM logs embeddings, images and the like too


class Exchange(NamedTuple):
    """One request and its response. Either may be missing, as in one of a batch's two files."""

    model: str
    messages: list[Any]  # as they were logged
    tools: list[Any]
    replies: list[Reply]
    usage: Usage | None
    row: Row
    conversation: str = ""
    id: str = ""  # the response's, if a later request can continue it
    previous: str = ""  # the id of the response whose turns come before `messages`
    is_complete: bool = True  # False if the provider added a stored prompt or turns that the log does not show
    is_billed: bool = True  # False for an earlier turn of a row whose counts are for its last
    chat_hash: int = 0  # of a chat's turns up to this reply
    is_earlier: bool = False  # a turn before a chat's last, which another row may hold too
    thinks_less: bool = False  # the request turned thinking down or off


def exchanges_in(row: Row) -> list[Exchange]:
    if _is_langfuse(row):
        return [_langfuse(row)]
    require_success(row)
    if _is_litellm(row):
        return [_litellm(row)]
    request = _request_of(row)
    response = row if _is_response(row) else _first(row, _RESPONSES)
    if request is row and not response and (chat := _chat(row)):
        return chat
    exchange = _exchange(row, request, response)
    if not (exchange.messages or exchange.usage):
        raise Unusable(UNKNOWN)
    return [exchange]


def are_raw(rows: Sequence[Row]) -> bool:
    """Whether most hold an API's requests or responses, with no golds beside them."""
    return 2 * sum(map(is_api_log, rows)) > len(rows) and not any(map(has_gold, rows))


def has_gold(row: Row) -> bool:
    return "reward_model" in row or any(names.column_key(str(name)) in _GOLDS for name in row)


def is_api_log(row: Row) -> bool:
    """Whether it holds a request or a response as an API has them, and so is surely no row of a data set."""
    with suppress(*MISSHAPEN):
        response = parsed(_first(row, _RESPONSES))
        has_response = isinstance(response, dict) and (_is_response(response) or "status_code" in response)
        is_export = _is_langfuse(row) or _is_litellm(row)
        is_batch_error = "custom_id" in row and isinstance(row.get("error"), dict)
        return has_response or _is_response(row) or is_export or is_batch_error or _request_of(row) is not row
    return False


def is_chat(row: Row) -> bool:
    with suppress(*MISSHAPEN):
        return turns_of(_first(row, _ASKING[:2]))[-1]["role"] == "assistant"
    return False


def batch_half(row: Row) -> str | None:
    """A batch's input file has the requests and its output file the responses, in any order."""
    if "custom_id" not in row:
        return None
    has_request, has_response = bool(row.get("body")), bool(row.get("response") or row.get("error"))
    if has_request == has_response or _first(row, (*_ASKING, "request")):
        return None
    return "request" if has_request else "response"


def _first(record: dict[str, Any], keys: Iterable[str]) -> Any:
    for key in keys:
        if value := record.get(key):
            return value
    return None


def _request_of(row: Row) -> dict[str, Any]:
    """The row itself, if it holds none as an object."""
    request = parsed(_first(row, _REQUESTS) or row.get("input"))
    if isinstance(request, dict) and "body" in request:
        request = parsed(request["body"])
    if not isinstance(request, dict):
        return row
    return request if "messages" in request or "input" in request or request.keys() >= {"model", "prompt"} else row


def _is_response(record: dict[str, Any]) -> bool:
    choices = record.get("choices")  # in a data set, these are a question's options
    has_messages = isinstance(choices, list) and any(isinstance(each, dict) and "message" in each for each in choices)
    return has_messages or record.get("object") in ("response", "chat.completion")


def _exchange(row: Row, request: dict[str, Any], response: Any, usage: Usage | None = None) -> Exchange:
    response = whole(response)
    told = response if isinstance(response, dict) else {}
    echoed = told if "output" in told else {}  # the Responses API repeats some of the request
    asked = parsed(request.get("messages")) or _first(request, _ASKING[1:])
    is_stored = isinstance(request.get("prompt"), dict)
    messages = _as_messages(None if is_stored and asked is request["prompt"] else asked)
    if system := request.get("instructions") or request.get("system") or echoed.get("instructions"):
        opening = {"role": "system", "content": system, "is_instructions": True}
        messages = messages if messages and messages[0].get("content") == system else [opening, *messages]
    kept = request.get("conversation")  # the provider keeps its turns
    kept = kept.get("id") if isinstance(kept, dict) else kept
    return Exchange(
        str(request.get("model") or told.get("model") or row.get("model") or ""),
        messages,
        list(parsed(request.get("tools") or request.get("functions") or echoed.get("tools")) or ()),
        replies_in(response),
        usage or usage_in(told.get("usage") or parsed(row.get("usage")) or row),
        row,
        _conversation(row, request),
        str(echoed.get("id") or ""),
        str(request.get("previous_response_id") or echoed.get("previous_response_id") or ""),
        not (is_stored or kept),
        thinks_less=_thinks_less(request),
    )


def _thinks_less(settings: Any) -> bool:
    """Each API has its own switch, and some hold it in an object of its own."""
    if not isinstance(settings, dict):
        return False
    values = (settings[name] for name in _SWITCHES if settings.get(name) is not None)
    is_set = any(str(value).lower() in _LESS_THINKING for value in values)
    return is_set or any(_thinks_less(parsed(settings[name])) for name in _HOLDING_SWITCHES if name in settings)


def _as_messages(asked: Any) -> list[Any]:
    turns = parsed(asked)
    if isinstance(turns, list) and all(isinstance(turn, dict) for turn in turns):
        return turns
    return [{"role": "user", "content": asked}] if asked and isinstance(asked, str) and turns != {} else []


def _conversation(row: Row, request: dict[str, Any]) -> str:
    for record in (row, row.get("metadata"), request.get("metadata")):
        if isinstance(record, dict) and (value := _first(record, _CONVERSATIONS)):
            return id_of(value)
    return ""


def _chat(row: Row) -> list[Exchange]:
    """An exchange for each of the assistant's turns."""
    turns = turns_of(_first(row, _ASKING[:2]))
    if not turns or turns[-1]["role"] != "assistant":
        return []
    last = _exchange(row, row | {"messages": turns[:-1]}, {"choices": [_as_choice(turns[-1], row)]})
    added = len(last.messages) - len(turns) + 1  # the row's system prompt
    earlier = last._replace(usage=None, is_billed=not last.usage, is_earlier=True)
    found = []
    chat_hash = hash(str(last.messages[:added]))
    for place, turn in enumerate(turns):
        chat_hash = hash((chat_hash, turn["role"], str(turn["content"]), str(turn.get("tool_calls"))))
        if 0 < place < len(turns) - 1 and turn["role"] == "assistant" and turns[place - 1]["role"] in ("user", "tool"):
            asked = last.messages[: added + place]
            found.append(earlier._replace(messages=asked, replies=replies_in(turn), chat_hash=chat_hash))
    return [*found, last._replace(chat_hash=chat_hash)]


def _as_choice(turn: dict[str, Any], row: Row) -> dict[str, Any]:
    return {"message": turn, "finish_reason": row.get("finish_reason") or "stop"}


def _is_litellm(row: Row) -> bool:
    return "call_type" in row and "model" in row


def _litellm(row: Row) -> Exchange:
    """Its standard logging payload, or a row of its spend logs. Those have text only if it stores prompts."""
    if not any(kind in row["call_type"] for kind in _CHAT_CALLS):
        raise Unusable("are no chat requests")
    if str(row.get("cache_hit")).lower() == "true":
        raise Unusable("were answered from a cache")
    request = parsed(row.get("proxy_server_request")) or {}
    request = (parsed(row.get("model_parameters")) or {}) | request.get("body", request)
    request |= {"messages": request.get("messages") or row.get("messages"), "model": row.get("model")}
    exchange = _exchange(row, request, row.get("response"))
    counted = usage_in((parsed(row.get("metadata")) or {}).get("usage_object"))
    return exchange._replace(usage=counted) if counted else exchange


def _is_langfuse(row: Row) -> bool:
    """An observation, or else a trace or a score, which its exports hold too."""
    if "request" in row or "messages" in row:
        return False
    has_project = "projectId" in row or "project_id" in row
    has_trace = "traceId" in row or "trace_id" in row or "bookmarked" in row
    return row.get("type") in ("GENERATION", "SPAN", "EVENT") or (has_project and has_trace)


def _langfuse(row: Row) -> Exchange:
    """An observation. The API and the UI write its keys in camel case, and exports to storage in snake case."""
    if row.get("type") != "GENERATION":  # a trace or a span repeats the generations inside it
        raise Unusable("are no Langfuse generations")
    if row.get("level") == "ERROR":
        raise Unusable(FAILED)
    asked = parsed(row.get("input"))
    settings = parsed(row.get("modelParameters") or row.get("model_parameters")) or {}
    request = asked if isinstance(asked, dict) and _first(asked, _ASKING) else {"input": asked}
    request = request | {"model": _first(row, ("model", "providedModelName", "provided_model_name"))}
    usage = _langfuse_usage(parsed(_first(row, ("usageDetails", "usage_details", "usage"))) or {})
    exchange = _exchange({}, request, row.get("output"), usage)
    # It keeps no reason for a reply's end.
    limit = str(_first(settings, ("max_completion_tokens", "max_output_tokens", "max_tokens")))
    is_cut = bool(usage and limit.isdecimal() and usage.completion >= int(limit) * max(len(exchange.replies), 1))
    replies = [reply._replace(is_cut=True) for reply in exchange.replies] if is_cut else exchange.replies
    thinks_less = exchange.thinks_less or _thinks_less(settings)
    return exchange._replace(replies=replies, row=row, conversation=_conversation(row, {}), thinks_less=thinks_less)


def _langfuse_usage(details: dict[str, Any]) -> Usage | None:
    """Each key has `input` or `output` in its name, and leaves out the tokens of the others."""
    if "input" not in details and "output" not in details:
        return usage_in(details)

    def total(word: str) -> int:
        return sum(count(value) for key, value in details.items() if word in key and "cost" not in key.lower())

    prompt, completion = total("input"), total("output")
    if prompt + completion > count(details.get("total")) > 0:  # some integrations count a part within its whole
        prompt, completion = count(details.get("input")), count(details.get("output"))
    counts = {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": details.get("total")}
    parts = {"reasoning_tokens": total("reasoning"), "cached_tokens": total("cached") + total("cache_read")}
    return usage_in(counts | parts)
