"""An episode's chat, and the context of each turn, which is the one that a server would build from that chat."""

import functools
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from lit_reason.data.turns import standard_turns
from lit_reason.errors import UserError, require
from lit_reason.records import Chat, Message, Problem, Rollout
from lit_reason.rl.micro_batches import shared_prefix_length
from lit_reason.sampling.openai_api import CallingRollout
from lit_reason.step.prompting import ChatEncoder
from lit_reason.step.replies import ReplyReader
from lit_reason.tasks.json_reading import decoded
from lit_reason.tasks.packing import cut
from lit_reason.tasks.tool_calls import calls_in, functions_of, tool_calls, with_json_calls
from lit_reason.tasks.tool_use import Function, ToolUse
from lit_reason.terminal import one_line

_THINKING_KEYS = ("reasoning_content", "thinking")  # each template reads one of them
_AROUND_BARE_CALL = re.compile(r"\A(?:\s*<[^<>\s]+>)+|(?:<[^<>\s]+>\s*)+\Z")


class Dialogue:
    """Sampled ids stay in the context for as long as the template renders the chat as the text that they spell."""

    def __init__(self, chat: Chat, reader: ReplyReader) -> None:
        self.chat = chat
        self.reader = reader
        self.encoder = reader.encoder
        self.tokens = np.zeros(0, np.int32)  # the next turn's context; empty where a server renders the chat
        self._text = ""
        if not isinstance(self.encoder, ChatEncoder):
            self._text = self.encoder.render(chat)
            self.tokens = np.array(self.encoder.encode(chat), np.int32)

    @property
    def sent(self) -> Chat | None:
        return self.encoder.as_sent(self.chat) if isinstance(self.encoder, ChatEncoder) else None

    def message(self, rollout: Rollout) -> Message:
        """What a turn said after its thinking, with its calls. One that was cut off makes none."""
        if isinstance(rollout, CallingRollout) and rollout.stopped:
            return self._with_calls(rollout.message.get("content") or "", rollout.message["tool_calls"])
        return self._parsed(self.reader.text_of(rollout), rollout.stopped)

    def go_on(self, rollout: Rollout, message: Message, results: Sequence[Message]) -> bool:
        """Add a turn and its tools' results. False if the template takes the turn in no form."""
        for form in self._forms(rollout, message):
            chat = replace(self.chat, messages=[*self.chat.messages, form, *results])
            with suppress(UserError):
                if not isinstance(self.encoder, ChatEncoder):
                    self._render(chat, rollout.tokens)
                self.chat = chat
                return True
        return False

    def check(self) -> None:
        """Refuse a template with which no episode could get past its first call."""
        if isinstance(self.encoder, ChatEncoder):
            return
        name = next(iter(functions_of(self.chat.tools)))
        message = self._with_calls("", [{"name": name, "arguments": {"probe": 1}}])
        result = result_of(message["tool_calls"][0], "1")
        try:
            text = self.encoder.render(replace(self.chat, messages=[*self.chat.messages, message, result]))
        except UserError:  # some leave it to the client to write calls into the turn's text
            said = {"role": "assistant", "content": name}
            self.encoder.render(replace(self.chat, messages=[*self.chat.messages, said, result]))
            return
        same = shared_prefix_length([np.array(list(each)) for each in (text, self._text)])
        turn = text[text.rfind("<", 0, same + 1) if same < len(self._text) else same :]
        for stop in self.reader.stop_ids:
            turn = turn.partition(self.reader.decode(np.array([stop])))[0]
        require(
            "tool_calls" in self._parsed(f"</think>{turn}", stopped=True),
            f"this model writes a tool call as {one_line(turn, 80)}, which cannot be read: "
            "give its tokenizer a `response_template`, or evaluate it on a server with --sampler.route=chat",
        )

    def _parsed(self, text: str, stopped: bool) -> Message:
        encoder, tools = self.encoder, self.chat.tools
        [(_, said, _)] = cut(encoder.marks.standardised(text), 1, stopped, encoder.starts_in_think(stopped))
        if not stopped:
            return self._with_calls(said, [])
        content, tag, tagged = with_json_calls(said, tools, getattr(encoder, "tokenizer", None)).partition(
            "<tool_call>"
        )
        if calls := tool_calls(tag + tagged):
            return self._with_calls(content.strip(), calls)
        # Llama's call is bare JSON. An answer that only quotes one is none.
        calls = calls_in(decoded(_AROUND_BARE_CALL.sub("", said)))
        calls = [call for call in calls if str(call["name"]) in functions_of(tools)]
        return self._with_calls("" if calls else said, calls)

    def _with_calls(self, content: Any, calls: list[dict[str, Any]]) -> Message:
        """The chat goes before it, so that the ids of its calls are new."""
        turn = {"role": "assistant", "content": content, "tool_calls": calls}
        return standard_turns([*self.chat.messages, turn])[-1]

    def _forms(self, rollout: Rollout, message: Message) -> list[Message]:
        """As a client would send the turn back, with its thinking, which the template may then drop."""
        if isinstance(rollout, CallingRollout):
            return [rollout.message]
        text = self.reader.text_of(rollout)
        thought = self.encoder.marks.standardised(text).rpartition("</think>")[0].rpartition("<think>")[2].strip()
        parsed = message | (dict.fromkeys(_THINKING_KEYS, thought) if thought else {})
        opening = "<think>\n" if self.encoder.in_think else ""
        # gpt-oss takes no remark beside thinking, and SmolLM3 takes calls only as text.
        return [parsed, parsed | {"content": ""}, {"role": "assistant", "content": opening + text}]

    def _render(self, chat: Chat, sampled: np.ndarray) -> None:
        text = self.encoder.render(chat)
        so_far = self._text + self.reader.decode(sampled)
        stop = self.reader.decode(sampled[-1:])
        # After the stop token, since some tokenizers add a space to the start of a text.
        rest = self.reader.encode(stop + text[len(so_far) :])
        if len(sampled) and text.startswith(so_far) and np.array_equal(rest[:1], sampled[-1:]):
            self.tokens = np.concatenate([self.tokens, sampled, rest[1:]])
        else:
            self.tokens = np.array(self.encoder.encode(chat), np.int32)
        self._text = text


def result_of(call: dict[str, Any], text: str) -> Message:
    return {"role": "tool", "name": str(call["function"]["name"]), "tool_call_id": call["id"], "content": text}


def schemas(tool_use: ToolUse, problem: Problem) -> tuple[dict[str, Any], ...]:
    found = tuple(map(_schema, tool_use.offered(problem).values()))
    require(found, "the environment has no tool: give it a public method besides `reset` and `get_reward`")
    return found


@functools.cache
def _schema(function: Function) -> dict[str, Any]:
    from transformers.utils import get_json_schema

    try:
        return get_json_schema(function)
    except Exception as error:
        raise UserError(
            f"the tool {function.__name__} cannot be described ({one_line(str(error), 200)}): "
            "give it type hints, and a docstring that lists each argument under `Args:`"
        ) from error
