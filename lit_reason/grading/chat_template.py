"""A model's chat template: how its thinking is switched, and what of a chat it keeps."""

import json
import re
from dataclasses import replace
from datetime import date
from typing import TYPE_CHECKING, Any

from lit_reason.errors import UserError, require
from lit_reason.records import Chat, Message

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

PROBE = "probe"
ASKING: list[Message] = [{"role": "user", "content": PROBE}]

_SYSTEM_PROBE = "Heed this system message."
_TODAY = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_DAY = date(2024, 7, 26)  # some templates would write today's, and a resume or a second evaluation would differ


class ChatTemplate:
    """Renders a chat whole, or refuses it."""

    def __init__(self, tokenizer: "PreTrainedTokenizerBase") -> None:
        self._tokenizer = tokenizer
        self._effort = {"reasoning_effort": "high"} if self._has_no_effort_by_default() else {}
        without = self._apply(Chat(ASKING, True))
        try:
            with_system = self._apply(Chat([{"role": "system", "content": _SYSTEM_PROBE}, *ASKING], True))
        except UserError:
            with_system = ""
        self.shows_system = _SYSTEM_PROBE in with_system  # some templates skip a system message, and others refuse it
        # The template writes a system message of its own into a chat that has none.
        self.has_default_system = self.shows_system and not set(_words(without)) <= set(_words(with_system))

    def render(self, chat: Chat) -> str:
        text = self._apply(chat)
        if chat.tools or [turn["role"] for turn in chat.messages] not in (["user"], ["system", "user"]):
            self._require_whole(chat)
        return text

    def switches(self, thinking: bool) -> dict[str, Any]:
        """DeepSeek and Granite read `thinking`, and Mistral reads the effort."""
        return {"enable_thinking": thinking, "thinking": thinking, **(self._effort if thinking else {})}

    def _apply(self, chat: Chat) -> str:
        switches = self.switches(chat.thinking)
        try:
            return self._apply_with(chat, switches)
        except UserError:  # DeepSeek's templates take a call's arguments only as a string
            return self._apply_with(replace(chat, messages=list(map(with_text_arguments, chat.messages))), switches)

    def _apply_with(self, chat: Chat, variables: dict[str, Any]) -> str:
        from jinja2 import TemplateError

        tools: Any = list(chat.tools) or None
        template = with_fixed_date(self._tokenizer.get_chat_template(tools=tools))
        try:
            return self._tokenizer.apply_chat_template(
                chat.messages, tools, chat_template=template, tokenize=False, add_generation_prompt=True, **variables
            )
        except (TemplateError, TypeError, ValueError) as error:
            raise UserError(f"the model's chat template refuses a chat ({error}): correct its turns") from error

    def _has_no_effort_by_default(self) -> bool:
        """Any other default is a level of thinking that the model's makers chose, and stays."""
        try:
            high = self._apply_with(Chat(ASKING, True), {"reasoning_effort": "high"})
        except UserError:
            return False
        return high.count("none") < self._apply_with(Chat(ASKING, True), {}).count("none")

    def _require_whole(self, chat: Chat) -> None:
        """Templates trim and escape text, so each part is looked for by a mark that is put in its place."""
        parts: dict[str, str] = {}

        def mark(part: str) -> str:
            text = f"{PROBE}{len(parts)}x"
            parts[text] = part
            return text

        def marked_turn(turn: Message) -> Message:
            if calls := turn.get("tool_calls"):  # text beside a call is a remark, which many templates leave out
                marked = [_with(call, arguments={PROBE: mark("a tool call")}) for call in calls]
                return turn | {"tool_calls": marked}
            return turn | {"content": mark(f"a turn with the role {turn['role']!r}")}

        tools = tuple(_with(tool, name=mark("the tools")) for tool in chat.tools)
        text = self._apply(Chat([marked_turn(turn) for turn in chat.messages], chat.thinking, tools))
        for each, part in parts.items():
            require(
                each in text,
                f"the model's chat template leaves {part} out: use a model that takes such chats, "
                "or write that into a user's turn",
            )


def with_fixed_date(template: str) -> str:
    return _TODAY.sub(lambda call: repr(_DAY.strftime(call[2])), template)


def without_system_role(messages: list[Message]) -> list[Message]:
    """A system message becomes the start of the next turn."""
    if messages[0]["role"] != "system" or len(messages) == 1:
        return messages
    system, first, *rest = messages
    return [{**first, "content": f"{system['content']}\n\n{first['content']}"}, *rest]


def with_text_arguments(turn: Message) -> Message:
    """Arguments that were never JSON are text already."""
    calls = []
    for call in turn.get("tool_calls") or ():
        arguments = call.get("function", call).get("arguments", "")
        is_text = isinstance(arguments, str)
        calls.append(call if is_text else _with(call, arguments=json.dumps(arguments, ensure_ascii=False, default=str)))
    return turn | {"tool_calls": calls} if calls else turn


def _with(tool_or_call: dict[str, Any], **changes: Any) -> dict[str, Any]:
    if "function" in tool_or_call:
        return tool_or_call | {"function": tool_or_call["function"] | changes}
    return tool_or_call | changes


def _words(text: str) -> list[str]:
    return re.findall(r"\w+", text)
