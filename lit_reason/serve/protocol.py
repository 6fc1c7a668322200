"""OpenAI's chat route: what a request asks for, and the shapes of a reply, a stream and an error."""

import json
import time
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any, Literal

import pydantic

from lit_reason.data.turns import standard_turns
from lit_reason.records import Message
from lit_reason.terminal import one_line

Json = dict[str, Any]

_Count = Annotated[int, pydantic.Field(ge=1)]
# Fields that change no reply, and the values at which others change none. Many clients always send them.
_LABELS = ("metadata", "store", "service_tier", "prompt_cache_key", "prompt_cache_retention")
_NEUTRAL = {
    "n": 1,
    "tool_choice": "auto",
    "parallel_tool_calls": True,
    "response_format": {"type": "text"},
    "modalities": ["text"],
    "frequency_penalty": 0,
    "presence_penalty": 0,
    "logprobs": False,
    "top_logprobs": 0,
}


class Rejected(Exception):
    """An error for one caller."""

    def __init__(self, status: int, code: str, message: str) -> None:
        super().__init__(message)
        kind = "server_error" if status >= 500 else "rate_limit_error" if status == 429 else "invalid_request_error"
        self.status = status
        self.body = {"error": {"message": message, "type": kind, "param": None, "code": code}}


class _Turn(pydantic.BaseModel, extra="allow", strict=True):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | list[Json] | None = None
    tool_calls: list[Json] | None = None


class ChatRequest(pydantic.BaseModel, extra="allow", strict=True):
    """The fields that the gateway understands. Any other can be honoured only by a server behind it."""

    messages: Annotated[list[_Turn], pydantic.Field(min_length=1)]
    model: str | None = None
    temperature: Annotated[float, pydantic.Field(ge=0, le=2)] | None = None
    top_p: Annotated[float, pydantic.Field(gt=0, le=1)] | None = None
    max_tokens: _Count | None = None
    max_completion_tokens: _Count | None = None
    seed: int | None = None
    tools: list[Json] | None = None
    stream: bool | None = None
    stream_options: Json | None = None
    user: str | None = None
    safety_identifier: str | None = None  # OpenAI's newer name for `user`

    @classmethod
    def read(cls, body: bytes) -> "ChatRequest":
        try:
            return cls.model_validate_json(body)
        except pydantic.ValidationError as error:
            first = error.errors()[0]
            place = ".".join(map(str, first["loc"][:3])) or "the body"
            raise Rejected(400, "invalid_request", one_line(f"{place}: {first['msg']}", 300)) from None

    @property
    def limit(self) -> int | None:
        return self.max_completion_tokens or self.max_tokens

    @property
    def needs_server(self) -> list[str]:
        """What it asks for that a sampler cannot do."""
        given = {name: value for name, value in (self.model_extra or {}).items() if value not in (None, [], {})}
        names = [name for name, value in given.items() if name not in _LABELS and value != _NEUTRAL.get(name)]
        if not all(isinstance(turn["content"], str) for turn in self.chat):
            names.append("content other than text")
        return names

    @property
    def is_question(self) -> bool:
        """One turn of text after at most a system message, which the task can put to the model."""
        roles = [turn["role"] for turn in self.chat]
        is_plain = not (self.tools or self.needs_server) and roles in (["user"], ["system", "user"])
        return is_plain and bool(self.chat[-1]["content"].strip())

    @cached_property
    def chat(self) -> list[Message]:
        """As chat templates take it."""
        return standard_turns(turn.model_dump() for turn in self.messages)


@dataclass(frozen=True)
class Said:
    """What one caller is told."""

    content: str
    thinking: str = ""
    stopped: bool = True
    tool_calls: tuple[Json, ...] = ()  # each has `name` and `arguments`


def completion(model: str, said: Said, prompt_tokens: int, tokens: int) -> Json:
    message: Json = {"role": "assistant", "content": said.content}
    if said.thinking:
        message["reasoning_content"] = said.thinking
    if said.tool_calls:
        functions = ({"name": call["name"], "arguments": json.dumps(call["arguments"])} for call in said.tool_calls)
        message["tool_calls"] = [{"id": _id("call_"), "type": "function", "function": each} for each in functions]
    reason = "tool_calls" if said.tool_calls else "stop" if said.stopped else "length"
    return {
        "id": _id("chatcmpl-"),
        "object": "chat.completion",
        "created": int(time.time()),
        "model": model,
        "choices": [{"index": 0, "message": message, "logprobs": None, "finish_reason": reason}],
        "usage": {"prompt_tokens": prompt_tokens, "completion_tokens": tokens, "total_tokens": prompt_tokens + tokens},
    }


def events(whole: Json, options: Json | None) -> Iterator[str]:
    """A finished completion as a stream."""

    def event(*choices: Json, usage: Json | None = None) -> str:
        return (
            f"data: {json.dumps(whole | {'object': 'chat.completion.chunk', 'choices': choices, 'usage': usage})}\n\n"
        )

    for index, choice in enumerate(whole["choices"]):
        delta = dict(choice["message"])
        if calls := delta.get("tool_calls"):
            delta["tool_calls"] = [{"index": number, **call} for number, call in enumerate(calls)]
        yield event({"index": index, "delta": delta, "logprobs": choice.get("logprobs"), "finish_reason": None})
        yield event({"index": index, "delta": {}, "finish_reason": choice.get("finish_reason")})
    if (options or {}).get("include_usage"):
        yield event(usage=whole.get("usage"))
    yield "data: [DONE]\n\n"


def _id(prefix: str) -> str:
    return prefix + uuid.uuid4().hex
