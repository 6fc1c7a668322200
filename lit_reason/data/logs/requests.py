"""An exchange as a problem that can be asked again, and its replies as gists."""

import json
from collections.abc import Sequence
from typing import Any

from lit_reason.data.cells import Unusable, text_of
from lit_reason.data.chats import tools_of, turns_of
from lit_reason.data.logs.formats import Exchange
from lit_reason.data.logs.responses import Reply
from lit_reason.data.turns import role_of, standard_turns
from lit_reason.records import Message, Problem
from lit_reason.tasks.gists import Gist, gist_of

NO_REQUEST = "have no request"
NO_RESPONSE = "have no response"
INCOMPLETE = "lack turns that the provider kept"
THINKS_LESS = "turn thinking down or off"

_TURN_KEYS = ("role", "content", "name", "tool_calls", "tool_call_id", "reasoning_content")
_BLANKED = ("redacted-by-litellm", "(litellm_truncated skipped")


def problem_of(exchange: Exchange, earlier: Sequence[Message] = ()) -> Problem:
    """`earlier` are the turns of the response that it continues."""
    if not exchange.is_complete:
        raise Unusable(INCOMPLETE)
    if exchange.thinks_less:  # asked again, it would think in full, and a saving on that is none for the user
        raise Unusable(THINKS_LESS)
    own = [turn for turn in exchange.messages if turn.get("type") != "reasoning"]
    if not all(map(role_of, own)) or any(reply.used_hosted_tool for reply in exchange.replies):
        raise Unusable("use a tool that the provider runs")
    opening = 1 if own and role_of(own[0]) in ("system", "developer") else 0
    turns = turns_of([*own[:opening], *earlier, *own[opening:]])
    chat = tuple({key: turn[key] for key in _TURN_KEYS if key in turn} for turn in turns)
    if not all(isinstance(turn["content"], str) for turn in chat):
        raise Unusable("are not all text")
    asked = [turn["content"] for turn in chat if turn["role"] == "user"]
    if not asked or chat[-1]["role"] == "assistant":
        raise Unusable(NO_REQUEST)
    tools = tuple(tool for tool in tools_of(exchange.tools) if "function" in tool)
    if not tools and any(reply.calls for reply in exchange.replies):
        raise Unusable("call tools that the log does not list")
    problem = Problem(asked[-1].strip(), "", chat=chat, tools=tools)
    _require_text(problem.context + problem.question)
    return problem


def gists_of(exchange: Exchange, problem: Problem) -> list[Gist]:
    """A reply that was cut off says nothing of what the model would have done."""
    finished = [_as_text(reply) for reply in exchange.replies if not reply.is_cut]
    _require_text("".join(finished))
    return [gist_of(text, problem) for text in finished if text.strip()]


def turns_after(exchange: Exchange, problem: Problem) -> list[Message]:
    """What a request that continues this one starts with. Instructions are not carried over."""
    has_instructions = exchange.messages[0].get("is_instructions", False)
    return [*problem.chat[has_instructions:], _as_turn(exchange.replies[0])]


def _as_turn(reply: Reply) -> Message:
    return standard_turns([{"role": "assistant", "content": reply.text, "tool_calls": reply.calls}])[0]


def _as_text(reply: Reply) -> str:
    """As a model would write it."""
    calls: list[Any] = [call.get("function") for call in _as_turn(reply).get("tool_calls", ())]
    return "".join(f"<tool_call>\n{json.dumps(call)}\n</tool_call>\n" for call in calls) or reply.text


def _require_text(text: str) -> None:
    if any(mark in text for mark in _BLANKED):
        raise Unusable("were redacted or shortened by the logger")
    try:
        text_of(text)
    except Unusable as error:
        raise Unusable("are too long, or have bytes that are not text") from error
